"""Each peer's fastest way to the most probable class. Inputs are on its device before timing starts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

JAX_SCIPY = "jax.scipy, vmapped"
TORCH = "PyTorch"
TORCH_COMPILED = "torch.compile"
STACKED = {"highest": "JAX, one matmul", "default": "JAX, one matmul at default precision"}


def ours(problem, bj, **options):
    return functools.partial(bj.decide, problem.fit(bj, **options), jnp.asarray(problem.x))


def _parameters(model):
    return [np.array(part) for part in (model.means, model.covariances, model.priors)]


def fitted_qda(problem):
    from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

    return QuadraticDiscriminantAnalysis().fit(problem.x_train, problem.y_train)


def scikit_learn(problem):
    return functools.partial(fitted_qda(problem).predict, problem.x)


def onnx_runtime(problem):
    import onnxruntime
    from skl2onnx import to_onnx

    graph = to_onnx(fitted_qda(problem), problem.x[:1], options={"zipmap": False})
    providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=providers)
    return lambda: session.run(["label"], {"X": problem.x})[0]


def gmmx(model, x):
    from gmmx import GaussianMixtureModelJax

    means, covariances, priors = _parameters(model)
    mixture = GaussianMixtureModelJax.from_squeezed(means=means, covariances=covariances, weights=priors)
    return functools.partial(jax.jit(lambda mixture, x: mixture.predict(x)), mixture, jnp.asarray(x))


def jax_scipy_decide(means, covariances, priors, x):
    log_density = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0), 1)
    return jnp.argmax(log_density(x, means, covariances) + jnp.log(priors), axis=1)


def jax_scipy(model, x):
    return functools.partial(jax.jit(jax_scipy_decide), *map(jnp.asarray, (*_parameters(model), x)))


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

    return functools.partial(decide, *(jnp.asarray(part, jnp.float32) for part in parts), jnp.asarray(x))


def torch_device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def torch_call(function):
    """Runs `function` without gradients and waits for it. The result stays on its device."""
    import torch

    def call():
        with torch.no_grad():
            result = function()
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
    rows = torch.tensor(x, device=torch_device())
    return torch_call(lambda: classifier.predict(rows))


def pytorch(model, x, compiled=False):
    """One matmul with the stacked inverse Cholesky factors, as a PyTorch user would write it."""
    import torch

    means, covariances, priors, rows = (
        torch.tensor(part, device=torch_device()) for part in (*_parameters(model), x)
    )
    factors = torch.linalg.inv(torch.linalg.cholesky(covariances))
    constants = factors.diagonal(dim1=1, dim2=2).log().sum(1) + priors.log()
    offsets, stacked = -(factors @ means[..., None]).flatten(), factors.flatten(0, 1)

    def decide():
        whitened = torch.nn.functional.linear(rows, stacked, offsets).unflatten(1, means.shape)
        return (constants - whitened.square_().sum(2) / 2).argmax(1)

    return torch_call(torch.compile(decide) if compiled else decide)
