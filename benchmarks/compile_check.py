"""Builds the H100 and TPU v5e executables of `decide` with no device, and prints the compilers' estimates.

Nothing is run or timed. It needs JAX 0.11 with, for the H100, a CUDA 13 toolkit, `pip install --no-deps
jax-cuda13-plugin jax-cuda13-pjrt` and XLA's description of the card; and for the TPU, `pip install libtpu`.
"""

import argparse
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

# No device is opened, and no cloud metadata server is asked what hardware this is.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
)

import jax
import numpy as np
from jax.experimental import topologies

import bayes_jax as bj
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.cuda.card import Card
from bayes_jax._kernels.dispatch.choice import using
from benchmarks.peers import jax_scipy_decide
from benchmarks.problems import SHAPES

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
MIB = 2**20


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: list
    line: str

    def size(self, *, anywhere=False):
        """Bytes in main memory. A TPU marks what it keeps in vector memory with S(n)."""
        return sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, lengths.split(","))))
            for bits, lengths, layout in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]({[^}]*})?", self.shape)
            if anywhere or "S(" not in layout
        )

    def callee(self, role):
        return re.search(rf"(?:{role})%([\w.-]+)(?:}}|,(?! %)|$)", self.line)[1]


def parse(text):
    """Each computation's instructions by name."""
    program = {}
    for line in text.splitlines():
        if start := re.match(r"(ENTRY )?%?([\w.-]+) \(.*{$", line):
            current = program["entry" if start[1] else start[2]] = {}
        elif found := re.match(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\((.*)", line):
            current[found[1]] = Instruction(
                found[2], found[3], re.findall(r"%([\w.-]+)", found[4].split("), ")[0]), line
            )
    return program


def bytes_read(program, user, place, whole):
    """Of the operand at `place`. A slice reads only what it takes, and an update in place nothing."""
    if user.operation in ("dynamic-slice", "slice", "gather"):
        return min(whole, user.size(anywhere=True))
    if user.operation != "fusion":
        return 0 if (user.operation, place) == ("dynamic-update-slice", 0) else whole
    body = program[user.callee("calls=")]

    def read_from(name):
        return sum(
            read_from(inner_name)
            if inner.operation == "bitcast"
            else bytes_read(program, inner, inner.operands.index(name), whole)
            for inner_name, inner in body.items()
            if name in inner.operands
        )

    return min(
        whole, read_from(next(name for name, inner in body.items() if f" parameter({place})" in inner.line))
    )


def bytes_moved(program, scope, kernel):
    if kernel.operation.endswith("-done"):  # A TPU's transfer between its two memories.
        return kernel.size(anywhere=True)
    body = program[kernel.callee("calls=")] if kernel.operation == "fusion" else scope
    written = kernel.size()
    for instruction in body.values() if kernel.operation == "fusion" else [kernel]:
        if instruction.operation == "dynamic-update-slice" and 0 < instruction.size() <= written:
            written += body[instruction.operands[1]].size(anywhere=True) - instruction.size()
    return written + sum(
        bytes_read(program, kernel, place, scope[name].size()) for place, name in enumerate(kernel.operands)
    )


def totals(program, name="entry"):
    """The kernels that handle rows, and the bytes that all move. A choice counts as its last branch."""
    kernels = moved = 0
    for instruction in program[name].values():
        if instruction.operation == "while":
            condition = "".join(inner.line for inner in program[instruction.callee("condition=")].values())
            trips = (
                re.findall(r'"n":"(\d+)"', instruction.line)
                or re.findall(r" constant\((\d+)\)", condition)
                or [1]
            )
            inner = totals(program, instruction.callee("body="))
            kernels, moved = kernels + inner[0], moved + inner[1] * int(trips[0])
        elif instruction.operation in ("conditional", "call"):
            inner = totals(
                program, instruction.callee("true_computation=|to_apply=|branch_computations={[^}]*?")
            )
            kernels, moved = kernels + inner[0], moved + inner[1]
        elif instruction.operation not in FREE and not instruction.operation.endswith("-start"):
            kernels += instruction.size(anywhere=True) >= 2**14 and not instruction.operation.endswith(
                "-done"
            )
            moved += bytes_moved(program, program[name], instruction)
    return kernels, moved


def report(name, device, function, arguments, least, native=False):
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    try:
        with using(NativeCuda(Card("sm_90"))) if native else bj.kernels("xla"):
            compiled = jax.jit(function).lower(*shapes).compile()
    except jax.errors.JaxRuntimeError as error:
        print(f"  {name:<22}does not compile: {str(error).splitlines()[0][:70]}")
        return None
    (kernels, moved) = totals(parse(compiled.as_text()))
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"  {name:<22}{kernels:8}{temporary / MIB:16,.0f}{moved / least:20.1f}", flush=True)
    return compiled


def problem(rows, features, classes, covariance_type="full", class_rows=None):
    """Only the shapes matter."""
    x = (
        np.random.default_rng(0)
        .normal(size=(classes * (class_rows or features + 9), features))
        .astype(np.float32)
    )
    model = bj.fit_gaussian(x, np.arange(len(x)) % classes, covariance_type=covariance_type)
    return model, jax.ShapeDtypeStruct((rows, features), np.float32)


def other_paths(rows, features, classes):
    """Each path's function and arguments."""
    model, x = problem(rows, features, classes)
    key = jax.random.key(0)
    rule = bj.min_risk(np.random.default_rng(0).random((classes, classes), np.float32), reject_cost=0.2)
    return {
        "loss and reject": (lambda model, x: bj.decide(model, x, rule), (model, x)),
        "tied": (bj.decide, problem(rows, features, classes, "tied")),
        "diagonal": (bj.decide, problem(rows, features, classes, "diag")),
        "missing": (lambda model, x: bj.decide(model, x, missing=True), (model, x)),
        "error bars": (
            lambda model, x, std: bj.decide(model, x, noise=bj.gaussian_noise(std)),
            (model, x, x),
        ),
        "Monte Carlo": (
            lambda model, x: bj.decide(model, x, noise=bj.laplace_noise(0.5), key=key),
            (model, x),
        ),
        "Bernoulli": (bj.decide, (bj.bernoulli(np.full((classes, features), 0.5)), x)),
        "categorical": (bj.decide, (bj.categorical(np.full((features, classes, 8), 0.125)), x)),
    }


def devices(arguments):
    if arguments.h100:
        card = Path(arguments.h100).read_text()
        yield (
            "H100",
            topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=card).devices[0],
        )
    if arguments.tpu:
        yield "TPU v5e", topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_check", description=__doc__)
    parser.add_argument("--h100", metavar="FILE", help="XLA's specification of the card, a .txtpb file")
    parser.add_argument("--tpu", action="store_true")
    parser.add_argument("--xla", action="store_true", help="leave out the native GPU kernels")
    parser.add_argument("--rows", type=int, default=2**24)
    parser.add_argument(
        "--all-paths", action="store_true", help="also a rule, gaps, noise and other families"
    )
    arguments = parser.parse_args()
    if not (arguments.h100 or arguments.tpu):
        parser.error("pass --h100, --tpu or both")
    rows, columns = arguments.rows, f"{'kernels':>32}{'temporary MiB':>16}{'bytes / the least':>20}"
    for name, device in devices(arguments):
        print(f"\n# {name}, JAX {jax.__version__}: compiler estimates, not measurements")
        is_native = name == "H100" and not arguments.xla
        for _, features, classes in SHAPES:
            count = min(rows, 2**31 // features) if "TPU" in name else rows  # Half of its 16 GiB.
            print(f"\n{count:,} rows x {features} features x {classes} classes\n{columns}")
            (model, x), least = problem(count, features, classes), 4 * count * (features + 1)
            report("bayes_jax", device, bj.decide, (model, x), least, is_native)
            report(
                "jax.scipy, vmapped",
                device,
                jax_scipy_decide,
                (model.means, model.covariances, model.priors, x),
                least,
            )
        if name == "H100":
            print(f"\n{rows // 16:,} rows x 768 features x 1000 tied classes\n{columns}")
            model, x = problem(rows // 16, 768, 1000, "tied", class_rows=2)
            for dtype in np.float32, jax.numpy.bfloat16:
                given, least = x.update(dtype=dtype), len(x) * (768 * np.dtype(dtype).itemsize + 4)
                report(f"{np.dtype(dtype)} rows", device, bj.decide, (model, given), least)
        for _, features, classes in SHAPES[:2] if arguments.all_paths else ():
            print(f"\n{rows:,} rows x {features} features x {classes} classes\n{columns}")
            for path, (function, inputs) in other_paths(rows, features, classes).items():
                report(
                    path,
                    device,
                    function,
                    inputs,
                    4 * rows * (features * (len(inputs) - 1) + 1),
                    is_native,
                )


if __name__ == "__main__":
    main()
