"""Each peer's fastest way to the most probable class. Inputs are on its device before timing starts.

On a CPU, a peer that takes the whole batch overflows its caches. So each is fed chunks of the size that suits
it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness

JAX_SCIPY = "jax.scipy, vmapped"
TORCH = "PyTorch"
TORCH_COMPILED = "torch.compile"
STACKED = {"highest": "JAX, one matmul", "default": "JAX, one matmul at default precision"}
CHUNK_ROWS = 2**7, 2**9, 2**11, 2**13, 2**15, 2**17


class Chunks:
    """A peer's results. Joining them is not timed."""

    def __init__(self, parts):
        self.parts = jax.block_until_ready(parts)

    def __array__(self, dtype=None, copy=None):
        return np.concatenate([np.ravel(part) for part in self.parts])


def in_chunks(predict, x, place=lambda rows: rows, sizes=CHUNK_ROWS):
    """The call that runs `predict` on all of `x`, in the fastest chunks. `place` gives a chunk its type.

    `x` may be a tuple of arrays with the same rows.
    """
    arrays = x if isinstance(x, tuple) else (x,)
    count = arrays[0].shape[0]

    def call_for(size, rows):
        chunks = [[place(array[start : start + size]) for array in arrays] for start in range(0, rows, size)]
        return lambda: Chunks([predict(*chunk) for chunk in chunks])

    def seconds_for_each_row(size):
        rows = min(count, max(2 * size, count // 8 // size * size))
        call = call_for(size, rows)
        return min(harness.timed(call)[0] for _ in range(3)) / rows

    if jax.default_backend() != "cpu" or harness.settings.small:
        return call_for(count, count)
    return call_for(min(sorted({min(size, count) for size in sizes}), key=seconds_for_each_row), count)


def ours(problem, bj, **options):
    return functools.partial(bj.decide, problem.fit(bj, **options), jnp.asarray(problem.x))


def _parameters(model):
    return [np.array(part) for part in (model.means, model.covariances, model.priors)]


def fitted_qda(problem):
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    return QuadraticDiscriminantAnalysis().fit(problem.x_train, problem.y_train)


def scikit_learn(problem):
    return in_chunks(fitted_qda(problem).predict, problem.x)


def onnx_runtime(problem):
    import onnxruntime
    from skl2onnx import to_onnx

    graph = to_onnx(fitted_qda(problem), problem.x[:1], options={"zipmap": False})
    providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=providers)
    return in_chunks(lambda rows: session.run(["label"], {"X": rows})[0], problem.x)


def gmmx(model, x):
    from gmmx import GaussianMixtureModelJax

    means, covariances, priors = _parameters(model)
    mixture = GaussianMixtureModelJax.from_squeezed(means=means, covariances=covariances, weights=priors)
    return in_chunks(
        functools.partial(jax.jit(lambda mixture, x: mixture.predict(x)), mixture), x, jnp.asarray
    )


def jax_scipy_decide(means, covariances, priors, x):
    log_density = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0), 1)
    return jnp.argmax(log_density(x, means, covariances) + jnp.log(priors), axis=1)


def jax_scipy(model, x):
    return in_chunks(
        functools.partial(jax.jit(jax_scipy_decide), *map(jnp.asarray, _parameters(model))), x, jnp.asarray
    )


def stacked_matmul(model, x, precision):
    """One matmul with the stacked inverse Cholesky factors. By default a GPU rounds them to TF32."""
    means, covariances, priors = _parameters(model)
    factors = np.linalg.inv(np.linalg.cholesky(np.float64(covariances)))
    constants = np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1) + np.log(priors)
    parts = (
        factors.reshape(-1, means.shape[1]).T,
        (factors @ means[..., None]).reshape(1, -1),
        constants[None],
    )

    @jax.jit
    def decide(stacked, offsets, constants, x):
        whitened = (jnp.matmul(x, stacked, precision=precision) - offsets).reshape(len(x), *means.shape)
        return jnp.argmax(constants - jnp.square(whitened).sum(axis=2) / 2, axis=1)

    return in_chunks(
        functools.partial(decide, *(jnp.asarray(part, jnp.float32) for part in parts)), x, jnp.asarray
    )


def torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def on_torch_device(array):
    import torch

    return torch.tensor(np.array(array), device=torch_device())


def torch_call(function):
    """Runs `function` without gradients and waits for it. The result stays on its device."""
    import torch

    def call(*arguments):
        with torch.no_grad():
            result = function(*arguments)
        if result.is_cuda:
            torch.cuda.synchronize()
        return TorchResult(result)

    return call


class TorchResult:
    def __init__(self, tensor):
        self.tensor = tensor

    def __array__(self, dtype=None, copy=None):
        return self.tensor.cpu().numpy()


def pomegranate(model, x):
    import torch
    from pomegranate.bayes_classifier import BayesClassifier
    from pomegranate.distributions import Normal

    means, covariances, priors = _parameters(model)
    classes = [
        Normal(mean, covariance, check_data=False)
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    classifier = BayesClassifier(classes, check_data=False).to(torch_device())
    classifier._log_priors = torch.tensor(np.log(priors), device=torch_device())
    return in_chunks(torch_call(classifier.predict), x, on_torch_device)


def pytorch(model, x, compiled=False):
    """One matmul with the stacked inverse Cholesky factors, as a PyTorch user would write it."""
    import torch

    means, covariances, priors = map(on_torch_device, _parameters(model))
    factors = torch.linalg.inv(torch.linalg.cholesky(covariances))
    constants = factors.diagonal(dim1=1, dim2=2).log().sum(1) + priors.log()
    offsets, stacked = -(factors @ means[..., None]).flatten(), factors.flatten(0, 1)

    def decide(rows):
        whitened = torch.nn.functional.linear(rows, stacked, offsets).unflatten(1, means.shape)
        return (constants - whitened.square_().sum(2) / 2).argmax(1)

    if not compiled:
        return in_chunks(torch_call(decide), x, on_torch_device)
    # Each size takes seconds to compile, so it tries those whose products take about 1, 4 and 16 MiB.
    sizes = [2**power >> (len(stacked) - 1).bit_length() for power in (18, 20, 22)]
    torch.compiler.reset()
    return in_chunks(torch_call(torch.compile(decide, dynamic=False)), x, on_torch_device, sizes)
