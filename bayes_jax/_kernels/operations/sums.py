"""The operations that only sum, and so take no head."""

import dataclasses
from collections.abc import Mapping
from typing import final

import jax
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._kernels.numerics.statistics import Expectations, Statistics
from bayes_jax._kernels.operands import LabeledRows
from bayes_jax._kernels.operations import examples
from bayes_jax._kernels.operations.base import Call, FirstOperand, Operation, ResultTypes, RowLoop
from bayes_jax._kernels.reference.component_moments import component_moments
from bayes_jax._kernels.reference.moments import moments
from bayes_jax._kernels.reference.sparse import sparse_sums


def _types(call: Call, **shapes: tuple[int, ...]) -> ResultTypes:
    return {name: jax.ShapeDtypeStruct(shape, call.dtype) for name, shape in shapes.items()}


@final
class Moments(Operation):
    def result_types(self, call: Call) -> ResultTypes:
        classes = call.parameters.num_classes
        features = call.rows.x.shape[1]
        scatter = call.parameters.layout.shape(classes, features)
        return _types(call, counts=(classes,), means=(classes, features), scatter=scatter)

    def result(self, arrays: Mapping[str, Array]) -> Statistics:
        return Statistics(**arrays)

    def reference(self, call: Call, loop: RowLoop) -> Statistics:
        return moments(call.rows, call.parameters)

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        return [
            Call(self, examples.members(call.rows, call.parameters.num_classes, rng), call.parameters, None)
        ]

    def dtype(self, call: Call) -> np.dtype:
        return call.parameters.dtype


@final
class ComponentMoments(Operation):
    def result_types(self, call: Call) -> ResultTypes:
        forms, features = call.parameters.means.high.shape
        return _types(
            call,
            counts=(forms,),
            shifts=(forms, features),
            scatter=call.parameters.scale.layout.shape(forms, features),
            log_likelihoods=call.parameters.log_proportions.shape[:1],
        )

    def result(self, arrays: Mapping[str, Array]) -> Expectations:
        statistics = Statistics(arrays["counts"], arrays["shifts"], arrays["scatter"])
        return Expectations(statistics, arrays["log_likelihoods"])

    def reference(self, call: Call, loop: RowLoop) -> Expectations:
        return component_moments(call.rows, call.parameters)

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        given: LabeledRows = call.rows
        classes, weights = examples.labels(given, len(call.parameters.log_proportions), rng)
        labeled = LabeledRows(examples.rows(given.rows, rng, spoiled=False), classes, weights)
        return [Call(self, labeled, examples.forms(call.parameters, rng), None)]

    def dtype(self, call: Call) -> np.dtype:
        return call.parameters.means.high.dtype


@final
class SparseSums(Operation):
    def result_types(self, call: Call) -> ResultTypes:
        return _types(call, sums=(call.num_rows, call.parameters.shape[1]))

    def result(self, arrays: Mapping[str, Array]) -> Float[Array, "rows outputs"]:
        return arrays["sums"]

    def reference(self, call: Call, loop: RowLoop) -> Float[Array, "rows outputs"]:
        return sparse_sums(call.rows, call.parameters)

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        entries = examples.entries(call.rows, len(call.parameters), rng)
        return [
            dataclasses.replace(call, rows=entries, parameters=examples.coefficients(call.parameters, rng))
        ]

    def first_operand(self, call: Call) -> FirstOperand:
        return call.rows.spans

    def dtype(self, call: Call) -> np.dtype:
        return call.parameters.dtype


MOMENTS = Moments("moments")
COMPONENT_MOMENTS = ComponentMoments("component_moments")
SPARSE_SUMS = SparseSums("sparse_sums")
