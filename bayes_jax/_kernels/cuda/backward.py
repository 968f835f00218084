"""The backward passes. XLA goes back through the head, and a kernel from the scores to the rest."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core import segments
from bayes_jax._core.products import matmul
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.cuda import moments, observed, scoring
from bayes_jax._kernels.cuda.program import THREADS, Kernel, Launch, Program
from bayes_jax._kernels.cuda.sums import FormSummer, term_sums
from bayes_jax._kernels.native import backward
from bayes_jax._kernels.numerics import form_sums
from bayes_jax._kernels.numerics.tied import LinearRule
from bayes_jax._kernels.operands import MAX_ROUNDING_ERROR, Forms, is_usable
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.xla.backend import Xla

MAX_TABLE_VALUES = 4096
"""Each value of a look-up table is a term of every row."""
FORM_PATHS = {*form_sums.MEANS, form_sums.FACTORS, form_sums.DF, form_sums.PROPORTIONS}


def _through_head(
    forward: Kernel, supports: Callable[[Call], bool], run: Callable[[Call, Launch], dict[str, Array]]
) -> Kernel:
    """`run` takes the cotangents of the scores. XLA finds those scores if the `forward` kernel cannot."""

    def scores(call: Call, launch: Launch) -> dict[str, Array]:
        if forward.supports(call):
            return forward.run(call, launch)
        return Xla().run(call, Target("cuda"))

    return Kernel(
        supports,
        lambda call, launch: backward.through_scores(
            call, lambda scoring: scores(scoring, launch), lambda inner: run(inner, launch)
        ),
    )


def _of_scores(call: Call) -> Float[Array, "rows classes"]:
    cotangents = call.backward.cotangents
    return cotangents["relative"] + cotangents.get("log_likelihood", 0)


def _supports_forms(call: Call) -> bool:
    is_of_matrices = call.rows.has_correlated_errors and backward.ERRORS in call.backward.wanted
    fits = FormSummer(call.rows, call.parameters).is_supported(len(call.parameters.means.high))
    return fits and backward.has_plain_forms(call) and not is_of_matrices


def _forms(call: Call, launch: Launch) -> dict[str, Array]:
    forms: Forms = call.parameters
    is_plain = forms.df is None and forms.log_proportions is None and forms.scale.covariances is None
    if not (is_plain and forms.scale.layout.tied and set(call.backward.cotangents) == {"relative"}):
        return _each_form(call, launch)
    rule = LinearRule(forms)
    return lax.cond(
        rule.hyperplanes().rounding_error() < MAX_ROUNDING_ERROR,
        lambda: _about_center(call, launch, rule),
        lambda: _each_form(call, launch),
    )


def _each_form(call: Call, launch: Launch) -> dict[str, Array]:
    forms: Forms = call.parameters
    wanted = call.backward.wanted
    summer = FormSummer(call.rows, forms)
    count = len(forms.means.high)
    blocks = -(-call.num_rows // summer.block_rows(count))
    inputs = {
        "of_scores": _of_scores(call),
        "of_squared": call.backward.cotangents.get("squared_mahalanobis"),
    }
    if form_sums.DF in wanted:
        inputs["peak_slopes"] = form_sums.peak_slopes(forms, partial=summer.is_observed)
    by_row = {"of_x": backward.X, "of_errors": backward.ERRORS}
    outputs = {name: call.rows.x.shape for name, path in by_row.items() if path in wanted}
    if FORM_PATHS & set(wanted):
        outputs["totals"] = (blocks, count, *summer.totals_shape())
    results = launch(summer.program(inputs, outputs, blocks)) if outputs else {}
    found = {path: results[name] for name, path in by_row.items() if name in results}
    if backward.ERRORS in found:
        found[backward.ERRORS] = backward.like_errors(found[backward.ERRORS], call.rows)
    if "totals" in results:
        coloring = form_sums.colorings(forms.scale)
        sums = summer.named(results["totals"].sum(axis=(0, 2)), coloring, whitened=True)
        found |= form_sums.cotangents(sums, forms, coloring if summer.is_observed else None, wanted)
    return backward.completed(call, found)


def _about_center(call: Call, launch: Launch, rule: LinearRule) -> dict[str, Array]:
    """The relative scores of tied Gaussians are linear in the rows."""
    forms: Forms = call.parameters
    of_scores = _of_scores(call)
    features = call.rows.x.shape[1]
    linear_sums, counts = term_sums(
        launch, call.rows.x, of_scores, np.arange(features), rule.center, features
    )
    sums = {
        "counts": jnp.zeros_like(counts),
        "deviations": jnp.zeros_like(linear_sums),
        "products": jnp.zeros_like(forms.scale.factors),
        "linear_counts": counts,
        "linear_sums": jnp.where(forms.scale.used[None], linear_sums, 0),
        "center": rule.center,
    }
    found = form_sums.cotangents(form_sums.with_linear_part(sums, forms), forms, None, call.backward.wanted)
    if backward.X in call.backward.wanted:
        found[backward.X] = matmul(of_scores, rule.weights)
    return backward.completed(call, found)


def _linear(call: Call, launch: Launch) -> dict[str, Array]:
    given = call.parameters
    x = call.rows.x
    of_scores = _of_scores(call)
    features = x.shape[1]
    columns = np.tile(np.arange(features), 1 if given.complement is None else 2)
    totals, counts = term_sums(launch, x, of_scores, columns, jnp.zeros(len(columns), call.dtype), features)
    sums = {"counts": counts, "values": totals[:, :features]}
    if given.complement is not None:
        sums["zeros"] = totals[:, features:]
    found = backward.linear_cotangents(sums, given)
    if backward.X in call.backward.wanted:
        slopes = matmul(of_scores, backward.linear_slopes(given))
        found[backward.X] = jnp.where(is_usable(x.astype(call.dtype)), slopes, 0)
    return backward.completed(call, found)


def _lookup(call: Call, launch: Launch) -> dict[str, Array]:
    sizes = call.parameters.sizes
    columns = np.repeat(np.arange(len(sizes)), sizes)
    codes = jnp.asarray(np.arange(len(columns)) - segments.starts(sizes)[columns], call.dtype)
    entries, _ = term_sums(launch, call.rows.x, _of_scores(call), columns, codes, 0)
    return backward.completed(call, {backward.ENTRIES: entries})


def _moments(call: Call, launch: Launch) -> dict[str, Array]:
    forward = call.operation.forward_call(call)
    # XLA merges this launch with that of the forward pass.
    maps = backward.moments_map(call, moments.KERNEL.run(forward, launch))
    rows, features = call.rows.x.shape
    layout = call.parameters.layout
    constants = {
        "RowValue": call.rows.x.dtype,
        "kFeatures": features,
        "kClasses": call.parameters.num_classes,
        "kDense": layout.dense,
        "kTied": layout.tied,
    }
    outputs = {"of_x": jax.ShapeDtypeStruct((rows, features), call.dtype)}
    blocks = math.ceil(rows / (THREADS // features))
    inputs = {
        "x": call.rows.x,
        "classes": call.rows.classes.astype(np.int32),
        "weights": moments.weights_of(call),
    }
    program = Program("moments_backward.cuh", constants, inputs | maps, outputs, rows, blocks)
    return backward.completed(call, {backward.X: launch(program)["of_x"]})


QUADRATIC = _through_head(scoring.QUADRATIC, _supports_forms, _forms)
OBSERVED = _through_head(observed.SCORES, _supports_forms, _forms)
LINEAR = _through_head(
    scoring.LINEAR, lambda call: call.rows.x.shape[1] <= scoring.MAX_LINEAR_FEATURES, _linear
)
LOOKUP = _through_head(scoring.LOOKUP, lambda call: sum(call.parameters.sizes) <= MAX_TABLE_VALUES, _lookup)
MOMENTS = Kernel(
    lambda call: moments.KERNEL.supports(call) and call.backward.wanted == (backward.X,), _moments
)
