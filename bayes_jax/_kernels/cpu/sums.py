"""Runs the kernels that sum over rows under each form: the E-step, and the backward passes."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
from jaxtyping import Array

from bayes_jax._kernels.cpu import arguments
from bayes_jax._kernels.cpu.arguments import Arguments, Launch
from bayes_jax._kernels.native import backward
from bayes_jax._kernels.numerics import form_sums
from bayes_jax._kernels.numerics.statistics import Expectations
from bayes_jax._kernels.operands import Forms, Rows
from bayes_jax._kernels.operations import MOMENTS, Call, ResultTypes

Shapes: TypeAlias = dict[str, tuple[int, ...]]
FUSED_OUTPUTS = {*backward.SCORE_OUTPUTS, "log_discriminant", "log_evidence", "log_posterior", "posterior"}
"""The kernels go back through these by themselves, unless there is a calibration."""
DIRECT_OUTPUTS = {
    path.partition(".")[2]: path
    for path in (backward.X, backward.LOG_PRIORS, *backward.SCORE_OUTPUTS.values())
}
"""These outputs of a backward pass are the cotangents of the operands at these paths."""


def _types(call: Call, shapes: Shapes) -> ResultTypes:
    return {name: jax.ShapeDtypeStruct(shape, call.dtype) for name, shape in shapes.items()}


def _matrix_shapes(forms: Forms, rows: Rows, stack: int) -> Shapes:
    """The sums that have a matrix for each covariance."""
    features = rows.x.shape[1]
    is_dense = forms.scale.layout.dense
    shapes = {"products": (stack, *forms.scale.factors.shape[1:])}
    if forms.scale.covariances is None:
        return shapes
    if is_dense and rows.errors is None and rows.sources is None:
        return shapes | {"inverse_blocks": (stack, 2, features, features), "unfilled": (stack,)}
    is_joint = is_dense or rows.has_correlated_errors or rows.sources is not None
    return {"explained": (stack, features, features) if is_joint else (stack, features)}


def _colorings(forms: Forms) -> Array | None:
    return None if forms.scale.covariances is None else form_sums.colorings(forms.scale)


def component_moments(call: Call, launch: Launch) -> Expectations:
    forms: Forms = call.parameters
    layout = forms.scale.layout
    classes = len(call.parameters.log_proportions)
    coloring = _colorings(forms)
    # Each class sums a tied matrix for itself.
    matrices = _matrix_shapes(forms, call.rows.rows, classes if layout.tied else len(forms.means.high))
    shapes = {
        "counts": forms.means.high.shape[:1],
        "deviations": forms.means.high.shape,
        "log_likelihoods": (classes,),
    }
    given = arguments.components(call) | Arguments({"colorings": coloring})
    sums = launch(call.operation.name, given, _types(call, shapes | matrices))
    return form_sums.expectations(
        sums | {name: layout.pool(sums[name]) for name in matrices}, forms, coloring
    )


def is_fused_head(call: Call) -> bool:
    return call.head.calibration is None and set(call.backward.cotangents) <= FUSED_OUTPUTS


@dataclasses.dataclass(frozen=True)
class BackwardJob:
    """The job of a scoring operation's backward pass, with the operands and the cotangents that all take."""

    call: Call
    launch: Launch
    arguments: Arguments

    def run(self, shapes: Shapes, **operands: Array | None) -> dict[str, Array]:
        """Gives the outputs of these shapes, and by their paths those `DIRECT_OUTPUTS` that are wanted."""
        call = self.call
        paths = {name: path for name, path in DIRECT_OUTPUTS.items() if path in call.backward.wanted}
        shapes = {name: call.operands()[path].shape for name, path in paths.items()} | shapes
        found = self.launch(call.operation.name, self.arguments | Arguments(operands), _types(call, shapes))
        return {paths.get(name, name): values for name, values in found.items()}


def scoring_backward(
    read: Callable[[Call], Arguments], finish: Callable[[BackwardJob], dict[str, Array]]
) -> Callable[[Call, Launch], dict[str, Array]]:
    """`read` gives the arguments of the forward pass, and `finish` the cotangents by their paths."""

    def fused(call: Call, launch: Launch) -> dict[str, Array]:
        head = dataclasses.replace(call.head.for_scores(), log_priors=call.head.log_priors)
        cotangents = {f"cotangent_{name}": value for name, value in call.backward.cotangents.items()}
        given = read(dataclasses.replace(call, head=head)) | Arguments(cotangents, {"whitened": True})
        return backward.completed(call, finish(BackwardJob(call, launch, given)))

    def any_head(call: Call, launch: Launch) -> dict[str, Array]:
        if is_fused_head(call):
            return fused(call, launch)
        return backward.through_scores(
            call,
            lambda scoring: launch(scoring.operation.name, read(scoring), scoring.result_types()),
            lambda inner: fused(inner, launch),
        )

    return any_head


def forms_backward(job: BackwardJob) -> dict[str, Array]:
    forms: Forms = job.call.parameters
    rows = job.call.rows
    wanted = job.call.backward.wanted
    coloring = _colorings(forms)
    count, features = forms.means.high.shape
    shapes: Shapes = {"counts": (count,)}
    if {*form_sums.MEANS, form_sums.FACTORS} & set(wanted):
        shapes["deviations"] = (count, features)
        if forms.scale.layout.tied and coloring is None:
            shapes |= {"linear_counts": (count,), "linear_sums": (count, features), "center": (features,)}
    if form_sums.FACTORS in wanted:
        shapes |= _matrix_shapes(forms, rows, len(forms.scale.factors))
    if backward.ERRORS in wanted:
        shapes["errors"] = (len(rows.x), features ** (rows.errors.ndim - 1))
    peak_slopes = None
    if form_sums.DF in wanted:
        shapes["df"] = (count,)
        peak_slopes = form_sums.peak_slopes(forms, partial=coloring is not None)
    sums = job.run(shapes, colorings=coloring, peak_slopes=peak_slopes)
    sums = form_sums.with_linear_part(sums, forms) if "center" in sums else sums
    if "errors" in sums:
        sums[backward.ERRORS] = backward.like_errors(sums["errors"], rows)
    return sums | form_sums.cotangents(sums, forms, coloring, wanted)


def linear_backward(job: BackwardJob) -> dict[str, Array]:
    given = job.call.parameters
    wanted = job.call.backward.wanted
    shapes: Shapes = {"counts": given.weights.shape[:1]}
    if backward.WEIGHTS in wanted:
        shapes["values"] = given.weights.shape
    if backward.COMPLEMENT in wanted:
        shapes["zeros"] = given.weights.shape
    sums = job.run(shapes, slopes=backward.linear_slopes(given) if backward.X in wanted else None)
    return sums | backward.linear_cotangents(sums, given)


def lookup_backward(job: BackwardJob) -> dict[str, Array]:
    classes, values = job.call.parameters.entries.shape
    # Codes have no derivative.
    wanted = tuple(path for path in job.call.backward.wanted if path != backward.X)
    call = dataclasses.replace(job.call, backward=dataclasses.replace(job.call.backward, wanted=wanted))
    sums = dataclasses.replace(job, call=call).run({"entries": (values + 1, classes)})
    return sums | {backward.ENTRIES: sums["entries"][:-1].T}


def reduce_backward(job: BackwardJob) -> dict[str, Array]:
    return job.run({"relative": job.call.rows.relative.shape})


def moments_backward(call: Call, launch: Launch) -> dict[str, Array]:
    given = arguments.members(call)
    # XLA merges this call with that of the forward pass.
    statistics = MOMENTS.result(launch(MOMENTS.name, given, MOMENTS.result_types(call)))
    given |= Arguments(backward.moments_map(call, statistics))
    found = launch(call.operation.name, given, _types(call, {"x": call.rows.x.shape}))
    return backward.completed(call, {backward.X: found["x"]})
