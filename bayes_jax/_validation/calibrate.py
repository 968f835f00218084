"""Calibrates a model's posteriors and outlier levels."""

import warnings
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import special

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import Keys, is_concrete, narrow
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import Names
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.model import Model, check_model
from bayes_jax._models.operations import with_priors
from bayes_jax._noise.base import NoiseInput
from bayes_jax._scoring.inputs import Options, run
from bayes_jax._sources.weights import as_row_counts, checked_weights
from bayes_jax._validation.calibration import calibration_of
from bayes_jax._validation.cross_validation import HeldOut
from bayes_jax._validation.folds import Fit, Folds
from bayes_jax._validation.outlier_levels import LEAST_PRIOR, HeldOutPart, with_outlier_levels
from bayes_jax._validation.scores import ScoredRows, below_best, scored_rows

SHIFT_LEVEL = 1e-3
"""Class shares that the model's priors would give less often than this are not taken for chance."""
OUTLIER_SCORES = "distance", "relative"


@fits_collections(in_tasks=False)
def calibrate(
    model: Model,
    x: ArrayInput,
    y: ArrayInput,
    *,
    outlier_score: str = "distance",
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Model:
    """A model whose posteriors and outlier levels hold on rows like these. It cannot be traced.

    The posteriors go through the curve of `fit_calibration`, inside the scoring kernels. Other priors
    multiply in afterwards, as a ratio. An `outlier_level` becomes the share of such rows that is flagged.

    Args:
        x: rows that played no part in the fit.
        y: their labels.
        outlier_score: `"distance"` is the model's own test. `"relative"`, for Gaussian classes, takes off a
            row's squared distance to one Gaussian of all classes. That finds unseen classes among embeddings.
        priors: those of the result. By default they are the model's, whatever the rows' class shares.
        weights: as in `fit_gaussian`.

    The other arguments are those of `decide`.

    Returns:
        A `Model` that also has `.base` and `.calibration_priors`. Densities, samples and bounds are
        those of the base.

    >>> y = np.arange(4000) % 2
    >>> x = np.random.default_rng(0).normal(2.0 * y)[:, None]
    >>> too_sure = bj.gaussian([[0.0], [2.0]], 0.25, covariance_type="tied_spherical")
    >>> model = bj.calibrate(too_sure, x, y)
    >>> print(*(f"{bj.posterior(one, [1.5])[1]:.1f}" for one in (too_sure, model)))  # The truth is 0.73.
    1.0 0.7
    """
    check_model(model)
    if not is_concrete(model, x, y, weights, noise, key, jnp.zeros(())):
        raise ValueError("calibrate cannot be traced. Under jit, use fit_calibration on the model's scores.")
    base = model.uncalibrated()
    options = Options(None, missing, noise, key, num_samples, memory_budget)
    if outlier_score not in OUTLIER_SCORES:
        raise ValueError(f"outlier_score must be one of {OUTLIER_SCORES}; got {outlier_score!r}.")
    parts = [HeldOutPart(base, x, y, weights, options)]
    result = calibrate_on_parts(base, parts, labels=base.labels, is_relative=outlier_score == "relative")
    return result if priors is None else with_priors(result, priors)


def calibrate_on_parts(
    base: Model,
    parts: Sequence[HeldOutPart],
    *,
    labels: Names | None = None,
    outliers: bool = True,
    is_relative: bool = False,
) -> Model:
    """The parts' models stand in for `base`, as those of its folds do. Without `labels`, `y` has indices."""
    equal = np.full(base.num_classes, 1 / base.num_classes)
    scored = []
    for model, x, y, weights, options in parts:
        (logs,) = run(["log_posterior"], with_priors(model, equal), x, None, options)
        _check_scored(np.asarray(logs), weights, is_whole=len(parts) == 1)
        scored.append(scored_rows(logs, y, weights, labels))
    rows = scored[0]
    if len(scored) > 1:
        logits, classes, amounts = map(np.concatenate, list(zip(*scored, strict=True))[:3])
        rows = rows._replace(logits=logits, classes=classes, weights=amounts)
    rows = rows._replace(weights=as_row_counts(rows.weights, rows.classes, base.num_classes))
    shares = _priors_of_rows(np.asarray(base.priors, np.float64), rows)
    log_priors = np.log(np.maximum(shares, LEAST_PRIOR))
    fitted = calibration_of(rows._replace(logits=below_best(rows.logits + log_priors)))
    if not fitted.converged:
        warnings.warn("The calibration's search did not converge.", RuntimeWarning, stacklevel=4)
    calibration = kernels.Calibration(
        *(narrow(part, base.dtype) for part in (fitted.curve, fitted.biases, log_priors))
    )
    calibrated = base.with_corrections(Corrections(calibration, None, None))
    return with_outlier_levels(calibrated, parts, rows.weights, is_relative) if outliers else calibrated


def held_out_parts(fit: Fit, folds: Folds, held_out: HeldOut) -> list[HeldOutPart]:
    """Each fold with its model. Their `y` has indices among the labels of the `folds`."""
    parts = []
    for fold, (fitted, is_kept) in enumerate(folds.fits(fit)):
        rows, is_real = folds.rows(fold)
        x, _, options = held_out.of_fold(fitted, folds, fold)
        if (amounts := folds.weights[rows] * is_real * ~is_kept[rows]).any():
            parts.append(HeldOutPart(fitted, x, folds.classes[rows], amounts, options))
    return parts


def _check_scored(
    logs: Float[np.ndarray, "... classes"], weights: ArrayInput | None, *, is_whole: bool
) -> None:
    """A row's place in one of several parts would mean nothing to the user."""
    is_invalid = np.isnan(logs[..., 0]).ravel()
    if weights is not None:
        is_invalid &= np.asarray(checked_weights(weights, logs.shape[:-1])) > 0
    for row in np.flatnonzero(is_invalid):
        raise ValueError(
            f"{f'Row {row} of x' if is_whole else 'A held-out row'} is invalid, so it cannot serve to "
            "calibrate. If it has a gap, pass missing=True. If every class rules it out, fit with smoothing."
        )


def _priors_of_rows(priors: Float[np.ndarray, " classes"], rows: ScoredRows) -> Float[np.ndarray, " classes"]:
    """The shares that the curve is fitted under. The model's come from more rows, so they stand by default.

    A G-test may tell against them. A class that the rows lack keeps its share in any case.
    """
    counts, priors = np.bincount(rows.classes, rows.weights, len(priors)), priors / priors.sum()  # type: ignore[arg-type]
    is_present = counts > 0
    mass = max(priors[is_present].sum(), LEAST_PRIOR)
    counts = counts[is_present]
    expected = priors[is_present] / mass
    statistic = 2 * special.rel_entr(counts, counts.sum() * expected).sum()
    if special.chdtrc(max(1, np.count_nonzero(expected) - 1), max(statistic, 0)) < SHIFT_LEVEL:
        priors[is_present] = mass * (counts + expected) / (counts.sum() + expected.sum())
    return priors / priors.sum()
