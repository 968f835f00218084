"""From log-discriminants to posteriors and actions."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.actions import INVALID, REJECT
from bayes_jax._core.logspace import largest
from bayes_jax._core.products import matmul
from bayes_jax._kernels.numerics.outputs import TIE_ULPS
from bayes_jax._kernels.operands import Head


class PlainPosterior:
    """See `Posterior`. An invalid row gets equal weights, so that its NaN cannot reach a gradient."""

    def __init__(self, discriminant: Float[Array, "classes rows"]) -> None:
        self.discriminant = discriminant
        frozen = lax.stop_gradient(discriminant)
        # A vectorized maximum or minimum on a CPU may skip NaN, and a sum does not.
        self.top = jnp.where(jnp.isnan(abs(frozen).sum(axis=0)), jnp.nan, frozen.max(axis=0))

    @functools.cached_property
    def log_weights(self) -> Float[Array, "classes rows"]:
        return jnp.where(self.is_valid()[None], self.discriminant - self.top[None], 0)

    @functools.cached_property
    def weights(self) -> Float[Array, "classes rows"]:
        """The posterior, scaled so that its largest entry is 1."""
        return jnp.exp(self.log_weights)

    @functools.cached_property
    def total(self) -> Float[Array, " rows"]:
        return self.weights.sum(axis=0)

    def is_valid(self) -> Bool[Array, " rows"]:
        return jnp.isfinite(self.top)

    def is_scored(self, may_overflow: bool) -> Bool[Array, " rows"]:
        return self.is_valid() if may_overflow else self.top < jnp.inf

    def log_posterior(self) -> Float[Array, "classes rows"]:
        return self.log_weights - jnp.log(self.total)[None]

    def posterior(self) -> Float[Array, "classes rows"]:
        return self.weights / self.total[None]

    def log_total(self) -> Float[Array, " rows"]:
        return self.top + jnp.log(self.total)

    def confidence(self) -> Float[Array, " rows"]:
        return largest(self.weights, 0) / self.total

    def any_possible(self, among: Bool[Array, "#classes #rows"]) -> Bool[Array, " rows"]:
        return (among & (self.discriminant > -jnp.inf)).any(axis=0)

    def risk_of(self, action: Int32[Array, " rows"], head: Head) -> Float[Array, " rows"]:
        if head.loss is None:
            return _without(action, self.weights, 0).sum(axis=0) / self.total
        return (head.loss[..., 0].T[:, action] * self.weights).sum(axis=0) / self.total

    def decide(self, head: Head) -> tuple[Int32[Array, " rows"], Float[Array, " rows"]]:
        # Risks stay scaled by `total` until the end, which changes no comparison. They also leave out what
        # each class costs under any action, because that would round their differences away.
        tolerance = TIE_ULPS * float(jnp.finfo(self.top.dtype).eps)
        most_probable = lax.argmax(lax.stop_gradient(self.discriminant), 0, jnp.int32)
        valid = self.is_valid()
        if head.loss is None:
            unavoidable = jnp.zeros((1, 1), self.top.dtype)
            action = most_probable
            risk = _without(most_probable, self.weights, 0).sum(axis=0)
        else:
            unavoidable = lax.stop_gradient(jnp.nan_to_num(head.loss.min(axis=0), posinf=0, neginf=0))
            regret = head.loss - unavoidable[None]
            has_costs = jnp.isfinite(regret).all(axis=(0, 1))
            action, risk = self._least_risk(jnp.where(has_costs[None, None], regret, 0), tolerance)
            valid &= has_costs
        reject = jnp.zeros_like(valid)
        if head.min_margin is not None:
            runner_up = _without(most_probable, self.discriminant, -jnp.inf).max(axis=0)
            reject |= self.top - runner_up < head.min_margin
            valid &= head.min_margin >= 0
        if head.reject_cost is not None:
            finite = jnp.isfinite(head.reject_cost)
            cost = jnp.where(finite, head.reject_cost, 0) - unavoidable
            reject_risk = cost[0] * self.total if len(cost) == 1 else (cost * self.weights).sum(axis=0)
            allowed = ~self.any_possible(~finite)
            reject |= allowed & (reject_risk < risk - tolerance * abs(risk))
            risk = jnp.where(reject & allowed, reject_risk, risk)
            valid &= (head.reject_cost > -jnp.inf).all(axis=0)
        if head.loss is not None:
            risk += (unavoidable * self.weights).sum(axis=0)
        return jnp.where(valid, jnp.where(reject, REJECT, action), INVALID), risk / self.total

    def _least_risk(
        self, loss: Float[Array, "actions classes #rows"], tolerance: float
    ) -> tuple[Int32[Array, " rows"], Float[Array, " rows"]]:
        """The lowest action whose risk ties with the least, and that risk."""
        is_shared = loss.shape[-1] == 1
        risks = matmul(loss[..., 0], self.weights) if is_shared else (loss * self.weights[None]).sum(axis=1)
        frozen = lax.stop_gradient(risks)
        least = frozen.min(axis=0, keepdims=True)
        order = lax.broadcasted_iota(jnp.int32, risks.shape, 0)
        first_tie = jnp.where(frozen <= least + tolerance * abs(least), order, len(risks) - 1).min(axis=0)
        # XLA may compute a risk twice and round it in two ways, and then none would tie with the least.
        action = jnp.minimum(first_tie, lax.argmin(frozen, 0, jnp.int32))
        return action, jnp.take_along_axis(risks, action[None], axis=0)[0]


def _without(
    index: Int32[Array, " rows"], values: Float[Array, "classes rows"], fill: float
) -> Float[Array, "classes rows"]:
    return jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, 0) == index[None], fill, values)
