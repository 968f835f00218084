"""The CPU kernels and each of XLA's plans against the reference. `test_cuda.py` has the GPU kernels."""

import functools

import pytest

from bayes_jax._kernels.xla import plans
from bayes_jax._kernels.xla.backend import Xla
from tests import conformance, conformance_gradients, conformance_pairs, conformance_sampled
from tests.instruction_sets import NAMES, instruction_set

PLANS = {f"xla-{plan.name}": plan for plan in (plans.CPU, plans.GPU, plans.TPU)}
CASES = conformance.CASES | conformance_gradients.CASES
NATIVE_CASES = conformance.CPU_CASES | conformance_sampled.CASES
# A case's back ends follow one another, so that they share the reference's answers.
PAIRS = [
    *(
        (name, backend)
        for name, case in CASES.items()
        for backend in ("native", *(f"xla-{plan}" for plan in case.plans))
    ),
    *((name, "native") for name in NATIVE_CASES),
]


@pytest.mark.parametrize(("name", "backend"), PAIRS)
def test_it_conforms(name, backend):
    if backend in PLANS:
        conformance.check(name, Xla(PLANS[backend]), cases=CASES)
        return
    # AVX2 scores the smallest batches in the place of AVX-512, so the two must give the same bits.
    identical = 2 if NAMES[0] == "avx512" and not name.startswith(("moments", "gradient")) else 0
    backends = (functools.partial(instruction_set, one) for one in NAMES)
    conformance.check(name, *backends, identical=identical, cases=CASES | NATIVE_CASES)


@pytest.mark.parametrize("name", conformance_pairs.CASES)
def test_pairs_conform(name):
    backends = [functools.partial(instruction_set, one) for one in NAMES]
    backends += [Xla(PLANS[f"xla-{plan}"]) for plan in conformance_pairs.CASES[name].plans]
    conformance.check(name, *backends, cases=conformance_pairs.CASES)
