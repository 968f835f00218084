"""Random operands with the dtypes and widths of traced ones, on which a kernel can be checked."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._core.points import Points
from bayes_jax._kernels.operands import Entries, Forms, Head, LabeledRows, Members, NoisyRows, Rows, Scale
from bayes_jax._kernels.operations.base import Call

ROWS = 777
"""On a GPU they fill more than one block, and end within another."""


def like(given: Any, values: Any) -> Any:
    """The values in the dtype of the operand, or None if the call lacks it."""
    return None if given is None else np.asarray(values).astype(given.dtype)


def _values(given: Any, rng: np.random.Generator) -> np.ndarray:
    shape = (ROWS, given.shape[1])
    is_float = jnp.issubdtype(given.dtype, jnp.floating)
    return rng.normal(size=shape) if is_float else rng.integers(2, size=shape).astype(float)


def rows(given: Rows, rng: np.random.Generator, x: np.ndarray | None = None, *, spoiled: bool = True) -> Rows:
    """Adds gaps, errors and a few bad values to `x`, as far as the given rows can hold them."""
    x = _values(given.x, rng) if x is None else x
    if jnp.issubdtype(given.x.dtype, jnp.floating):
        x[rng.random(x.shape) < given.missing * rng.random((ROWS, 1))] = np.nan
        if spoiled:
            x[::50, -1] = np.inf
    errors = None if given.errors is None else rng.random((ROWS, *given.errors.shape[1:2]))
    if errors is not None and given.has_correlated_errors:
        errors = errors[:, None] * errors[..., None] / 4 + np.eye(x.shape[1])
    sources = None if given.sources is None else rng.uniform(0.1, 1, (ROWS, given.sources.shape[1]))
    return Rows(like(given.x, x), like(given.errors, errors), given.missing, like(given.sources, sources))


def labels(given: Members | LabeledRows, num_classes: int, rng: np.random.Generator) -> tuple[Any, Any]:
    """Each row's class and weight."""
    return like(given.classes, rng.integers(num_classes, size=ROWS)), like(
        given.weights, rng.random(ROWS) + 1
    )


def members(given: Members, num_classes: int, rng: np.random.Generator) -> Members:
    return Members(like(given.x, _values(given.x, rng)), *labels(given, num_classes, rng))


def entries(given: Entries, features: int, rng: np.random.Generator) -> Entries:
    bounds = np.cumsum(np.append(0, rng.poisson(3, ROWS)))
    return Entries(
        like(given.values, rng.poisson(2, bounds[-1])),
        like(given.columns, rng.integers(features, size=bounds[-1])),
        like(given.spans, np.stack([bounds[:-1], bounds[1:]], axis=1)),
    )


def coefficients(given: Any, rng: np.random.Generator) -> Any:
    """Small negative numbers for each leaf, as logarithms of probabilities are."""
    return jax.tree.map(lambda leaf: like(leaf, -rng.random(leaf.shape) / leaf.shape[-1] ** 0.5), given)


def forms(given: Forms, rng: np.random.Generator, distance: float = 0) -> Forms:
    high = given.means.high
    scale = given.scale
    count, features = high.shape
    stack = len(scale.factors)
    factors = rng.uniform(0.8, 1.2, (stack, features))
    covariances: np.ndarray = factors**-2
    if scale.layout.dense:
        factors = (
            factors[:, None] * np.eye(features) + np.tril(rng.normal(size=scale.factors.shape), -1) / features
        )
        covariances = np.linalg.inv(factors.mT @ factors)
    means = like(
        high, rng.normal(size=high.shape) / features**0.5 + distance * (np.arange(count) % 2)[:, None]
    )
    log_proportions = given.log_proportions
    return Forms(
        Points(means, 0 * means),
        Scale(
            like(high, factors),
            like(scale.covariances, covariances),
            like(scale.used, np.ones(features)),
            scale.layout,
            like(scale.unit_exponents, np.arange(features) % 2),
        ),
        like(given.df, rng.uniform(3, 9, count)),
        None if log_proportions is None else like(log_proportions, -rng.random(log_proportions.shape)),
        None if given.mixing is None else like(given.mixing, rng.normal(size=given.mixing.shape)),
    )


def head(given: Head, rng: np.random.Generator) -> Head:
    """Numbers between 0 and 1 serve for every setting but the outlier level's logarithm."""
    fields = {}
    for field in dataclasses.fields(given):
        value = getattr(given, field.name)
        if isinstance(value, jax.Array):
            has_rows = value.ndim > field.metadata.get("rank", 0)
            fields[field.name] = like(value, rng.random((ROWS,) * has_rows + value.shape[has_rows:]))
    if given.log_outlier_level is not None:
        fields["log_outlier_level"] = np.log(fields["log_outlier_level"])
    fields["calibration"] = jax.tree.map(lambda leaf: like(leaf, rng.random(leaf.shape)), given.calibration)
    return dataclasses.replace(given, **fields, memory_budget=None)


def quadratic_inputs(call: Call, rng: np.random.Generator) -> list[tuple[Rows, Forms]]:
    """Classes that are far apart may take code of their own."""
    layout = call.parameters.scale.layout
    distances = (0, 1000) if layout.tied or layout.dense else (0,)
    drawn = rows(call.rows, rng)
    return [(drawn, forms(call.parameters, rng, distance)) for distance in distances]


def observed_inputs(call: Call, rng: np.random.Generator) -> list[tuple[Rows, Forms]]:
    return [(rows(call.rows, rng), forms(call.parameters, rng))]


def sampled_inputs(call: Call, rng: np.random.Generator) -> list[tuple[NoisyRows, Forms]]:
    """Each row is much work, so few are needed."""
    given: NoisyRows = call.rows
    shape = (64, given.x.shape[1])
    drawn = dataclasses.replace(
        given,
        x=like(given.x, rng.normal(size=shape)),
        scales=like(given.scales, rng.random(shape)),
        df=like(given.df, rng.uniform(3, 9, shape)),
        keys=like(given.keys, rng.integers(2**32, size=(shape[0], 2))),
        visible=like(given.visible, rng.random(shape) < 0.7),
    )
    return [(drawn, forms(call.parameters, rng))]


def linear_inputs(call: Call, rng: np.random.Generator) -> list[tuple[Rows, Any]]:
    x = _values(call.rows.x, rng)
    if call.parameters.complement is not None:
        x = (x > 0).astype(float)
    if call.parameters.nonnegative:
        x[1::2] = abs(x[1::2])
    return [(rows(call.rows, rng, x), coefficients(call.parameters, rng))]


def lookup_inputs(call: Call, rng: np.random.Generator) -> list[tuple[Rows, Any]]:
    sizes = call.parameters.sizes
    codes = rng.integers(sizes, size=(ROWS, len(sizes))).astype(float)
    return [(rows(call.rows, rng, codes), coefficients(call.parameters, rng))]


def reduce_inputs(call: Call, rng: np.random.Generator) -> list[tuple[Any, None]]:
    return [(jax.tree.map(lambda leaf: like(leaf, _values(leaf, rng)), call.rows), None)]
