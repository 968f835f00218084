"""The main job on real data: a fit with gaps, costs with a reject option, the error bound and the speed."""

import time

import jax
import numpy as np
from jaxtyping import Float, Int

import bayes_jax as bj
from bayes_jax._core.extras import needing

LOSS = [[0.0, 1.0], [10.0, 0.0]]
"""Calling a malignant tumor benign costs ten times the opposite mistake."""
REJECT_COST = 0.2
HIDDEN_SHARE = 0.1


def run(arguments: object = None, batch_rows: int = 2**20) -> None:
    with needing("demo"):
        from sklearn import datasets

    data = datasets.load_breast_cancer()
    whole = data.data[:, :10]
    y = data.target
    x = np.where(np.random.default_rng(0).random(whole.shape) < HIDDEN_SHARE, np.nan, whole)
    train, test = slice(0, None, 2), slice(1, None, 2)
    print("Wisconsin breast cancer data (Wolberg, Street and Mangasarian; UCI repository)")
    print(
        f"We hide {np.isnan(x).sum()} of the values at random, so {np.isnan(x).any(axis=1).sum()} of the "
        f"{len(x)} rows have a gap.",
        flush=True,
    )
    model = bj.fit_gaussian(x[train], y[train], shrinkage="auto", missing=True)
    print(f"Fitted {len(x[train])} rows of {model.num_features} features by EM; testing on the others.\n")

    rule = bj.min_risk(LOSS, reject_cost=REJECT_COST)
    _show_costs(model, rule, x[test], y[test])
    _show_bounds(model)
    _show_throughput(model, rule, {"whole rows": whole, "with gaps": x}, batch_rows)


def _show_costs(
    model: bj.Model, rule: bj.Rule, x: Float[np.ndarray, "rows features"], y: Int[np.ndarray, " rows"]
) -> None:
    print(f"A missed cancer costs {LOSS[1][0]:g}, a false alarm {LOSS[0][1]:g}, a reject {REJECT_COST}.")
    print(f"{'rule':<24}{'missed':>8}{'false alarms':>14}{'rejected':>10}{'cost a row':>12}")
    rules = {"most probable class": None, "least risk": bj.min_risk(LOSS), "least risk, or reject": rule}
    for title, decision_rule in rules.items():
        result = bj.evaluate(bj.decide(model, x, decision_rule, missing=True), y, num_classes=2, rule=rule)
        (_, alarms), (missed, _), rejected = np.asarray(result.counts)[:3]
        print(
            f"{title:<24}{missed:>8}{alarms:>14}{rejected.sum():>10}{result.expected_cost:>12.3f}", flush=True
        )


def _show_bounds(model: bj.Model) -> None:
    bounds = bj.error_bounds(model)
    print(
        f"\nIf the classes are these Gaussians, the best classifier errs on at least {bounds.lower:.1%} of "
        f"whole rows,\nand on at most {bounds.upper:.1%} (Chernoff's bound).",
        flush=True,
    )


def _show_throughput(
    model: bj.Model, rule: bj.Rule, tables: dict[str, Float[np.ndarray, "rows features"]], batch_rows: int
) -> None:
    info = bj.kernel_info()
    name = info.available[0] if info.choice == "auto" else info.choice
    kernel = f"{name} ({info.details[name]})" if name in info.details else name
    print(f"\nThe rows repeated to {batch_rows:,}, on {info.device}, with the kernel {kernel}:")
    for title, x in tables.items():
        batch = jax.device_put(np.resize(x.astype(np.float32), (batch_rows, model.num_features)))
        missing = bool(np.isnan(x).any())
        seconds = []
        with bj.kernels(name):  # Unlike "auto", a named kernel cannot give way to another.
            for _ in range(4):
                start = time.perf_counter()
                bj.decide(model, batch, rule, missing=missing).block_until_ready()
                seconds.append(time.perf_counter() - start)
        print(
            f"{title:<12}{batch_rows / min(seconds[1:]) / 1e6:7.1f} million rows a second, after a first "
            f"call of {seconds[0]:.1f} s",
            flush=True,
        )
