"""The choice between the back ends."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._kernels.backend import Backend
from bayes_jax._kernels.dispatch import choice
from bayes_jax._kernels.memory.footprint import HEADROOM, bytes_per_row
from tests import conformance
from tests.oracles import random_truth, stack


@dataclasses.dataclass(frozen=True)
class Altered(Backend):
    """The reference, with one output changed."""

    name = "altered"
    output: str
    change: object

    def why_unavailable(self, target):
        return None

    def supports(self, call, target):
        return self.output in call.result_types()

    def run(self, call, target):
        summary = choice.REFERENCE.run(call, target)
        return summary | {self.output: self.change(summary[self.output])}


@pytest.mark.parametrize(
    "backend",
    [
        Altered("action", lambda action: jnp.maximum(action, bj.OUTLIER)),
        Altered("risk", lambda risk: risk + 1e-4),
    ],
    ids=["action", "risk"],
)
def test_the_table_catches_a_wrong_back_end(backend):
    with pytest.raises(AssertionError, match=f"bad rows; {backend.output}"):
        conformance.check("full, one class", backend)


def test_the_choice_is_part_of_the_cache_key_and_is_undone(rng):
    model, x = random_truth(rng).model(), np.zeros((64, 4), np.float32)
    decide = jax.jit(bj.decide)
    usual = decide(model, x)
    with choice.using(Altered("action", lambda action: action + 10)):
        assert_array_equal(decide(model, x), usual + 10)
        with bj.kernels("reference"):
            assert_array_equal(decide(model, x), usual)
    assert_array_equal(decide(model, x), usual)


def test_a_back_end_serves_the_value_and_the_backward_pass_but_not_forward_mode(rng):
    model, x = random_truth(rng).model(), np.zeros(4, np.float32)
    value, gradient = jax.value_and_grad(bj.log_evidence, 1)(model, x)
    with choice.using(Altered("log_evidence", jnp.zeros_like)):
        found = jax.value_and_grad(bj.log_evidence, 1)(model, x)
    assert found[0] == 0 != value
    assert_allclose(found[1], gradient, rtol=1e-5)
    with choice.using(Altered("rows.x", jnp.negative)):
        assert_allclose(jax.grad(bj.log_evidence, 1)(model, x), -gradient, rtol=1e-5)
        assert_allclose(jax.jacfwd(bj.log_evidence, 1)(model, x), gradient, rtol=1e-5)


@pytest.mark.parametrize(("name", "rows", "is_tuned"), [("reference", 2048, False), ("xla", 64, True)])
def test_each_choice_lowers_to_its_own_code(name, rows, is_tuned, rng):
    with bj.kernels(name):
        text = jax.jit(bj.decide).lower(random_truth(rng).model(), np.zeros((rows, 4), np.float32)).as_text()
    assert ("optimization_barrier" in text) == is_tuned


def test_auto_takes_native_kernels_or_else_tunes_large_batches(auto, rng):
    model, decide = random_truth(rng, "tied").model(), jax.jit(bj.decide)
    batches = [np.zeros((rows, 4), np.float32) for rows in (1023, 1024)]
    assert all("bayes_jax_cpu" in decide.lower(model, x).as_text() for x in batches)
    texts = [decide.trace(model, x).lower(lowering_platforms=("tpu",)).as_text() for x in batches]
    assert ["stablehlo.case" in text for text in texts] == [False, True]


def test_native_raises_instead_of_falling_back(rng):
    with (
        bj.kernels("native"),
        pytest.raises(ValueError, match=r"No native kernel serves quadratic on float8"),
    ):
        bj.decide(random_truth(rng).model(), jnp.zeros((64, 4), jnp.float8_e4m3fn))


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="kernels must be one of"), bj.kernels("fast"):
        pass


def test_the_default_comes_from_the_environment():
    program = "import bayes_jax as bj; print(bj.kernel_info().choice)"
    assert bj.kernel_info().choice == os.environ["BAYES_JAX_KERNELS"]
    environment = os.environ | {"BAYES_JAX_KERNELS": "quick"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "BAYES_JAX_KERNELS must be one of" in result.stderr


def test_kernel_info_names_the_instruction_set(auto):
    info = bj.kernel_info()
    assert (info.choice, info.available, info.unavailable) == ("auto", ("native", "xla", "reference"), {})
    assert re.search(r"native \((avx512|avx2|neon|plain)\), xla, reference", str(info))


def test_tuned_code_under_vmap_scan_and_disabled_jit(rng):
    truths, x = [random_truth(rng, "tied") for _ in range(2)], np.float32(rng.normal(size=(2, 500, 4)))
    models = stack([truth.model() for truth in truths])
    with bj.kernels("xla"):
        posterior = jax.vmap(lambda model, x: bj.posterior(model, x, memory_budget=10_000), (0, None))
        found = jax.jit(lambda models, x: jax.lax.map(lambda rows: posterior(models, rows), x))(models, x)
    assert_allclose(found.swapaxes(0, 1), [truth.posterior(x) for truth in truths], atol=1e-5)
    with jax.disable_jit():
        assert bj.apply_rule(bj.min_risk(), jnp.array([[0.0, 2], [2, 0]])).tolist() == [1, 0]


def test_the_footprint_counts_what_lives_at_once_and_depends_on_the_rows():
    def function(x):
        table = jnp.ones((1000, 1000)).sum(axis=0)
        wide = jax.lax.map(lambda scale: jnp.exp(x[:, None] * table[None] * scale).sum(axis=1), jnp.ones(2))
        return wide.sum(axis=0)

    found = bytes_per_row(jax.make_jaxpr(function)(np.zeros(50, np.float32)).jaxpr, 50)
    assert 2 * 4000 <= found / HEADROOM < 3 * 4000


def test_only_the_kernel_layer_speaks_of_tuning():
    package = Path(bj.__file__).parent
    words = re.compile(
        r"\b(plans?|fence(?=\()|fenced|tiles?|platform|default_backend)\b|_kernels\.", re.IGNORECASE
    )
    outside = [
        file
        for file in package.rglob("*.py")
        if file.relative_to(package).parts[0] not in ("_kernels", "_core")
    ]
    found = {
        (file.name, line.strip())
        for file in outside
        for line in file.read_text("utf-8").splitlines()
        if words.search(line) and "jnp.tile(" not in line and "_kernels.dispatch.info" not in line
    }
    assert len(outside) > 100
    assert found == set()
