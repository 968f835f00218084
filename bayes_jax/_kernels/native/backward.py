"""What the backward passes of all native kernels share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from bayes_jax._core.arrays import safe_divide
from bayes_jax._kernels.memory.tiling import map_rows
from bayes_jax._kernels.numerics.statistics import Statistics
from bayes_jax._kernels.operands import Rows, Scores, Weights
from bayes_jax._kernels.operations import REDUCE, Backward, Call

X, ERRORS, LOG_PRIORS = "rows.x", "rows.errors", "head.log_priors"
WEIGHTS, BIAS, COMPLEMENT = "parameters.weights", "parameters.bias", "parameters.complement"
ENTRIES = "parameters.entries"
"""These are the paths of a call's operands."""
SCORE_OUTPUTS = {
    "relative": "rows.relative",
    "log_likelihood": "rows.log_likelihood",
    "squared_mahalanobis": "rows.squared_distance",
}
"""The outputs that are the operands of `reduce`, and their paths there."""


def completed(call: Call, found: Mapping[str, Array]) -> dict[str, Array]:
    """The result of a `vjp`, from the cotangents that are not 0, in any precision."""
    return {
        path: found[path].astype(result.dtype) if path in found else jnp.zeros(result.shape, result.dtype)
        for path, result in call.result_types().items()
    }


def like_errors(by_value: Array, rows: Rows) -> Array:
    """The cotangent of the rows' errors, from that of each value's. One error bar may serve all features."""
    assert rows.errors is not None
    return (by_value.sum(axis=1) if rows.errors.shape[1:] == (1,) else by_value).reshape(rows.errors.shape)


def has_plain_forms(call: Call) -> bool:
    """Whether the closed forms of `form_sums.py` give all that is wanted."""
    forms, backward = call.parameters, call.backward
    is_of_sources = {"rows.sources", "parameters.mixing"} & set(backward.wanted)
    is_of_nearest = forms.log_proportions is not None and "squared_mahalanobis" in backward.cotangents
    return not (forms.scale.is_low_rank or is_of_sources or is_of_nearest)


def through_scores(
    call: Call, forward: Callable[[Call], Any], backward: Callable[[Call], dict[str, Array]]
) -> dict[str, Array]:
    """Serves a head that a kernel cannot go back through. The reference does that, on written scores."""
    given, head = call.backward, call.head
    names = ["relative"]
    if {"log_likelihood", "log_discriminant", "log_evidence", "squared_mahalanobis"} & set(given.cotangents):
        names += ["log_likelihood"] + ["squared_mahalanobis"] * ("squared_mahalanobis" in given.cotangents)
    outlying = ["outlying"] * (head.log_outlier_level is not None)
    scoring = head.for_scores(*names, *outlying, log_outlier_level=head.log_outlier_level)
    found = forward(Call(call.operation.forward, call.rows, call.parameters, scoring))
    scores = Scores(
        found["relative"],
        found.get("log_likelihood"),
        found.get("squared_mahalanobis"),
        found.get("outlying"),
        call.operation.forward.may_overflow,
    )
    of_head = [path for path in given.wanted if path.startswith("head.")]
    of_rest = tuple(path for path in given.wanted if path not in of_head)
    wanted = tuple(sorted(of_head + [SCORE_OUTPUTS[name] for name in names if of_rest]))
    outer = Call(REDUCE.vjp, scores, None, dataclasses.replace(head, outputs=tuple(given.cotangents)))
    cotangents = REDUCE.vjp.reference(
        dataclasses.replace(outer, backward=Backward(given.cotangents, wanted)), map_rows
    )
    if of_rest:
        inner = Backward({name: cotangents[SCORE_OUTPUTS[name]] for name in names}, of_rest)
        cotangents |= backward(dataclasses.replace(call, head=head.for_scores(*names), backward=inner))
    return completed(call, cotangents)


def linear_slopes(given: Weights) -> Array:
    """The derivative of each class's score in each feature. A value that rules a class out has none."""
    slopes = _where_possible(given.weights, given.weights)
    return (
        slopes if given.complement is None else slopes - _where_possible(given.complement, given.complement)
    )


def linear_cotangents(sums: Mapping[str, Array], given: Weights) -> dict[str, Array]:
    """The weights' cotangents from the scores' sums: alone, times the `values`, and at the `zeros`."""
    found = {BIAS: sums["counts"]}
    if "values" in sums:
        found[WEIGHTS] = _where_possible(given.weights, sums["values"])
    if "zeros" in sums:
        assert given.complement is not None
        found[COMPLEMENT] = _where_possible(given.complement, sums["zeros"])
    return found


def _where_possible(weights: Array, values: Array) -> Array:
    return jnp.where(weights == -jnp.inf, 0, values)


def moments_map(call: Call, statistics: Statistics) -> dict[str, Array]:
    """A row's cotangent is its weight times its class's `slopes (x - means) + offsets`."""
    cotangents, layout = call.backward.cotangents, call.parameters.layout
    of_means = cotangents.get("means", jnp.zeros_like(statistics.means))
    of_scatter = cotangents.get("scatter", jnp.zeros_like(statistics.scatter))
    return {
        "means": statistics.means,
        "offsets": safe_divide(of_means, statistics.counts[:, None]),
        "slopes": of_scatter + (of_scatter.mT if layout.dense else of_scatter),
    }
