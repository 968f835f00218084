"""Methods that exist only for some parameters. scikit-learn asks `hasattr` what an estimator can do."""

import types
from collections.abc import Callable
from typing import Any

from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._families.registry import is_mixture


class Unless:
    """A method that raises `AttributeError`, with the reason, while `why_not` gives one."""

    def __init__(self, why_not: Callable[[Any], str | None], method: Callable[..., Any]) -> None:
        self.why_not, self.method = why_not, method

    def __get__(self, estimator: Any, owner: type | None = None) -> Callable[..., Any]:
        if estimator is None:
            return self.method
        if reason := self.why_not(estimator):
            raise AttributeError(reason)
        return types.MethodType(self.method, estimator)


def why_no_partial_fit(estimator: Any) -> str | None:
    if estimator.family in ("tree", "best"):
        return (
            f"There is no partial_fit for family={estimator.family!r}, which reads the rows again. Call fit."
        )
    if estimator.family == "gaussian" and (
        is_mixture(estimator.num_components) or estimator.covariance_type in LowRank.names
    ):
        return (
            "There is no partial_fit for mixtures or low-rank covariances, which read all rows at each step. "
            "Call fit, or use one component and another covariance_type."
        )
    return None


def why_no_transform(estimator: Any) -> str | None:
    has_blocks = estimator.categorical is not None or not (
        estimator.binned is None or estimator.binned is False
    )
    if (
        estimator.family != "gaussian"
        or not str(estimator.covariance_type).startswith("tied")
        or is_mixture(estimator.num_components)
        or has_blocks
        or getattr(estimator, "_is_mixed", False)
    ):
        return "transform needs one Gaussian a class, a tied covariance, and no categorical or binned column."
    return None
