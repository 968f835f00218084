"""What a loss implies for two classes, whatever their densities."""

import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import (
    AnyArray,
    default_float,
    in_common_dtype,
    namespace,
    nan_unless,
    narrow,
    safe_divide,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import axis_of, by_name, names_of
from bayes_jax._inputs.tables import column_names
from bayes_jax._models.priors import checked_priors


@pytree
class RejectInterval:
    """What `reject_interval` returns."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    exists: Bool[AnyArray, ""]
    critical_cost: Float[Array, ""]


def reject_interval(loss: ArrayInput, reject_cost: NamedInput) -> RejectInterval:
    """The values of `P(class 0 | x)` at which rejecting is strictly less risky than every action.

    Args:
        loss: `loss[action, true_class]`, for two classes.
        reject_cost: a scalar, or one cost for each true class.

    Returns:
        A record with `.exists`; `.lower` and `.upper`, which are NaN if it does not; and `.critical_cost`,
        the scalar reject cost below which it does.

    >>> interval = bj.reject_interval([[0, 1], [10, 0]], 0.5)
    >>> print(f"{interval.lower:.2f} to {interval.upper:.2f}, below a cost of {interval.critical_cost:.3f}")
    0.05 to 0.50, below a cost of 0.909
    """
    axis = axis_of(reject_cost)
    names = column_names(loss) or ((0, 1) if axis and axis.is_binding else None)
    cost = widen(by_name(reject_cost, "reject_cost", names))
    loss, valid = _two_columns(loss)
    if cost.shape not in ((), (1,), (2,)):
        raise ValueError(f"reject_cost must be a scalar or have shape (2,); got {cost.shape}.")
    valid &= require(cost > -np.inf, "reject_cost must be a number, or infinity to never reject.")
    xp = namespace(loss, cost)
    loss, cost = in_common_dtype(loss, cost.reshape(1, -1))
    # What rejecting saves over each action, where class 0 is certain and where class 1 is.
    at_one, at_zero = (loss - xp.where(cost < np.inf, cost, 0)).T
    level = safe_divide(abs(at_zero), abs(at_one - at_zero))
    lower = xp.where(at_zero <= 0, level, 0).max()
    upper = xp.where(at_one <= 0, level, 1).min()
    exists = valid & (cost < np.inf).all() & ((at_one > 0) | (at_zero > 0)).all() & (lower < upper)

    gaps = loss[:, None] - loss[None]
    corners = xp.append(
        safe_divide(xp.abs(gaps[..., 1]), xp.abs(gaps).sum(axis=-1)).ravel(), xp.arange(2, dtype=loss.dtype)
    )[None]
    critical = (loss[:, :1] * corners + loss[:, 1:] * (1 - corners)).min(axis=0).max()
    lower, upper, critical = (
        narrow(nan_unless(known, value), default_float())
        for known, value in ((exists, lower), (exists, upper), (valid, critical))
    )
    return RejectInterval(lower, upper, exists, critical)


def likelihood_ratio_threshold(loss: ArrayInput, priors: NamedInput) -> Float[Array, ""]:
    """The least `p0(x) / p1(x)` at which choosing class 0 is as good as choosing class 1.

    That is `(loss[0, 1] - loss[1, 1]) P1 / ((loss[1, 0] - loss[0, 0]) P0)`, for `loss[action, true_class]`.

    >>> float(bj.likelihood_ratio_threshold([[0, 10], [1, 0]], [0.8, 0.2]))
    2.5
    """
    labels = column_names(loss)
    loss, valid = _two_columns(by_name(loss, "loss", labels, None) if _names_its_rows(loss) else loss)
    labels = labels if labels and set(labels) <= set(names_of(priors) or ()) else (0, 1)
    loss, weights = in_common_dtype(loss, checked_priors(priors, labels))
    if len(loss) != 2:
        raise ValueError(f"loss must have shape (2, 2); got {loss.shape}.")
    regrets = loss[1, 0] - loss[0, 0], loss[0, 1] - loss[1, 1]
    valid &= require(
        (regrets[0] > 0) & (regrets[1] > 0),
        "Each mistake must cost more than the right action does, in loss[action, true_class].",
    )
    ratio = safe_divide(regrets[1] * weights[1], regrets[0] * weights[0])
    return narrow(nan_unless(valid, namespace(ratio).where(weights[0] == 0, np.inf, ratio)), default_float())


def _names_its_rows(loss: ArrayInput) -> bool:
    return set(names_of(loss, -2) or ()) == set(column_names(loss) or ())


def _two_columns(given: ArrayInput) -> tuple[Float[AnyArray, "actions 2"], Bool[AnyArray, ""]]:
    loss = widen(as_array(given, "loss"))
    if loss.ndim != 2 or loss.shape[1] != 2 or len(loss) == 0:
        raise ValueError(f"loss must have shape (actions, 2); got {loss.shape}.")
    return loss, require(namespace(loss).isfinite(loss), "Costs must be finite.")
