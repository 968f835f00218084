"""The scores of blocks of columns that are independent within each class, and so add."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from bayes_jax._kernels.operands import Head, Scores, Summary

NEED_LOG_LIKELIHOOD = {"log_likelihood", "log_discriminant", "log_evidence", "squared_mahalanobis"}
"""The other outputs depend only on the differences between a row's log-likelihoods."""


def needs_density(head: Head) -> bool:
    return not NEED_LOG_LIKELIHOOD.isdisjoint(head.outputs)


def outputs_of_block(head: Head, *, has_distances: bool) -> list[str]:
    """What each block must give for the outputs of `head`."""
    wanted = {
        "relative": True,
        "log_likelihood": needs_density(head),
        "squared_mahalanobis": has_distances and "squared_mahalanobis" in head.outputs,
        "outlying": head.log_outlier_level is not None,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def scores_of_block(found: Summary, *, has_distances: bool) -> Scores:
    others = found.get("log_likelihood"), found.get("squared_mahalanobis"), found.get("outlying")
    return Scores(found["relative"], *others, may_overflow=has_distances)


def joint_scores(parts: list[Scores]) -> Scores:
    log_likelihood = None
    if any(part.log_likelihood is not None for part in parts):
        log_likelihood = combined(
            jnp.add, (part.relative if part.log_likelihood is None else part.log_likelihood for part in parts)
        )
    return Scores(
        combined(jnp.add, (part.relative for part in parts)),
        log_likelihood,
        combined(jnp.add, (part.squared_distance for part in parts)),
        combined(jnp.logical_or, (part.outlying for part in parts)),
        may_overflow=any(part.may_overflow for part in parts),
    )


def combined(operation: Callable[[Any, Any], Any], terms: Iterable[Any]) -> Any:
    """Reduces the terms that are not None, and gives None if all are."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operation, present) if present else None
