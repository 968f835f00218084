"""How rows were observed (whole, with gaps, through noise) decides which scorer reads them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from bayes_jax._models.base import Model, Scores
from bayes_jax._models.noise import AdditiveNoise, Noise
from bayes_jax._models.operations import as_gaussian
from bayes_jax._numerics.arrays import nan_unless
from bayes_jax._numerics.distances import Tile
from bayes_jax._numerics.plans import Plan
from bayes_jax._numerics.pytree import per_row, pytree, static
from bayes_jax._scoring.sampled_scores import sampled_row_values, sampled_scores


@pytree
class RowKeys:
    """One key for the batch, or one for each row."""

    data: UInt32[Array, "... words"] = per_row(1)
    implementation: object = static()

    def for_tile(self, index: Int[Array, "blocks lanes"]) -> Array:
        """A row's own key is folded with 0, so that it gives what it would under `vmap`."""
        counters = index if self.data.ndim == 1 else jnp.zeros_like(index)
        data = jnp.broadcast_to(self.data, index.shape + self.data.shape[-1:])
        keys = jax.random.wrap_key_data(data, impl=self.implementation)  # type: ignore[arg-type]
        return jax.vmap(jax.vmap(jax.random.fold_in))(keys, counters.astype(jnp.uint32))


Reader: TypeAlias = Callable[[Tile, Noise | None, RowKeys | None, Array], Scores]


class Observation(NamedTuple):
    missing: bool = False
    noisy: bool = False
    """Whether there is noise that the model does not already hold."""
    num_samples: int | None = None
    """None where the noise has a closed form."""

    @property
    def is_plain(self) -> bool:
        return not (self.missing or self.noisy)

    def row_values(self, model: Model, plan: Plan) -> int:
        if self.num_samples is not None:
            return sampled_row_values(as_gaussian(model, "Monte Carlo noise"), self.num_samples)
        return model.row_values(plan) if self.is_plain else model.partial_row_values(plan, noisy=self.noisy)

    def reader(self, model: Model, plan: Plan) -> Reader:
        if self.is_plain:
            scorer = model.scorer(plan)
            return lambda x, *_: _score_whole_rows(scorer, x, plan)
        partial_scorer = model.partial_scorer(plan)

        def read(
            x: Tile, noise: Noise | None, keys: RowKeys | None, index: Int[Array, "blocks lanes"]
        ) -> Scores:
            visible = ~jnp.isnan(x) if self.missing else jnp.ones(x.shape, bool)
            usable = _is_usable(x)
            good, x = (usable == visible).all(axis=-1), jnp.where(usable, x, 0)
            if noise is not None:
                if isinstance(noise, AdditiveNoise):
                    noise = jax.tree.map(lambda leaf: leaf.astype(x.dtype), noise)
                noise, noise_is_good = noise.cleaned(visible)
                good &= noise_is_good
            if self.num_samples is None:
                scores = partial_scorer(x, visible, noise if self.noisy else None)
            else:
                assert noise is not None
                assert keys is not None
                gaussian = as_gaussian(model, "Monte Carlo noise")
                scores = sampled_scores(
                    gaussian,
                    x,
                    visible,
                    noise,
                    keys.for_tile(index),
                    self.num_samples,
                    plan,
                    missing=self.missing,
                )
            return scores.shifted(nan_unless(good, jnp.zeros((), x.dtype)))

        return read


def _is_usable(x: Float[Array, "*shape"]) -> Array:
    """Values near the largest float, which often stand for "no data", would overflow in a gradient."""
    return abs(x) < jnp.finfo(x.dtype).max * jnp.finfo(x.dtype).eps


def _score_whole_rows(scorer: Callable[[Tile], Scores], x: Tile, plan: Plan) -> Scores:
    """Keeps NaN and infinity out of the arithmetic wherever they could reach a gradient."""
    if not plan.differentiable:
        return scorer(x)
    usable = _is_usable(x)
    return scorer(jnp.where(usable, x, 0)).shifted(nan_unless(usable.all(axis=-1), jnp.zeros((), x.dtype)))
