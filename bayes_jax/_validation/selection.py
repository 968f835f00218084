"""Chooses among models by their held-out cost."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace
from bayes_jax._core.checks import require
from bayes_jax._evaluation.performance import aligned
from bayes_jax._families.blocks.fitter import gaussian_block_noise, joint_fitter, split_columns
from bayes_jax._families.discrete.categorical import CategoricalFitter
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import describe_column
from bayes_jax._inputs.rows import Encoded, SparseRows, has_nan, read_features
from bayes_jax._models.model import Model
from bayes_jax._models.priors import checked_priors
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._scoring.inputs import Options
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import TrainingSet, labeled
from bayes_jax._validation.candidates import CATEGORY_SMOOTHINGS, candidate_name, default_candidates
from bayes_jax._validation.cross_validation import CrossValidation, HeldOut, StandardErrors, validate
from bayes_jax._validation.folds import Fit, Folds, read_folds

NUM_SAMPLES = 1024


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
    name: str
    table: Trials
    validation: CrossValidation

    def __repr__(self) -> str:
        return repr(self.table)


def fit_best(
    x: ArrayInput,
    y: ArrayInput,
    key: PRNGKeyArray,
    *,
    rule: Rule | None = None,
    candidates: Mapping[str, Callable[..., Model]] | None = None,
    num_folds: int = 5,
    weights: ArrayInput | None = None,
    groups: ArrayInput | None = None,
    missing: bool = False,
    noise: Any = None,
    categorical: Sequence[Any] | ArrayInput | None = None,
    priors: NamedInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Selection:
    """Cross-validates candidates on the same folds, and fits the cheapest to all rows. It cannot be traced.

    Equal costs are decided by the log loss. Print the result to compare the candidates.

    Args:
        candidates: `{name: fit}`, each as in `cross_validate`. By default they are those that suit the
            table's size, among covariance types, shrinkage, pooling, ranks, bins, counts and mixtures.
            Categorical columns form a block of their own, as in `fit_independent`.
        missing: for the held-out rows, and for the default candidates' fits. So is `noise`.
        categorical: for the default candidates, as in `fit_independent`. So are `priors` and `labels`.
            With `priors`, the held-out means give each class that share.

    The other arguments are those of `cross_validate`.

    Returns:
        A record.

        - `.model`, its `.name`, and its `.validation` as from `cross_validate`. The least of many costs is
          a little too low, by up to about a standard error.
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
    folds = read_folds(x, y, weights, groups, num_folds, key)
    if candidates is None:
        features = read_features(x, weights, with_text=True)
        data = labeled(features, y, weights, None, labels)
        data = data._replace(missing=missing, noise=gaussian_block_noise(noise))
        if rule is not None:
            checked_rule(rule, data.labels)
        if priors is not None:
            given = np.asarray(checked_priors(priors, data.labels))
            folds = dataclasses.replace(folds, priors=given[list(map(data.labels.index, folds.labels))])
        measured, coded = split_columns(data.schema, categorical)
        _check_gaps(data, measured, folds.weights)
        fits = _default_fits(data, measured, coded, priors, key)
        held_out = held_out_rows(data, bool(measured) + bool(coded), rule, key)
    elif not (categorical is None and priors is None and labels is None):
        raise ValueError("categorical, priors and labels are for the default candidates. Give them to yours.")
    elif not isinstance(candidates, Mapping) or not candidates or not all(map(callable, candidates.values())):
        raise ValueError("candidates must be a dict that gives each name a function, fit(x, y, weights=).")
    else:
        fits = {name: functools.partial(_fit_rows, fit, x, y) for name, fit in candidates.items()}
        held_out = HeldOut(x, rule, Options(None, missing, noise, key, NUM_SAMPLES, None))
    table, validation = compare(fits, folds, held_out)
    return Selection(fits[table[0].name](folds.weights), table[0].name, table, validation)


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
    if not measured:
        if data.noise is not None:
            raise ValueError("noise is for Gaussian columns, and there is none.")
        blocks = {
            f"categorical, smoothing={smoothing}": [(coded, CategoricalFitter(smoothing, sizes))]
            for smoothing in CATEGORY_SMOOTHINGS
        }
    else:
        blocks = {
            candidate_name(fitter): [(measured, fitter), (coded, CategoricalFitter(1.0, sizes))]  # type: ignore[list-item]
            for fitter in default_candidates(data.select(measured) if coded else data, key)
        }
    fitters = {name: joint_fitter(parts, data.feature_names) for name, parts in blocks.items()}
    return {name: weighted_fit(fitter, data, priors) for name, fitter in fitters.items()}


def weighted_fit(fitter: Fitter, data: TrainingSet, priors: NamedInput | None) -> Fit:
    return lambda weights: run_fitter(fitter, InMemory(data._replace(weights=weights))).model(priors)


def held_out_rows(data: TrainingSet, num_blocks: int, rule: Rule | None, key: PRNGKeyArray) -> HeldOut:
    """For the models of `joint_fitter`, whose first block has any noise."""
    x = data.x if isinstance(data.x, SparseRows) else Encoded(data.x)
    noise = None if data.noise is None else [data.noise, *[None] * (num_blocks - 1)]
    return HeldOut(x, rule, Options(None, data.missing, noise, key, NUM_SAMPLES, None))


def compare(fits: Mapping[str, Fit], folds: Folds, held_out: HeldOut) -> tuple[Trials, CrossValidation]:
    """Also returns the cheapest candidate's held-out scores. It raises if every candidate does."""
    trials: list[Trial] = []
    best, first_error = None, None
    for name, fit in fits.items():
        try:
            found = validate(fit, folds, held_out)
        except ValueError as error:
            first_error = first_error or error
            trials.append(Trial(name, np.nan, np.nan, StandardErrors(*np.full(2, np.nan)), str(error)))
            continue
        trials.append(Trial(name, float(found.expected_cost), float(found.log_loss), found.stderr))
        if min(trials, key=_rank) is trials[-1]:
            best = found
    if best is None:
        raise ValueError(f"No candidate could be fitted. The first said: {first_error}") from first_error
    return Trials(sorted(trials, key=_rank)), best


def _rank(trial: Trial) -> tuple[float, ...]:
    return (1,) if trial.failure is not None else (0, trial.expected_cost, trial.log_loss)
