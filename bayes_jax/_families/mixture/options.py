"""Checks the options of a fit of mixtures."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from bayes_jax._core.arrays import is_concrete, namespace, narrow, widen
from bayes_jax._core.checks import as_count, require
from bayes_jax._families.gaussian.shrinkage import by_class, given_amount
from bayes_jax._fitting.convergence import TOLERANCE
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names
from bayes_jax._models.model import check_model
from bayes_jax._sources.training_set import Schema

MIXTURE_TOLERANCE = 1e-2
"""Overlapping components creep for hundreds of further steps, which gain next to nothing."""


def checked_counts(given: Any, schema: Schema) -> Int[np.ndarray, " classes"] | None:
    """Each class's number of components, or None for "auto"."""
    classes = len(schema.labels)
    if isinstance(given, str):
        if given != "auto":
            raise ValueError(f"num_components must be integers or 'auto'; got {given!r}.")
        return None
    if given is None or isinstance(given, bool) or not is_concrete(given):
        raise ValueError(f"num_components must be integers, and static under jit; got {given!r}.")
    listed = np.asarray(by_name(given, "num_components", schema.labels))
    if listed.shape not in ((), (classes,)):
        raise ValueError(f"num_components must be one number, or one for each of {classes} classes.")
    return np.array(
        [as_count(count, "num_components") for count in np.broadcast_to(listed, classes).tolist()]
    )


def check_init(
    init: Any,
    schema: Schema,
    counts: Int[np.ndarray, " classes"] | None,
    covariance_type: str,
    num_starts: int,
) -> None:
    check_model(init)
    if init.density.log_proportions() is None or init.calibration is not None or num_starts != 1:
        raise ValueError(
            "init must be a model from gaussian_mixture or fit_mixture, with num_starts=1. Fit without "
            "init to start from the rows."
        )
    names = init.feature_names or schema.feature_names or ()
    for what, theirs, ours in (
        ("labels", list(init.labels), list(schema.labels)),
        ("num_components", init.num_components, "auto" if counts is None else int(counts.max())),
        ("covariance_type", init.covariance_type, covariance_type),
        ("numbers of features", init.num_features, schema.num_features),
        ("columns", list(names), list(schema.feature_names or names)),
    ):
        if theirs != ours:
            raise ValueError(f"init and this fit have different {what}: {theirs} and {ours}.")
    if is_concrete(init):
        require(
            np.count_nonzero(init.proportions, axis=1) <= counts,
            lambda c: f"init has more components in class {schema.labels[c]!r} than num_components allows.",
        )


def checked_shrinkage(
    shrinkage: NamedInput | str, labels: Names, dtype: np.dtype
) -> Float[Array, " #classes"] | None:
    amount = given_amount(by_class(shrinkage, labels), (len(labels),), "one for each class")
    return None if amount is None else narrow(amount.reshape(-1), dtype)


def checked_tolerance(
    given: ArrayInput | None, most: int, classes: int, dtype: np.dtype
) -> Float[Array, " classes"]:
    default = TOLERANCE if most == 1 else MIXTURE_TOLERANCE
    tolerance = widen(as_array(default if given is None else given, "tolerance"))
    require((tolerance >= 0) & (tolerance.ndim == 0), "tolerance must be a number, 0 or more.")
    return narrow(namespace(tolerance).broadcast_to(tolerance, (classes,)), dtype)
