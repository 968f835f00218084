"""Turns candidates' held-out scores into a calibrated stack, and tests it on rows that did not weigh it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from bayes_jax._core.actions import OUTLIER
from bayes_jax._kernels import Calibration
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.density import MAX_DEVIATIONS
from bayes_jax._models.model import Model
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._models.stack import Stack, unmovable_columns
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._scoring.outside_scores import apply_rule
from bayes_jax._validation.calibration import calibration_of
from bayes_jax._validation.cross_validation import CrossValidation, HeldOut, HeldOutScores, summarized
from bayes_jax._validation.folds import Folds
from bayes_jax._validation.outlier_levels import LEAST_PRIOR
from bayes_jax._validation.scores import ScoredRows, below_best
from bayes_jax._validation.stacking import Weighing, capped_gaps, thinned, weigh

STRAIGHT = 1.0, 1e9, np.inf
"""The curve that bends no gap. A stack's own calibration only adds its biases."""


class Blend(NamedTuple):
    """All that makes a stack of its members, once they are fitted."""

    weighing: Weighing
    calibrations: list[Calibration]
    """One for each member."""

    def model(self, members: Sequence[Model]) -> Model:
        base, first = members[0], self.calibrations[0]
        if len(members) > 1:
            weights = self.weighing.weights
            base = base.with_density(
                Stack.of([member.density for member in members], weights, self.calibrations)
            )
            biases = self.weighing.biases - weights @ np.array([one.biases for one in self.calibrations])
            first = Calibration(np.array(STRAIGHT), biases, first.log_priors)  # type: ignore[arg-type]
        arrays = {
            name: np.asarray(array, base.dtype)
            for name, array in Corrections(first, None, None).arrays().items()
        }
        return base.with_corrections(Corrections.from_arrays(arrays))


def can_join(models: Sequence[Model], held_out: HeldOut) -> list[bool]:
    """Which models can be in a stack with the first. They must read the same rows and noise."""
    far = {
        columns[place]
        for model in models
        for columns, part in model.parts
        for place in np.flatnonzero(part.far_corner(MAX_DEVIATIONS))
    }

    def fits_in(model: Model) -> bool:
        fields = "labels", "feature_names", "categories", "num_features", "dtype"
        if model.calibration is not None or far.intersection(unmovable_columns(model.density)):
            return False
        pair = Stack((models[0].density, model.density), {})
        try:
            (noise,) = noise_by_block(model.with_density(pair), held_out.options.noise, held_out.x)
            takes_noise = noise is None or pair.has_closed_form(noise)
        except ValueError:
            return False
        return takes_noise and all(getattr(model, name) == getattr(models[0], name) for name in fields)

    first_fits = fits_in(models[0])
    return [True] + [first_fits and fits_in(model) for model in models[1:]]


def blend(
    candidates: Sequence[HeldOutScores], folds: Folds, held_out: HeldOut, max_members: int
) -> tuple[Blend, CrossValidation]:
    """Each fold is scored by the members and the weights that the other folds choose."""
    first = candidates[0]
    labels, classes = first.model.labels, first.classes
    is_kept = np.any([candidate.is_kept for candidate in candidates], axis=0)
    # It is calibrated under the rows' own shares, so that it holds under any later priors.
    amounts = np.where(is_kept, 0, folds.weights)
    # A class that no held-out row has keeps the share that the model gives it.
    totals, priors = np.bincount(classes, amounts, len(labels)), np.asarray(first.model.priors, np.float64)
    shares = np.where(totals > 0, totals / totals.sum() * max(priors[totals > 0].sum(), 0.5), priors)
    log_priors = np.log(np.maximum(shares / shares.sum(), LEAST_PRIOR))
    rows, amounts = thinned(classes, amounts, len(labels))

    def logits(index: int, chosen: np.ndarray) -> Float[np.ndarray, "rows classes"]:
        return candidates[index].log_likelihood[chosen] + log_priors

    calibrations = []
    gaps = np.empty((len(candidates), len(labels), len(rows)))
    for index in range(len(candidates)):
        logs = np.asarray(below_best(logits(index, rows)))
        found = calibration_of(ScoredRows(logs, classes[rows], amounts, labels, first.model.dtype))
        calibrations.append(Calibration(np.asarray(found.curve), np.asarray(found.biases), log_priors))  # type: ignore[arg-type]
        gaps[index] = capped_gaps(logs, np.asarray(found.curve)).T
    places = np.asarray(folds.places)
    logs = np.empty(first.log_posterior.shape, first.model.dtype)
    for fold in range(folds.count):
        others = places[rows] != fold
        others |= not others.any()
        weighing = weigh(gaps[..., others], classes[rows][others], amounts[others], max_members)
        chosen = np.flatnonzero(places == fold)
        with np.errstate(divide="ignore", invalid="ignore"):
            total = weighing.biases + np.log(priors) - log_priors
            for index, weight in zip(weighing.members, weighing.weights, strict=True):
                total = total - weight * capped_gaps(
                    logits(index, chosen), np.asarray(calibrations[index].curve)
                )
            logs[chosen] = special.log_softmax(total, axis=1)
    weighing = weigh(gaps, classes[rows], amounts, max_members)
    tested = first._replace(log_posterior=logs, actions=_actions(logs, first, held_out), is_kept=is_kept)
    return Blend(weighing, [calibrations[index] for index in weighing.members]), summarized(
        tested, folds, held_out.rule
    )


def _actions(logs: Float[np.ndarray, "rows classes"], first: HeldOutScores, held_out: HeldOut) -> np.ndarray:
    """The outliers are those of the first candidate."""
    given: Any = held_out.rule or MinRisk()
    rule = dataclasses.replace(given, outlier_level=None)
    actions = apply_rule(rule, logs, key=held_out.options.key, labels=first.model.labels)
    return np.where(first.actions == OUTLIER, first.actions, actions)
