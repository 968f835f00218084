"""One step of `benchmarks.accelerator`, in its own process. It logs each result as a line of JSON."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
import sys
import traceback
import types
import warnings

SMALL_CASES = 4
ONE_OF_EACH_KERNEL = (
    "full, few features",
    "full, the longest written-out sum",
    "full, the widest",
    "full, rows in two lanes",
    "tied, few features",
    "tied, split products",
    "gaps, grouped solves",
    "gaps, the widest",
    "error bars",
    "error bars and gaps, a wide team",
    "true rows, mixing",
    "the best classes",
    "binary",
    "categorical",
    "a table",
    "moments",
    "moments of components, float32 gaps",
    "gradient, Student-t",
    "gradient, gaps",
    "gradient, binary, gaps",
    "gradient, moments",
    "pairs, few features",
    "sampled, Laplace noise, gaps",
)
"""These cases of the conformance table come before any timing, and the others after all."""


class _Annotation:
    def __class_getitem__(cls, _):
        return cls


def stand_in_for_jaxtyping():
    """The package uses jaxtyping only in annotations, so a machine without it can still run the check."""

    def annotation(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Annotation

    if importlib.util.find_spec("jaxtyping") is None:
        sys.modules["jaxtyping"] = types.ModuleType("jaxtyping")
        sys.modules["jaxtyping"].__getattr__ = annotation


def has_libraries():
    stand_in_for_jaxtyping()
    from bayes_jax._kernels.native import library

    return library.installation().problem is None


def describe_machine():
    import bayes_jax as bj
    from benchmarks import harness

    versions = [f"Python {platform.python_version()}", f"bayes_jax {bj.__version__}"]
    for name in ("jaxlib", "numpy", "scipy", "torch"):
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    return f"{harness.describe_machine()}. {', '.join(versions)}.\n\n```text\n{bj.kernel_info()}\n```"


def conformance_cases():
    import jax

    from tests import conformance, conformance_gradients, conformance_pairs, conformance_sampled

    cases = conformance.CASES | conformance_sampled.CASES | conformance_pairs.CASES
    cases |= conformance_gradients.GPU_CASES
    if jax.default_backend() == "gpu":
        cases |= conformance.GPU_CASES | conformance_pairs.GPU_CASES
    return cases


def conformance(record, small, index, processes, is_first):
    from tests.conformance import check

    cases = conformance_cases()
    names = list(cases)
    if small:
        names = names[:: -(-len(names) // SMALL_CASES)]
    turn = [name for name in names if (name in ONE_OF_EACH_KERNEL) == is_first]
    machine = describe_machine()
    record({"machine": machine, "cases": names})
    if index == 0 and is_first:
        print(machine, flush=True)
    for name in turn[index::processes]:
        error = ""
        try:
            check(name, "auto", cases=cases)
        except Exception as failure:
            traceback.print_exc()
            error = f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        print(f"  {name}: {'FAILED' if error else 'agrees'}", flush=True)
        record({"case": name, "error": error})


def compile_ahead(index, processes):
    """Fills the cache of machine code, so that no benchmark compiles a kernel while the card stands idle."""
    from bayes_jax._kernels.cuda.card import Card
    from benchmarks import gpu_kernels

    card = Card()
    for name in [] if card.problem() else list(gpu_kernels.CASES)[index::processes]:
        card.image(gpu_kernels.lowered(name).program.source())


def benchmark(record, small, step):
    import jax

    from benchmarks import accelerator_races as races
    from benchmarks import harness, peers
    from benchmarks.suites import bounds, gradients, mixtures, noise, stream

    harness.settings = harness.Settings(
        rounds=2,
        small=small,
        peers=(
            peers.JAX_SCIPY,
            peers.TORCH,
            *peers.STACKED.values(),
            stream.TRANSFER,
            races.MATMUL,
            races.READING,
        ),
        record=lambda entry: record(dataclasses.asdict(entry)),
        scale=1 if jax.default_backend() == "cpu" or step == "gradients" else 16,
    )
    steps = {
        "headline shapes": races.headline_shapes,
        "gradients": lambda: (gradients.log_loss(), bounds.log_union()),
        "tensor cores": races.with_and_without_tensor_cores,
        "wide rows": races.wide_rows,
        "gaps": races.gaps_by_width,
        "fits": lambda: (races.fit(), mixtures.step_beside_scoring()),
        "transfers": lambda: (stream.from_host_memory(), races.numpy_rows()),
        "tables": lambda: (races.tables(), noise.error_bars()),
        "torch.compile": races.compiled_torch,
    }
    steps[step]()


def main(step, log, small, index, processes):
    stand_in_for_jaxtyping()
    # A GPU kernel that fails its own first check gives way to XLA, which must not pass for its success.
    warnings.filterwarnings("error", ".*goes on without that kernel")
    with open(log, "a") as file:

        def record(result):
            print(json.dumps(result), file=file, flush=True)

        if step in ("each kernel", "all other cases"):
            conformance(record, small, index, processes, step == "each kernel")
        elif step == "compilation":
            compile_ahead(index, processes)
        else:
            benchmark(record, small, step)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
