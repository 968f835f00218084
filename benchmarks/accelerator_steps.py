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


def conformance(record, small, index, processes):
    import jax

    from tests import conformance_gradients, conformance_pairs, conformance_sampled
    from tests.conformance import CASES, GPU_CASES, check

    cases = CASES | conformance_sampled.CASES | (GPU_CASES if jax.default_backend() == "gpu" else {})
    cases |= conformance_pairs.CASES | conformance_gradients.GPU_CASES
    names = list(cases)
    if small:
        names = names[:: -(-len(names) // SMALL_CASES)]
    machine = describe_machine()
    record({"machine": machine, "cases": names})
    if index == 0:
        print(machine, flush=True)
    for name in names[index::processes]:
        error = ""
        try:
            check(name, "auto", cases=cases)
        except Exception as failure:
            traceback.print_exc()
            error = f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        print(f"  {name}: {'FAILED' if error else 'agrees'}", flush=True)
        record({"case": name, "error": error})


def benchmark(record, small, step):
    import jax

    from benchmarks import harness, peers
    from benchmarks.suites import bounds, full, gradients, missing, mixtures, noise, stream

    harness.settings = harness.Settings(
        rounds=2,
        small=small,
        peers=(peers.JAX_SCIPY, peers.TORCH, stream.TRANSFER),
        record=lambda entry: record(dataclasses.asdict(entry)),
        scale=1 if jax.default_backend() == "cpu" or step == "gradients" else 16,
    )
    steps = {
        "full": full.run,
        "gaps": missing.run,
        "error bars": noise.error_bars,
        "gradients": lambda: (gradients.run(), bounds.log_union()),
        "EM": mixtures.step_beside_scoring,
        "stream": stream.from_host_memory,
    }
    steps[step]()


def main(step, log, small, index, processes):
    stand_in_for_jaxtyping()
    # A GPU kernel that fails its own first check gives way to XLA, which must not pass for its success.
    warnings.filterwarnings("error", ".*goes on with XLA")
    with open(log, "a") as file:

        def record(result):
            print(json.dumps(result), file=file, flush=True)

        if step == "conformance":
            conformance(record, small, index, processes)
        else:
            benchmark(record, small, step)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
