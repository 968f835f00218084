"""Draws the true features behind gaps and noise, and averages any classifier over them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped
from scipy import special

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import (
    AnyArray,
    Keys,
    cast_floats,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    with_rank,
)
from bayes_jax._core.checks import as_count
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._inputs import frames
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._kernels import is_visible
from bayes_jax._models.model import Model, as_rows, check_model
from bayes_jax._models.noisy_classes import check_all_measured, noise_by_block, without_stack
from bayes_jax._models.tiny_values import lowered
from bayes_jax._noise.base import NoiseInput
from bayes_jax._scoring.centering import centered
from bayes_jax._scoring.driver import RowPriors, Settings, over_rows
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI, Options, run_checked
from bayes_jax._scoring.keys import as_row_keys


@row_by_row("sample", "feature")
def sample_features(
    model: Model,
    x: ArrayInput,
    key: Keys,
    num_samples: int,
    *,
    noise: NoiseInput = None,
    priors: NamedInput | None = None,
    memory_budget: int | None = None,
) -> Float[AnyArray, "... samples features"]:
    """Draws of each true row, given what was seen of it. NaN is always a gap.

    Each draw takes a class by its posterior, and then the features. A stack's base draws the features.

    Args:
        model: any but Student-t, multinomial and custom classes.
        noise: any that the model takes in closed form.

    The other arguments are those of `decide`.

    Returns:
        `(..., num_samples, d)`, with codes for categories. A value that was seen exactly comes back as it is,
        and a bad row is all NaN. Host rows with more digits than JAX's floats give NumPy's float64.

    >>> model = bj.gaussian([[0.0, 0.0]], [[[1.0, 0.8], [0.8, 1.0]]])
    >>> drawn = bj.sample_features(model, [2.0, np.nan], jax.random.key(0), 20_000)
    >>> print(f"{drawn[:, 1].mean():.1f} ± {drawn[:, 1].std():.1f}")
    1.6 ± 0.6
    """
    sampler = _sampler(model, x, key, noise, priors, memory_budget)
    turns = jnp.arange(as_count(num_samples, "num_samples"), dtype=jnp.uint32)
    drawn = sampler.as_given(_draw_all(sampler.layout, sampler.budget, sampler.operands, turns))
    return drawn.transpose(*range(1, drawn.ndim - 1), 0, -1)


@row_by_row("label")
def marginal_log_posterior(
    classifier: Any,
    model: Model,
    x: ArrayInput,
    key: Keys,
    *,
    noise: NoiseInput = None,
    num_samples: int = 32,
    priors: NamedInput | None = None,
    memory_budget: int | None = None,
) -> Float[AnyArray, "... classes"]:
    """The log-posteriors of any classifier of whole rows, for rows with gaps or noise.

    It averages the classifier's probabilities over the draws of `sample_features`, one draw at a time. With a
    JAX function it can be traced, and differentiated in that function's parameters and in `x`.

    Args:
        classifier: a function from rows to log-posteriors or logits, or an estimator with `predict_proba`.
            It gets a table like `x` if that is a DataFrame, and otherwise an array `(rows, d)` in the order
            of the model's features.
        model: it only has to describe the features, so its classes need not be the classifier's.

    The other arguments are those of `sample_features`.

    Returns:
        `(..., C)`, for the classifier's classes. A bad row is all NaN.

    >>> model = bj.gaussian([[0.0, 0.0]], [[[1.0, 0.8], [0.8, 1.0]]])
    >>> is_positive = lambda rows: rows[:, 1:] * np.array([[0.0, 99.0]], np.float32)
    >>> x = np.array([[0.4, np.nan]] * 100)
    >>> logs = bj.marginal_log_posterior(is_positive, model, x, jax.random.key(0))
    >>> print(f"{np.exp(logs[:, 1]).mean():.1f}")
    0.7
    """
    count = as_count(num_samples, "num_samples")
    if not (callable(classifier) or hasattr(classifier, "predict_proba")):
        raise ValueError(
            "classifier must be a function that gives log-posteriors or logits, or have predict_proba; "
            f"got {type(classifier).__name__}."
        )
    sampler = _sampler(model, x, key, noise, priors, memory_budget)
    logs: Any
    is_traced = not is_concrete(sampler.operands, jnp.zeros(()))
    is_estimator = hasattr(classifier, "predict_proba")
    if is_traced and is_estimator:
        raise ValueError("An estimator cannot be traced. Call this outside jit, or pass a JAX function.")
    if is_estimator or (frames.is_frame(x) and not is_traced):
        logs = _average_on_host(
            functools.partial(_ask, classifier, model, x), sampler, count, noise is not None
        )
    else:
        logs = _average(classifier, sampler, count, is_traced)
    return logs.reshape(*sampler.given.shape[:-1], logs.shape[-1])


class _Operands(NamedTuple):
    model: Model
    rows: Shaped[AnyArray, "*rows features"]
    log_posterior: Float[Array, "*rows classes"]
    settings: Settings


class _Sampler(NamedTuple):
    operands: _Operands
    layout: RowLayout | None
    budget: int | None
    given: Shaped[AnyArray, "*rows features"]
    origin: Float[np.ndarray, " features"] | None
    lifted_columns: list[int]

    def draw(self, turn: Any) -> tuple[Float[AnyArray, "rows features"], Float[Array, " rows"]]:
        """One draw of each row, and a 0 that has the derivative of its choices' log-probability."""
        drawn, term = _draw(self.layout, self.budget, self.operands, turn)
        return self.as_given(drawn).reshape(-1, drawn.shape[-1]), term.reshape(-1)

    def as_given(self, drawn: Float[Array, "... features"]) -> Float[AnyArray, "... features"]:
        """Undoes the centering. Values that were seen exactly get back the digits that they lost."""
        is_rounded = isinstance(self.given, np.ndarray) and not np.can_cast(self.given.dtype, drawn.dtype)
        if not (is_rounded and is_concrete(drawn)):
            return (
                drawn
                if self.origin is None
                else drawn + with_rank(self.origin.astype(drawn.dtype), drawn.ndim)
            )
        narrow = np.asarray(drawn)
        wide = narrow.astype(np.float64) + (0 if self.origin is None else self.origin)
        wide[..., self.lifted_columns] = lowered(wide[..., self.lifted_columns])
        return np.where(narrow == np.asarray(self.operands.rows), self.given.astype(np.float64), wide)


def _sampler(
    model: Model, x: ArrayInput, key: Keys, noise: NoiseInput, priors: NamedInput | None, budget: int | None
) -> _Sampler:
    check_model(model)
    noises = noise_by_block(model, noise, x)
    for (_, density), of_block in zip(model.parts, noises, strict=True):
        if of_block is not None:
            check_all_measured(of_block, "Drawing the true features")
            if not density.has_closed_form(of_block):
                raise ValueError(
                    "Drawing the true features needs noise that has a closed form. "
                    "Pass gaussian_noise, or flip_noise."
                )
    rows = as_rows(model, x)
    given = rows[:] if isinstance(rows, SparseRows) else rows
    moved, rows, origin = centered(model, given, noises)
    options = Options(priors, True, noises, None, 0, budget)
    (logs,) = run_checked(["log_posterior"], moved, rows, MAXIMUM_A_POSTERIORI, noises, options)
    moved, noises = without_stack(moved, noises)
    settings = Settings(MAXIMUM_A_POSTERIORI, RowPriors(), noises, as_row_keys(key, "Drawing"))
    lifted = [
        columns[place]
        for columns, density in (() if origin is None else model.parts)
        for place in (density.on_lifted_rows() or ((),))[0]
    ]
    operands = _Operands(moved, rows, logs, settings)
    return _Sampler(operands, row_layout(rows, settings), budget, given, origin, lifted)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_all(layout: RowLayout | None, budget: int | None, operands: _Operands, turns: Array) -> Array:
    return lax.map(lambda turn: _draw(layout, budget, operands, turn)[0], turns)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(layout: RowLayout | None, budget: int | None, operands: _Operands, turn: Any) -> list[Array]:
    model, x, logs, settings = operands
    parameters = cast_floats(model, float_dtype(x, model.prior_roots)), turn
    return over_rows(_draw_rows, parameters, (x, logs), settings, layout, budget, is_fused=False)


def _draw_rows(
    parameters: tuple[Model, Any], rows: tuple[Array, Array], settings: Settings, index: Array
) -> list[Array]:
    (model, turn), (x, logs) = parameters, rows
    assert settings.keys is not None
    is_valid = ~jnp.isnan(logs).any(axis=1, keepdims=True)
    x, logs = nan_unless(is_valid, x.astype(model.dtype)), jnp.where(is_valid, logs, 0)
    noises = []
    for (columns, density), noise in zip(model.parts, settings.noises, strict=True):
        measured = take_columns(x, tuple(columns[j] for j in density.measured_columns)) if noise else x
        noises.append(
            noise and cast_floats(noise, x.dtype).cleaned(is_visible(measured, density.missing_code))[0]
        )

    def one_row(key: Array, x: Array, logs: Array, noises: list[Any]) -> list[Array]:
        """Each row has its own key, so its draws do not depend on its batch."""
        class_key, *keys = jax.random.split(jax.random.fold_in(key, turn), 1 + len(noises))
        chosen = jax.random.categorical(class_key, logs).astype(jnp.int32)
        drawn, chances = zip(
            *(
                density.draw_given(
                    key,
                    take_columns(x[None], columns),
                    chosen[None],
                    jax.tree.map(lambda leaf: leaf[None], noise),
                )
                for (columns, density), key, noise in zip(model.parts, keys, noises, strict=True)
            ),
            strict=True,
        )
        log_chance = sum(chances, logs[chosen][None])[0]
        return [
            join_columns(drawn, [columns for columns, _ in model.parts])[0],
            log_chance - lax.stop_gradient(log_chance),
        ]

    drawn, term = jax.vmap(one_row)(settings.keys.for_rows(index), x, logs, noises)
    return [nan_unless(is_valid, drawn), term]


def _checked_scores(scores: Any, rows: int) -> Any:
    if np.ndim(scores) != 2 or len(scores) != rows:
        raise ValueError(
            f"The classifier must give scores of shape ({rows}, classes); got {np.shape(scores)}."
        )
    check_not_probabilities(scores, "The classifier's result")
    return scores


def _average(
    classifier: Callable[..., Any], sampler: _Sampler, count: int, is_traced: bool
) -> Float[Array, "rows classes"]:
    def one_draw(turn: Any) -> Float[Array, "rows classes"]:
        rows, term = sampler.draw(turn)
        is_valid = ~jnp.isnan(jnp.asarray(rows[:, :1]))
        rows = rows if is_concrete(is_valid) and is_valid.all() else namespace(rows).where(is_valid, rows, 0)
        rows = np.asarray(rows) if isinstance(sampler.given, np.ndarray) and is_concrete(rows) else rows
        logs = jax.nn.log_softmax(jnp.asarray(_checked_scores(classifier(rows), len(rows))))
        return nan_unless(is_valid, logs + term[:, None].astype(logs.dtype))

    def add(total: Array, turn: Any) -> tuple[Array, None]:
        return log_sum_exp(jnp.stack([total, one_draw(turn)]), 0), None

    turns = np.arange(count, dtype=np.uint32)
    total = one_draw(turns[0])
    if is_traced:
        total = lax.scan(jax.checkpoint(add, prevent_cse=False), total, turns[1:])[0]
    else:
        total = functools.reduce(lambda total, turn: add(total, turn)[0], turns[1:], total)
    return jax.nn.log_softmax(total)


def _average_on_host(
    ask: Callable[..., np.ndarray], sampler: _Sampler, count: int, has_noise: bool
) -> Float[np.ndarray, "rows classes"]:
    """The classifier sees a row that is whole and exact only once, and never sees a bad row."""
    rows = np.asarray(sampler.draw(np.uint32(0))[0])
    is_valid = ~np.isnan(rows[:, 0])
    if not is_valid.any():
        raise ValueError("The model finds every row of x invalid, so there is nothing to classify.")
    first = ask(rows, is_valid)
    logs = np.full((len(rows), first.shape[1]), np.nan)
    logs[is_valid] = first
    is_unsure = is_valid & (has_noise | (rows != np.asarray(sampler.given).reshape(rows.shape)).any(axis=1))
    for turn in np.arange(1, count if is_unsure.any() else 1, dtype=np.uint32):
        logs[is_unsure] = np.logaddexp(logs[is_unsure], ask(np.asarray(sampler.draw(turn)[0]), is_unsure))
    logs[is_unsure] -= math.log(count)
    return logs


def _ask(
    classifier: Any,
    model: Model,
    x: ArrayInput,
    drawn: Float[np.ndarray, "rows features"],
    chosen: Bool[np.ndarray, " rows"],
) -> Float[np.ndarray, "chosen classes"]:
    rows = drawn[chosen]
    columns = [
        cells if values is None else np.array(values, object)[cells.astype(int)]
        for cells, values in zip(rows.T, model.categories or (None,) * model.num_features, strict=True)
    ]
    if frames.is_frame(x):
        names = model.feature_names or frames.open_frame(x).names
        rows = frames.with_columns(x, chosen, dict(zip(names, columns, strict=True)))
    elif model.categories:
        rows = np.stack(columns, axis=1)
    if hasattr(classifier, "predict_proba"):
        with np.errstate(divide="ignore"):
            return np.log(np.asarray(classifier.predict_proba(rows), np.float64))
    return special.log_softmax(_checked_scores(np.asarray(classifier(rows), np.float64), len(rows)), axis=1)
