"""Compiles the GPU kernels at the benchmark's shapes, with no card, and prints the compiler's figures.

Nothing is run or timed. It needs NVRTC or `nvcc`; and for the instructions, `nvdisasm` on the path.
"""

import argparse
import dataclasses
import functools
import math
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

import jax
import numpy as np

import bayes_jax as bj
from bayes_jax._kernels import FactoredClasses, pair_best_betas, pair_exponents
from bayes_jax._kernels.cuda import compiler
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.cuda.card import Card
from bayes_jax._kernels.dispatch.choice import using

ROWS = 2**24
LABELS = jax.ShapeDtypeStruct((ROWS,), np.int32)


def _model(features, classes, covariance_type="full"):
    x = np.random.default_rng(0).normal(size=(classes * (features + 9), features)).astype(np.float32)
    return bj.fit_gaussian(x, np.arange(len(x)) % classes, covariance_type=covariance_type)


def _rows(features, dtype=np.float32):
    return jax.ShapeDtypeStruct((ROWS, features), dtype)


def _deciding(features, classes, covariance_type="full", function=bj.decide, dtype=np.float32, **options):
    def decide(model, x, function=function):
        return function(model, x, **options)

    return decide, _model(features, classes, covariance_type), _rows(features, dtype)


def _with_costs(features, classes):
    loss = np.random.default_rng(0).random((classes, classes), np.float32)
    return _deciding(features, classes, function=bj.classify, rule=bj.min_risk(loss, reject_cost=0.2))


def _with_error_bars(features, classes):
    def decide(model, x, std, function=bj.decide):
        return function(model, x, noise=bj.gaussian_noise(std))

    return decide, _model(features, classes), _rows(features), _rows(features)


def _with_error_covariances(features, classes):
    def decide(model, x, matrices):
        return bj.decide(model, x, noise=bj.gaussian_noise(covariance=matrices))

    return (
        decide,
        _model(features, classes),
        _rows(features),
        jax.ShapeDtypeStruct((ROWS, features, features), np.float32),
    )


def _student_t(features, classes):
    model = _model(features, classes)
    return bj.decide, bj.student_t(model.means, model.covariances, 5.0), _rows(features)


def _sampled(features, classes, **options):
    return _deciding(features, classes, noise=bj.laplace_noise(0.5), key=jax.random.key(0), **options)


def _pairs(features, classes, result):
    """Each of these makes one kernel. A value with its gradient takes two of them."""
    index, model = np.transpose(np.triu_indices(classes, 1)), _model(features, classes)
    halves = np.full(len(index), 0.5, np.float32)
    functions = {
        "k": pair_exponents,
        "gradient": jax.grad(lambda *operands: pair_exponents(*operands).sum(), 2),
        "best β": pair_best_betas,
    }
    return functions[result], index, halves, FactoredClasses(model.means, model.density.covariance.factors())


def _bernoulli(features, classes):
    def decide(model, x, function=bj.decide):
        return function(model, x)

    return decide, bj.bernoulli(np.full((classes, features), 0.5)), _rows(features, np.uint8)


def _table(features, classes, **columns):
    """Measurements, of which those in `categorical` hold codes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100 * classes, features)).astype(np.float32)
    codes = list(columns.get("categorical", ()))
    x[:, codes] = rng.integers(5, size=(len(x), len(codes)))
    model = bj.fit_independent(x, np.arange(len(x)) % classes, num_bins=32, **columns)
    return bj.decide, model, _rows(features)


def _with_gaps(case):
    decide, *arguments = case
    return functools.partial(decide, missing=True), *arguments


def _with_mixing(features, classes, function):
    """The features are differences of measurements, as colors are."""
    mixing = np.eye(features + 1, features, dtype=np.float32) - np.eye(features + 1, features, -1, np.float32)

    def compute(model, x, std):
        return function(model, x, noise=bj.gaussian_noise(std, mixing=mixing))

    return compute, _model(features, classes), _rows(features), _rows(features + 1)


def _gradient(case):
    """That of the log loss in the model, for a case that decides."""
    decide, model, x, *more = case

    def log_loss(model, x, y, *more):
        scores = decide(model, x, *more, function=bj.log_posterior)
        return -jax.numpy.take_along_axis(scores, y[:, None], axis=1).mean()

    return jax.grad(log_loss), model, x, LABELS, *more


def _em_step(features, classes, **options):
    def fit(x, y):
        return bj.fit_gaussian(x, y, num_classes=classes, max_steps=1, **options)

    return fit, _rows(features), LABELS


CASES = {
    "full, 4 × 3": lambda: _deciding(4, 3),
    "full, 16 × 10": lambda: _deciding(16, 10),
    "full, 64 × 10": lambda: _deciding(64, 10),
    "full, 35 × 10": lambda: _deciding(35, 10),
    "full, 128 × 10": lambda: _deciding(128, 10),
    "full, 256 × 16": lambda: _deciding(256, 16),
    "full, 8 × 1000": lambda: _deciding(8, 1000),
    "bfloat16 rows, 16 × 10": lambda: _deciding(16, 10, dtype=jax.numpy.bfloat16),
    "`classify` with a loss and reject, 16 × 10": lambda: _with_costs(16, 10),
    "`classify` with a loss and reject, 64 × 10": lambda: _with_costs(64, 10),
    "`classify` with a loss and reject, 256 × 16": lambda: _with_costs(256, 16),
    "`top_classes`, 3 of 16 × 100": lambda: _deciding(16, 100, function=bj.top_classes, k=3),
    "`posterior`, 16 × 10": lambda: _deciding(16, 10, function=bj.posterior),
    "tied, 16 × 10": lambda: _deciding(16, 10, "tied"),
    "tied, 64 × 10": lambda: _deciding(64, 10, "tied"),
    "diagonal, 16 × 10": lambda: _deciding(16, 10, "diag"),
    "diagonal, 64 × 10": lambda: _deciding(64, 10, "diag"),
    "Student-t, 16 × 10": lambda: _student_t(16, 10),
    "gaps, 16 × 10": lambda: _deciding(16, 10, missing=True),
    "gaps, 4 × 3": lambda: _deciding(4, 3, missing=True),
    "gaps, 32 × 10": lambda: _deciding(32, 10, missing=True),
    "gaps, 64 × 10": lambda: _deciding(64, 10, missing=True),
    "gaps, tied, 64 × 10": lambda: _deciding(64, 10, "tied", missing=True),
    "gaps, diagonal, 64 × 10": lambda: _deciding(64, 10, "diag", missing=True),
    "error bars, 17 × 10": lambda: _with_error_bars(17, 10),
    "error bars, 64 × 10": lambda: _with_error_bars(64, 10),
    "`mixing`, 4 × 3": lambda: _with_mixing(4, 3, bj.decide),
    "`impute`, 16 × 10": lambda: _deciding(16, 10, function=bj.impute),
    "`impute` with `mixing`, 4 × 3": lambda: _with_mixing(4, 3, bj.impute),
    "categorical, 32 × 10": lambda: _table(32, 10, categorical=range(32)),
    "binned, 16 × 10": lambda: _table(16, 10, binned=True),
    "mixed table, 24 × 10": lambda: _table(24, 10, categorical=[3, 11, 20], binned=[0, 7]),
    "mixed table with gaps, 24 × 10": lambda: _with_gaps(
        _table(24, 10, categorical=[3, 11, 20], binned=[0, 7])
    ),
    "`posterior` with gaps, 31 × 20": lambda: _deciding(31, 20, function=bj.posterior, missing=True),
    "`posterior` of a table, 14 × 70": lambda: (bj.posterior, *_table(14, 70, categorical=[3])[1:]),
    "error bars, 5 × 4": lambda: _with_error_bars(5, 4),
    "error bars, 16 × 10": lambda: _with_error_bars(16, 10),
    "error covariances, 5 × 4": lambda: _with_error_covariances(5, 4),
    "Bernoulli, 128 × 10, uint8": lambda: _bernoulli(128, 10),
    "`moments`, 16 × 10": lambda: (functools.partial(bj.moments, num_classes=10), _rows(16), LABELS),
    "`moments`, 128 × 1000": lambda: (functools.partial(bj.moments, num_classes=1000), _rows(128), LABELS),
    "gradient, 4 × 3": lambda: _gradient(_deciding(4, 3)),
    "gradient, 16 × 10": lambda: _gradient(_deciding(16, 10)),
    "gradient, 64 × 10": lambda: _gradient(_deciding(64, 10)),
    "gradient, tied, 16 × 10": lambda: _gradient(_deciding(16, 10, "tied")),
    "gradient, diagonal, 16 × 10": lambda: _gradient(_deciding(16, 10, "diag")),
    "gradient, gaps, 16 × 10": lambda: _gradient(_deciding(16, 10, missing=True)),
    "gradient, error bars, 16 × 10": lambda: _gradient(_with_error_bars(16, 10)),
    "gradient, Bernoulli, 128 × 10": lambda: _gradient(_bernoulli(128, 10)),
    "EM step, gaps, 16 × 10": lambda: _em_step(16, 10, missing=True),
    "Monte Carlo, 4 × 3": lambda: _sampled(4, 3),
    "Monte Carlo, 16 × 10": lambda: _sampled(16, 10),
    "Monte Carlo with gaps, 16 × 10": lambda: _sampled(16, 10, missing=True),
    "Monte Carlo with gaps, 5 × 100": lambda: _sampled(5, 100, missing=True),
    **{
        f"pairs, {result}, {features} × {classes}": functools.partial(_pairs, features, classes, result)
        for result in ("k", "gradient", "best β")
        for features, classes in ((16, 100), (32, 50))
    },
}
"""Each gives a function and its arguments."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Recorder(Card):
    """It notes the programs, and compiles none."""

    programs: list = dataclasses.field(default_factory=list)
    __hash__, __eq__ = object.__hash__, object.__eq__

    def is_present(self):
        return False

    def image(self, source):
        return b"not compiled"

    def launch(self, program):
        self.programs.append(program)
        return super().launch(program)


class Lowered(NamedTuple):
    program: object
    """The last that is launched, or None if none is."""
    text: str
    """The StableHLO for an NVIDIA card, without what no result needs."""
    least_bytes: int
    """The arguments and the results."""


@functools.cache
def lowered(name, architecture="sm_90"):
    function, *arguments = CASES[name]()
    card = _Recorder(architecture)
    with using(NativeCuda(card)):
        found = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    arrays = jax.tree.leaves((arguments, found.out_info))
    return Lowered(
        card.programs[-1] if card.programs else None,
        found.as_text(),
        sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays),
    )


class Resources(NamedTuple):
    registers: int
    shared_bytes: int
    spilled_bytes: int


def resources(log):
    patterns = r"Used (\d+) registers", r"(\d+) bytes smem", r"(\d+) bytes spill stores"
    registers, shared, spilled = (re.search(pattern, log) for pattern in patterns)
    return Resources(int(registers[1]), int(shared[1]) if shared else 0, int(spilled[1]))


def instructions_per_row(program, image):
    """The longest innermost loop counts once for each record, and the rest of the code once."""
    constants = program.constants
    has_inner_loop = bool(constants.get("kRowsAreShared") or constants.get("kSources"))
    has_inner_loop |= (
        program.file == "quadratic.cuh"
        and constants["kDense"]
        and constants["kFeatures"] > constants["kBand"]
    )
    if (
        "kRecords" not in constants
        or has_inner_loop
        or program.file not in ("quadratic.cuh", "tied.cuh", "observed.cuh")
        or not shutil.which("nvdisasm")
    ):
        return None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        text = subprocess.check_output(["nvdisasm", "--print-code", file.name], text=True)
    count, labels, loops = 0, {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = count
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line) and " NOP" not in line:
            count += 1
            if (jump := re.search(r"BRA.*`\((\.L\w+)\)", line)) and jump[1] in labels:
                loops.append((labels[jump[1]], count))
    innermost = [(start, end) for start, end in loops if not any(start <= a < b < end for a, b in loops)]
    longest = max(end - start for start, end in innermost)
    return (count + longest * (constants["kRecords"] - 1)) / constants["kRowsPerThread"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_kernels", description=__doc__)
    parser.add_argument("--architecture", default="sm_90")
    parser.add_argument("filters", nargs="*", help="only the cases whose names hold one of these")
    arguments = parser.parse_args()
    print(f"{compiler.find_compiler().name} for {arguments.architecture}: estimates, not measurements\n")
    print(
        "| case | registers | shared KiB | spilled bytes | instructions for each row | bytes for each row |"
    )
    print("|---" * 6 + "|")
    for name in CASES:
        if not any(part in name for part in arguments.filters or [""]):
            continue
        if (program := lowered(name, arguments.architecture).program) is None:
            print(f"| {name} | by XLA |", flush=True)
            continue
        image, log = compiler.find_compiler().compile(program.source(), arguments.architecture)
        used, instructions = resources(log), instructions_per_row(program, image)
        operands = [
            array
            for array in (*program.all_inputs().values(), *program.outputs.values())
            if array is not None
        ]
        moved = sum(math.prod(operand.shape) * operand.dtype.itemsize for operand in operands) / program.rows
        counted = f"{instructions:,.0f}" if instructions else ""
        cells = (
            name,
            used.registers,
            f"{(used.shared_bytes + program.block.shared_bytes) / 1024:.1f}",
            used.spilled_bytes,
            counted,
            round(moved),
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
