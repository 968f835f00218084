"""Noise that replaces one code by another."""

from typing import Any, NoReturn, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import AnyArray, as_float, with_rank
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._inputs.matching import named_array
from bayes_jax._inputs.names import Axis
from bayes_jax._noise.base import FeatureNoise, Noise, as_parameter, axes_of


@final
@pytree
class FlipNoise(FeatureNoise):
    probability: Float[Array, "... #features"] = per_row(1)
    axes: tuple[Axis | None, ...] = static(default=())

    def flip_probability(self) -> Float[AnyArray, "..."]:
        return self.probability

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        probability = jnp.broadcast_to(self.probability, visible.shape)
        kept = visible & (probability >= 0) & (probability <= 1)
        return FlipNoise(jnp.where(kept, probability, 0)), kept == visible

    def channel(self, x: Array, visible: Array, key: Array) -> NoReturn:
        raise ValueError("flip_noise is never sampled. It needs bernoulli or categorical columns.")


def flipped(true: Any, flip: Any, sizes: Float[np.ndarray, " features"]) -> Any:
    """The probability of observing a value, given that of its being true. A lone value cannot change."""
    sizes = with_rank(sizes, true.ndim)
    flip = with_rank(flip, true.ndim) * as_float(sizes > 1, flip)
    return true * (1 - flip) + (1 - true) * flip / np.maximum(sizes - 1, 1)


def flip_noise(probability: NamedInput) -> Noise:
    """Each binary feature is reported wrongly with this `probability`, which broadcasts against `x`.

    A categorical feature changes to one of its other values, each as likely as the next. Both have a
    closed form.

    >>> model = bj.bernoulli([[0.0], [1.0]])
    >>> print(f"{bj.posterior(model, [1], noise=bj.flip_noise(0.1))[1]:.2f}")
    0.90
    """
    values = named_array(probability, "probability")[0]
    require(~(values > 1), lambda *at: f"probability must be at most 1; got {host_value(values)[at]}.")
    return FlipNoise(as_parameter(values, "probability"), axes_of(probability))
