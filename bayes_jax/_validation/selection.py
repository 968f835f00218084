"""Compares models by their held-out cost, and stacks those that earn a place."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._core.checks import as_count, require
from bayes_jax._evaluation.performance import aligned
from bayes_jax._families.blocks.fitter import gaussian_block_noise, joint_fitter, split_columns
from bayes_jax._families.discrete.categorical import CategoricalFitter
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import describe_column
from bayes_jax._inputs.rows import Encoded, SparseRows, has_nan, read_features
from bayes_jax._models.model import Model, as_rows
from bayes_jax._models.priors import checked_priors
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._scoring.inputs import Options
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import TrainingSet, labeled
from bayes_jax._validation.calibrate import held_out_parts
from bayes_jax._validation.candidates import CATEGORY_SMOOTHINGS, candidate_name, default_candidates
from bayes_jax._validation.cross_validation import (
    CrossValidation,
    HeldOut,
    HeldOutScores,
    StandardErrors,
    held_out_scores,
    summarized,
)
from bayes_jax._validation.folds import Fit, Folds, read_folds
from bayes_jax._validation.outlier_levels import with_outlier_levels
from bayes_jax._validation.stacks import blend, can_join

NUM_SAMPLES = 1024
NUM_FOLDS, MAX_MEMBERS = 5, 6
MAX_KEPT_SCORES = 2**27
"""Only the cheapest candidates whose held-out scores come to so many can join a stack."""


class Trial(NamedTuple):
    """One candidate's held-out means, which are NaN if it could not be fitted."""

    name: str
    expected_cost: float
    log_loss: float
    stderr: StandardErrors
    failure: str | None = None


class Trials(tuple[Trial, ...]):
    """The trials, from the cheapest on."""

    def __repr__(self) -> str:
        lines: list[list[Any]] = [["model", "expected_cost", "stderr", "log_loss", "stderr"]]
        for name, cost, log_loss, stderr, failure in self:
            if failure is None:
                numbers = f"{cost:#.4g}", f"{stderr.expected_cost:#.2g}", f"{log_loss:#.4g}"
                lines.append([name, *numbers, f"{stderr.log_loss:#.2g}"])
        return "\n".join(
            [aligned(lines), *(f"{trial.name} failed: {trial.failure}" for trial in self if trial.failure)]
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """What `fit_best` returns."""

    model: Model
    single: Model
    name: str
    member_names: tuple[str, ...]
    table: Trials
    validation: CrossValidation

    def __repr__(self) -> str:
        members = zip(self.member_names, np.asarray(self.model.weights), strict=True)
        lines = [["member", "weight"], *([name, f"{weight:.2f}"] for name, weight in members)]
        return f"{self.table!r}\n\n{aligned(lines)}\n\n{self.validation!r}"


@fits_collections(in_tasks=False)
def fit_best(
    x: ArrayInput,
    y: ArrayInput,
    key: PRNGKeyArray,
    *,
    rule: Rule | None = None,
    candidates: Mapping[str, Callable[..., Model]] | None = None,
    max_members: int = MAX_MEMBERS,
    num_folds: int = NUM_FOLDS,
    weights: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    missing: bool = False,
    noise: Any = None,
    categorical: Sequence[Any] | ArrayInput | None = None,
    priors: NamedInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Selection:
    """Cross-validates candidates on the same folds, and stacks them, calibrated. It cannot be traced.

    The stack adds its members' calibrated log-posteriors, with the weights that give the least held-out log
    loss. A candidate that does not earn its place is left out. Print the result to compare them.

    Args:
        candidates: `{name: fit}`, each as in `cross_validate`. By default they are those that suit the
            table's size, among Gaussians of many kinds, mixtures, bins, trees and counts.
            Outside a tree, categorical columns form a block of their own, as in `fit_independent`.
        max_members: scoring takes about as long as all the members do. With 1, and for sparse rows, the model
            is the cheapest candidate, calibrated.
        missing: for the held-out rows, and for the default candidates' fits. So is `noise`.
        categorical: for the default candidates, as in `fit_independent`. So are `priors` and `labels`.
            With `priors`, the held-out means give each class that share.

    The other arguments are those of `cross_validate`.

    Returns:
        A record.

        - `.model`: it has `.members`, their `.weights`, and `.base`, the cheapest of them without its
          calibration. Densities, outliers, samples and bounds are those of the base.
        - `.member_names`, and the model's `.validation` as from `cross_validate`. There each fold is scored
          by the members and weights that the other folds choose.
        - `.single` and its `.name`: the cheapest candidate, uncalibrated. Equal costs are decided by the log
          loss. It is the base, unless the stack does better without it.
        - `.table`: for each candidate, from the cheapest on, `.name`, `.expected_cost`, `.log_loss`,
          `.stderr`, and `.failure`, which is the message of a fit that refused the rows, or None.

    >>> import functools
    >>> y = np.arange(500) % 2
    >>> x = np.random.default_rng(0).normal(0, 1 + 4 * y)[:, None]
    >>> fits = {kind: functools.partial(bj.fit_gaussian, covariance_type=kind) for kind in ("tied", "full")}
    >>> bj.fit_best(x, y, jax.random.key(1), candidates=fits).name
    'full'
    """
    if not is_concrete(x, y, key, weights, noise, rule, jnp.zeros(())):
        raise ValueError("fit_best cannot be traced. Under jit, use cross_validate.")
    max_members = as_count(max_members, "max_members")
    folds = read_folds(x, y, weights, groups, num_folds, key)
    if candidates is None:
        features = read_features(x, weights, with_text=True)
        data = labeled(features, y, weights, None, labels)
        data = data._replace(missing=missing, noise=gaussian_block_noise(noise))
        return select_default(data, folds, key, rule, categorical, priors, max_members)
    if not (categorical is None and priors is None and labels is None):
        raise ValueError("categorical, priors and labels are for the default candidates. Give them to yours.")
    if not isinstance(candidates, Mapping) or not candidates or not all(map(callable, candidates.values())):
        raise ValueError("candidates must be a dict that gives each name a function, fit(x, y, weights=).")
    fits = {name: functools.partial(_fit_rows, fit, x, y) for name, fit in candidates.items()}
    held_out = HeldOut(x, rule, Options(None, missing, noise, key, NUM_SAMPLES, None))
    return select(fits, lambda name: fits[name](folds.weights), folds, held_out, max_members)


def select_default(
    data: TrainingSet,
    folds: Folds,
    key: PRNGKeyArray,
    rule: Rule | None,
    categorical: Any,
    priors: NamedInput | None,
    max_members: int = MAX_MEMBERS,
) -> Selection:
    if rule is not None:
        checked_rule(rule, data.labels)
    if priors is not None:
        given = np.asarray(checked_priors(priors, data.labels))
        folds = dataclasses.replace(folds, priors=given[list(map(data.labels.index, folds.labels))])
    measured, coded = split_columns(data.schema, categorical)
    _check_gaps(data, measured, folds.weights)
    is_read = folds.weights > 0
    if folds.is_alone[is_read].all() and is_read.sum() == len(set(folds.classes[is_read])):
        return _nearest_mean(data, measured, coded, priors, folds)
    fits = _default_fits(data, measured, coded, priors, key)
    held_out = held_out_rows(data, bool(measured) + bool(coded), rule, key)
    return select(fits, lambda name: fits[name](folds.weights), folds, held_out, max_members)


def _nearest_mean(
    data: TrainingSet,
    measured: tuple[int, ...],
    coded: tuple[int, ...],
    priors: NamedInput | None,
    folds: Folds,
) -> Selection:
    """One row a class shows no spread, so that between the classes stands in for it."""
    warnings.warn(
        "Each class has one row, so nothing can be compared or calibrated. The model takes the nearest "
        "row, in each column's standard deviations. Add a second row to some classes for more.",
        stacklevel=5,
    )
    gaussian = GaussianFitter("tied_diag", ddof=0, variance_floor=1.0)
    fitter = joint_fitter([(measured, gaussian), (coded, CategoricalFitter())], data.feature_names)
    model = weighted_fit(fitter, data._replace(noise=None), priors)(folds.weights)
    unknown, rows = np.float64(np.nan), np.ones(len(folds.classes), np.int32)
    errors = StandardErrors(unknown, unknown)  # type: ignore[arg-type]
    logs = np.full((len(rows), model.num_classes), np.nan, model.dtype)
    validation = CrossValidation(logs, INVALID * rows, -rows, unknown, unknown, errors, model.labels)  # type: ignore[arg-type]
    name = "nearest row"
    return Selection(model, model, name, (name,), Trials([Trial(name, np.nan, np.nan, errors)]), validation)


def _check_gaps(data: TrainingSet, measured: tuple[int, ...], weights: Float[np.ndarray, " rows"]) -> None:
    if data.missing or not has_nan(data.x) or isinstance(data.x, SparseRows):
        return
    gaps = namespace(data.x).isnan(data.x)[:, np.array(measured, int)] & (weights > 0)[:, None]
    require(
        ~gaps,
        lambda row, place: (
            f"x is nan in row {row}, {describe_column(measured[place], data.feature_names)}. "
            "For gaps, pass missing=True; otherwise drop that row."
        ),
    )


def _fit_rows(fit: Callable[..., Model], x: Any, y: Any, weights: Float[AnyArray, " rows"]) -> Model:
    return fit(x, y, weights=weights)


def _default_fits(
    data: TrainingSet,
    measured: tuple[int, ...],
    coded: tuple[int, ...],
    priors: NamedInput | None,
    key: PRNGKeyArray,
) -> dict[str, Fit]:
    # Each fold has room for the categories of all rows, so that it can score those that it lacks.
    sizes = CategoricalFitter().statistics(data.select(coded)).sizes if coded else ()
    if not measured and data.noise is not None:
        raise ValueError("noise is for Gaussian columns, and there is none.")
    blocks: dict[str, Any] = {
        f"categorical, smoothing={smoothing}": [(coded, CategoricalFitter(smoothing, sizes))]
        for smoothing in (() if measured else CATEGORY_SMOOTHINGS)
    }
    for fitter in default_candidates(data, measured, len(coded), key):
        blocks[candidate_name(fitter)] = [(measured, fitter), (coded, CategoricalFitter(1.0, sizes))]
    fitters = {name: joint_fitter(parts, data.feature_names) for name, parts in blocks.items()}
    return {name: candidate_fit(fitter, data, priors) for name, fitter in fitters.items()}


def weighted_fit(fitter: Fitter, data: TrainingSet, priors: NamedInput | None) -> Fit:
    return lambda weights: run_fitter(fitter, InMemory(data._replace(weights=weights))).model(priors)


def candidate_fit(fitter: Fitter, data: TrainingSet, priors: NamedInput | None) -> Fit:
    """Its folds share their bins. These are placed on first use, where a refusal only fails the candidate."""
    settled = functools.cache(lambda: weighted_fit(fitter.settled(InMemory(data)), data, priors))
    return lambda weights: settled()(weights)


def held_out_rows(data: TrainingSet, num_blocks: int, rule: Rule | None, key: PRNGKeyArray) -> HeldOut:
    """For the models of `joint_fitter`, whose first block has any noise."""
    x = data.x if isinstance(data.x, SparseRows) else Encoded(data.x)
    noise = None if data.noise is None else [data.noise, *[None] * (num_blocks - 1)]
    return HeldOut(x, rule, Options(None, data.missing, noise, key, NUM_SAMPLES, None))


def select(
    fits: Mapping[str, Fit],
    fit_all: Callable[[str], Model],
    folds: Folds,
    held_out: HeldOut,
    max_members: int = MAX_MEMBERS,
    *,
    outliers: bool = True,
) -> Selection:
    """`fit_all` fits the named candidate to all rows, of which the `folds` may hold only a sample."""
    table, scores = _compare(fits, folds, held_out)
    name = table[0].name
    single = fit_all(name)
    if single.calibration is not None or not (held_out.rule is None or held_out.rule.reads_priors):
        # A rule that was solved on the densities takes no calibrated model.
        return Selection(single, single, name, (name,), table, summarized(scores[name], folds, held_out.rule))
    names = [name]
    if max_members > 1 and not isinstance(as_rows(scores[name].model, held_out.x), SparseRows):
        joining = can_join([found.model for found in scores.values()], held_out)
        names = list(itertools.compress(scores, joining))
    found, validation = blend([scores[name] for name in names], folds, held_out, max_members)
    members = tuple(names[index] for index in found.weighing.members)
    model = found.model([single if member == name else fit_all(member) for member in members])
    if outliers:
        parts = held_out_parts(fits[members[0]], folds, held_out)
        model = with_outlier_levels(model, parts, np.concatenate([part.weights for part in parts]))
    return Selection(model, single, name, members, table, validation)


def _compare(
    fits: Mapping[str, Fit], folds: Folds, held_out: HeldOut
) -> tuple[Trials, dict[str, HeldOutScores]]:
    """Also gives the held-out scores, from the cheapest on. It raises if every candidate does."""
    trials: list[Trial] = []
    kept: dict[str, HeldOutScores] = {}
    first_error = None
    for name, fit in fits.items():
        try:
            scores = held_out_scores(fit, folds, held_out, likelihoods=True)
            found = summarized(scores, folds, held_out.rule)
        except ValueError as error:
            first_error = first_error or error
            trials.append(Trial(name, np.nan, np.nan, StandardErrors(*np.full(2, np.nan)), str(error)))
            continue
        trials.append(Trial(name, float(found.expected_cost), float(found.log_loss), found.stderr))
        kept[name] = scores
        cheapest = [trial.name for trial in sorted(trials, key=_rank) if trial.name in kept]
        kept = {name: kept[name] for name in cheapest[: max(1, MAX_KEPT_SCORES // scores.log_posterior.size)]}
    if not kept:
        raise ValueError(f"No candidate could be fitted. The first said: {first_error}") from first_error
    return Trials(sorted(trials, key=_rank)), kept


def _rank(trial: Trial) -> tuple[float, ...]:
    return (1,) if trial.failure is not None else (0, trial.expected_cost, trial.log_loss)
