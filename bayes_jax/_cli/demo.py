"""The main job on real data: fit, decide with costs and a reject option, and time it."""

import time

import jax
import numpy as np

import bayes_jax as bj
from bayes_jax._core.extras import needing

LOSS = [[0.0, 1.0], [10.0, 0.0]]
"""Calling a malignant tumor benign costs ten times the opposite mistake."""
REJECT_COST = 0.2


def run(arguments: object = None, batch_rows: int = 2**21) -> None:
    with needing("demo"):
        from sklearn import datasets

    data = datasets.load_breast_cancer()
    x, y, names = data.data[:, :10], data.target, data.target_names
    train, test = slice(0, None, 2), slice(1, None, 2)
    model = bj.fit_gaussian(x[train], y[train], num_classes=2, labels=names, shrinkage="auto")
    print("Wisconsin breast cancer data (Wolberg, Street and Mangasarian; UCI repository)")
    print(f"Fitted {len(x[train])} rows of {model.num_features} features; testing on {len(x[test])} others.")
    print(f"A missed cancer costs {LOSS[1][0]:g}, a false alarm {LOSS[0][1]:g}, a reject {REJECT_COST}.\n")

    with_reject = bj.min_risk(LOSS, reject_cost=REJECT_COST)
    print(f"{'rule':<24}{'missed':>8}{'false alarms':>14}{'rejected':>10}{'cost a row':>12}")
    for title, rule in (
        ("most probable class", None),
        ("least risk", bj.min_risk(LOSS)),
        ("least risk, or reject", with_reject),
    ):
        result = bj.evaluate(bj.decide(model, x[test], rule), y[test], num_classes=2, rule=with_reject)
        (_, alarms), (missed, _), rejected = np.asarray(result.counts)[:3]
        print(f"{title:<24}{missed:>8}{alarms:>14}{rejected.sum():>10}{result.expected_cost:>12.3f}")

    bounds = bj.error_bounds(model)
    print(
        f"\nIf the classes were exactly these Gaussians, the best classifier would err on "
        f"{bj.bayes_error(model).value:.1%} of rows.\nBounds: at least {bounds.lower:.1%}; at most "
        f"{bounds.upper:.1%} (Chernoff) and {bj.bhattacharyya_bound(model).bound:.1%} (Bhattacharyya)."
    )

    batch = jax.device_put(np.resize(x.astype(np.float32), (batch_rows, model.num_features)))
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        bj.decide(model, batch, with_reject).block_until_ready()
        seconds.append(time.perf_counter() - start)
    print(
        f"\nThe same rows repeated to {batch_rows:,}: {batch_rows / min(seconds[1:]) / 1e6:.0f} million "
        f"rows a second on {jax.devices()[0].device_kind}, after a first call of {seconds[0]:.1f} s."
    )
