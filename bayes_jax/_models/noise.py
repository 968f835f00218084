"""How an observed row differs from the true one."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.linalg import cholesky, diagonal, is_symmetric
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._models.noise_shapes import Laplace, NoiseShape, Normal, StudentT, Uniform
from bayes_jax._models.whitening import DenseWhitening


class Noise(abc.ABC):
    """Measurement noise: an immutable pytree. Build it with `gaussian_noise` or a sibling.

    The methods are internal.
    """

    @abc.abstractmethod
    def check_features(self, count: int) -> None:
        """Raises `ValueError` if the noise does not fit rows of this length."""

    @abc.abstractmethod
    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        """Each row's noise, harmless where it is hidden or bad; and where it is good or hidden."""

    @property
    def is_gaussian(self) -> bool:
        return False

    @property
    @abc.abstractmethod
    def is_shared(self) -> bool:
        """Whether it is the same for every row."""

    @property
    def names_features(self) -> bool:
        """Whether the order of the features matters to it."""
        return True


NoiseInput: TypeAlias = Noise | Sequence[Noise | None] | None
"""A noise, or one for each block of an `independent` model."""


class AdditiveNoise(Noise):
    """`observed = true + root @ u`, where the entries of `u` are independent and have one `shape`."""

    @property
    @abc.abstractmethod
    def shape(self) -> NoiseShape: ...

    @abc.abstractmethod
    def root(self) -> Float[Array, "features features"]:
        """For one cleaned row."""

    @abc.abstractmethod
    def spread(self) -> tuple[Float[AnyArray, "..."], int]:
        """`root @ root'`, as matrices (rank 2) or as their diagonals (rank 1), and that rank."""


class FeatureNoise(Noise):
    """Noise whose parameters all broadcast against the rows."""

    @property
    def is_shared(self) -> bool:
        return all(leaf.ndim == 1 for leaf in jax.tree.leaves(self))

    @property
    def names_features(self) -> bool:
        return any(leaf.shape[-1] > 1 for leaf in jax.tree.leaves(self))

    def check_features(self, count: int) -> None:
        for leaf in jax.tree.leaves(self):
            if leaf.shape[-1] not in (1, count):
                raise ValueError(
                    f"The noise has shape {leaf.shape}, which does not broadcast against rows of {count} "
                    "features. For one value per row, add a last axis of length 1."
                )


@final
@pytree
class IndependentNoise(FeatureNoise, AdditiveNoise):
    scale: Float[Array, "... #features"] = per_row(1)
    df: Float[Array, "... #features"] | None = per_row(1)
    family: str = static()

    @property
    def shape(self) -> NoiseShape:
        shapes = {"gaussian": Normal(), "laplace": Laplace(), "uniform": Uniform()}
        return shapes[self.family] if self.df is None else StudentT(self.df)

    @property
    def is_gaussian(self) -> bool:
        return self.family == "gaussian"

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        good = (self.scale >= 0) & (self.scale < jnp.inf)
        if self.df is not None:
            good = good & (self.df > 0) & (self.df < jnp.inf)
        kept = good & visible
        df = None if self.df is None else jnp.where(kept, self.df, 5)
        return dataclasses.replace(self, scale=jnp.where(kept, self.scale, 0), df=df), kept == visible

    def root(self) -> Float[Array, "features features"]:
        return jnp.diag(self.scale)

    def spread(self) -> tuple[Float[AnyArray, "..."], int]:
        return self.scale**2, 1


@final
@pytree
class CorrelatedNoise(AdditiveNoise):
    covariance: Float[Array, "... features features"] = per_row(2)

    @property
    def shape(self) -> NoiseShape:
        return Normal()

    @property
    def is_gaussian(self) -> bool:
        return True

    @property
    def is_shared(self) -> bool:
        return self.covariance.ndim == 2

    def check_features(self, count: int) -> None:
        if self.covariance.shape[-1] != count:
            raise ValueError(
                f"The noise covariance must end in shape ({count}, {count}); got {self.covariance.shape}."
            )

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        covariance = jnp.where(DenseWhitening.outer(visible), self.covariance, 0)
        good = is_covariance(jax.lax.stop_gradient(covariance), covariance.dtype)
        covariance = jnp.where(good[..., None, None], (covariance + covariance.mT) / 2, 0)
        return dataclasses.replace(self, covariance=covariance), good[..., None]

    def root(self) -> Float[Array, "features features"]:
        return _semidefinite_root(self.covariance, self.covariance.dtype)

    def spread(self) -> tuple[Float[AnyArray, "..."], int]:
        return self.covariance, 2


@final
@pytree
class FlipNoise(FeatureNoise):
    probability: Float[Array, "... #features"] = per_row(1)

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        kept = (self.probability >= 0) & (self.probability <= 1) & visible
        return FlipNoise(jnp.where(kept, self.probability, 0)), kept == visible


@final
@pytree
class CustomNoise(Noise):
    params: Any
    log_prob: Callable[..., Any] = static()
    sample: Callable[..., Any] = static()

    @property
    def is_shared(self) -> bool:
        return True

    def check_features(self, count: int) -> None:
        """Its functions' shapes are checked when they are traced."""

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        return self, jnp.ones_like(visible)


def _semidefinite_root(
    covariance: Float[AnyArray, "*rows d d"], dtype: np.dtype
) -> Float[AnyArray, "*rows d d"]:
    """Noise may be singular, so the variances are raised by what rounding to `dtype` may have taken off."""
    xp, variances = namespace(covariance), diagonal(covariance)
    slack = xp.where(variances == 0, 1, 4 * covariance.shape[-1] * np.finfo(dtype).eps * variances)
    return cholesky(covariance + DenseWhitening.from_diagonals(slack)) * (variances != 0)[..., None]


def is_covariance(matrices: Float[AnyArray, "*rows d d"], dtype: np.dtype) -> Bool[AnyArray, " *rows"]:
    xp = namespace(matrices)
    loose = (DenseWhitening.outer(diagonal(matrices) != 0) | (matrices == 0)).all(axis=(-2, -1))
    return (
        loose & is_symmetric(matrices) & xp.isfinite(_semidefinite_root(matrices, dtype)).all(axis=(-2, -1))
    )


def check_noise(noise: object, num_features: int) -> None:
    if not isinstance(noise, Noise):
        raise ValueError(
            f"Expected noise; got {type(noise).__name__}. For error bars, pass gaussian_noise(std)."
        )
    noise.check_features(num_features)


def check_for_measurements(noise: Noise) -> None:
    if isinstance(noise, FlipNoise):
        raise ValueError(
            "flip_noise needs bernoulli or categorical columns. For measurements, pass gaussian_noise or a "
            "sibling; for a custom model of codes, custom_noise."
        )
