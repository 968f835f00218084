"""Samples for the Bayes error of many classes, a chunk at a time, at a cost for each that is linear in them.

With β = ½ for every pair, the proposal of `sampled_error.py` is `Σ √(P_i p_i P_j p_j)`, which follows from
two sums over the classes. Choosing pairs takes a pass over them all, so it is done only if errors are rare.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._bounds.pair_batches import Pairs, pair_batches
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._divergence.classes import classes_of
from bayes_jax._models.chernoff import Classes
from bayes_jax._models.model import Model
from bayes_jax._models.operations import sample
from bayes_jax._scoring.api import log_discriminant

CHUNK_VALUES = 2**23
PILOT_SAMPLES = 512
RARE_ERROR = 0.05
"""Above this error, the classes' own samples are precise enough: about 1% from 100,000."""
WINDOW = 4096
"""So many samples at a time look up their pairs in one batch."""
RUN_ROWS = 32
"""So many rows at a time are drawn from a pair that has factors of its own."""


def log_weights_in_chunks(
    model: Model, key: PRNGKeyArray, num_samples: int, log_integrand: Callable[[Array], Array]
) -> Float[Array, " samples"]:
    """The log-weights of samples for the integral of `exp(log_integrand(log-discriminants))`."""
    chunks = -(-num_samples // max(1, CHUNK_VALUES // (model.num_classes + model.num_features)))
    size = -(-num_samples // chunks)
    pilot_key, pair_key, row_key = jax.random.split(key, 3)
    frozen = lax.stop_gradient(model)
    classes = None if model.base.density.chernoff_classes() is None else classes_of(frozen)
    index = jnp.zeros((chunks * size, 2), jnp.int32)
    log_union = jnp.zeros((), model.dtype)
    if classes is not None:
        # The pilot's rows are not used again, so its choice adds no bias.
        pilot = log_discriminant(frozen, sample(frozen, pilot_key, PILOT_SAMPLES)[0])
        is_rare = jnp.exp(log_integrand(pilot) - log_sum_exp(pilot, axis=1)).mean() < RARE_ERROR
        without_pairs = index, log_union
        index, log_union = lax.cond(
            is_rare, lambda: _choose_pairs(classes, pair_key, chunks * size), lambda: without_pairs
        )
    # No weight exceeds the union bound near the boundaries, nor 1 in the classes.
    is_near = (log_union < 0) & (log_union > -jnp.inf)

    def one_chunk(keyed_pairs: tuple[PRNGKeyArray, Int[Array, "rows 2"]]) -> Float[Array, " rows"]:
        def from_classes() -> Array:
            return sample(frozen, keyed_pairs[0], size)[0]

        def from_pairs() -> Array:
            white = jax.random.normal(keyed_pairs[0], (size, model.num_features), model.dtype)
            return _tilted(classes, keyed_pairs[1], white)  # type: ignore[arg-type]

        rows = from_classes() if classes is None else lax.cond(is_near, from_pairs, from_classes)
        joint = log_discriminant(model, rows)
        return log_integrand(joint) - _log_proposal(lax.stop_gradient(joint), is_near, log_union)

    inputs = jax.random.split(row_key, chunks), index.reshape(chunks, size, 2)
    # The samples are sorted by pair, so the few beyond `num_samples` cannot be dropped without a bias.
    return lax.map(jax.checkpoint(one_chunk, prevent_cse=False), inputs).ravel()


def _log_proposal(
    joint: Float[Array, "rows classes"], is_near: Bool[Array, ""], log_union: Scalar
) -> Float[Array, " rows"]:
    def of_pairs() -> Float[Array, " rows"]:
        # The best class is taken apart, so that nothing cancels or underflows beside it.
        is_best = jnp.arange(joint.shape[1])[None] == jnp.argmax(joint, axis=1, keepdims=True)
        best = joint.max(axis=1) / 2
        others = jnp.where(is_best, -jnp.inf, joint) / 2
        second = others.max(axis=1)
        roots = jnp.exp(others - second[:, None])
        total = roots.sum(axis=1)
        among_others = (total**2 - jnp.square(roots).sum(axis=1)) / 2
        log_sum = best + second + jnp.log(total + among_others * jnp.exp(second - best))
        return jnp.where(second == -jnp.inf, 0, log_sum - log_union)

    return lax.cond(is_near, of_pairs, lambda: log_sum_exp(joint, axis=1))


def _choose_pairs(classes: Classes, key: PRNGKeyArray, count: int) -> tuple[Int[Array, "count 2"], Scalar]:
    """Draws pairs in proportion to their Bhattacharyya bounds, and gives the logarithm of the bounds' sum."""
    batches = pair_batches(classes)
    log_priors = classes.log_priors

    def log_bounds(pairs: Pairs) -> Float[Array, " pairs"]:
        half = jnp.asarray(0.5, log_priors.dtype)
        bounds = pairs.bounds(log_priors[pairs.first], log_priors[pairs.second], half)
        return pairs.masked(bounds.log_bound).ravel()

    log_totals = batches.map(lambda pairs: log_sum_exp(log_bounds(pairs)))
    batch_key, pair_key = jax.random.split(key)
    numbers = jnp.sort(_choice(log_totals, 1 - jax.random.uniform(batch_key, (count,), log_priors.dtype)))
    levels = 1 - jax.random.uniform(pair_key, (count + WINDOW,), log_priors.dtype)

    def choose(number: Int[Array, ""], levels: Float[Array, " window"]) -> Int[Array, "window 2"]:
        pairs = batches.batch(number)
        return pairs.indices(_choice(log_bounds(pairs), levels))

    index = map_runs(choose, numbers, levels, jnp.zeros((len(levels), 2), jnp.int32))
    return index[jnp.lexsort(index.T)], log_sum_exp(log_totals)


def _choice(log_weights: Float[Array, " options"], levels: Float[Array, " draws"]) -> Int[Array, " draws"]:
    """Inverts the cumulative weights at `levels` in (0, 1]."""
    totals = jnp.exp(log_weights - log_weights.max()).cumsum()
    return jnp.minimum(jnp.searchsorted(totals, levels * totals[-1]), len(totals) - 1).astype(jnp.int32)


def _tilted(classes: Classes, index: Int[Array, "rows 2"], white: Float[Array, "rows d"]) -> Array:
    """Draws a row from each pair. Equal pairs are neighbors."""
    half = jnp.asarray(0.5, white.dtype)
    if classes.pair_values <= 2 * white.shape[1]:
        return jax.vmap(lambda pair, row: classes.tilt(pair, half, row[None])[0])(index, white)
    is_new = jnp.pad((index[1:] != index[:-1]).any(axis=1), (1, 0))
    runs = is_new.cumsum(dtype=jnp.int32)
    pairs = jnp.zeros_like(index).at[runs].set(index)
    padded = jnp.pad(white, ((0, RUN_ROWS), (0, 0)))
    return map_runs(lambda run, normals: classes.tilt(pairs[run], half, normals), runs, padded, padded)


def map_runs(
    function: Callable[[Array, Array], Array], keys: Int[Array, " rows"], inputs: Array, like: Array
) -> Array:
    """Gives each run of the sorted `keys` to `function(key, inputs)`, a window of rows at a time.

    The `inputs`, and the results that are `like`, are longer than the `keys` by a window.
    """
    count = len(keys)
    window = len(inputs) - len(keys)

    def fill(state: Any) -> Any:
        """Writes a whole window from one run. The next overwrites what lies past that run."""
        start, results = state
        outputs = function(keys[start], lax.dynamic_slice_in_dim(inputs, start, window))
        end = jnp.searchsorted(keys, keys[start], side="right").astype(jnp.int32)
        return jnp.minimum(start + window, end), lax.dynamic_update_slice_in_dim(results, outputs, start, 0)

    return lax.while_loop(lambda state: state[0] < count, fill, (jnp.int32(0), jnp.zeros_like(like)))[1][
        :count
    ]
