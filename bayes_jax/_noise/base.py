"""What every kind of noise provides."""

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray

from bayes_jax._core.arrays import ArrayInput, as_operand, float_dtype, narrow
from bayes_jax._core.checks import host_value, require
from bayes_jax._kernels import Channel, NoisyRows


class Noise(abc.ABC):
    """Measurement noise: an immutable pytree. Build it with `gaussian_noise` or a sibling.

    The methods are internal.
    """

    @abc.abstractmethod
    def check_features(self, count: int) -> None:
        """Raises `ValueError` if the noise does not fit rows of this length."""

    @abc.abstractmethod
    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        """Gives each row's noise, made harmless where it is hidden or bad; and where it is good or hidden."""

    @abc.abstractmethod
    def channel(
        self, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
    ) -> Channel:
        """Describes one cleaned row's noise to Monte Carlo."""

    def additive(self) -> Any:
        """Itself if it is `AdditiveNoise`, and otherwise None."""
        return None

    def noisy_rows(
        self, x: Float[Array, "rows features"], keys: Key[Array, " rows"], num_samples: int
    ) -> NoisyRows | None:
        """Cleaned rows as the kernels sample them, if each feature has added noise of its own."""
        return None

    def flip_probability(self) -> Any:
        """The chance that a code is replaced by another, or None if this noise does something else."""
        return None

    def densities(
        self, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
    ) -> Any:
        """Noise that guesses at the true row itself gives their `Densities`. Other noise gives None."""
        return None

    @property
    def is_gaussian(self) -> bool:
        return False

    @property
    @abc.abstractmethod
    def is_shared(self) -> bool:
        """Whether it is the same for every row."""

    @property
    def depends_on_order(self) -> bool:
        """Whether the order of the features matters to it."""
        return True


NoiseInput: TypeAlias = Noise | Sequence[Noise | None] | None
"""A noise, or one for each block of an `independent` model."""


class FeatureNoise(Noise):
    """Noise whose parameters all broadcast against the rows."""

    @property
    def is_shared(self) -> bool:
        return all(leaf.ndim == 1 for leaf in jax.tree.leaves(self))

    @property
    def depends_on_order(self) -> bool:
        return any(leaf.shape[-1] > 1 for leaf in jax.tree.leaves(self))

    def check_features(self, count: int) -> None:
        for leaf in jax.tree.leaves(self):
            if leaf.shape[-1] not in (1, count):
                raise ValueError(
                    f"The noise has shape {leaf.shape}, which does not broadcast against rows of {count} "
                    "features. For one value per row, add a last axis of length 1."
                )


def as_parameter(value: ArrayInput, name: str, *, positive: bool = False) -> Float[Array, "... #features"]:
    """NaN passes: it makes a bad row, unless that feature is missing."""
    array = as_operand(value, name)
    allowed = ~(array <= 0 if positive else array < 0)
    require(
        allowed,
        lambda *at: f"{name} must be {'positive' if positive else '0 or more'}; got {host_value(array)[at]}.",
    )
    return narrow(array if array.ndim else array[None], float_dtype(array))


def check_noise(noise: object, num_features: int) -> None:
    if not isinstance(noise, Noise):
        raise ValueError(
            f"Expected noise; got {type(noise).__name__}. For error bars, pass gaussian_noise(std)."
        )
    noise.check_features(num_features)


def check_for_measurements(noise: Noise) -> None:
    if noise.flip_probability() is not None:
        raise ValueError(
            "flip_noise needs bernoulli or categorical columns. For measurements, pass gaussian_noise or a "
            "sibling; for a custom model of codes, custom_noise."
        )
