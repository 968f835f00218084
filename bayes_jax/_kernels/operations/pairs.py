"""The operations on pairs of Gaussian classes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, final

import jax
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.chernoff import BestBeta
from bayes_jax._kernels.operands import FactoredClasses, PairList
from bayes_jax._kernels.operations.base import Backward, Call, FirstOperand, Operation, ResultTypes, RowLoop
from bayes_jax._kernels.operations.examples import like
from bayes_jax._kernels.reference.pairs import best_betas, exponents, log_union

EXAMPLE_CLASSES, EXAMPLE_PAIRS = 5, 77
UNION_OPERANDS = ("parameters.factors", "parameters.log_priors", "parameters.means", "rows.beta")


class PairOperation(Operation):
    may_fall_back = True

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        given = call.parameters.means
        features = call.parameters.means.shape[1]
        means = rng.normal(size=(EXAMPLE_CLASSES, features)) * 3 / features**0.5
        noise = rng.uniform(-0.5, 0.5, (EXAMPLE_CLASSES, features, features)) / features**0.5
        log_priors = like(call.parameters.log_priors, -rng.random(EXAMPLE_CLASSES))
        classes = FactoredClasses(
            like(given, means), like(given, np.tril(np.eye(features) + noise)), log_priors
        )
        index = np.array([rng.permutation(EXAMPLE_CLASSES)[:2] for _ in range(EXAMPLE_PAIRS)])
        beta = rng.random(EXAMPLE_PAIRS)
        log_odds = rng.normal(size=EXAMPLE_PAIRS)
        rows = PairList(
            like(call.rows.index, index), like(call.rows.beta, beta), like(call.rows.log_odds, log_odds)
        )
        return [Call(self, rows, classes, None)]

    def first_operand(self, call: Call) -> FirstOperand:
        return call.rows.index

    def dtype(self, call: Call) -> np.dtype:
        return call.parameters.means.dtype


@final
class PairExponents(PairOperation):
    def result_types(self, call: Call) -> ResultTypes:
        return {"k": jax.ShapeDtypeStruct((call.num_rows,), call.dtype)}

    def result(self, arrays: Mapping[str, Array]) -> Float[Array, " pairs"]:
        return arrays["k"]

    def reference(self, call: Call, loop: RowLoop) -> Float[Array, " pairs"]:
        return loop(exponents, None, call.parameters, call.rows)


@final
class PairBestBetas(PairOperation):
    """A bound's gradient at the best β is that of `PairExponents`, so no back end serves this one's `vjp`."""

    def result_types(self, call: Call) -> ResultTypes:
        dtypes = {"beta": call.dtype, "k": call.dtype, "converged": np.dtype(bool)}
        return {name: jax.ShapeDtypeStruct((call.num_rows,), dtype) for name, dtype in dtypes.items()}

    def result(self, arrays: Mapping[str, Array]) -> BestBeta:
        return BestBeta(**arrays)

    def reference(self, call: Call, loop: RowLoop) -> BestBeta:
        return loop(best_betas, None, call.parameters, call.rows)


@final
class PairUnion(PairOperation):
    """The logarithm of the sum of the bounds, and its gradient by the paths of the operands."""

    def result_types(self, call: Call) -> ResultTypes:
        operands = call.operands()
        gradient = {path: jax.ShapeDtypeStruct(operands[path].shape, call.dtype) for path in UNION_OPERANDS}
        return {"log_sum": jax.ShapeDtypeStruct((), call.dtype), **gradient}

    def reference(self, call: Call, loop: RowLoop) -> dict[str, Array]:
        return self.in_two_passes(call, lambda part: part.operation.reference(part, loop))

    def in_two_passes(self, call: Call, run: Callable[[Call], Any]) -> dict[str, Array]:
        """The result from `PairExponents` and its `vjp`, which `run` computes."""
        pairs, classes = call.rows, call.parameters
        forward = Call(PAIR_EXPONENTS, pairs, FactoredClasses(classes.means, classes.factors), None)
        log_sum, (of_k, of_beta, of_log_priors) = jax.value_and_grad(log_union, (0, 1, 2))(
            jax.tree.leaves(run(forward))[0], pairs.beta, classes.log_priors, pairs.index
        )
        wanted = ("parameters.factors", "parameters.means", "rows.beta")
        backward = dataclasses.replace(
            forward, operation=PAIR_EXPONENTS.vjp, backward=Backward({"k": of_k}, wanted)
        )
        found = dict(zip(wanted, jax.tree.leaves(run(backward)), strict=True))
        found["rows.beta"] += of_beta
        return {"log_sum": log_sum, "parameters.log_priors": of_log_priors, **found}


PAIR_UNION = PairUnion("pair_union")
PAIR_EXPONENTS = PairExponents("pair_exponents")
PAIR_BEST_BETAS = PairBestBetas("pair_best_betas")
