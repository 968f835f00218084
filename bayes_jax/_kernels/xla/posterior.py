"""From a tile's log-discriminants to posteriors and actions. The reference explains the formulas."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.actions import INVALID, REJECT
from bayes_jax._kernels.numerics.outputs import TIE_ULPS
from bayes_jax._kernels.operands import Head
from bayes_jax._kernels.xla.distances import ClassScores
from bayes_jax._kernels.xla.plans import Plan

RowValues = Float[Array, "blocks lanes"]
Actions = Int32[Array, "blocks lanes"]


class TunedPosterior:
    """See `Posterior`. Each part is computed only if it is read."""

    def __init__(self, discriminant: ClassScores, plan: Plan) -> None:
        self.discriminant = discriminant
        self.plan = plan
        self.tolerance = TIE_ULPS * float(jnp.finfo(discriminant.dtype).eps)

    @functools.cached_property
    def top(self) -> RowValues:
        return self.plan.max(self.discriminant)

    @functools.cached_property
    def stored_top(self) -> RowValues:
        """The maximum is stored, so that XLA does not compute it again for each class."""
        return self.plan.fence(self.top)

    @functools.cached_property
    def most_probable(self) -> Actions:
        return self.plan.argmax(self.discriminant)

    @functools.cached_property
    def log_weights(self) -> ClassScores:
        top = self.stored_top[None]
        return jnp.where(jnp.isfinite(top), self.discriminant - top, 0)

    @functools.cached_property
    def weights(self) -> ClassScores:
        """The posterior, scaled so that its largest entry is 1."""
        if not self.plan.fenced and self.plan.unrolls_classes(len(self.discriminant)):
            # With an `exp` for each class, a GPU fuses it into its readers and stores no array of them all.
            valid = self.is_valid()
            return jnp.stack([jnp.exp(jnp.where(valid, score - self.top, 0)) for score in self.discriminant])
        return self.plan.fence_scores(jnp.exp(self.log_weights))

    @functools.cached_property
    def total(self) -> RowValues:
        return self.plan.sum(self.weights)

    def is_valid(self) -> Bool[Array, "blocks lanes"]:
        return jnp.isfinite(self.top)

    def is_scored(self, may_overflow: bool) -> Bool[Array, "blocks lanes"]:
        return jnp.isfinite(self.stored_top) if may_overflow else self.stored_top < jnp.inf

    def log_posterior(self) -> ClassScores:
        return self.log_weights - self.plan.fence(jnp.log(self.total))[None]

    def posterior(self) -> ClassScores:
        return jnp.exp(self.log_weights) / self.plan.fence(self.total)[None]

    def log_total(self) -> RowValues:
        return self.top + jnp.log(self.total)

    def confidence(self) -> RowValues:
        return self.plan.max(self.weights) / self.total

    def any_possible(self, among: Bool[Array, "#classes #blocks #lanes"]) -> Bool[Array, "blocks lanes"]:
        return self.plan.max(jnp.where(among, self.discriminant, -jnp.inf)) > -jnp.inf

    def risk_of(self, action: Actions, head: Head) -> RowValues:
        if head.loss is None:
            return self._weight_of_others(action) / self.total
        return self.plan.dot(head.loss[..., 0, 0].T[:, action], self.weights) / self.total

    def decide(self, head: Head) -> tuple[Actions, RowValues]:
        unavoidable = None
        if head.loss is None:
            action, valid = self.most_probable, self.is_valid()
            risk = self._weight_of_others(action)
        else:
            unavoidable = jnp.nan_to_num(head.loss.min(axis=0), posinf=0, neginf=0)
            action, risk, valid = self._least_risk(head.loss - unavoidable[None])
        reject = jnp.zeros_like(valid)
        if head.min_margin is not None:
            runner_up = self.plan.max(
                jnp.where(self._is_class(self.most_probable), -jnp.inf, self.discriminant)
            )
            reject |= self.top - runner_up < head.min_margin
            valid &= head.min_margin >= 0
        if head.reject_cost is not None:
            reject_risk, allowed = self._reject_risk(head.reject_cost, unavoidable)
            reject |= allowed & (reject_risk < risk - self.tolerance * abs(risk))
            risk = jnp.where(reject & allowed, reject_risk, risk)
            valid &= (head.reject_cost > -jnp.inf).all(axis=0)
        if unavoidable is not None:
            risk += self.plan.dot(unavoidable, self.weights)
        return jnp.where(valid, jnp.where(reject, REJECT, action), INVALID), risk / self.total

    def _is_class(self, index: Actions) -> Bool[Array, "classes blocks lanes"]:
        return lax.broadcasted_iota(jnp.int32, self.discriminant.shape, 0) == index[None]

    def _weight_of_others(self, action: Actions) -> RowValues:
        if self.plan.unrolls_classes(len(self.weights)):
            return functools.reduce(
                lax.add, (jnp.where(action == c, 0, weight) for c, weight in enumerate(self.weights))
            )
        return jnp.where(self._is_class(action), 0, self.weights).sum(axis=0)

    def _least_risk(
        self, loss: Float[Array, "actions classes #blocks #lanes"]
    ) -> tuple[Actions, RowValues, Bool[Array, "blocks lanes"]]:
        has_costs = jnp.isfinite(loss).all(axis=(0, 1))
        loss = jnp.where(has_costs[None, None], loss, 0)
        if has_costs.size == 1:
            gains = self.plan.mix(-loss[..., 0, 0], self.weights)
        else:
            gains = -self.plan.sum(loss.swapaxes(0, 1) * self.weights[:, None])
        return self.plan.argmax(gains, self.tolerance), -self.plan.max(gains), self.is_valid() & has_costs

    def _reject_risk(
        self, cost: Float[Array, "#classes #blocks #lanes"], unavoidable: Array | None
    ) -> tuple[RowValues, Bool[Array, "#blocks #lanes"]]:
        """The risk of rejecting, and whether it is finite."""
        finite = jnp.isfinite(cost)
        cost = jnp.where(finite, cost, 0)
        cost = cost if unavoidable is None else cost - unavoidable
        risk = cost[0] * self.total if len(cost) == 1 else self.plan.dot(cost, self.weights)
        return risk, finite[0] if len(finite) == 1 else ~self.any_possible(~finite)
