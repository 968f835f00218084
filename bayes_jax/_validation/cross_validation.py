"""Cross-validation: each row is scored by a model that has not seen it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import AnyArray, float_dtype, is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree, static_names
from bayes_jax._core.rowwise import check_row_fields, map_row_fields
from bayes_jax._evaluation.confusion import confusion_rows
from bayes_jax._evaluation.performance import aligned
from bayes_jax._evaluation.totals import row_costs
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.names import Names, first_few
from bayes_jax._inputs.rows import Encoded, SparseRows
from bayes_jax._models.model import Model, as_rows, check_model
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._noise.base import NoiseInput
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.inputs import Options, run
from bayes_jax._validation.folds import Fit, Folds, read_folds

MEASURES = "expected_cost", "log_loss"


@pytree
class StandardErrors:
    expected_cost: Float[AnyArray, ""]
    log_loss: Float[AnyArray, ""]


@pytree
class CrossValidation:
    """What `cross_validate` returns."""

    log_posterior: Float[AnyArray, "rows classes"]
    actions: Int[AnyArray, " rows"]
    folds: Int[AnyArray, " rows"]
    expected_cost: Float[AnyArray, ""]
    log_loss: Float[AnyArray, ""]
    stderr: StandardErrors
    labels: Names = static_names()

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.log_loss):
            return f"CrossValidation(expected_cost={self.expected_cost!r}, ...)"
        lines = (
            [name, *(np.asarray(getattr(part, name))[()] for part in (self, self.stderr))]
            for name in MEASURES
        )
        kept = np.count_nonzero(np.asarray(self.folds) < 0)
        remark = f"\nThe means leave out rows that the fit needs: {kept:,}." if kept else ""
        return aligned([["", "mean", "stderr"], *lines]) + remark


class HeldOut(NamedTuple):
    """How to score the held-out rows."""

    x: Any
    rule: Rule | None
    options: Options

    def of_fold(self, model: Model, folds: Folds, fold: int) -> "HeldOut":
        """The fold's rows as `model` reads them, with their own noise and costs."""
        check_model(model)
        rows = as_rows(model, self.x)
        shape = folds.classes.shape
        if rows.shape[:-1] != shape:
            raise ValueError(f"x has rows of shape {rows.shape[:-1]}, and y {shape}.")
        rule = checked_rule(MinRisk() if self.rule is None else self.rule, model.labels)
        settings = rule, noise_by_block(model, self.options.noise, self.x)
        check_row_fields(settings, shape)
        chosen, _ = folds.rows(fold)
        rule, noises = map_row_fields(
            lambda field, _: field if len(field) == 1 else jax.device_put(_take(field, chosen)), settings
        )
        # Random numbers depend on a row's place, so each fold gets places of its own.
        options = self.options._replace(noise=noises, first_row=fold * len(chosen))
        if isinstance(rows, SparseRows):
            if not is_concrete(chosen):
                raise ValueError("Folds of sparse rows need a known key. Close over it.")
            return HeldOut(SparseRows(rows.matrix[chosen]), rule, options)
        x = _take(rows, chosen)
        if any(model.num_categories) and is_concrete(x):
            # A category that only the held-out rows have is a gap to this model.
            is_unseen = x.astype(model.dtype) >= np.array(
                [[size or np.nan for size in model.num_categories]], model.dtype
            )
            if is_unseen.any():
                x = namespace(x).where(
                    is_unseen, np.nan, x.astype(float_dtype(x)) if isinstance(x, jax.Array) else x
                )
                options = options._replace(missing=True)
        return HeldOut(Encoded(x), rule, options)


def _known(values: Shaped[AnyArray, "..."]) -> Shaped[AnyArray, "..."]:
    """Known values come to the host, where nothing is compiled for their shape."""
    return host_value(values) if is_concrete(values) else values


def _take(values: Shaped[AnyArray, "..."], rows: Int[AnyArray, " size"]) -> Shaped[AnyArray, "..."]:
    values = values if kernels.is_on_accelerator(values) else _known(values)
    return namespace(values, rows).asarray(values)[rows]


@fits_collections(in_tasks=False)
def cross_validate(
    fit: Callable[..., Model],
    x: ArrayInput,
    y: ArrayInput,
    key: PRNGKeyArray,
    *,
    rule: Rule | None = None,
    num_folds: int = 5,
    weights: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> CrossValidation:
    """Scores each row with a model that was fitted to the other folds. Print the result to read it.

    Each fold has its share of each class. Every fit gets all the rows, and the held-out ones have the weight
    0. So no shape changes, and only the first fold compiles. It can be traced and differentiated where `fit`
    can, if `y` and `weights` are known, and with sparse rows the `key` too.

    Args:
        fit: `fit(x, y, weights=...)` returns a model, as `functools.partial(bj.fit_gaussian, pooling=0.5)`
            does. A row of weight 0 must leave no trace in it.
        x: `(rows, d)`. A category that the other folds lack is scored as a gap.
        y: labels.
        key: it shuffles the rows, and serves Monte Carlo and randomized rules.
        rule: it decides the held-out rows, and gives their costs. Zero-one by default.
        weights: a row is held out with all its weight.
        groups: a value for each row, such as its patient. The rows of a group share a fold. By default the
            groups are the copies of a row that chance cannot explain, unless `x` is traced.

    The other arguments are those of `decide`, for the held-out rows. They are not passed on to `fit`.

    Returns:
        A record.

        - `.log_posterior` and `.actions` of each row when it was held out, for the classes in `.labels`.
        - `.expected_cost` and `.log_loss`: means over the rows, as in `evaluate` and `evaluate_posterior`.
        - `.stderr.expected_cost` and `.stderr.log_loss`. They take the groups' losses as independent, and
          leave out how the fit would vary with other training rows.
        - `.folds`: each row's fold. It is -1 for a row that the fit cannot do without, such as a class's
          only one. That row is scored by a model that has seen it, and is left out of the means.

    >>> y = np.arange(20_000) % 2
    >>> x = np.random.default_rng(0).normal(2.0 * y)[:, None]
    >>> found = bj.cross_validate(bj.fit_gaussian, x, y, jax.random.key(1))
    >>> print(f"{found.expected_cost:.2f} ± {found.stderr.expected_cost:.3f}")
    0.16 ± 0.003
    """
    folds = read_folds(x, y, weights, groups, num_folds, key)
    held_out = HeldOut(x, rule, Options(None, missing, noise, key, num_samples, memory_budget))
    return validate(lambda amounts: fit(x, y, weights=amounts), folds, held_out)


class HeldOutScores(NamedTuple):
    log_posterior: Float[AnyArray, "rows classes"]
    actions: Int[AnyArray, " rows"]
    classes: Int[np.ndarray, " rows"]
    """Each row's index among the model's classes."""
    is_kept: Bool[np.ndarray, " rows"]
    """Whether some fit could not do without the row."""
    model: Model
    """That of one fold."""
    log_likelihood: Any
    """Up to a term that a row's classes share, if it was asked for. It does not depend on the priors."""


def validate(fit: Fit, folds: Folds, held_out: HeldOut) -> CrossValidation:
    return summarized(held_out_scores(fit, folds, held_out), folds, held_out.rule)


def held_out_scores(fit: Fit, folds: Folds, held_out: HeldOut, *, likelihoods: bool = False) -> HeldOutScores:
    outputs = ["log_posterior", "action"] + ["relative"] * likelihoods
    parts = []
    labels = None
    is_kept = folds.is_alone
    for fold, (model, is_needed) in enumerate(folds.fits(fit)):
        rows = held_out.of_fold(model, folds, fold)
        if labels not in (None, model.labels):
            raise ValueError("fit must give each fold the same classes, in the same order.")
        labels = model.labels
        is_kept = is_kept | is_needed
        parts.append(list(map(_known, run(outputs, model, *rows))))
    logs, actions, *relative = map(folds.joined, zip(*parts, strict=True))
    return HeldOutScores(
        logs, actions, _in_order(folds, model.labels), is_kept, model, relative[0] if likelihoods else None
    )


def summarized(scores: HeldOutScores, folds: Folds, rule: Rule | None) -> CrossValidation:
    logs, actions, classes, is_kept, model, _ = scores
    labels = model.labels
    weights = folds.held_out_weights(is_kept)
    if not weights.any():
        raise ValueError(
            "No row can be held out, since the fit needs them all. Add rows, or fit a simpler model."
        )
    valid = require(
        (actions != INVALID) | ~(folds.weights > 0),
        lambda row: (
            f"Row {row} was invalid when it was held out. If it has a gap, pass missing=True. "
            "If every class rules it out, fit with smoothing."
        ),
    )
    rule = checked_rule(MinRisk() if rule is None else rule, labels)
    outcomes = confusion_rows(actions, rule.num_actions(len(labels))).astype(np.int32)
    losses = (
        row_costs(outcomes, classes, rule, len(labels)),
        -namespace(logs).take_along_axis(logs, classes[:, None], axis=1)[:, 0],
    )
    means, errors = zip(
        *(_mean_and_error(part, weights, folds.groups, valid) for part in losses), strict=True
    )
    places = namespace(folds.places).where(is_kept, np.int32(-1), folds.places)
    return CrossValidation(logs, actions, places, means[0], means[1], StandardErrors(*errors), labels)


def _in_order(folds: Folds, labels: Names) -> Int[np.ndarray, " rows"]:
    """Each row's index among a model's classes."""
    place = {label: index for index, label in enumerate(labels)}
    if absent := [label for label in folds.labels if label not in place]:
        raise ValueError(f"y has the labels {first_few(absent)}, but the model has {first_few(labels)}.")
    return np.array([place[label] for label in folds.labels], np.int32)[folds.classes]


def _mean_and_error(
    losses: Float[AnyArray, " rows"],
    weights: Float[np.ndarray, " rows"],
    groups: Int[np.ndarray, " rows"],
    valid: Bool[AnyArray, ""],
) -> tuple[Float[AnyArray, ""], Float[AnyArray, ""]]:
    """The rows of a group may err together, so the error comes from the groups' sums."""
    losses = widen(losses)
    totals = np.bincount(groups, weights)
    count = np.count_nonzero(totals)
    xp = namespace(losses)
    shares = (weights / weights.sum()).astype(losses.dtype)
    losses = xp.where(weights > 0, losses, 0)
    mean = nan_unless(valid, (shares * losses).sum())
    with np.errstate(invalid="ignore"):
        terms = shares * (losses - mean)
        sums = np.bincount(groups, terms) if xp is np else jax.ops.segment_sum(terms, groups, len(totals))
        variance = (sums**2).sum() * (count / (count - 1) if count > 1 else np.inf)
    return mean, xp.where(mean == np.inf, mean, xp.sqrt(variance))
