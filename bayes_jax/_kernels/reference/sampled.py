"""`quadratic_sampled`: Gaussian and Student-t scores of whole rows, under noise in each feature."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._kernels.memory.tiling import TileFunction
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.operands import Forms, NoisyRows, Summary
from bayes_jax._kernels.sampling.channel import additive_channel
from bayes_jax._kernels.sampling.groups import ClassIndex, group_size, integrate
from bayes_jax._kernels.sampling.importance import ChunkWeigher, as_summary, chunk_weigher
from bayes_jax._kernels.sampling.shapes import noise_shape


def prepare(outputs: tuple[str, ...], memory_budget: int | None, forms: Forms) -> TileFunction:
    means, used = forms.means, forms.scale.used

    def one_row(row: NoisyRows) -> Summary:
        channel = additive_channel(noise_shape(row.family, row.df), jnp.diag(row.scales), row.x, used)
        residuals = -means.minus(row.x) * as_float(used, row.x)[None]

        def weigher_of(index: ClassIndex, size: int) -> ChunkWeigher:
            own = forms.of_classes(index)
            density, log_dets = RadialDensity(own, partial=False), own.scale.log_dets()[:, None]
            factors = jnp.broadcast_to(
                own.scale.layout.to_dense(own.scale.factors), (*own.means.high.shape, len(used))
            )

            def log_density(_: Array, squared: Float[Array, "group draws"]) -> Float[Array, "group draws"]:
                return density.log_density(squared, log_dets, used.sum()[None])

            return chunk_weigher(channel, factors, own.means.high, residuals[index], log_density, size)

        key = jax.random.wrap_key_data(row.keys, impl=row.key_implementation)
        group = group_size(len(residuals), len(used), row.num_samples, row.x.dtype, memory_budget)
        return as_summary(*integrate(weigher_of, residuals, key, row.num_samples, group), outputs)

    return lambda rows, index: jax.vmap(one_row)(rows)
