"""Learns the linear map to fewer features that keeps the classes most apart."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_jax._core import lapack
from bayes_jax._core.arrays import Scalar, as_float, is_concrete, nan_unless
from bayes_jax._core.checks import as_count
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.dense import Dense
from bayes_jax._covariance.types import dense_type_like
from bayes_jax._design.objectives import SURROGATE_WEIGHT, check_objective, objective_and_surrogate
from bayes_jax._design.spaces import search_space
from bayes_jax._divergence.classes import components_of
from bayes_jax._families.gaussian.operations import gaussian_components
from bayes_jax._models.chernoff import GaussianClasses
from bayes_jax._models.density import is_finite
from bayes_jax._models.model import Model, simplified

RANDOM_STARTS = 4
CONVERGENCE_TOLERANCE = 1e-3
"""The most that the log-objective may gain over the last tenth of the steps of a converged run."""


@pytree
class Projection:
    """What `optimize_projection` returns."""

    matrix: Float[Array, "features dim"]
    history: Float[Array, " steps"]
    converged: Bool[Array, ""]


def optimize_projection(
    model: Model,
    dim: int,
    *,
    objective: str = "bhattacharyya",
    optimizer: Any = None,
    steps: int = 300,
    key: PRNGKeyArray | None = None,
) -> Projection:
    """Learns a `(d, dim)` matrix such that `x @ matrix` separates the classes best.

    It descends from three starts, set by differences in means, in covariances and in both, and keeps
    the best matrix seen. The search runs in whitened coordinates, so units do not matter. With a tied
    covariance of over 32 features it starts from Fisher's discriminants, and stays in the span of the means.

    Args:
        model: Gaussian classes, or mixtures of them.
        dim: the number of features to make.
        objective: `"bhattacharyya"` or `"chernoff"`, summed over pairs; or `"bayes_error"` for two classes.
        optimizer: any optax optimizer. By default Adam with a decaying rate.
        steps: optimizer steps.
        key: adds four random starts.

    Returns:
        A record with `.matrix`, for `project`, whose features have the identity as their pooled
        covariance; `.history`, the logarithm of the objective at each step; and `.converged`.

    >>> model = bj.gaussian([[0, 0], [0, 0]], [[1, 1], [1, 25]], covariance_type="diag")
    >>> matrix = bj.optimize_projection(model, 1).matrix
    >>> print(f"{bj.bayes_error(bj.project(model, matrix)).value:.3f}")
    0.176
    """
    model = simplified(model)
    used = gaussian_components(model, "optimize_projection").used
    dim, steps = as_count(dim, "dim"), as_count(steps, "steps")
    available = int(used.sum()) if is_concrete(used) else model.num_features
    if dim > available:
        raise ValueError(f"dim must be at most {available}, the number of columns that vary; got {dim}.")
    check_objective(objective, model, dim)
    return _optimize(lax.stop_gradient(model), key, dim, objective, optimizer, steps)


@jax.custom_jvp
def _projected(
    covariances: Float[Array, "size all"], matrix: Float[Array, "size dim"]
) -> Float[Array, "stack dim dim"]:
    """The covariances of `x @ matrix`, from those of `x` side by side. It has no derivative in the latter."""
    return _bilinear(covariances, matrix, matrix)


@_projected.defjvp
def _projected_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By symmetry the derivative reuses the value's one large product."""
    half = _bilinear(primals[0], primals[1], tangents[1])
    return _projected(*primals), half + half.mT


def _bilinear(covariances: Array, left: Array, right: Array) -> Float[Array, "stack dim dim"]:
    size, dim = left.shape
    products = matmul(matmul(left.T, covariances).reshape(-1, size), right)
    return products.reshape(dim, -1, dim).swapaxes(0, 1)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _optimize(
    model: Model, key: PRNGKeyArray | None, dim: int, objective: str, optimizer: Any, steps: int
) -> Projection:
    import optax  # It takes a second to import, which scoring should not wait for.

    classes = components_of(model)
    gaussians = model.density.ellipsoids()
    space = search_space(classes.means, classes.covariance, jnp.exp(classes.log_priors), dim)
    used_rows = as_float(space.used, space.means)[:, None]
    side_by_side = space.covariances.reshape(-1, len(used_rows)).T

    def evaluate(matrix: Float[Array, "size dim"]) -> tuple[Scalar, Scalar]:
        matrix = matrix * used_rows
        projected = dense_type_like(classes.covariance).factor(_projected(side_by_side, matrix))
        reduced = GaussianClasses(matmul(space.means, matrix), projected, classes.log_priors)
        return objective_and_surrogate(reduced.as_components(classes.components), objective)

    starts = space.starts
    if key is not None:
        starts = jnp.concatenate(
            [starts, lapack.qr(jax.random.normal(key, (RANDOM_STARTS, *starts.shape[1:]), model.dtype))[0]]
        )
    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(0.2 / len(used_rows) ** 0.5, steps))
    optimizer = optax.with_extra_args_support(optimizer)

    def step(state: Any, surrogate_weight: Scalar) -> Any:
        matrix, optimizer_state, best, best_score = state

        def loss(matrix: Float[Array, "size dim"]) -> tuple[Scalar, tuple[Scalar, Scalar]]:
            value, surrogate = evaluate(matrix)
            return (value + surrogate_weight * surrogate) / (1 + surrogate_weight), (
                value,
                value + SURROGATE_WEIGHT * surrogate,
            )

        (total, (value, score)), gradient = jax.value_and_grad(loss, has_aux=True)(matrix)
        # optax relies on implicit promotion, such as of its integer step count.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            updates, optimizer_state = optimizer.update(
                gradient, optimizer_state, matrix, value=total, grad=gradient, value_fn=lambda m: loss(m)[0]
            )
        best = jnp.where(score < best_score, matrix, best)
        best_score = jnp.fmin(score, best_score)
        return (optax.apply_updates(matrix, updates), optimizer_state, best, best_score), (value, best_score)

    def descend(start: Float[Array, "size dim"]) -> Any:
        # The surrogate fades out over the first half of the steps.
        weights = jnp.maximum(jnp.linspace(1, -1, steps, dtype=model.dtype), SURROGATE_WEIGHT)
        state = start, optimizer.init(start), start, jnp.array(jnp.inf, model.dtype)
        (_, _, best, _), trace = lax.scan(step, state, weights)
        return best, *trace

    runs = lax.map(descend, starts)
    best, history, scores = (part[jnp.argmin(runs[2][:, -1])] for part in runs)
    best = lapack.qr(best * used_rows)[0] * used_rows
    if classes.covariance.tied:
        # The axes of that space are only nearly orthonormal.
        best = matmul(best, Dense.inverse_roots(_projected(side_by_side, best))[0].T)
    matrix = jnp.where(gaussians.used[:, None], matmul(space.axes.T, best), 0)
    valid = is_finite(model) & (dim <= gaussians.used.sum())
    has_leveled_off = (
        (scores[int(0.9 * (steps - 1))] - scores[-1] < CONVERGENCE_TOLERANCE)
        & jnp.isfinite(history[-1])
        & (steps >= 10)
    )
    return Projection(nan_unless(valid, matrix), history, valid & has_leveled_off)
