"""The fused backward passes: against SciPy's densities, and under JAX's transformations."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayes_jax as bj
from bayes_jax import _kernels as kernels
from bayes_jax._kernels.backend import Backend
from bayes_jax._kernels.dispatch.choice import REFERENCE, using
from tests import conformance
from tests.oracles import Truth, random_truth, with_gaps

pytestmark = pytest.mark.usefixtures("auto")


def log_loss(model, x, y, **options):
    return -jnp.take_along_axis(bj.log_posterior(model, x, **options), y[..., None], axis=-1).sum()


def backward_outputs(function, *arguments):
    """The outputs of each native backward pass in the lowered program."""
    text = jax.jit(function).lower(*arguments).as_text()
    return [set(found.split()) for found in re.findall(r'operation = "\w+_vjp", outputs = "([^"]*)"', text)]


@pytest.mark.parametrize(
    ("kind", "observed"),
    [
        pytest.param("full", "whole", marks=pytest.mark.quick),
        ("tied", "whole"),
        ("full", "gaps"),
        ("full", "gaps and error bars"),
        ("diag", "gaps and error bars"),
    ],
)
def test_gradients_match_finite_differences_of_scipy(kind, observed, rng):
    truth = random_truth(rng, kind)
    x, y = truth.rows(rng, 64)
    x = with_gaps(rng, x) if "gaps" in observed else x
    inputs = [*truth[:3], x, rng.uniform(0.1, 1, x.shape)]

    def loss(means, covariances, priors, x, std):
        model = bj.gaussian(means, covariances, priors, covariance_type=kind)
        noise = bj.gaussian_noise(std) if "bars" in observed else None
        return log_loss(model, x, y, missing="gaps" in observed, noise=noise)

    def exact(means, covariances, priors, x, std):
        noise = np.eye(4) * std[:, None] ** 2 * ("bars" in observed)
        joint = Truth(means, covariances, priors, kind).partial_log_likelihood(x, noise) + np.log(priors)
        return -special.log_softmax(joint, axis=1)[np.arange(len(y)), y].sum()

    gradients = jax.jit(jax.grad(loss, range(5)))(*map(np.float32, inputs))
    for place, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        if place == 1 and kind != "diag":
            direction += direction.mT
        moved = (
            [*inputs[:place], inputs[place] + step * direction, *inputs[place + 1 :]]
            for step in (1e-6, -1e-6)
        )
        slope = np.subtract(*(exact(*ends) for ends in moved)) / 2e-6
        assert_allclose((gradient * np.float32(direction)).sum(), slope, 1e-4, 1e-4)


@pytest.mark.parametrize("gaps", [False, True])
def test_ill_conditioned_classes_keep_their_digits_in_every_direction(gaps, rng):
    """In whitened terms, each entry is as large as any other. Raw residuals would lose all but one digit."""
    truth = random_truth(rng, condition=1e6, spread=0)
    x = np.float32(truth._replace(means=truth.means[:1], covariances=truth.covariances[:1]).rows(rng, 512)[0])
    if gaps:
        x[np.arange(512), rng.integers(4, size=512)] = np.nan
    model, roots = truth.model(), np.linalg.cholesky(truth.covariances[0])

    def first_class(whitened, dtype):
        factors = jnp.asarray(np.linalg.inv(roots), dtype)
        changed = (jnp.eye(4, dtype=dtype) + jnp.tril(whitened.astype(dtype))) @ factors
        forms = model.density.forms(with_covariances=gaps)
        covariances = jnp.asarray(truth.covariances[:1], dtype) if gaps else None
        scale = dataclasses.replace(forms.scale, factors=changed[None], covariances=covariances)
        means = jax.tree.map(lambda part: part[:1].astype(dtype), forms.means)
        head = kernels.Head(jnp.zeros(1, dtype), outputs=("log_likelihood",))
        score = kernels.quadratic_observed if gaps else kernels.quadratic
        return score(kernels.Rows(x.astype(dtype), missing=gaps), kernels.Forms(means, scale), head)[
            "log_likelihood"
        ].mean()

    found = jax.jit(jax.grad(first_class), static_argnums=1)(np.zeros((4, 4), np.float32), np.float32)
    with jax.enable_x64(True), bj.kernels("reference"):
        right = jax.jit(jax.grad(first_class), static_argnums=1)(np.zeros((4, 4)), np.float64)
    assert abs(np.asarray(right)).max() > 0.02
    assert_allclose(found, right, atol=2e-4)


def test_a_confident_row_keeps_its_tiny_gradient():
    model = bj.gaussian([[0.0], [10.0]], 1.0, covariance_type="tied_spherical")
    slope = jax.grad(lambda x: bj.log_posterior(model, x)[0])(np.float32([1.0]))
    assert_allclose(slope, -10 * special.expit(-40.0), rtol=1e-4)


def by_row(model, x, y):
    return jax.vmap(log_loss, (None, 0, 0))(model, x, y).sum()


def by_model(model, x, y):
    return jax.vmap(log_loss, (0, None, None))(
        jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), model), x, y
    ).sum()


def by_batch_and_priors(model, x, y):
    def loss(x, y, priors):
        return log_loss(model, x, y, priors=priors)

    over_priors = jax.vmap(jax.vmap(loss, (1, 1, None)), (None, None, 0))
    return over_priors(
        x.reshape(16, 4, 4), y.reshape(16, 4), jnp.stack([model.priors, model.priors[::-1]])
    ).sum()


def scanned(model, x, y):
    return jax.lax.map(lambda batch: log_loss(model, *batch), (x.reshape(4, 16, 4), y.reshape(4, 16))).sum()


def exported(model, x, y):
    leaves, structure = jax.tree.flatten(model)
    gradient = jax.jit(
        lambda leaves, x, y: jax.grad(log_loss, 1)(jax.tree.unflatten(structure, leaves), x, y)
    )
    return jax.export.export(gradient)(*jax.eval_shape(lambda: (leaves, x, y))).call(leaves, x, y)


FUSED = {
    "grad of jit": jax.grad(jax.jit(log_loss), (0, 1)),
    "grad of remat": jax.grad(jax.checkpoint(log_loss), (0, 1)),
    "grad of scan": jax.grad(scanned, (0, 1)),
    "grad of vmap over rows": jax.grad(by_row, (0, 1)),
    "grad of vmap over models": jax.grad(by_model),
    "grad of nested vmaps": jax.grad(by_batch_and_priors, (0, 1)),
    "vmap of grad in the model": jax.vmap(jax.grad(log_loss), (None, 0, 0)),
    "vmap of grad in the rows": jax.vmap(jax.grad(log_loss, 1), (None, 0, 0)),
}
OTHERS = {
    "jacfwd": jax.jacfwd(log_loss, 1),
    "forward over reverse": lambda model, x, y: jax.jvp(
        lambda x: jax.grad(log_loss)(model, x, y), (x,), (x,)
    )[1],
    "reverse twice": jax.grad(lambda *arguments: (jax.grad(log_loss, 1)(*arguments) ** 2).sum()),
    "reverse over forward": jax.grad(
        lambda model, x, y: jax.jvp(lambda x: log_loss(model, x, y), (x,), (x,))[1]
    ),
    "exported": exported,
}


@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_transformations_agree_with_the_reference(name, rng):
    truth = random_truth(rng)
    x, y = truth.rows(rng, 64)
    function, arguments = (FUSED | OTHERS)[name], (truth.model(), np.float32(x), np.int32(y))
    if name in FUSED:
        assert len(backward_outputs(function, *arguments)) == 1
    found = jax.jit(function)(*arguments)
    with bj.kernels("reference"):
        right = jax.jit(function)(*arguments)
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(right)) > 0.1
    for found_leaf, right_leaf in zip(*map(jax.tree.leaves, (found, right)), strict=True):
        assert_allclose(found_leaf, right_leaf, atol=1e-4 * abs(right_leaf).max(), equal_nan=False)


def test_only_what_is_asked_for_is_computed_and_no_more_is_held(rng):
    model, x, y = random_truth(rng).model(), np.zeros((70_001, 4), np.float32), np.zeros(70_001, np.int32)
    assert backward_outputs(jax.grad(log_loss, 1), model, x, y) == [{"x", "counts"}]
    in_the_model = jax.grad(log_loss)
    assert backward_outputs(in_the_model, model, x, y) == [{"log_priors", "counts", "deviations", "products"}]
    held = jax.jit(in_the_model).lower(model, x, y).compile().memory_analysis().temp_size_in_bytes
    cotangents = 4 * 3 * len(x)
    assert held < x.nbytes + 2 * cotangents


def test_the_gradient_of_a_fit_in_its_rows_is_fused(rng):
    x, y = random_truth(rng).rows(rng, 64)

    def spread(x):
        return jnp.trace(bj.fit_gaussian(x, y, num_classes=3, ddof=0).covariances[0])

    assert backward_outputs(jax.grad(spread), np.float32(x)) == [{"x"}]
    right = 2 * (x - x[y == 0].mean(axis=0)) * (y == 0)[:, None] / (y == 0).sum()
    assert_allclose(jax.jit(jax.grad(spread))(np.float32(x)), right, atol=1e-5)


def test_sums_have_the_same_bits_in_every_run(rng):
    truth = random_truth(rng)
    x, y = truth.rows(rng, 70_001)
    gradient, arguments = jax.jit(jax.grad(log_loss)), (truth.model(), np.float32(x), np.int32(y))
    first = gradient(*arguments)
    for _ in range(10):
        jax.tree.map(assert_array_equal, gradient(*arguments), first)


@dataclasses.dataclass(frozen=True, eq=False)
class Recorder(Backend):
    """The reference, which also notes each call's examples."""

    name = "recorder"
    examples: list = dataclasses.field(default_factory=list)

    def why_unavailable(self, target):
        return None

    def supports(self, call, target):
        return True

    def run(self, call, target):
        self.examples.extend(
            (call, example, target) for example in call.operation.examples(call, np.random.default_rng(0))
        )
        return REFERENCE.run(call, target)


# The checks of the GPU kernels use the examples of the other operations.
@pytest.mark.parametrize("name", ["sparse, few outputs", "true rows", "outside scores"])
def test_an_operation_makes_valid_examples_like_a_call(name):
    case, recorder = (conformance.CASES | conformance.CPU_CASES)[name], Recorder()
    with using(recorder):
        next(case.trials(case, np.random.default_rng(0))).compute()
    ((call, example, target),) = recorder.examples
    assert [leaf.dtype for leaf in jax.tree.leaves(example)] == [leaf.dtype for leaf in jax.tree.leaves(call)]
    for result in jax.tree.leaves(jax.jit(REFERENCE.run, static_argnums=1)(example, target)):
        assert np.isfinite(result).mean() > 0.9
        assert len(np.unique(result)) > 2
