"""Standard noise distributions, and the Gaussian that stands in for each when placing samples."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_jax._core.arrays import with_rank


class Site(NamedTuple):
    """The factor `exp(shift u - precision u² / 2)`, for each class and feature."""

    precision: Float[Array, "... features"]
    shift: Float[Array, "... features"]


class NoiseShape(abc.ABC):
    """A symmetric distribution of one feature's noise, in units of its scale. Features come last."""

    refinements: int = 10
    """So many rounds of `refine` reach an outlier."""

    @abc.abstractmethod
    def log_density(self, u: Float[Array, "... features"]) -> Float[Array, "... features"]: ...

    @abc.abstractmethod
    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype
    ) -> Float[Array, "... features"]: ...

    @abc.abstractmethod
    def variance(self) -> Float[Array, "..."] | float: ...

    @abc.abstractmethod
    def refine(
        self, site: Site, mean: Float[Array, "... features"], variance: Float[Array, "... features"]
    ) -> Site:
        """A better stand-in, given the posterior moments of `u` that the last one led to."""

    def narrow_offset(
        self, offset: Float[Array, " d"], scale: Float[Array, " d"], shrink: Callable[[Array], Array]
    ) -> Float[Array, " d"]:
        """The offset at which noise of the scale `shrink(scale)` looks as this does around `offset`."""
        return shrink(offset)


@final
class NormalShape(NoiseShape):
    refinements = 0

    def log_density(self, u: Float[Array, "... features"]) -> Float[Array, "... features"]:
        return jax.scipy.stats.norm.logpdf(u)

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype
    ) -> Float[Array, "... features"]:
        return jax.random.normal(key, shape, dtype)

    def variance(self) -> float:
        return 1.0

    def refine(
        self, site: Site, mean: Float[Array, "... features"], variance: Float[Array, "... features"]
    ) -> Site:
        return site


@final
class LaplaceShape(NoiseShape):
    def log_density(self, u: Float[Array, "... features"]) -> Float[Array, "... features"]:
        return -abs(u) - math.log(2)

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype
    ) -> Float[Array, "... features"]:
        return jax.random.laplace(key, shape, dtype)

    def variance(self) -> float:
        return 2.0

    def refine(
        self, site: Site, mean: Float[Array, "... features"], variance: Float[Array, "... features"]
    ) -> Site:
        """A variational step for a Gaussian scale mixture. The 1 keeps narrow noise at its variance."""
        return Site(1 / jnp.sqrt(1 + mean**2 + variance), site.shift)


@final
@dataclasses.dataclass(frozen=True)
class StudentTShape(NoiseShape):
    df: Float[Array, "... #features"]

    def log_density(self, u: Float[Array, "... features"]) -> Float[Array, "... features"]:
        df = with_rank(self.df, u.ndim)
        constant = -jax.scipy.special.betaln(df / 2, 0.5) - jnp.log(df) / 2
        return constant - (df + 1) / 2 * jnp.log1p(u * u / df)

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype
    ) -> Float[Array, "... features"]:
        """Bailey's polar formula, which needs no rejection loop. The cap keeps squares finite."""
        radial, angle = jax.random.uniform(key, (2, *shape), dtype)
        df = with_rank(self.df, len(shape))
        exponent = jnp.minimum(-2 / df * jnp.log1p(-radial), math.log(jnp.finfo(dtype).max) / 2)
        return jnp.sqrt(df * jnp.expm1(exponent)) * jnp.cos(2 * jnp.pi * angle)

    def variance(self) -> Float[Array, "..."]:
        return jnp.where(self.df > 2, self.df / jnp.where(self.df > 2, self.df - 2, 1), jnp.inf)

    def refine(
        self, site: Site, mean: Float[Array, "... features"], variance: Float[Array, "... features"]
    ) -> Site:
        """A variational step for a scale mixture of Gaussians."""
        df = with_rank(self.df, mean.ndim)
        return Site((df + 1) / (df + 1 + mean**2 + variance), site.shift)


@final
class UniformShape(NoiseShape):
    def log_density(self, u: Float[Array, "... features"]) -> Float[Array, "... features"]:
        return jnp.where(abs(u) <= 1, -math.log(2), -jnp.inf).astype(u.dtype)

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, ...], dtype: jnp.dtype
    ) -> Float[Array, "... features"]:
        return jax.random.uniform(key, shape, dtype, -1, 1)

    def variance(self) -> float:
        return 1 / 3

    def narrow_offset(
        self, offset: Float[Array, " d"], scale: Float[Array, " d"], shrink: Callable[[Array], Array]
    ) -> Float[Array, " d"]:
        """Only the distance to the nearer end matters, and that end may cut through the classes."""
        return jnp.sign(offset) * jnp.maximum(shrink(scale) - (scale - abs(offset)), 0)

    def refine(
        self, site: Site, mean: Float[Array, "... features"], variance: Float[Array, "... features"]
    ) -> Site:
        """Expectation propagation: match the moments of the rest of the posterior, cut to the box."""
        precision = jnp.maximum(1 / variance - site.precision, 1e-6 / variance)
        mode = jnp.clip(mean + (mean * site.precision - site.shift) / precision, -1, 1)
        slope = (mean - mode) * precision + mean * site.precision - site.shift
        reach = jnp.minimum(4.5 / jnp.sqrt(precision), 10 / abs(slope))
        low = jnp.maximum(-1 - mode, -reach)
        high = jnp.minimum(1 - mode, reach)
        midpoints = ((jnp.arange(24, dtype=mean.dtype) + 0.5) / 24).reshape(-1, *(1,) * mean.ndim)
        steps = low[None] + (high - low)[None] * midpoints
        weights = jax.nn.softmax(steps * (slope[None] - precision[None] * steps / 2), axis=0)
        offset = (weights * steps).sum(axis=0)
        cut_variance = (weights * (steps - offset[None]) ** 2).sum(axis=0)
        new_precision = jnp.maximum(1 / cut_variance - precision, 1e-3)
        return Site(new_precision, new_precision * (mode + offset) + precision * offset - slope)


def noise_shape(family: str, df: Float[Array, "... #features"] | None) -> NoiseShape:
    shapes = {"gaussian": NormalShape(), "laplace": LaplaceShape(), "uniform": UniformShape()}
    return shapes[family] if df is None else StudentTShape(df)
