"""Chernoff and Bhattacharyya bounds and distances of two classes."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._bounds.best_beta import at_least, pair_bounds
from bayes_jax._bounds.pair_batches import Pairs, pair_batches
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import Scalar, nan_unless, narrow
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree
from bayes_jax._divergence.classes import check_chernoff_function, checked_pair, classes_of
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._models.chernoff import PairIndex, all_pairs
from bayes_jax._models.model import Model


@pytree
class ChernoffBound:
    """What `chernoff_bound` and `bhattacharyya_bound` return."""

    bound: Scalar
    log_bound: Scalar
    beta: Scalar
    k: Scalar
    converged: Bool[Array, ""]


def chernoff_k(model: Model, beta: ArrayInput, *, pair: ArrayInput | None = None) -> Float[Array, "..."]:
    """`k(β) = -ln ∫ p_i^β p_j^(1-β)`, for each `beta` in [0, 1].

    `pair=(i, j)` picks two classes by label or by index, and is needed only if there are more.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.chernoff_k(model, [0.0, 0.5, 1.0]).tolist()
    [0.0, 0.5, 0.0]
    """
    check_chernoff_function(model, "chernoff_k")
    return _chernoff_k(unpacked(model), checked_pair(model, pair), checked_beta(beta, model))


def chernoff_bound(model: Model, *, pair: ArrayInput | None = None) -> ChernoffBound:
    """The least of `P_i^β P_j^(1-β) exp(-k(β))` over β in [0, 1]: an upper bound on a two-class error.

    With `pair=(i, j)`, the two priors are scaled to sum to 1. Where classes overlap heavily, the best
    β is 0 or 1 and the bound is the smaller prior, with no gradient in the densities.

    Returns:
        A record with `.bound`, `.log_bound`, `.beta`, `.k` and `.converged`. All are differentiable.

    >>> model = bj.gaussian([[3, 6], [3, -2]], [[0.5, 2], [2, 2]], covariance_type="diag")
    >>> result = bj.chernoff_bound(model)
    >>> print(f"{result.bound:.6f} at {result.beta:.4f}")
    0.008190 at 0.4972
    """
    check_chernoff_function(model, "chernoff_bound")
    return _bound(unpacked(model), checked_pair(model, pair), optimize=True)


def bhattacharyya_bound(model: Model, *, pair: ArrayInput | None = None) -> ChernoffBound:
    """The record of `chernoff_bound` at β = ½. Looser, but cheaper and never flat.

    >>> model = bj.gaussian([[3, 6], [3, -2]], [[0.5, 2], [2, 2]], covariance_type="diag")
    >>> print(f"{bj.bhattacharyya_bound(model).k:.4f}")
    4.1116
    """
    check_chernoff_function(model, "bhattacharyya_bound")
    return _bound(unpacked(model), checked_pair(model, pair), optimize=False)


def chernoff_information(model: Model) -> Float[Array, "classes classes"]:
    """The largest `k(β)` of each pair of classes. The priors play no part.

    >>> model = bj.gaussian([[0.0], [4.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.chernoff_information(model).tolist()
    [[0.0, 2.0], [2.0, 0.0]]
    """
    check_chernoff_function(model, "chernoff_information")
    return _pairwise_k(unpacked(model), optimize=True)


def bhattacharyya_distance(model: Model) -> Float[Array, "classes classes"]:
    """`k(½)` of each pair of classes. The priors play no part.

    >>> model = bj.gaussian([[0.0], [4.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.bhattacharyya_distance(model)[0].tolist()
    [0.0, 2.0, 0.5]
    """
    check_chernoff_function(model, "bhattacharyya_distance")
    return _pairwise_k(unpacked(model), optimize=False)


def checked_beta(beta: ArrayInput, model: Model) -> Float[Array, "..."]:
    values = as_array(beta, "beta")
    allowed = (values >= 0) & (values <= 1)
    require(allowed, lambda *index: f"beta must be from 0 to 1; got {host_value(values)[index]}.")
    return narrow(nan_unless(allowed, values), model.dtype)


def _half(dtype: jnp.dtype) -> Scalar:
    return jnp.asarray(0.5, dtype)


@jax.jit
def _chernoff_k(model: Model, index: PairIndex, beta: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    both = jnp.broadcast_to(all_pairs(2), (beta.size, 2))
    return at_least(classes_of(model, index).exponents(both, beta.ravel()), 0).reshape(beta.shape)


@functools.partial(jax.jit, static_argnames="optimize")
def _bound(model: Model, index: PairIndex, optimize: bool) -> ChernoffBound:
    classes = classes_of(model, index)
    beta = None if optimize else _half(model.dtype)
    first, second = classes.log_priors[:, None]
    found = pair_bounds(classes, jnp.asarray(all_pairs(2)), first, second, beta)
    return ChernoffBound(jnp.exp(found.log_bound[0]), *(field[0] for field in found))


@functools.partial(jax.jit, static_argnames="optimize")
def _pairwise_k(model: Model, optimize: bool) -> Float[Array, "classes classes"]:
    beta = None if optimize else _half(model.dtype)
    zeros = jnp.zeros((model.num_classes,) * 2, model.dtype)
    upper = pair_batches(classes_of(model)).table(lambda pairs: _k_of(pairs, beta, model.dtype), zeros)
    return nan_unless(model.is_valid(), upper + upper.T)


def _k_of(pairs: Pairs, beta: Scalar | None, dtype: jnp.dtype) -> Float[Array, "..."]:
    """With no priors the log-bound is `-k`, and its derivative needs none of the best β."""
    bounds = pairs.bounds(jnp.zeros(pairs.first.shape, dtype), jnp.zeros(pairs.second.shape, dtype), beta)
    return 0 - bounds.log_bound


@functools.partial(jax.jit, static_argnames="count")
def closest_pairs(model: Model, count: int) -> tuple[Int[Array, "kept 2"], Float[Array, " kept"]]:
    """The `count` pairs with the least Bhattacharyya distances, or all pairs; and those distances."""
    count = min(count, model.num_classes * (model.num_classes - 1) // 2)

    def closest(pairs: Pairs) -> tuple[Array, Array]:
        # Classes that never overlap must still come before the padding.
        distances = jnp.minimum(_k_of(pairs, _half(model.dtype), model.dtype), jnp.finfo(model.dtype).max)
        return pairs.greatest(-distances, count)

    values, indices = (jax.lax.collapse(part, 0, 2) for part in pair_batches(classes_of(model)).map(closest))
    values, places = jax.lax.top_k(values, count)
    return indices[places], jnp.where(-values == jnp.finfo(model.dtype).max, jnp.inf, -values)
