"""How far a back end's shortcuts may move a log-likelihood, beyond the rounding of the reference."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._kernels.numerics.tied import LinearRule
from bayes_jax._kernels.operands import MAX_ROUNDING_ERROR, Forms
from bayes_jax._kernels.xla.discrete import complement_rounding_error
from bayes_jax._kernels.xla.distances import triangular_rounding_error
from bayes_jax._kernels.xla.plans import CPU


def forms_rounding_error(forms: Forms) -> Float[Array, ""] | float:
    """The allowance for `quadratic`."""
    error = None
    if forms.scale.layout.tied:
        error = (forms.hyperplanes or LinearRule(forms).hyperplanes()).rounding_error()
    elif forms.scale.layout.dense:
        error = triangular_rounding_error(forms.scale.used_factors(), forms.means, CPU)
    return 0.0 if error is None else jnp.minimum(error, MAX_ROUNDING_ERROR)


def weights_rounding_error(complement: Float[Array, "classes features"]) -> Float[Array, ""]:
    """The allowance for `linear` on binary rows."""
    return jnp.minimum(complement_rounding_error(complement), MAX_ROUNDING_ERROR)
