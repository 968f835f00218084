"""Loss matrices. `loss[action, true_class]` is the cost of taking an action."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    float_dtype,
    namespace,
    nan_unless,
    narrow,
    widen,
    with_rank,
)
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.products import einsum
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._inputs.tables import column_names
from bayes_jax._rules.remainders import without_common_part


def as_loss(loss: ArrayInput) -> Float[Array, "... actions classes"]:
    """A checked loss. With a loss per row, a bad value makes a bad row and no error."""
    given = as_array(loss, "loss")
    loss = as_operand(given, "loss")
    if loss.ndim < 2 or 0 in loss.shape[-2:]:
        raise ValueError(f"loss must have shape (actions, classes); got {loss.shape}.")
    if loss.ndim == 2:
        require(
            namespace(loss).isfinite(loss),
            lambda a, c: (
                f"loss[{a}, {c}] is {host_value(loss)[a, c]}. Costs must be finite: "
                "use a large one to forbid an action."
            ),
        )
    if isinstance(given, np.ndarray) and loss.ndim == 2:
        kind = np.finfo(float_dtype(loss))
        largest = np.abs(widen(given)).max()
        if 0 < largest < kind.tiny / kind.eps:
            raise ValueError(f"The costs are too small for {kind.dtype}. Multiply them all by one number.")
    return narrow(loss, float_dtype(loss))


def check_loss_columns(loss: Float[Array, "... actions columns"], num_classes: int) -> None:
    if loss.shape[-1] != num_classes:
        raise ValueError(
            f"loss must have one column for each of {num_classes} classes, as loss[action, true_class]; "
            f"got shape {loss.shape}."
        )


def loss_or_zero_one(
    loss: Float[Array, "... actions classes"] | None, num_classes: int
) -> Float[Array, "... _ _"]:
    return 1 - jnp.eye(num_classes) if loss is None else loss


def level_log_odds(loss: Float[AnyArray, "actions 2"]) -> Float[Array, " pairs"]:
    """The log-odds of class 1 at which each two actions are equally risky; 0 if there are none."""
    first, second = np.triu_indices(len(loss), 1)
    gaps = jnp.asarray(loss[first] - loss[second])
    cross = (jnp.sign(gaps).prod(axis=1) < 0) & jnp.isfinite(gaps).all(axis=1)
    logs = jnp.log(abs(jnp.where(cross[:, None], gaps, 1)))
    return logs[:, 0] - logs[:, 1]


def zero_one_loss(num_classes: int, error_cost: ArrayInput = 1.0) -> Float[Array, "... classes classes"]:
    """The loss that charges `error_cost` for any mistake. An array of costs gives a loss for each row.

    >>> bj.zero_one_loss(2, error_cost=5.0).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    """
    cost = as_operand(error_cost, "error_cost")
    mistakes = ~jnp.eye(as_count(num_classes, "num_classes"), dtype=bool)
    allowed = (cost >= 0) & (cost < jnp.inf)
    if cost.ndim == 0:
        require(allowed, lambda: f"error_cost must be finite and not negative; got {host_value(cost)}.")
    costs = nan_unless(allowed, narrow(cost, float_dtype(cost)))[..., None, None]
    return costs * with_rank(as_float(mistakes, costs), costs.ndim)


def conditional_risk(loss: ArrayInput, log_posterior: ArrayInput) -> Float[Array, "... actions"]:
    """The expected cost of each action: `loss @ posterior`, for `loss[action, true_class]`.

    `log_posterior` is `(..., C)` and is normalized here, so logits will do. `loss` may have leading
    axes that match the rows. A row that cannot be scored is NaN.

    >>> bj.conditional_risk([[0.0, 8.0], [1.0, 0.0]], jnp.log(jnp.array([0.5, 0.5]))).tolist()
    [4.0, 0.5]
    """
    loss = as_loss(by_name(loss, "loss", column_names(log_posterior)))
    scores = as_array(log_posterior, "log_posterior")
    if scores.ndim == 0:
        raise ValueError("log_posterior must have shape (..., classes); got a scalar.")
    check_not_probabilities(scores, "log_posterior")
    check_loss_columns(loss, scores.shape[-1])
    if scores.ndim > 1:
        check_row_axes(loss.shape, 2, scores.shape[:-1], "loss")
    return _conditional_risk(loss, as_operand(without_common_part(scores), "log_posterior"))


@jax.jit
def _conditional_risk(
    loss: Float[Array, "... actions classes"], scores: Array
) -> Float[Array, "... actions"]:
    dtype = float_dtype(scores)
    loss, scores = loss.astype(dtype), scores.astype(dtype)
    scored = (scores < jnp.inf).all(axis=-1, keepdims=True) & (scores > -jnp.inf).any(axis=-1, keepdims=True)
    priced = jnp.isfinite(loss).all(axis=(-2, -1))[..., None]
    posterior = jax.nn.softmax(jnp.where(scored, scores, 0))
    return nan_unless(
        with_rank(scored, priced.ndim) & with_rank(priced, scored.ndim),
        einsum("...ac,...c->...a", jnp.where(priced[..., None], loss, 0), posterior),
    )
