"""Pictures of risks, bounds and performance."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_jax._bounds import bounds
from bayes_jax._bounds.bayes_error import log_pair_error
from bayes_jax._core.actions import REJECT
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._divergence.classes import checked_pair
from bayes_jax._evaluation.confusion import DECLINED
from bayes_jax._evaluation.curves import RejectCurve, Roc
from bayes_jax._evaluation.performance import Performance
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.names import as_labels
from bayes_jax._models.model import Model
from bayes_jax._plots.style import COLORS, GRAY, area_style, axes, legend, line_style, literal
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.losses import loss_or_zero_one
from bayes_jax._rules.naming import action_names
from bayes_jax._rules.two_classes import reject_interval
from bayes_jax._validation.quality import PosteriorQuality


def risk_lines(rule: Rule, *, labels: Iterable[Any] | None = None, ax: Axes | None = None) -> Axes:
    """Each action's conditional risk against the posterior, for a `min_risk` rule on two classes.

    The lowest line is the action taken. `labels` names the two classes.
    """
    if not isinstance(rule, Rule):
        checked_rule(rule)  # This raises. A real rule is checked below, once the labels are known.
    names = as_labels(rule.class_labels if labels is None else labels, 2)
    rule = checked_rule(rule, names)
    if per_row_bytes(rule) or not rule.reads_priors:
        raise ValueError("risk_lines needs a min_risk rule whose costs all rows share.")
    loss = np.asarray(loss_or_zero_one(rule.loss, 2))
    ax = axes(ax)
    for index, (name, costs) in enumerate(zip(action_names(names, rule), loss, strict=True)):
        ax.plot([1, 0], costs, label=f"choose {literal(name)}", **line_style(index))
    if rule.reject_cost is not None and np.isfinite(rule.reject_cost).all():
        ax.plot([1, 0], np.broadcast_to(rule.reject_cost, 2), color=GRAY, linestyle=":", label="reject")
        interval = reject_interval(loss, rule.reject_cost)
        if interval.exists:
            ax.axvspan(float(interval.lower), float(interval.upper), label="rejected", **area_style(REJECT))
    ax.set(xlim=(0, 1), xlabel=f"P({literal(names[0])} | x)", ylabel="conditional risk")
    legend(ax)
    return ax


def chernoff_bound(model: Model, *, pair: ArrayInput | None = None, ax: Axes | None = None) -> Axes:
    """The bound against β, with its least value, the Bhattacharyya bound and any exact error."""
    betas = np.linspace(0, 1, 201)
    index = np.asarray(checked_pair(model, pair))
    best = bounds.chernoff_bound(model, pair=pair)
    half = bounds.bhattacharyya_bound(model, pair=pair)
    priors = np.asarray(model.priors, float)[index]
    weights = priors[0] ** betas * priors[1] ** (1 - betas) / priors.sum()
    ax = axes(ax)
    log_error = log_pair_error(model, index)
    at_half, least = (math.exp(bound.log_bound) for bound in (half, best))  # Float32 would underflow sooner.
    ax.plot(
        betas,
        weights * np.exp(-np.asarray(bounds.chernoff_k(model, betas, pair=pair), float)),
        color=COLORS[0],
    )
    ax.plot(0.5, at_half, "s", color=COLORS[1], markersize=9, label=f"Bhattacharyya {at_half:.3g}")
    ax.plot(
        best.beta, least, "o", color=COLORS[0], markersize=5, clip_on=False, label=f"Chernoff {least:.3g}"
    )
    if log_error is not None:
        error = math.exp(log_error)
        ax.axhline(error, color=GRAY, linestyle="--", label=f"exact error {error:.3g}")
    ax.set(xlim=(0, 1), yscale="log", xlabel="β", ylabel="bound on the error")
    legend(ax)
    return ax


def roc(curve: Roc, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A result of `roc` or `empirical_roc`. Draw several on one `ax` to compare them."""
    _check(curve, Roc, "roc or empirical_roc")
    ax = axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color=GRAY, linewidth=0.6)
    text = f"{label + ', ' if label else ''}area {curve.auc:.3f}"
    ax.plot(curve.false_alarm, curve.detection, label=text, clip_on=False, **line_style(len(ax.lines) - 1))
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="false-alarm rate", ylabel="detection rate")
    ax.legend(loc="lower right", frameon=False)
    return ax


def reject_curve(curve: RejectCurve, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A result of `reject_curve`: the share of rows that are errors, against the share rejected."""
    _check(curve, RejectCurve, "reject_curve")
    ax = axes(ax)
    ax.plot(curve.reject_rate, curve.error_rate, label=label, **line_style(len(ax.lines)))
    ax.set(xlim=(0, 1), xlabel="reject rate", ylabel="error rate")
    if label:
        ax.legend(frameon=False)
    return ax


def reliability(quality: PosteriorQuality, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A result of `evaluate_posterior`: how often each bin's rows are right, against how often it promised.

    Points below the diagonal are too sure. A point's area follows its share of the rows.
    """
    _check(quality, PosteriorQuality, "evaluate_posterior")
    ax = axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], color=GRAY, linewidth=0.6)
    counts = np.asarray(quality.bin_counts)
    points = [np.asarray(values)[counts > 0] for values in (quality.bin_confidence, quality.bin_accuracy)]
    style = line_style(len(ax.lines) - 1)
    ax.plot(
        *points,
        label=f"{literal(label) + ', ' if label else ''}error {quality.calibration_error:.3f}",
        **style,
    )
    ax.scatter(
        points[0],
        points[1],
        s=8 + 200 * counts[counts > 0] / counts.sum(),
        color=style["color"],
        clip_on=False,
        zorder=3,
    )
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="share right")
    ax.legend(loc="upper left", frameon=False)
    return ax


def confusion_matrix(performance: Performance, *, ax: Axes | None = None) -> Axes:
    """A result of `evaluate` or `expected_performance`.

    Shades are `P(action | class)`. So is the text, unless the result has counts.
    """
    _check(performance, Performance, "evaluate or expected_performance")
    rates = np.asarray(performance.rates)
    ax = axes(ax)
    names = [*performance.action_labels, *DECLINED]
    drawn = [row for row, rate in enumerate(rates) if row < len(performance.action_labels) or rate.any()]
    values = rates.round(3) if performance.counts is None else np.asarray(performance.counts)
    ax.imshow(rates[drawn], cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(values[drawn]) if len(drawn) <= 25 else ():
        color = "white" if rates[drawn[row], column] > 0.55 else "black"
        ax.text(
            column,
            row,
            f"{value:,}" if isinstance(value, np.integer) else f"{value:.3g}",
            ha="center",
            va="center",
            color=color,
        )
    ax.set_xticks(range(len(performance.labels)), list(map(literal, performance.labels)))
    ax.set_yticks(range(len(drawn)), [literal(names[row]) for row in drawn])
    ax.set(xlabel="true class", ylabel="decision")
    return ax


def _check(result: object, kind: type, source: str) -> None:
    if not isinstance(result, kind):
        raise ValueError(f"Expected a result of {source}; got {type(result).__name__}.")
