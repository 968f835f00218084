"""A kernel for one shape: its source, its operands and the size of its launch."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._kernels.cuda.compiler import SOURCES
from bayes_jax._kernels.operations import Call

THREADS = 128
"""The threads of a block, unless its program says otherwise."""
LANES = 32
"""The threads of a warp."""
MAX_SHARED_BYTES = 36 * 1024
"""With this much dynamic shared memory, a block still has room for its records on every card."""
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

Constant: TypeAlias = int | bool | tuple[int, ...] | np.dtype


class Block(NamedTuple):
    """What a launch gives each of its blocks."""

    threads: int = THREADS
    shared_bytes: int = 0
    """The block's dynamic shared memory, which comes on top of what the source declares."""


@dataclasses.dataclass(frozen=True)
class Program:
    file: str
    """The file in `src/` that holds the kernel."""
    constants: Mapping[str, Constant]
    """A dtype names a type. None of them may depend on the number of rows, or each batch would compile."""
    inputs: Mapping[str, Any]
    """Arrays by name, and None for those that the kernel knows of and this call lacks."""
    outputs: Mapping[str, jax.ShapeDtypeStruct | None]
    rows: int
    blocks: int
    by_row: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """For each setting, whether every row has its own."""
    block: Block = dataclasses.field(default_factory=Block)
    parts: Mapping[str, "Program"] = dataclasses.field(default_factory=dict)
    """Scorers that run within this kernel, by their namespaces. They read its rows `x`, and write nothing."""

    def all_inputs(self) -> dict[str, Any]:
        """The program's inputs, and then those of its parts."""
        return dict(self.inputs) | {
            f"{part}_{name}": value
            for part, program in self.parts.items()
            for name, value in program.inputs.items()
            if name != "x"
        }

    def source(self) -> str:
        launch = {"kThreads": self.block.threads, "kDynamicSharedBytes": self.block.shared_bytes}
        lines = [
            *(_constant(*pair) for pair in launch.items()),
            '#include "basics.cuh"',
            *self._declarations(),
        ]
        for name, part in self.parts.items():
            lines += part._as_part(name)
        if self.parts:
            lines.append("#define BJ_EACH_PART(f) " + " ".join(f"f({name})" for name in self.parts))
        return "\n".join([*lines, f'#include "{self.file}"', ""])

    def _declarations(self) -> list[str]:
        """The members of `Operands` are in the order in which the launcher lays them out."""
        members = [_member(name, value, "const ") for name, value in self.all_inputs().items()]
        members += [_member(name, value, "") for name, value in self.outputs.items()]
        has = {name: value is not None for name, value in {**self.inputs, **self.outputs}.items()}
        return [
            *(_constant(*pair) for pair in self.constants.items()),
            *["struct Operands {", "long long rows;", *members, "};"],
            *["namespace has {", *(_constant(*pair) for pair in has.items()), "}"],
            *["namespace by_row {", *(_constant(*pair) for pair in self.by_row.items()), "}"],
        ]

    def _as_part(self, namespace: str) -> list[str]:
        given = [name for name, value in self.inputs.items() if value is not None]
        addresses = ", ".join("all.x" if name == "x" else f"all.{namespace}_{name}" for name in given)
        return [
            f"namespace {namespace} {{",
            *self._declarations(),
            f"BJ_DEVICE Operands Select(const ::Operands& all) {{ return {{all.rows, {addresses}}}; }}",
            _with_includes(self.file, {"basics.cuh", "scoring.cuh"}),
            "}",
        ]


def block_for(thread_bytes: int) -> Block:
    """The largest block in which each thread has this much dynamic shared memory. It may have no threads."""
    sizes = (count for count in (THREADS, 2 * LANES, LANES) if count * thread_bytes <= MAX_SHARED_BYTES)
    threads = next(sizes, 0)
    return Block(threads, threads * thread_bytes)


Launch: TypeAlias = Callable[[Program], dict[str, Any]]
"""Traces the call of a program, and gives its outputs by name."""


class Kernel(NamedTuple):
    """One way in which the GPU serves an operation."""

    supports: Callable[[Call], bool]
    run: Callable[[Call, Launch], Any]
    needs_tensor_cores: bool = False


def one_program(program: Callable[[Call], Program]) -> Callable[[Call, Launch], Any]:
    """Runs an operation whose results are the outputs of a program."""
    return lambda call, launch: launch(program(call))


def _with_includes(file: str, seen: set[str]) -> str:
    """A file's text with its headers written out. The compiler would read each for one namespace only."""
    if file in seen:
        return ""
    seen.add(file)
    text = (SOURCES / file).read_text("utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.*)"', lambda found: _with_includes(found[1], seen), text)


def _member(name: str, value: Any, qualifier: str) -> str:
    if value is None:
        return f"static constexpr {qualifier}float* {name} = nullptr;"
    return f"{qualifier}{C_TYPES[value.dtype]}* {name};"


def _constant(name: str, value: Constant) -> str:
    if isinstance(value, tuple):
        return f"__device__ const int {name}[] = {{{', '.join(map(str, value))}}};"
    if isinstance(value, np.dtype):
        return f"using {name} = {C_TYPES[value]};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
