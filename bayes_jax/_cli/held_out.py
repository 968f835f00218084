"""Cross-validation of a table, for `fit --auto`, `fit --calibrate` and `report --cross-validate`."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._cli.fit_settings import FitSettings
from bayes_jax._cli.rule_options import read_priors
from bayes_jax._core.arrays import AnyArray
from bayes_jax._inputs.names import Names
from bayes_jax._models.model import Model
from bayes_jax._models.operations import with_priors
from bayes_jax._models.priors import checked_priors
from bayes_jax._noise.additive import gaussian_noise
from bayes_jax._rules.base import Rule
from bayes_jax._sources.sampling import MAX_CELLS, RowSample
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._tables.training_table import LabeledBatch
from bayes_jax._validation.calibrate import calibrate_on_parts, held_out_parts
from bayes_jax._validation.candidates import CATEGORY_SMOOTHINGS, default_candidates
from bayes_jax._validation.cross_validation import CrossValidation, HeldOut, validate
from bayes_jax._validation.folds import Fit, Folds, groups_of_copies, stratified_folds
from bayes_jax._validation.selection import Selection, candidate_fit, held_out_rows, select, weighted_fit

MAX_ROWS = 2**17
MAX_SCORES = 2**26
"""The sample has fewer rows if their scores for all classes would be more."""
LEAST_CLASS_ROWS = 5


class HeldOutTable:
    """A table's labeled rows in memory, or a sample of a long one."""

    def __init__(
        self,
        batches: Iterable[LabeledBatch],
        labels: Names,
        names: Names,
        sizes: tuple[int, ...],
        settings: FitSettings,
    ) -> None:
        """`sizes` has the number of values of each categorical column."""
        if LEAST_CLASS_ROWS * len(labels) ** 2 > 4 * MAX_SCORES:
            most = int((4 * MAX_SCORES / LEAST_CLASS_ROWS) ** 0.5)
            raise ValueError(f"Cross-validation takes up to {most:,} classes; there are {len(labels):,}.")
        limit = min(MAX_ROWS, MAX_CELLS // len(names), MAX_SCORES // len(labels))
        sample = RowSample(limit, settings.seed, LEAST_CLASS_ROWS)
        counts = np.zeros(len(labels))
        for x, bars, groups, classes in batches:
            sample.add(np.c_[x, bars, groups], classes)
            counts += np.bincount(classes, minlength=len(labels))
        if not counts.all():
            raise ValueError(f"The table has no row of class {labels[int(counts.argmin())]!r} to fit.")
        rows, classes = sample.result()
        x, bars, groups = np.split(rows, [len(names), rows.shape[1] - (settings.groups is not None)], axis=1)
        self.groups = (
            np.unique(groups[:, 0], return_inverse=True, equal_nan=False)[1]
            if groups.size
            else groups_of_copies(x, classes, np.ones(len(x)))
        )
        noise = gaussian_noise(bars[:, settings.blocks["gaussian"]]) if bars.size else None
        x, missing = np.ascontiguousarray(x), bool(np.isnan(x).any())
        self.data = TrainingSet(x, classes, None, labels, names, (len(x),), missing=missing, noise=noise)
        self.names = names
        self.sizes = sizes
        self.total = sample.seen
        self.settings = settings
        given = read_priors(settings.priors, labels)
        shares = None if len(x) == self.total else counts / counts.sum()
        self.priors: Any = shares if given is None else checked_priors(given, labels)
        """The priors are None if each fit can take its own rows' shares."""

    def describe(self) -> str:
        rows = len(self.data.x)
        sample = f"a sample of {rows:,} rows" if rows < self.total else f"all {rows:,} rows"
        groups = "" if self.groups is None else f" in {self.groups.max() + 1:,} groups"
        copies = " of copies" * (bool(groups) and self.settings.groups is None)
        return f"{self.settings.folds} folds of {sample}{groups}{copies}"

    def choose(
        self,
        settings: FitSettings,
        rule: Rule | None,
        fit_all: Callable[[FitSettings], Model],
        weights: Any = None,
        *,
        outliers: bool = True,
    ) -> tuple[Selection, FitSettings]:
        """What `fit_best` gives, and the changes to `settings` that give its base."""
        choices, fits = {}, {}
        for name, choice, padded_size in self._candidates(settings, weights):
            choices[name] = choice
            fitter = choice.fitter(self.names, self.sizes, padded_size)
            fits[name] = candidate_fit(fitter, self.data._replace(weights=weights), self.priors)
        folds, held_out = self._folds(weights), self._held_out(rule)
        found = select(fits, lambda name: fit_all(choices[name]), folds, held_out, outliers=outliers)
        return found, dataclasses.replace(
            choices[found.member_names[0]], before_auto=dataclasses.asdict(settings)
        )

    def _candidates(self, settings: FitSettings, weights: Any) -> Iterator[tuple[str, FitSettings, int]]:
        """The candidates are models of the measurements; or if there are none, amounts of smoothing."""
        measured = settings.blocks.get("gaussian", ())
        for smoothing in () if measured else (factor * settings.smoothing for factor in CATEGORY_SMOOTHINGS):
            yield f"--smoothing {smoothing:g}", dataclasses.replace(settings, smoothing=smoothing), 0
        coded = 0 if "tree" in settings.blocks else len(self.sizes)
        for candidate in default_candidates(
            self.data._replace(weights=weights), measured, coded, settings.key
        ):
            yield *settings.with_candidate(candidate), candidate.options.get("padded_size", 0)

    def calibrate(
        self, model: Model, settings: FitSettings, weights: Any = None, *, outliers: bool = True
    ) -> Model:
        """Calibrates `model` by how fits with these settings score the rows that they have not seen."""
        parts = held_out_parts(self._fit(settings), self._folds(weights), self._held_out(None))
        if not parts:
            raise ValueError("No row can be held out to calibrate on. Add rows, or fit without --calibrate.")
        return calibrate_on_parts(model, parts, outliers=outliers)

    def cross_validate(self, rule: Rule, priors: Any) -> CrossValidation:
        """Each fold repeats the whole fit, with any choice and calibration. `priors` replace the fit's."""
        folds = dataclasses.replace(self._folds(None), priors=None)
        before_auto = self.settings.before_auto

        def refit(weights: Float[AnyArray, " rows"]) -> Model:
            settings, outliers = self.settings, rule.outlier_level is not None
            if before_auto is not None:
                found, _ = self.choose(
                    FitSettings(**before_auto),
                    rule,
                    lambda choice: self._fit(choice)(weights),
                    weights,
                    outliers=outliers,
                )
                model = found.model
            else:
                model = self._fit(settings)(weights)
                model = (
                    self.calibrate(model, settings, weights, outliers=outliers)
                    if settings.calibrate
                    else model
                )
            return model if priors is None else with_priors(model, priors)

        return validate(refit, folds, self._held_out(rule))

    def _folds(self, weights: Any) -> Folds:
        classes = np.asarray(self.data.classes)
        settings = self.settings
        weights = np.ones(len(classes)) if weights is None else weights
        folds = stratified_folds(
            classes, self.data.labels, weights, self.groups, settings.folds, settings.key
        )
        return dataclasses.replace(folds, priors=self.priors)

    def _held_out(self, rule: Rule | None) -> HeldOut:
        return held_out_rows(self.data, len(set(self.settings.families)), rule, self.settings.key)

    def _fit(self, settings: FitSettings) -> Fit:
        return weighted_fit(settings.fitter(self.names, self.sizes), self.data, self.priors)
