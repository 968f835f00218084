"""A kernel for one shape: its source, its operands and the size of its launch."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._kernels.operations import Call

THREADS = 128
"""The threads of a block."""
C_TYPES = {
    np.dtype(kind): name
    for kind, name in (
        (np.bool_, "unsigned char"),
        (np.int8, "signed char"),
        (np.uint8, "unsigned char"),
        (np.int16, "short"),
        (np.uint16, "unsigned short"),
        (np.int32, "int"),
        (np.uint32, "unsigned"),
        (np.int64, "long long"),
        (np.uint64, "unsigned long long"),
        (np.float16, "Float16"),
        (jnp.bfloat16, "Bfloat16"),
        (np.float32, "float"),
        (np.float64, "double"),
    )
}


@dataclasses.dataclass(frozen=True)
class Program:
    file: str
    """The file in `src/` that holds the kernel."""
    constants: Mapping[str, int | bool | np.dtype]
    """A dtype names a type. None of them may depend on the number of rows, or each batch would compile."""
    inputs: Mapping[str, Any]
    """Arrays by name, and None for those that the kernel knows of and this call lacks."""
    outputs: Mapping[str, jax.ShapeDtypeStruct | None]
    rows: int
    blocks: int
    by_row: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """For each setting, whether every row has its own."""

    def source(self) -> str:
        """The members of `Operands` are in the order in which the launcher lays them out."""
        members = [_member(name, value, "const ") for name, value in self.inputs.items()]
        members += [_member(name, value, "") for name, value in self.outputs.items()]
        has = {name: value is not None for name, value in {**self.inputs, **self.outputs}.items()}
        lines = [
            '#include "basics.cuh"',
            *(_constant(*pair) for pair in {"kThreads": THREADS, **self.constants}.items()),
            *["struct Operands {", "long long rows;", *members, "};"],
            *["namespace has {", *(_constant(*pair) for pair in has.items()), "}"],
            *["namespace by_row {", *(_constant(*pair) for pair in self.by_row.items()), "}"],
            f'#include "{self.file}"',
        ]
        return "\n".join(lines) + "\n"


Launch: TypeAlias = Callable[[Program], dict[str, Any]]
"""It traces the call of a program, and gives its outputs by name."""


class Kernel(NamedTuple):
    """How the GPU serves one operation."""

    supports: Callable[[Call], bool]
    run: Callable[[Call, Launch], Any]


def one_program(program: Callable[[Call], Program]) -> Callable[[Call, Launch], Any]:
    """Runs an operation whose results are the outputs of a program."""
    return lambda call, launch: launch(program(call))


def _member(name: str, value: Any, qualifier: str) -> str:
    if value is None:
        return f"static constexpr {qualifier}float* {name} = nullptr;"
    return f"{qualifier}{C_TYPES[value.dtype]}* {name};"


def _constant(name: str, value: int | bool | np.dtype) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {C_TYPES[value]};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
