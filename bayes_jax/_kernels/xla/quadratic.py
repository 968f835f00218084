"""`quadratic`, tuned."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.tied import LinearRule
from bayes_jax._kernels.operands import Forms, Rows, Scores
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.xla import distances
from bayes_jax._kernels.xla.expanded import expanded_distances
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._kernels.xla.scorer import Scorer

MIN_EXPANDED_CLASSES = 16
"""With fewer diagonal classes, two matmuls gain nothing."""


def scorer(call: Call, plan: Plan) -> Scorer:
    forms: Forms = call.parameters
    scale, dtype = forms.scale, call.head.dtype
    classes, features = forms.means.high.shape
    density = RadialDensity(forms, call.head.log_outlier_level, partial=False)
    log_dets = scale.log_dets()[:, None, None]
    count = scale.used.sum()[None, None]
    extra_values = 0 if forms.df is None else classes

    def scores(squared: Array, linear: Array | None = None) -> Scores:
        if forms.df is None:
            return density.scores(squared, log_dets, count, linear)
        found = density.scores(plan.fence_scores(squared), log_dets, count)
        return dataclasses.replace(found, relative=plan.fence_scores(found.relative))

    if scale.layout.tied:
        rule = LinearRule(forms)
        planes = forms.hyperplanes or rule.hyperplanes()
        # With this scaling, values near the largest float, which often mean "no data", spoil their row.
        eps = float(jnp.finfo(dtype).eps)
        first = planes.weights if planes.directions is None else planes.directions
        products = distances.inner_products(first * eps, plan)
        second = None if planes.directions is None else distances.inner_products(planes.weights, plan)

        def score_linearly(rows: Rows) -> Scores:
            x = rows.x.astype(dtype)
            linear = products((x - planes.center[None, None]) / eps)
            linear = linear if second is None else second(jnp.moveaxis(linear, 0, -1))
            linear += planes.bias[:, None, None]
            return scores(rule.distances(x, linear, plan.argmax(linear)), linear)

        # In a column of enormous spread, that scaling would make the weights underflow.
        has_room = abs(scale.layout.diagonals(scale.factors)).min() > float(jnp.finfo(dtype).tiny) / eps**2
        error = jnp.where(has_room, planes.rounding_error(), jnp.inf)
        return Scorer(score_linearly, (1 + 2 * plan.splits(first)) * features + 8 + extra_values, error)

    factors = scale.used_factors()
    if scale.layout.dense:
        measure = distances.triangular_distances(factors, forms.means, plan)
        row_values = distances.triangular_row_values(classes, features, plan)
        rounding_error = distances.triangular_rounding_error(factors, forms.means, plan)
    elif scale.basis is not None or (
        features > distances.MAX_UNROLLED_FEATURES and classes >= MIN_EXPANDED_CLASSES
    ):
        measure, row_values, rounding_error = expanded_distances(forms, plan)
    else:
        measure = distances.diagonal_distances(factors, forms.means, plan)
        row_values = distances.diagonal_row_values(classes, features, plan)
        rounding_error = None
    return Scorer(
        lambda rows: scores(measure(rows.x.astype(dtype))), row_values + extra_values, rounding_error
    )
