"""Turns a call into the named arrays and flags that the C++ reads."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.operands import MAX_ROUNDING_ERROR, Forms, Head, Rows
from bayes_jax._kernels.operations import Call, ResultTypes


@dataclasses.dataclass(frozen=True)
class Arguments:
    operands: dict[str, Any]
    """One that is None is left out."""
    flags: dict[str, bool] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Arguments") -> "Arguments":
        return Arguments(self.operands | other.operands, self.flags | other.flags)


Launch: TypeAlias = Callable[[str, Arguments, ResultTypes], dict[str, Array]]
"""Runs the job of this name, and returns the outputs that were asked for."""


def _x(call: Call) -> Arguments:
    x, split = call.first_operand, call.split
    if split is None:
        return Arguments({"x": x})
    no_rows = np.zeros((0, x.shape[1]), x.dtype)
    return Arguments({"x": no_rows, "x_middle": split.middle, "x_ends": split.ends, "x_start": split.start})


def _rows(call: Call, rows: Rows) -> Arguments:
    return _x(call) | Arguments({"errors": rows.errors, "sources": rows.sources}, {"missing": rows.missing})


def _head(head: Head) -> Arguments:
    """Values for each row are widened by the kernel, a tile at a time."""
    operands = head.calibration_arrays()
    for field in dataclasses.fields(head):
        value = getattr(head, field.name)
        if isinstance(value, jax.Array):
            is_shared = value.ndim == field.metadata.get("rank", 0)
            operands[field.name] = value.astype(head.dtype) if is_shared else value
    return Arguments(operands)


def _labels(call: Call) -> Arguments:
    return Arguments({"classes": call.rows.classes.astype(np.int32), "weights": call.rows.weights})


def forms(given: Forms) -> Arguments:
    scale = given.scale
    limit = np.asarray(MAX_ROUNDING_ERROR, given.means.high.dtype)
    operands = {
        "means": given.means.high,
        "mean_remainders": given.means.low,
        "factors": scale.factors,
        "covariances": scale.covariances,
        "unit_exponents": scale.unit_exponents,
        "loadings": scale.loadings,
        "basis": scale.basis,
        "used": scale.used,
        "df": given.df,
        "log_proportions": given.log_proportions,
        "mixing": given.mixing,
        "max_rounding_error": limit if scale.layout.tied else None,
    }
    if (planes := given.hyperplanes) is not None:
        operands |= {name: getattr(planes, name) for name in ("center", "weights", "bias", "directions")}
    return Arguments(operands, {"dense": scale.layout.dense, "tied": scale.layout.tied})


def quadratic(call: Call, *, partial: bool = False) -> Arguments:
    log_level = call.head.log_outlier_level
    limits = None if log_level is None else RadialDensity(call.parameters, log_level, partial=partial).limits
    return forms(call.parameters) | Arguments({"limits": limits}) | _head(call.head) | _rows(call, call.rows)


def observed(call: Call) -> Arguments:
    return quadratic(call, partial=True)


def components(call: Call) -> Arguments:
    return forms(call.parameters) | _labels(call) | _rows(call, call.rows.rows)


def linear(call: Call) -> Arguments:
    given = call.parameters
    operands = {
        "weights": given.weights,
        "bias": given.bias,
        "complement": given.complement,
        "max_rounding_error": np.asarray(MAX_ROUNDING_ERROR, call.dtype),
    }
    return Arguments(operands, {"nonnegative": given.nonnegative}) | _head(call.head) | _rows(call, call.rows)


def lookup(call: Call) -> Arguments:
    table = Arguments(
        {"entries": call.parameters.entries, "sizes": np.array(call.parameters.sizes, np.int32)}
    )
    return table | _head(call.head) | _rows(call, call.rows)


def scores(call: Call) -> Arguments:
    names = ("relative", "log_likelihood", "squared_distance", "outlying")
    operands = {name: getattr(call.rows, name) for name in names}
    return Arguments(operands, {"may_overflow": call.rows.may_overflow}) | _head(call.head)


def entries(call: Call) -> Arguments:
    given = call.rows
    return Arguments(
        {"values": given.values, "columns": given.columns, "spans": given.spans, "table": call.parameters}
    )


def members(call: Call) -> Arguments:
    layout = call.parameters.layout
    return _x(call) | _labels(call) | Arguments({}, {"dense": layout.dense, "tied": layout.tied})
