"""The races that only an accelerator runs. Rows are repeated on the device, since drawing them takes long."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import bayes_jax
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.cuda import scoring, tensor
from bayes_jax._kernels.cuda.backend import NativeCuda
from bayes_jax._kernels.dispatch.choice import using
from benchmarks import harness, peers
from benchmarks.problems import SHAPES, embedding_problem, gaussian_problem
from benchmarks.suites import missing, stream

MATMUL = "a float32 matmul and argmax"
READING = "reading the rows"
DRAWN_ROWS = 2**14


def repeated(problem, rows):
    """The problem with this many rows for a CPU, and so with more on an accelerator."""
    count = harness.rows(rows)
    x, y = (jnp.resize(part, (count, *part.shape[1:])) for part in map(jnp.asarray, (problem.x, problem.y)))
    return problem._replace(x=x, y=y)


def problem_of(rows, features, classes):
    return repeated(gaussian_problem(min(DRAWN_ROWS, harness.rows(rows)), features, classes), rows)


def reading(x):
    return partial(jax.jit(jnp.sum), x)


def headline_shapes():
    for shape in harness.cases(SHAPES):
        problem = problem_of(*shape)
        model = problem.fit(bayes_jax)
        stacked = {
            name: partial(peers.stacked_matmul, model, problem.x, precision)
            for precision, name in peers.STACKED.items()
        }
        harness.race(
            f"full: {problem.title}",
            {"bayes_jax": partial(peers.ours, problem)},
            stacked | {peers.JAX_SCIPY: partial(peers.jax_scipy, model, problem.x)},
        )
        if shape == SHAPES[0]:
            harness.race(f"the memory's rate: {problem.title}", {READING: lambda _, x=problem.x: reading(x)})


def compiled_torch():
    """It has a step of its own, because it takes long to compile."""
    harness.settings = dataclasses.replace(harness.settings, peers=[] if harness.settings.small else None)
    for shape in harness.cases(SHAPES):
        problem = problem_of(*shape)
        compiled = partial(peers.pytorch, problem.fit(bayes_jax), problem.x, compiled=True)
        harness.race(
            f"full, beside PyTorch: {problem.title}",
            {"bayes_jax": partial(peers.ours, problem)},
            {peers.TORCH_COMPILED: compiled},
        )


def on_backend(backend, problem, bj):
    decide = peers.ours(problem, bj)

    def call():
        with using(backend):
            return decide()

    return call


def with_and_without_tensor_cores():
    """`tensor.MIN_FEATURES` should be the width from which the first kernel wins."""
    if NativeCuda().why_unavailable(Target("cuda")) is not None or jax.default_backend() != "gpu":
        return
    backends = {
        "tensor cores": NativeCuda(min_tensor_features=1),
        "float32": NativeCuda(min_tensor_features=tensor.MAX_FEATURES + 1),
    }
    for features in harness.cases([16, scoring.MAX_FEATURES, 12, 8, 20, 32]):
        problem = problem_of(2**23 // features, features, 10)
        harness.race(
            f"the two kernels: {problem.title}",
            {name: partial(on_backend, backend, problem) for name, backend in backends.items()},
        )


def matmul_and_argmax(model, x):
    means = np.float64(model.means)
    weights = np.linalg.solve(np.float64(model.covariances), means.T)
    bias = np.log(model.priors)[None] - (weights.T * means).sum(axis=1)[None] / 2
    decide = jax.jit(lambda weights, bias, x: (jnp.matmul(x, weights, precision="highest") + bias).argmax(1))
    return partial(decide, jnp.float32(weights), jnp.float32(bias), x)


def wide_rows():
    drawn = embedding_problem(*((256, 72, 40) if harness.settings.small else (4096,)), class_rows=(5, 10))
    problem = repeated(drawn, 2**14)
    model = problem.fit(bayes_jax, covariance_type="tied")
    harness.race(
        f"tied: {problem.title}",
        {
            "bayes_jax": lambda bj: partial(bj.decide, model, problem.x),
            "bayes_jax, the best 5": lambda bj: lambda: bj.top_classes(model, problem.x, 5).indices[:, 0],
        },
        {MATMUL: partial(matmul_and_argmax, model, problem.x)},
    )


def with_gaps(problem):
    return jnp.where(jax.random.uniform(jax.random.key(0), problem.x.shape) < 0.1, jnp.nan, problem.x)


def gaps_by_width():
    # The peer holds a matrix for each row and class, so it gets fewer rows.
    for features in harness.cases([16, 64]):
        problem = problem_of(2**22 // features**2, features, 10)
        model, x = problem.fit(bayes_jax), with_gaps(problem)
        parameters = jax.device_put((model.means, model.covariances, model.priors))
        harness.race(
            f"10% gaps, beside the peer: {problem.title}",
            {"bayes_jax": partial(missing.ours, problem, x)},
            {peers.JAX_SCIPY: partial(partial, missing.cholesky_per_row, *parameters, x)},
        )
    # These widths lie on either side of each change of method.
    for features in harness.cases([16, 17, 64, 8, 9, 32, 33]):
        problem = problem_of(2**17, features, 10)
        harness.race(
            f"10% gaps: {problem.title}", {"bayes_jax": partial(missing.ours, problem, with_gaps(problem))}
        )
    problem = problem_of(2**17, 64, 10)
    harness.race(
        f"no gaps: {problem.title}",
        {
            "bayes_jax": partial(peers.ours, problem),
            "missing=True": partial(missing.ours, problem, problem.x),
        },
    )


def fit():
    problem = problem_of(2**22, 16, 10)
    harness.race(
        f"fit_gaussian: {problem.title}",
        {
            "bayes_jax": lambda bj: partial(bj.fit_gaussian, problem.x, problem.y),
            "bayes_jax, moments": lambda bj: partial(bj.moments, problem.x, problem.y, 10),
        },
        {READING: partial(reading, problem.x)},
        agree=None,
    )


def numpy_rows():
    problem = problem_of(2**21, 16, 10)
    x = np.asarray(problem.x)
    harness.race(
        f"NumPy rows: {problem.title}",
        {"bayes_jax": lambda bj: partial(bj.decide, problem.fit(bj), x)},
        {stream.TRANSFER: lambda: partial(jax.device_put, x)},
        agree=None,
    )


def tables():
    problem = problem_of(2**19, 24, 10)
    codes = [3, 11, 20]
    x, x_train = (
        jnp.asarray(part).at[:, codes].apply(lambda v: abs(v).round().clip(0, 2)) for part in problem[::2]
    )
    table = bayes_jax.fit_independent(np.asarray(x_train), problem.y_train, categorical=codes, binned=[0, 7])
    model = problem.fit(bayes_jax)
    harness.race(
        f"beside plain decisions: {problem.title}",
        {
            "bayes_jax": partial(peers.ours, problem),
            "a mixed table": lambda bj: partial(bj.decide, table, x),
            "the best 3": lambda bj: partial(bj.top_classes, model, problem.x, 3),
        },
        agree=None,
    )
