"""Noise that is added to measurements."""

import abc
import dataclasses
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key, PRNGKeyArray

from bayes_jax._core.arrays import (
    AnyArray,
    float_dtype,
    in_common_dtype,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    widen,
    with_rank,
)
from bayes_jax._core.checks import require
from bayes_jax._core.linalg import diagonal, is_covariance, outer, semidefinite_root
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import per_row, pytree, static
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import as_matrices, axis_of, names_of, reordered
from bayes_jax._inputs.names import Axis, Names, find_names
from bayes_jax._kernels import (
    Channel,
    NoiseShape,
    NoisyRows,
    NormalShape,
    additive_channel,
    clean_covariances,
    clean_deviations,
    noise_shape,
)
from bayes_jax._noise.base import FeatureNoise, Noise, as_parameter, axes_of, in_feature_order


class AdditiveNoise(Noise):
    """`observed = true + root @ u`, where the entries of `u` are independent and have one `shape`."""

    rank: ClassVar[int]
    """How many axes one row's `errors` have."""

    @property
    @abc.abstractmethod
    def shape(self) -> NoiseShape: ...

    @abc.abstractmethod
    def root(self) -> Float[Array, "features features"]:
        """A root of the noise's covariance, for one cleaned row."""

    @abc.abstractmethod
    def errors(self) -> Float[AnyArray, "..."]:
        """The standard deviations or the covariance matrices, as the kernels take them."""

    def additive(self) -> "AdditiveNoise":
        return self

    def channel(
        self, x: Float[Array, " features"], visible: Bool[Array, " features"], key: PRNGKeyArray
    ) -> Channel:
        return additive_channel(self.shape, self.root(), x, visible)


@final
@pytree
class IndependentNoise(FeatureNoise, AdditiveNoise):
    rank = 1

    scale: Float[Array, "... #features"] = per_row(1)
    df: Float[Array, "... #features"] | None = per_row(1)
    family: str = static()
    axes: tuple[Axis | None, ...] = static(default=())

    @property
    def shape(self) -> NoiseShape:
        return noise_shape(self.family, self.df)

    @property
    def is_gaussian(self) -> bool:
        return self.family == "gaussian"

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        scale, good = clean_deviations(self.scale, visible)
        if self.df is None:
            return dataclasses.replace(self, scale=scale), good
        df = jnp.broadcast_to(self.df, visible.shape)
        kept = visible & good & (df > 0) & (df < jnp.inf)
        return dataclasses.replace(
            self, scale=jnp.where(kept, scale, 0), df=jnp.where(kept, df, 5)
        ), kept == visible

    def noisy_rows(
        self, x: Float[Array, "rows features"], keys: Key[Array, " rows"], num_samples: int
    ) -> NoisyRows:
        key_data = jax.random.key_data(keys)
        implementation = jax.random.key_impl(keys)
        return NoisyRows(x, self.scale, self.df, key_data, self.family, implementation, num_samples)

    def root(self) -> Float[Array, "features features"]:
        return jnp.diag(self.scale)

    def errors(self) -> Float[AnyArray, "... #features"]:
        return self.scale


class DenseNoise(AdditiveNoise):
    """Gaussian noise with a whole covariance matrix."""

    rank = 2
    axis: Axis | None

    def goes_by_position(self, features: Names | None) -> bool:
        return self.axis is None or self.axis.names != features

    @property
    def shape(self) -> NoiseShape:
        return NormalShape()

    @property
    def is_gaussian(self) -> bool:
        return True


@final
@pytree
class CorrelatedNoise(DenseNoise):
    covariance: Float[Array, "... features features"] = per_row(2)
    axis: Axis | None = static(default=None)
    """The names that the matrix came with."""

    def in_order(self, features: Names | None) -> Noise:
        if self.axis is None:
            return self
        half, _ = in_feature_order(self.covariance, self.axis, features)
        whole, axis = in_feature_order(half.mT, self.axis, features)
        return CorrelatedNoise(whole.mT, axis)

    @property
    def is_shared(self) -> bool:
        return self.covariance.ndim == 2

    def check_features(self, count: int) -> None:
        if self.covariance.shape[-1] != count:
            raise ValueError(
                f"The noise covariance must end in shape ({count}, {count}); got {self.covariance.shape}."
            )

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        covariance, good = clean_covariances(self.covariance, visible)
        return CorrelatedNoise(covariance), good

    def root(self) -> Float[Array, "features features"]:
        return semidefinite_root(self.covariance, self.covariance.dtype)

    def errors(self) -> Float[AnyArray, "... features features"]:
        return self.covariance


@final
@pytree
class MixedNoise(DenseNoise):
    """Independent errors in what was measured, of which the features are linear combinations."""

    scale: Float[Array, "... #sources"] = per_row(1)
    mixing: Float[Array, "sources features"]
    axis: Axis | None = static(default=None)
    """The names that the matrix's columns came with."""

    def in_order(self, features: Names | None) -> Noise:
        return MixedNoise(self.scale, *in_feature_order(self.mixing, self.axis, features))

    @property
    def is_shared(self) -> bool:
        return self.scale.ndim == 1

    def sources(self) -> tuple[Any, Any]:
        return self.scale, self.mixing

    def check_features(self, count: int) -> None:
        if self.mixing.shape[-1] != count:
            raise ValueError(
                f"mixing must have a column for each of {count} features; got {self.mixing.shape}."
            )

    def cleaned(self, visible: Bool[Array, "*rows features"]) -> tuple[Any, Bool[Array, "*rows #features"]]:
        return CorrelatedNoise(jnp.asarray(self.errors(), self.scale.dtype)).cleaned(visible)

    def root(self) -> Float[Array, "features features"]:
        return CorrelatedNoise(jnp.asarray(self.errors(), self.scale.dtype)).root()

    def errors(self) -> Float[AnyArray, "... features features"]:
        """A feature that an error bar other than a finite one touches has the variance NaN."""
        scale, mixing = in_common_dtype(*(widen(part) if self.is_shared else part for part in self.sources()))
        xp, scale, mixing = namespace(scale, mixing), scale[..., None], with_rank(mixing, scale.ndim + 1)
        is_known = (scale >= 0) & (scale < np.inf)
        roots = xp.where(is_known, scale, 0) * mixing
        is_spoiled: Any = (~is_known & (mixing != 0)).any(axis=-2)
        return nan_unless(~outer(is_spoiled), matmul(roots.mT, roots))


def gaussian_noise(
    std: NamedInput | None = None, *, covariance: ArrayInput | None = None, mixing: ArrayInput | None = None
) -> Noise:
    """Additive Gaussian noise, which Gaussian classes handle in closed form.

    Args:
        std: standard deviations that broadcast against `x`: a scalar, `(d,)`, or error bars for each row.
        covariance: instead of `std`: `(d, d)`, or `(..., d, d)` for each row. It may be singular.
        mixing: `(k, d)`, if the features are combinations `measured @ mixing`, as colors are of magnitudes.
            `std` then has the k error bars of what was measured, and infinity means "not measured".

    Here and in every sibling, a table, Series or dict that has the features' names is matched by them.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 0.25], [0.7, 0.3], covariance_type="spherical")
    >>> print(f"{bj.posterior(model, [4.0], noise=bj.gaussian_noise(1.5))[1]:.3f}")
    0.720
    """
    if mixing is not None:
        if std is None or covariance is not None:
            raise ValueError("With mixing, gaussian_noise takes std and no covariance.")
        return _mixed_noise(std, mixing)
    if std is not None and covariance is None:
        return IndependentNoise(as_parameter(std, "std"), None, "gaussian", axes_of(std))
    if std is not None or covariance is None:
        raise ValueError("gaussian_noise takes either std or covariance.")
    matrices, axis = as_matrices(covariance, "covariance")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"The noise covariance must have shape (..., d, d); got {matrices.shape}.")
    require(~(matrices.diagonal(axis1=-2, axis2=-1) < 0), "The noise covariance has a negative variance.")
    if matrices.ndim == 2 and is_concrete(matrices) and np.isfinite(matrices).all():
        require(
            is_covariance(widen(matrices), float_dtype(matrices)),
            "The noise covariance must be symmetric and positive semidefinite.",
        )
    dtype = float_dtype(matrices)
    if isinstance(matrices, np.ndarray) and matrices.dtype.kind == "f" and dtype == np.float32:
        _check_single_range(diagonal(matrices).reshape(-1, matrices.shape[-1]))
    return CorrelatedNoise(narrow(matrices, dtype), axis)


def _check_single_range(variances: Float[np.ndarray, "rows features"]) -> None:
    """A variance that underflows would be no noise. That is harmless only beside far larger ones."""
    kind = np.finfo(np.float32)
    largest = variances.max(axis=0, where=np.isfinite(variances), initial=0).astype(float)
    vanishes = ((variances > 0) & (variances < kind.tiny)).any(axis=0) & (largest < kind.tiny / kind.eps)
    require(
        ~vanishes & (largest <= kind.max),
        lambda j: (
            f"The noise's variance in column {j} is beyond the range of float32. "
            "Pass standard deviations as std, change that column's unit, or turn on x64."
        ),
    )


def _mixed_noise(std: NamedInput, mixing: ArrayInput) -> MixedNoise:
    matrix = as_array(mixing, "mixing")
    scale: Any = as_parameter(std, "std")
    if (sources := names_of(mixing, -2)) is not None:
        scale = reordered(scale, find_names(axis_of(std), sources, "std", among_more=True))
    if matrix.ndim != 2 or matrix.size == 0 or scale.shape[-1] not in (1, len(matrix)):
        raise ValueError(
            f"mixing must have shape (k, features), and std (..., k); got {matrix.shape} and {scale.shape}."
        )
    require(namespace(matrix).isfinite(matrix), "mixing has NaN or infinity.")
    return MixedNoise(scale, narrow(matrix, scale.dtype), axis_of(mixing))


def laplace_noise(scale: NamedInput) -> Noise:
    """Additive noise with density `exp(-|v| / scale) / (2 scale)` in each feature. Scoring needs a key.

    `scale` broadcasts against `x`.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 0.25], [0.7, 0.3], covariance_type="spherical")
    >>> int(bj.decide(model, [3.0], noise=bj.laplace_noise(1.5), key=jax.random.key(0)))
    1
    """
    return IndependentNoise(as_parameter(scale, "scale"), None, "laplace", axes_of(scale))


def uniform_noise(half_width: NamedInput) -> Noise:
    """Additive noise that is uniform within `±half_width` in each feature, as from rounding.

    `half_width` broadcasts against `x`. Scoring needs a key.
    """
    return IndependentNoise(as_parameter(half_width, "half_width"), None, "uniform", axes_of(half_width))


def student_t_noise(df: NamedInput, scale: NamedInput) -> Noise:
    """Additive noise that is `scale` times an independent Student-t variable in each feature.

    `df` and `scale` broadcast against `x`. Scoring needs a key. With `df` of 2 or less the noise has no
    variance, and that feature adds nothing to distances or to the outlier test.
    """
    return IndependentNoise(
        as_parameter(scale, "scale"), as_parameter(df, "df", positive=True), "student_t", axes_of(scale, df)
    )
