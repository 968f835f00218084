"""`quadratic_sampled`: Gaussian and Student-t scores of whole rows, under noise in each feature."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._kernels.operands import Forms, NoisyRows, Summary
from bayes_jax._kernels.radial import RadialDensity
from bayes_jax._kernels.sampling.channel import additive_channel
from bayes_jax._kernels.sampling.importance import as_summary, integrate
from bayes_jax._kernels.sampling.shapes import noise_shape
from bayes_jax._kernels.tiling import TileFunction


def prepare(outputs: tuple[str, ...], forms: Forms) -> TileFunction:
    means, scale = forms.means, forms.scale
    density, log_dets = RadialDensity(forms, partial=False), scale.log_dets()[:, None]
    factors = jnp.broadcast_to(scale.layout.to_dense(scale.factors), (*means.high.shape, len(scale.used)))

    def log_density(_: Array, squared: Float[Array, "classes draws"]) -> Float[Array, "classes draws"]:
        return density.log_density(squared, log_dets, scale.used.sum()[None])

    def one_row(row: NoisyRows) -> Summary:
        channel = additive_channel(noise_shape(row.family, row.df), jnp.diag(row.scales), row.x, scale.used)
        residuals = -means.minus(row.x) * as_float(scale.used, row.x)[None]
        key = jax.random.wrap_key_data(row.keys, impl=row.key_implementation)
        return as_summary(*integrate(channel, factors, residuals, log_density, key, row.num_samples), outputs)

    return lambda rows, index: jax.vmap(one_row)(rows)
