"""Trains a fitted model to tell the classes apart, and stops when held-out rows gain no more."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.actions import INVALID
from bayes_jax._core.arrays import AnyArray, Scalar, cast_floats, is_concrete
from bayes_jax._core.checks import as_count, key_data
from bayes_jax._core.rowwise import check_row_fields, map_row_fields
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.rows import Features
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, as_rows, check_model, refuse_calibrated
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._models.operations import with_priors
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._scoring.centering import centered
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI, Options, run, run_checked
from bayes_jax._sources.training_set import TrainingSet, labeled
from bayes_jax._validation.folds import groups_of_copies, stratified_folds

MAX_STEPS, BATCH_ROWS = 4000, 256
STEPS_PER_CHECK, PATIENCE = 20, 6
"""The held-out rows are scored so often, and training stops after so many checks with no gain."""
HELD_OUT_PARTS, MAX_HELD_OUT = 6, 2**14
"""One row in so many is held out, up to this number."""
MAX_CELLS = 2**23
"""The rows go to the device in about so many cells at a time."""
TOO_FEW_ROWS = "fine_tune has too few rows to train on some and hold out others. Add rows, or pass held_out."
LEARNING_RATE = 0.001
ROOT_UNIT = 3.0
"""A step of 1 multiplies the root of a probability by e to this power."""

Steps = list[dict[str, Array]]
"""For each block, how far each leaf that trains has moved, by its path."""


class _Batch(NamedTuple):
    x: Any
    classes: Int[AnyArray, "..."]
    noises: tuple[Noise | None, ...]


@fits_collections(in_tasks=False)
def fine_tune(
    model: Model,
    x: ArrayInput,
    y: ArrayInput,
    key: PRNGKeyArray,
    *,
    generative_weight: float = 0.1,
    optimizer: Any = None,
    max_steps: int | None = None,
    held_out: tuple[ArrayInput, ArrayInput] | None = None,
    weights: ArrayInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
) -> Model:
    """Trains a model of any family for its posteriors. It gains most where the family is wrong for the rows.

    It descends on `-ln P(y | x) - generative_weight ln p(x, y) / d`, in batches of 256 rows, and returns the
    step with the least held-out log loss. That may be the start. The priors stay. It cannot be traced.

    Args:
        generative_weight: it keeps the densities near the rows, so that gaps are still integrated out well.
        optimizer: any optax optimizer that needs only gradients. By default Adam, with a rate of 0.001.
        max_steps: 4,000 by default.
        held_out: rows and their labels, to stop on. By default a sixth of `x` is kept out of the training.
            If the model was fitted to those, it stops early, which is safe but gains less.
        weights: as in `fit_gaussian`.
        noise: any that has a closed form. With `held_out`, all rows must share it.

    >>> y = np.arange(4000) % 2
    >>> x = np.random.default_rng(0).normal(2.0 * y)[:, None]
    >>> too_sure = bj.gaussian([[0.0], [2.0]], 0.25, covariance_type="tied_spherical")
    >>> model = bj.fine_tune(too_sure, x, y, jax.random.key(0))
    >>> print(*(f"{bj.posterior(one, [1.5])[1]:.1f}" for one in (too_sure, model)))  # The truth is 0.73.
    1.0 0.7
    """
    check_model(model)
    refuse_calibrated(model, "fine_tune", "Pass model.base, and calibrate the result.")
    if not is_concrete(model, x, y, key, weights, noise, generative_weight, jnp.zeros(())):
        raise ValueError("fine_tune cannot be traced. Under jit, train the model with optax.")
    if not 0 <= generative_weight < np.inf:
        raise ValueError(f"generative_weight must be 0 or more; got {generative_weight}.")
    max_steps = as_count(MAX_STEPS if max_steps is None else max_steps, "max_steps")
    noises = noise_by_block(model, noise, x)
    data: Any = _checked_rows("x", model, x, y, weights, missing, noises)
    if held_out is None:
        groups = groups_of_copies(data.x, data.classes, data.weights)
        is_read = data.weights > 0
        if (is_read.sum() if groups is None else len(np.unique(groups[is_read]))) < HELD_OUT_PARTS:
            raise ValueError(TOO_FEW_ROWS)
        folds = stratified_folds(data.classes, data.labels, data.weights, groups, HELD_OUT_PARTS, key)
        is_held_out = (folds.places == 0) & ~folds.is_alone
        tests = data._replace(weights=data.weights * is_held_out)
        data = data._replace(weights=data.weights * ~is_held_out)
    elif not (isinstance(held_out, tuple | list) and len(held_out) == 2):
        raise ValueError("held_out must be a pair of rows and their labels.")
    else:
        tests = _checked_rows("held_out", model, *held_out, None, missing, noises)
    if not (tests.weights.any() and data.weights.any()):
        raise ValueError(TOO_FEW_ROWS)
    rng = np.random.default_rng(np.asarray(key_data(key)))
    start, _, origin = centered(model, data.take(np.zeros(1, int)).x, noises)
    # The posteriors are trained under the shares that the rows have.
    start = with_priors(
        start, np.bincount(data.classes, data.weights, model.num_classes) / data.weights.sum()
    )
    most = min(MAX_HELD_OUT, max(BATCH_ROWS, MAX_CELLS // model.num_features))
    chosen = rng.permutation(np.flatnonzero(tests.weights * np.asarray(start.priors)[tests.classes]))[:most]
    test = functools.partial(
        _held_out_loss,
        missing,
        start,
        _batch(model, tests, chosen),
        cast_floats(tests.weights[chosen], start.dtype),
    )
    steps = [_no_steps(density) for _, density in start.parts]
    optimizer = optimizer or _adam()
    state, best, least, waited = optimizer.init(steps), steps, float(test(steps)), 0
    length = int(np.clip(MAX_CELLS // (BATCH_ROWS * model.num_features), 1, min(STEPS_PER_CHECK, max_steps)))
    totals = data.weights.cumsum()
    for _ in range(max_steps // length):
        drawn = totals.searchsorted(rng.random(length * BATCH_ROWS) * totals[-1], "right")
        steps, state = _train(
            missing, optimizer, start, steps, state, _batch(model, data, drawn), generative_weight
        )
        loss = float(test(steps))
        best, least, waited = (steps, loss, 0) if loss < least else (best, least, waited + length)
        if waited >= PATIENCE * STEPS_PER_CHECK:
            break
    return _with_steps(model, start, origin, best)


@functools.cache
def _adam() -> Any:
    """There is one, so that its steps are compiled once."""
    import optax  # It takes a second to import, which scoring should not wait for.

    return optax.adam(LEARNING_RATE)


def _checked_rows(
    name: str,
    model: Model,
    x: ArrayInput,
    y: ArrayInput,
    weights: Any,
    missing: bool,
    noises: tuple[Noise | None, ...],
) -> TrainingSet:
    for (_, density), noise in zip(model.parts, noises, strict=True):
        if noise is not None and not density.has_closed_form(noise):
            raise ValueError(
                "fine_tune needs noise that has a closed form. Pass gaussian_noise, or flip_noise."
            )
    data: Any = labeled(Features(as_rows(model, x), None, None), y, weights, model.num_classes, model.labels)
    data = data.with_labels_on_host()._replace(noise=noises)
    check_row_fields(noises, (len(data.x),))
    (actions,) = run(["action"], model, x, None, Options(None, missing, noises, None, 0, None))
    for row in np.flatnonzero((np.ravel(actions) == INVALID) & (data.weights > 0)):
        raise ValueError(
            f"Row {row} of {name} is invalid. If it has a gap, pass missing=True. "
            "If every class rules it out, fit with smoothing."
        )
    return data


def _batch(model: Model, data: TrainingSet, rows: Int[np.ndarray, " rows"]) -> _Batch:
    taken: Any = data.take(rows)
    return _Batch(centered(model, taken.x, taken.noise)[1], taken.classes.astype(np.int32), taken.noise)


def _no_steps(density: Density) -> dict[str, Array]:
    """The sealed leaf has none, so no optimizer ever sees it."""
    leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(density)}
    return {
        path: jax.device_put(np.zeros(leaf.shape, leaf.dtype))
        for path, leaf in leaves.items()
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not path.endswith(".sealed")
    }


def _stepped(density: Density, steps: dict[str, Array]) -> Density:
    """Roots of probabilities move by factors, so that a rare value changes no faster than a common one."""

    def move(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path)
        if name not in steps:
            return leaf
        return leaf * jnp.exp(ROOT_UNIT * steps[name]) if name.endswith("roots") else leaf + steps[name]

    return jax.tree.map_with_path(move, density)


def _with_steps(
    model: Model, start: Model, origin: Float[np.ndarray, " features"] | None, steps: Steps
) -> Model:
    """Gaussians were trained where their rows were centered, so they move back."""
    parts = []
    for (columns, density), (_, trained), of_part in zip(model.parts, start.parts, steps, strict=True):
        if origin is not None and trained is not density and density.ellipsoids() is not None:
            parts.append(_stepped(trained, of_part).moved(origin[list(columns)]))
        else:
            parts.append(_stepped(density, of_part))
    return model.with_parts(parts)


def _scores(missing: bool, start: Model, steps: Steps, batch: _Batch) -> tuple[Array, Array]:
    """`ln P(y | x)` and `ln p(x)`. A row whose class is ruled out has 0, since no step could mend it."""
    model = start.with_parts(
        [_stepped(part, of_part) for (_, part), of_part in zip(start.parts, steps, strict=True)]
    )
    options = Options(None, missing, batch.noises, None, 0, None)
    logs, evidence = run_checked(
        ["log_posterior", "log_evidence"], model, batch.x, MAXIMUM_A_POSTERIORI, batch.noises, options
    )
    is_true = batch.classes[:, None] == jnp.arange(model.num_classes, dtype=jnp.int32)[None]
    return jnp.where(is_true & (logs != -jnp.inf), logs, 0).sum(axis=1), evidence


@functools.partial(jax.jit, static_argnums=0)
def _held_out_loss(
    missing: bool, start: Model, batch: _Batch, weights: Float[Array, " rows"], steps: Steps
) -> Scalar:
    return -(_scores(missing, start, steps, batch)[0] * weights).sum()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(
    missing: bool,
    optimizer: Any,
    start: Model,
    steps: Steps,
    state: Any,
    rows: _Batch,
    generative_weight: Scalar,
) -> tuple[Steps, Any]:
    def loss(steps: Steps, index: Int[Array, " rows"]) -> Scalar:
        noises = map_row_fields(lambda field, _: field[index], rows.noises)
        logs, evidence = _scores(missing, start, steps, _Batch(rows.x[index], rows.classes[index], noises))
        return -(logs + generative_weight * (logs + evidence) / start.num_features).mean()

    def step(carried: tuple[Steps, Any], index: Int[Array, " rows"]) -> tuple[tuple[Steps, Any], None]:
        steps, state = carried
        gradient = jax.grad(loss)(steps, index)
        # optax relies on implicit promotion, such as of its integer step count.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, state = optimizer.update(gradient, state, steps)
        return (
            jax.tree.map(lambda step, update: step + update.astype(step.dtype), steps, updates),
            state,
        ), None

    batches = jnp.arange(len(rows.classes), dtype=jnp.int32).reshape(-1, BATCH_ROWS)
    return lax.scan(step, (steps, state), batches)[0]
