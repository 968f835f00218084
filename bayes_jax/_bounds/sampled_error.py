"""The Bayes error by importance sampling, with samples placed where classes are confused.

The proposal mixes each pair's tilted density `p_i^β p_j^(1-β)` in proportion to its Chernoff bound.
Unnormalized, it is nowhere below the error density, so no weight exceeds the union bound and the
relative precision hardly depends on how rare the errors are. Classes with no closed form for that
density are sampled as they are, which averages `1 - max posterior`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._bounds.many_classes import log_weights_in_chunks, map_runs
from bayes_jax._bounds.pair_batches import FEW_CLASSES, pair_batches
from bayes_jax._core.arrays import Scalar
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._divergence.classes import classes_of
from bayes_jax._models.chernoff import Classes, all_pairs
from bayes_jax._models.model import Model
from bayes_jax._models.operations import sample
from bayes_jax._scoring.api import log_discriminant

WINDOW_ROWS = 512
"""At most so many rows at a time are drawn from one pair."""
CHUNK_VALUES = 2**24


def log_sampled_error(model: Model, key: PRNGKeyArray, num_samples: int) -> tuple[Scalar, Scalar]:
    """Returns the logarithm of an unbiased estimate, and the estimate's relative standard error."""
    # `classes_of` centers the classes, so the model that scores their samples must be centered too.
    model = model.recentered()

    def log_integrand(joint: Float[Array, "samples classes"]) -> Float[Array, " samples"]:
        return log_error_density(_once_differentiable(joint))

    if model.num_classes > FEW_CLASSES:
        log_weights = log_weights_in_chunks(model, key, num_samples, log_integrand)
    else:
        propose = _near_boundaries if model.density.chernoff_classes() is not None else _from_the_classes
        joint, log_proposal = propose(model, key, num_samples)
        log_weights = log_integrand(joint) - log_proposal
    log_error = log_sum_exp(log_weights) - jnp.log(len(log_weights))
    relative_weights = jnp.exp(lax.stop_gradient(log_weights - jnp.where(log_error > -jnp.inf, log_error, 0)))
    return log_error, relative_weights.std(ddof=1) / len(log_weights) ** 0.5


def _from_the_classes(
    model: Model, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, "samples classes"], Float[Array, " samples"]]:
    """Samples the model. Returns the log-discriminants, and the log-proposal, which has no derivative."""
    frozen = lax.stop_gradient(model)
    chunks, size = _chunk_shape(model, count)
    joint = _scores_by_chunk(model, lambda _, chunk_key: sample(frozen, chunk_key, size)[0], key, chunks)
    return joint, log_sum_exp(lax.stop_gradient(joint), axis=1)


def _near_boundaries(
    model: Model, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, "samples classes"], Float[Array, " samples"]]:
    """Like `_from_the_classes`, but samples the mixture of the pairs' tilted densities."""
    classes = classes_of(lax.stop_gradient(model))
    log_priors = classes.log_priors
    num_pairs = len(all_pairs(classes.count))
    bounds = pair_batches(classes).map(
        lambda batch: batch.bounds(log_priors[batch.first], log_priors[batch.second], None)
    )
    bounds = jax.tree.map(lambda leaf: leaf.ravel()[:num_pairs], bounds)
    log_union = log_sum_exp(bounds.log_bound)
    never_errs = log_union == -jnp.inf
    shares = jnp.where(never_errs, 1, jnp.exp(bounds.log_bound - log_union))
    pair_key, row_key = jax.random.split(key)
    chunks, size = _chunk_shape(model, count)
    chosen = jnp.sort(jax.random.choice(pair_key, num_pairs, (chunks * size,), p=shares)).reshape(
        chunks, size
    )

    def draw(chunk: Any, key: PRNGKeyArray) -> Array:
        return _draw(classes, bounds.beta, chosen[chunk], key, model.num_features)

    joint = _scores_by_chunk(model, draw, row_key, chunks)
    joint = jnp.where(never_errs, -jnp.inf, joint)
    return joint, jnp.where(never_errs, 0, _log_tilted_sum(lax.stop_gradient(joint), bounds.beta) - log_union)


def _draw(
    classes: Classes,
    betas: Float[Array, " pairs"],
    chosen: Int[Array, " rows"],
    key: PRNGKeyArray,
    features: int,
) -> Float[Array, "rows d"]:
    """Draws from the `chosen` pairs. They are sorted, so only one pair's factors are in memory at a time."""
    window = max(1, min(WINDOW_ROWS, CHUNK_VALUES // (8 * features)))
    white = jax.random.normal(key, (len(chosen) + window, features), betas.dtype)
    indices = jnp.asarray(all_pairs(classes.count))
    return map_runs(
        lambda pair, normals: classes.tilt(indices[pair], betas[pair], normals), chosen, white, white
    )


def _chunk_shape(model: Model, count: int) -> tuple[int, int]:
    """The number of chunks, and the rows in each. Together they may have a few more than `count`."""
    chunks = -(-count // max(1, CHUNK_VALUES // model.num_features))
    return chunks, -(-count // chunks)


def _scores_by_chunk(
    model: Model, draw: Callable[[Any, PRNGKeyArray], Array], key: PRNGKeyArray, chunks: int
) -> Float[Array, "samples classes"]:
    """The log-discriminants of the rows that `draw(chunk, key)` gives. Only one chunk's rows are held."""
    if chunks == 1:
        return log_discriminant(model, draw(0, key))
    one_chunk = jax.checkpoint(
        lambda chunk_input: log_discriminant(model, draw(*chunk_input)), prevent_cse=False
    )
    return lax.collapse(lax.map(one_chunk, (jnp.arange(chunks), jax.random.split(key, chunks))), 0, 2)


def _log_tilted_sum(
    joint: Float[Array, "samples classes"], betas: Float[Array, " pairs"]
) -> Float[Array, " samples"]:
    """Returns `ln Σ (P_i p_i)^β (P_j p_j)^(1-β)` over the pairs, which is the unnormalized proposal."""
    first, second = all_pairs(joint.shape[1]).T

    def one_row(row: Float[Array, " classes"]) -> Scalar:
        possible = (row[first] > -jnp.inf) & (row[second] > -jnp.inf)
        return log_sum_exp(jnp.where(possible, betas * row[first] + (1 - betas) * row[second], -jnp.inf))

    return lax.map(one_row, joint, batch_size=max(1, 2**20 // len(betas)))


def log_error_density(joint: Float[Array, "samples classes"]) -> Float[Array, " samples"]:
    """Returns the logarithm of the summed joint densities of all classes but the most probable."""
    winner = jnp.argmax(joint, axis=1, keepdims=True)
    return log_sum_exp(jnp.where(jnp.arange(joint.shape[1])[None] == winner, -jnp.inf, joint), axis=1)


@jax.custom_jvp
def _once_differentiable(values: Array) -> Array:
    return values


@_once_differentiable.defjvp
def _once_differentiable_jvp(primals: Any, tangents: Any) -> Any:
    message = (
        "The Monte Carlo Bayes error has no second derivative: samples miss what the moving class "
        "boundaries add to it. Use error_bounds, or the exact error of two classes."
    )
    return refuse_derivatives(message, primals[0]), tangents[0]
