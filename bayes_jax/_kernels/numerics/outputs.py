"""The outputs that a `Head` can ask for, defined once for the back ends that are written in JAX.

Inside a tile, scores are class-major: `(classes, *rows)`. Elementwise code then runs along the rows, which is
the axis that is long enough to fill a vector register or a warp.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from bayes_jax._core.actions import INVALID, OUTLIER
from bayes_jax._core.arrays import nan_unless
from bayes_jax._kernels.operands import Head, Scores

BY_ROW = ("action", "risk", "confidence", "log_evidence")
BY_CLASS = (
    "relative",
    "outlying",
    "squared_mahalanobis",
    "log_likelihood",
    "log_discriminant",
    "posterior",
    "log_posterior",
)
BY_PLACE = ("top_indices", "top_log_posterior")
"""These outputs have the `top` most probable classes, best first. Of equals, the lower index comes first."""
TIE_ULPS = 4
"""Risks this close are a tie, because equal sums differ by rounding if their terms come in another order."""


def class_major(head: Head, row_axes: int) -> Head:
    """Moves the row axes of each field to the end. A field that all rows share gets axes of length 1."""
    moved: dict[str, Any] = {}
    for field in dataclasses.fields(head):
        value = getattr(head, field.name)
        rank = field.metadata.get("rank")
        if value is not None and rank is not None:
            value = value.astype(head.dtype).reshape((1,) * (rank + row_axes - value.ndim) + value.shape)
            moved[field.name] = jnp.moveaxis(value, tuple(range(row_axes)), tuple(range(-row_axes, 0)))
    return dataclasses.replace(head, **moved)


@runtime_checkable
class Posterior(Protocol):
    """A back end's arithmetic on log-discriminants. Its values for a row that is not valid are arbitrary."""

    def is_valid(self) -> Bool[Array, " *rows"]:
        """Whether the largest log-discriminant is finite."""

    def is_scored(self, may_overflow: bool) -> Bool[Array, " *rows"]:
        """Like `is_valid`, but true also where all are minus infinity, unless that may be an overflow."""

    def log_posterior(self) -> Float[Array, "classes ..."]: ...

    def posterior(self) -> Float[Array, "classes ..."]: ...

    def log_total(self) -> Float[Array, " *rows"]:
        """The `logsumexp` of the log-discriminants."""

    def confidence(self) -> Float[Array, " *rows"]: ...

    def any_possible(self, among: Bool[Array, "classes ..."]) -> Bool[Array, " *rows"]:
        """Whether any of the marked classes has a log-discriminant above minus infinity."""

    def decide(self, head: Head) -> tuple[Int32[Array, " *rows"], Float[Array, " *rows"]]:
        """The action of least risk, `REJECT` or `INVALID`, and its risk."""

    def risk_of(self, action: Int32[Array, " *rows"], head: Head) -> Float[Array, " *rows"]: ...


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Each public property is an output. Only what is read gets computed."""

    _scores: Scores
    _head: Head
    _posterior_of: Callable[[Array], Posterior]

    @functools.cached_property
    def _posterior(self) -> Posterior:
        return self._posterior_of(self._scores.relative + self._head.log_priors)

    @functools.cached_property
    def _decision(self) -> tuple[Int32[Array, " *rows"], Float[Array, " *rows"]]:
        head = self._head
        outlying = self._scores.outlying
        if head.log_weights is None:
            action, risk = self._posterior.decide(head)
        else:
            action, _ = self._posterior_of(self._scores.relative + head.log_weights).decide(head)
            risk = self._posterior.risk_of(action, head)
        if head.log_outlier_level is not None and outlying is not None:
            valid = (action != INVALID) & ~jnp.isnan(head.log_outlier_level)
            action = jnp.where(self._posterior.any_possible(~outlying), action, OUTLIER)
            action = jnp.where(valid, action, INVALID)
        return action, risk

    @property
    def _is_decided(self) -> Bool[Array, " *rows"]:
        return (self.action != INVALID) & self._posterior.is_valid()

    @property
    def _raw_log_likelihood(self) -> Float[Array, "classes ..."]:
        return self._scores.relative if self._scores.log_likelihood is None else self._scores.log_likelihood

    @functools.cached_property
    def _is_scored(self) -> Bool[Array, "1 ..."]:
        likelihoods = self._posterior_of(self._raw_log_likelihood)
        return likelihoods.is_scored(self._scores.may_overflow)[None]

    @property
    def relative(self) -> Float[Array, "classes ..."]:
        # A bad row passes no cotangent on.
        return nan_unless(~jnp.isnan(self._scores.relative), self._scores.relative)

    @property
    def outlying(self) -> Bool[Array, "classes ..."] | None:
        return self._scores.outlying

    @property
    def log_likelihood(self) -> Float[Array, "classes ..."]:
        return nan_unless(self._is_scored, self._raw_log_likelihood)

    @property
    def squared_mahalanobis(self) -> Float[Array, "classes ..."]:
        assert self._scores.squared_distance is not None
        return nan_unless(self._is_scored, self._scores.squared_distance)

    @property
    def log_discriminant(self) -> Float[Array, "classes ..."]:
        return nan_unless(self._is_scored, self._raw_log_likelihood + self._head.log_priors)

    @property
    def log_posterior(self) -> Float[Array, "classes ..."]:
        return nan_unless(self._posterior.is_valid()[None], self._posterior.log_posterior())

    @property
    def posterior(self) -> Float[Array, "classes ..."]:
        return nan_unless(self._posterior.is_valid()[None], self._posterior.posterior())

    @functools.cached_property
    def _top(self) -> list[Array]:
        found = lax.top_k(jnp.moveaxis(self._posterior.log_posterior(), 0, -1), self._head.top or 1)
        return [jnp.moveaxis(part, -1, 0) for part in found]

    @property
    def top_log_posterior(self) -> Float[Array, "top ..."]:
        return nan_unless(self._posterior.is_valid()[None], self._top[0])

    @property
    def top_indices(self) -> Int32[Array, "top ..."]:
        return jnp.where(self._posterior.is_valid()[None], self._top[1], INVALID)

    @property
    def log_evidence(self) -> Float[Array, " *rows"]:
        joint = self._posterior
        if self._scores.log_likelihood is not None:
            joint = self._posterior_of(self._scores.log_likelihood + self._head.log_priors)
        return nan_unless(joint.is_scored(self._scores.may_overflow), joint.log_total())

    @property
    def action(self) -> Int32[Array, " *rows"]:
        return self._decision[0]

    @property
    def risk(self) -> Float[Array, " *rows"]:
        return nan_unless(self._is_decided, self._decision[1])

    @property
    def confidence(self) -> Float[Array, " *rows"]:
        return nan_unless(self._is_decided, self._posterior.confidence())
