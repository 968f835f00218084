"""`quadratic_sampled`: Gaussian and Student-t scores of rows with any gaps, under noise in each feature."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import as_float
from bayes_jax._core.linalg import cholesky, invert_lower
from bayes_jax._core.products import matmul
from bayes_jax._kernels.memory.tiling import TileFunction
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.units import column_exponents, scale_columns
from bayes_jax._kernels.operands import Forms, NoisyRows, Scale, Summary
from bayes_jax._kernels.sampling.channel import additive_channel
from bayes_jax._kernels.sampling.groups import ClassIndex, group_size, integrate
from bayes_jax._kernels.sampling.importance import ChunkWeigher, as_summary, chunk_weigher
from bayes_jax._kernels.sampling.shapes import noise_shape


def prepare(outputs: tuple[str, ...], memory_budget: int | None, forms: Forms) -> TileFunction:
    means = forms.means
    used = forms.scale.used

    def one_row(row: NoisyRows) -> Summary:
        kept = used if row.visible is None else used & row.visible
        channel = additive_channel(noise_shape(row.family, row.df), jnp.diag(row.scales), row.x, kept)
        residuals = -means.minus(row.x) * as_float(kept, row.x)[None]

        def weigher_of(index: ClassIndex, size: int) -> ChunkWeigher:
            group = forms.of_classes(index)
            scale = group.scale if row.visible is None else _marginal(group.scale, kept)
            density = RadialDensity(group, partial=row.visible is not None)
            log_dets = scale.log_dets()[:, None]
            factors = jnp.broadcast_to(
                scale.layout.to_dense(scale.factors), (*group.means.high.shape, len(used))
            )

            def log_density(_: Array, squared: Float[Array, "group draws"]) -> Float[Array, "group draws"]:
                return density.log_density(squared, log_dets, kept.sum()[None])

            return chunk_weigher(channel, factors, group.means.high, residuals[index], log_density, size)

        key = jax.random.wrap_key_data(row.keys, impl=row.key_implementation)
        most = group_size(len(residuals), len(used), row.num_samples, row.x.dtype, memory_budget)
        return as_summary(*integrate(weigher_of, residuals, key, row.num_samples, most), outputs)

    return lambda rows, index: jax.vmap(one_row)(rows)


def _marginal(scale: Scale, kept: Bool[Array, " features"]) -> Scale:
    """The factors of the `kept` features' covariances. They are worked out in the columns' units."""
    layout = scale.layout
    if not layout.dense:
        return dataclasses.replace(scale, factors=layout.isolate(scale.factors, kept, 1.0))
    exponents = column_exponents(scale.factors, layout)
    colorings = invert_lower(scale_columns(scale.factors, exponents))
    factors = invert_lower(cholesky(layout.isolate(matmul(colorings, colorings.mT), kept, 1.0)))
    return dataclasses.replace(scale, factors=scale_columns(factors, jnp.where(kept, -exponents, 0)))
