"""The calls on pairs of classes that the CPU kernels serve, and their arguments."""

from bayes_jax._kernels.cpu.arguments import Arguments
from bayes_jax._kernels.operations import Call

MAX_FEATURES = 256
"""Each lane factors a matrix of its own. With more features, LAPACK's blocked code wins on a few pairs."""


def supports(call: Call) -> bool:
    return call.parameters.means.shape[1] <= MAX_FEATURES


def arguments(call: Call) -> Arguments:
    pairs, classes = call.rows, call.parameters
    operands = {
        "index": pairs.index,
        "beta": pairs.beta,
        "log_odds": pairs.log_odds,
        "log_priors": classes.log_priors,
        "means": classes.means,
        "factors": classes.factors,
        "cotangents": None if call.backward is None else call.backward.cotangents["k"],
    }
    return Arguments(operands)
