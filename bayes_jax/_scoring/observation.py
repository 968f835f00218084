"""How rows were observed (whole, with gaps, through noise) decides which scorer reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_jax._core.arrays import cast_floats, nan_unless
from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import GPU, Plan
from bayes_jax._models.base import Family, NoiseMethod, Scores, is_visible
from bayes_jax._models.noise import Noise
from bayes_jax._scoring.sampled_scores import direct_scorer, guided_scorer, sampled_row_values

Reader: TypeAlias = Callable[[Tile, Noise | None, Array | None], tuple[Scores, Array | None]]
"""From rows, their noise and their keys to scores, and to which features were visible if not all."""


class Observation(NamedTuple):
    """Of one block of columns."""

    missing: bool = False
    noise_method: NoiseMethod | None = None
    """None if there is no noise, or if the model already holds it."""
    num_samples: int = 0

    @property
    def is_plain(self) -> bool:
        return not (self.missing or self.noise_method)

    @property
    def is_sampled(self) -> bool:
        return self.noise_method in ("guided", "direct")

    def row_values(self, model: Family, plan: Plan) -> int:
        if self.is_sampled:
            return sampled_row_values(model, self.num_samples, plan)
        if self.is_plain:
            return model.row_values(plan)
        return model.partial_row_values(plan, noisy=self.noise_method is not None)

    def reader(self, model: Family, plan: Plan) -> Reader:
        if self.is_plain:
            scorer = model.scorer(plan)
            return lambda x, *_: (_score_whole_rows(scorer, x, plan), None)
        score: Callable[..., Scores]
        if self.is_sampled:
            sampler: Any = guided_scorer if self.noise_method == "guided" else direct_scorer
            score = sampler(model, self.num_samples, plan, missing=self.missing)
        else:
            exact = model.partial_scorer(plan)

            def score(x: Tile, visible: Array, noise: Noise | None, keys: Any) -> Scores:
                return exact(x, visible, noise if self.noise_method else None)

        def read(x: Tile, noise: Any, keys: Any) -> tuple[Scores, Array]:
            if plan == GPU and (self.is_sampled or not plan.fuses(x.shape[-1])):
                # Or the transposes below would have XLA copy all the rows to another layout.
                x = jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
            visible = is_visible(x, model.missing_code) if self.missing else jnp.ones(x.shape, bool)
            usable = _is_usable(x) & visible
            good, x = usable == visible, jnp.where(usable, x, 0)
            if noise is not None:
                noise, noise_is_good = cast_floats(noise, x.dtype).cleaned(visible)
                good &= noise_is_good
            marks = nan_unless(plan.all_features(good), jnp.zeros((), x.dtype))
            return score(x, visible, noise, keys).shifted(marks), visible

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
