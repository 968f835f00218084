"""An operation, a call of it, and the operation that is its backward pass."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.pytree import pytree, static
from bayes_jax._kernels.memory.tiling import map_rows
from bayes_jax._kernels.operands import SplitRows

FirstOperand: TypeAlias = Shaped[AnyArray, "... rows columns"] | jax.ShapeDtypeStruct
ResultTypes: TypeAlias = dict[str, jax.ShapeDtypeStruct]
RowLoop: TypeAlias = Callable[..., Any]
"""`map_rows`, or its form for one platform."""


class Operation(abc.ABC):
    """One thing that the back ends compute. Each has a single instance."""

    may_fall_back: ClassVar[bool] = False
    """Whether `kernels("native")` lets it go to another back end, instead of raising."""
    has_parts: ClassVar[bool] = False
    """Whether it only fuses other operations, which `in_parts` can call one by one."""

    def __init__(self, name: str) -> None:
        self.name = name
        """Native kernels and error messages know it by this."""

    def __repr__(self) -> str:
        return self.name

    @abc.abstractmethod
    def result_types(self, call: "Call") -> ResultTypes:
        """The name, shape and dtype of each result, in the order of the result's leaves."""

    @abc.abstractmethod
    def reference(self, call: "Call", loop: RowLoop) -> Any:
        """The result in plain `jax.numpy`. It defines the answer and every derivative."""

    @abc.abstractmethod
    def examples(self, call: "Call", rng: np.random.Generator) -> list["Call"]:
        """Small calls with random operands, which take the same kernel as this traced one."""

    def in_parts(self, call: "Call", run: Callable[["Call"], Any], loop: RowLoop) -> Any:
        """The result from calls of other operations, each of which `run` computes."""
        raise NotImplementedError

    @functools.cached_property
    def vjp(self) -> "Operation":
        """The operation that takes the cotangents of this one's results to those of its operands."""
        return Gradient(self)

    def result(self, arrays: Mapping[str, Array]) -> Any:
        """What the caller gets, from the arrays that `result_types` names."""
        return dict(arrays)

    def first_operand(self, call: "Call") -> FirstOperand:
        return call.rows.x

    def dtype(self, call: "Call") -> np.dtype:
        """The precision of the results."""
        return call.head.dtype


@pytree
class Backward:
    """What the `vjp` of an operation is told beyond that operation's own operands."""

    cotangents: dict[str, Array]
    """The cotangents go by the names of the results. One that is 0 is left out."""
    wanted: tuple[str, ...] = static()
    """The sorted paths of the operands whose cotangents are asked for, such as `"rows.x"`."""


@pytree
class Call:
    """One operation with its operands: all that a back end is told."""

    operation: Any = static()
    """An `Operation`."""
    rows: Any
    """What the operation reads row by row, such as `Rows`."""
    parameters: Any
    """What all rows share, such as `Forms`."""
    head: Any
    """A `Head`, or None for the operations that only sum."""
    split: SplitRows | None = None
    """If given, it holds the same values as the first operand, which a back end may spare itself."""
    backward: Any = None
    """A `Backward`, if the operation is a `vjp`."""

    @property
    def first_operand(self) -> FirstOperand:
        return self.operation.first_operand(self)

    @property
    def dtype(self) -> np.dtype:
        return self.operation.dtype(self)

    @property
    def num_rows(self) -> Any:
        """An integer, or a symbol in an export."""
        return self.first_operand.shape[0]

    def result_types(self) -> ResultTypes:
        return self.operation.result_types(self)

    def result(self, leaves: Any) -> Any:
        """The result with these leaves."""
        return self.operation.result(dict(zip(self.result_types(), leaves, strict=True)))

    def operands(self) -> dict[str, Any]:
        """The leaves, by their paths."""
        paths = jax.tree.leaves_with_path(self)
        return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}

    def with_operands(self, changed: Mapping[str, Any]) -> "Call":
        return jax.tree.unflatten(jax.tree.structure(self), {**self.operands(), **changed}.values())


@final
class Gradient(Operation):
    """The `vjp` of an operation. It takes that operation's call with a `Backward`, and gives cotangents."""

    may_fall_back = True

    def __init__(self, forward: Operation) -> None:
        super().__init__(f"{forward.name}_vjp")
        self.forward = forward

    def forward_call(self, call: Call) -> Call:
        return dataclasses.replace(call, operation=self.forward, backward=None)

    def result_types(self, call: Call) -> ResultTypes:
        operands = call.operands()
        return {
            path: jax.ShapeDtypeStruct(operands[path].shape, operands[path].dtype)
            for path in call.backward.wanted
        }

    def reference(self, call: Call, loop: RowLoop) -> dict[str, Array]:
        forward = self.forward_call(call)
        cotangents = call.backward.cotangents

        def results(wanted: dict[str, Array]) -> dict[str, Array]:
            found = jax.tree.leaves(self.forward.reference(forward.with_operands(wanted), map_rows))
            named = dict(zip(forward.result_types(), found, strict=True))
            return {name: named[name] for name in cotangents}

        operands = forward.operands()
        return jax.vjp(results, {path: operands[path] for path in call.backward.wanted})[1](cotangents)[0]

    def examples(self, call: Call, rng: np.random.Generator) -> list[Call]:
        examples = []
        for example in self.forward.examples(self.forward_call(call), rng):
            types = example.result_types()
            cotangents = {
                name: jnp.dtype(types[name].dtype).type(rng.normal(size=types[name].shape))
                for name in call.backward.cotangents
            }
            if "relative" in cotangents:
                # These scores are defined only up to a term for each row, on which nothing may depend.
                cotangents["relative"] -= cotangents["relative"].mean(axis=1, keepdims=True)
            backward = Backward(cotangents, call.backward.wanted)
            examples.append(dataclasses.replace(example, operation=self, backward=backward))
        return examples

    def first_operand(self, call: Call) -> FirstOperand:
        return self.forward.first_operand(call)

    def dtype(self, call: Call) -> np.dtype:
        return self.forward.dtype(call)
