"""Finds the level of a model's outlier test that flags each share of held-out rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.actions import OUTLIER
from bayes_jax._core.arrays import AnyArray, narrow
from bayes_jax._inputs.rows import Encoded, SparseRows
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.model import Model, as_rows
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._models.operations import with_priors
from bayes_jax._rules.min_risk import min_risk
from bayes_jax._scoring.inputs import Options, observe, run

FIRST_LEVELS = -np.geomspace(1e-3, 1e7, 16)
NUM_LEVELS = 48
"""The outlier test runs at this many log-levels: first at those above, and then where the rate jumps most."""
MIN_TIED_ROWS = 4
WINDOW_ROWS = 2**13
"""A longer part is tested in windows of the rows that are still in doubt."""
LEAST_PRIOR = 1e-9
"""A class of prior 0 is calibrated under this one, so that it can get another later."""


class HeldOutPart(NamedTuple):
    """Held-out rows, and the model that has not seen them."""

    model: Model
    x: Any
    y: Any
    weights: Any
    options: Options


def with_outlier_levels(
    model: Model, parts: Sequence[HeldOutPart], weights: Float[AnyArray, " rows"], is_relative: bool = False
) -> Model:
    """Adds to a calibrated model the levels that flag each share of the rows, if they allow the test."""
    corrections = model.corrections()
    assert corrections is not None
    if not is_relative and not _tests_outliers(parts[0].model, parts[0].x, parts[0].options):
        return model
    calibration = corrections.calibration
    shares = np.exp(np.asarray(calibration.log_priors, np.float64))
    shares = np.where(shares > 2 * LEAST_PRIOR, shares, 0)
    trials = [[_Tested(with_priors(part.model, shares), part) for part in parts]]
    if len(parts) > 1:
        # With few rows, the base may find more outliers than the folds' models do, even among its own rows.
        base = with_priors(model.base, shares)
        trials.append([_Tested(base, part) for part in parts])

    def flagged(log_level: float) -> list[float]:
        # The log-level goes in a table, since a rule's level would underflow.
        rates, levels = (narrow(np.array(points), model.dtype) for points in ([-2.0, 0.0], [log_level] * 2))
        arrays = Corrections(calibration, rates, levels, is_relative).arrays()
        at_level = functools.cache(lambda base: dataclasses.replace(base, calibration=arrays))
        flags = ([part.outliers(at_level(part.base), log_level) for part in trial] for trial in trials)
        return [float(weights @ np.concatenate(parts)) for parts in flags]

    rates, levels = (narrow(part, model.dtype) for part in _outlier_table(flagged, weights))
    return model.with_corrections(Corrections(calibration, rates, levels, is_relative))


def _tests_outliers(model: Model, x: Any, options: Options) -> bool:
    _, observations, _ = observe(model, noise_by_block(model, options.noise, x), options)
    try:
        for (_, density), seen in zip(model.parts, observations, strict=True):
            density.check_scoring(missing=seen.missing, noisy=seen.noisy, outliers=True)
    except ValueError:
        return False
    return True


class _Tested:
    """A part's rows, each with the nearest levels at which it is known to pass and to be flagged."""

    def __init__(self, base: Model, part: HeldOutPart) -> None:
        self.base = base
        self.x, self.options = part.x, part.options
        rows = as_rows(base, part.x)
        is_plain = (
            part.options.noise is None and not isinstance(rows, SparseRows) and kernels.is_on_host(rows)
        )
        self.rows = (
            np.asarray(rows).reshape(-1, rows.shape[-1])
            if is_plain and math.prod(rows.shape[:-1]) > 2 * WINDOW_ROWS
            else None
        )  # type: ignore[union-attr]
        self.passes, self.fails = (np.full(math.prod(rows.shape[:-1]), end) for end in (-np.inf, np.inf))

    def outliers(self, model: Model, log_level: float) -> Bool[np.ndarray, " rows"]:
        """A higher level only flags more, so it tests only the rows that the earlier levels leave open."""
        rule = min_risk(outlier_level=0.5)
        if self.rows is None:
            return np.ravel(run(["action"], model, self.x, rule, self.options)[0]) == OUTLIER
        (places,) = np.nonzero((self.passes < log_level) & (log_level < self.fails))
        # Windows of one length share a program. The last is filled up with repeats.
        for start in range(0, len(places), WINDOW_ROWS):
            window = np.resize(places[start : start + WINDOW_ROWS], WINDOW_ROWS)
            rows = Encoded(self.rows.take(window, axis=0))
            is_outlier = np.asarray(run(["action"], model, rows, rule, self.options)[0]) == OUTLIER
            self.fails[window[is_outlier]] = self.passes[window[~is_outlier]] = log_level
        return self.fails <= log_level


def _outlier_table(
    flagged: Callable[[float], list[float]], weights: Float[AnyArray, "..."]
) -> tuple[np.ndarray, np.ndarray]:
    """The rising logarithms of the rate of outliers on new rows, and of the level that gives each.

    `flagged` gives the weight of the outliers at a log-level in each trial, and the largest counts.
    """
    # A threshold lies between two held-out rows, so it takes in half a row more than it flags.
    row = float(np.average(weights, weights=weights))
    # Middle levels come first, since each then settles many rows for the later ones.
    order = sorted(range(len(FIRST_LEVELS)), key=lambda k: -((k + 1) & -(k + 1)))
    found = {level: flagged(level) for level in FIRST_LEVELS[order].tolist()}
    while True:
        levels = np.array(sorted(found))
        by_trial = np.maximum.accumulate([found[level] for level in levels])
        counts = by_trial.max(axis=1)
        rates = np.log((counts + row / 2) / (weights.sum() + row))
        if len(found) == NUM_LEVELS:
            break
        # A jump of one row cannot be split, and one between equal rows cannot be narrowed for ever.
        widths = np.diff(-np.log(-levels))
        gains = np.diff(rates) * np.where(np.diff(counts) > row, 1, np.minimum(widths, 1)) * (widths > 1e-5)
        place = np.argmax(gains if gains.any() else widths)
        middle = -float(np.sqrt(levels[place] * levels[place + 1]))
        found[middle] = flagged(middle)
    rates, levels = _with_steps(rates, levels, np.diff(by_trial, axis=0) / row)
    # Of the levels that flag the fewest rows, only the highest says where the rows end.
    return rates, np.maximum(levels, levels[rates == rates[0]].max())


def _with_steps(
    rates: Float[np.ndarray, " points"],
    levels: Float[np.ndarray, " points"],
    jumps: Float[np.ndarray, "gaps trials"],
) -> tuple[np.ndarray, np.ndarray]:
    """Equal rows are flagged all at once, so a rate that has no room for them all must leave them out.

    They show as a jump of many rows that is very narrow, or beside levels between which nothing changes.
    Each point comes twice, and at such a jump the first copy keeps the level before it.
    """
    is_flat = np.pad(jumps == 0, ((1, 1), (0, 0)))
    is_narrow = (levels[1:] / levels[:-1] > 0.999)[:, None]
    is_tie = ((jumps > MIN_TIED_ROWS) & (is_flat[:-2] | is_flat[2:] | is_narrow)).any(axis=1)
    doubled = levels.repeat(2)
    doubled[2::2] = np.where(is_tie, levels[:-1], levels[1:])
    return rates.repeat(2), doubled
