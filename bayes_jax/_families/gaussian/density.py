"""Gaussian classes. Their public constructors are in `constructors.py` and `low_rank/constructor.py`."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.anchors import Anchored, Arrays, anchored, trained, unpacked
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    cast_floats,
    float_dtype,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    widen,
)
from bayes_jax._core.checks import as_count, require
from bayes_jax._core.points import Points, rounded
from bayes_jax._core.products import einsum, matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.checks import Naming, factor_covariances
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import CovarianceType, covariance_from, covariance_type_of, sum_with_noise
from bayes_jax._families.gaussian.elliptical import Elliptical
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import LOG_SQRT_2PI, Forms
from bayes_jax._models.abilities import Polynomials, Quadric, Record, Stored
from bayes_jax._models.chernoff import ClassesMaker, GaussianClasses
from bayes_jax._noise.additive import AdditiveNoise
from bayes_jax._noise.base import Noise, check_for_measurements


@final
@pytree
class Gaussian(Elliptical):
    """See `gaussian`."""

    file_name = "gaussian"
    attributes = "means", "covariances", "covariance_type", "loadings", "variances", "used"

    arrays: Arrays
    """The means, what rounding took off them, and the covariance's leaves."""
    covariance_type: str = static()

    @property
    def num_classes(self) -> int:
        return trained(self.arrays, "means").shape[-2]

    @property
    def num_features(self) -> int:
        return trained(self.arrays, "means").shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return trained(self.arrays, "means").dtype

    @property
    def means(self) -> Any:
        return self.arrays["means"]

    @property
    def covariance(self) -> Covariance:
        return covariance_from(self.covariance_type, unpacked(self.arrays))

    @property
    def used(self) -> Bool[AnyArray, "... d"]:
        """False for a column that is ignored, because it never varies."""
        return self.covariance.used

    @property
    def covariances(self) -> Float[Array, "..."]:
        """The covariances, in the shape of the covariance type. An ignored column has variance 0."""
        if trained(self.arrays, "means").ndim > 2:
            return jax.vmap(lambda model: model.covariances)(self)
        return narrow(self.widened().covariance.as_given(), self.dtype)

    @property
    def loadings(self) -> Float[Array, "..."]:
        return self._low_rank_part(0)

    @property
    def variances(self) -> Float[Array, "..."]:
        """The diagonal that a low-rank covariance adds to its loadings' product."""
        return self._low_rank_part(1)

    def _low_rank_part(self, place: int) -> Float[Array, "..."]:
        if not isinstance(self.covariance, LowRank):
            raise AttributeError("Only low-rank covariances have loadings and variances. Use .covariances.")
        if trained(self.arrays, "means").ndim > 2:
            return jax.vmap(lambda model: model._low_rank_part(place))(self)
        wide: Any = self.widened().covariance
        return narrow(wide.loadings_and_variances()[place], self.dtype)

    def widened(self) -> "Gaussian":
        """The model with float64 NumPy leaves if they are known, for work on the parameters alone."""
        return jax.tree.map(widen, self._plain()) if is_concrete(self) else self._plain()

    def _plain(self) -> "Gaussian":
        """The unpacked model, with NumPy leaves if they are known."""
        return unpacked(jax.tree.map(np.asarray, self) if is_concrete(self) else self)

    def points(self) -> Points:
        """The means, and what rounding took off them, which has no gradient."""
        arrays = unpacked(self.arrays)
        remainders = arrays["mean_remainders"]
        return Points(
            arrays["means"], remainders if is_concrete(remainders) else lax.stop_gradient(remainders)
        )

    def centers(self) -> Points:
        """The means, which are 0 in ignored columns. NaN stays NaN."""
        plain = unpacked(self)
        used = as_float(plain.used, plain.means)[None]
        return Points(*(part * used for part in plain.points()))

    def precise_means(self) -> Float[AnyArray, "classes d"]:
        """The means, which have all their digits if the model is `widened`."""
        high, low = self.points()
        return high + low

    def with_parameters(self, means: Points, covariance: Covariance) -> "Gaussian":
        """The result is anchored if this model is. It has the precision of the `means`."""
        hold = anchored_parameters if isinstance(self.arrays, Anchored) else _narrowed_parameters
        arrays = hold(means, covariance)
        return Gaussian(arrays, covariance.name)

    def recentered(self) -> "Gaussian":
        plain = unpacked(self)
        centers = plain.centers()
        moved = centers.minus(centers.corner())
        return plain.with_parameters(Points(moved, jnp.zeros_like(moved)), plain.covariance)

    def far_corner(self, deviations: float) -> Float[np.ndarray, " d"]:
        """The point of the means' bounding box nearest to 0, or 0 where that is within `deviations`."""
        on_host = self._plain()
        means, covariance = on_host.means, on_host.covariance
        if float(abs(means).max()) * float(abs(covariance.inverse_factors).max()) <= deviations:
            return np.zeros(self.num_features)
        corner = np.clip(0, means.min(axis=0), means.max(axis=0)).astype(np.float64)
        scales = covariance.scales().max(axis=0)
        return np.where(covariance.used & (abs(corner) * scales > deviations), corner, 0)

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Gaussian":
        plain = unpacked(self)
        means = rounded(self.widened().precise_means() + shift, float_dtype(plain.means))
        return plain.with_parameters(means, plain.covariance)

    def forms(self, *, with_covariances: bool = False) -> Forms:
        plain = unpacked(self)
        return plain.covariance.forms(plain.centers(), with_covariances=with_covariances)

    def as_gaussian(self) -> "Gaussian":
        return self

    def ellipsoids(self) -> "Gaussian":
        return self

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        return self.means[classes] + self.draw_deviations(key, classes)

    def draw_deviations(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        white = jax.random.normal(key, (len(classes), self.num_features), self.dtype)
        return jnp.where(self.used[None], self.covariance.color(white, classes), 0)

    def marginal(self, keep: tuple[int, ...]) -> "Gaussian":
        columns = np.array(keep)
        high, low = (part[:, columns] for part in self.points())
        return self.with_parameters(
            Points(nan_unless(self.is_valid(), high), low),
            self.widened().covariance.marginal(columns),
        )

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "Gaussian":
        means = jax.tree.map(function, *(model.points() for model in (self, *others)))
        covariance = self.covariance.map_classes(function, *(model.covariance for model in others))
        return self.with_parameters(means, covariance)

    def has_closed_form(self, noise: Noise) -> bool:
        check_for_measurements(noise)
        return noise.is_gaussian

    def with_noise(self, noise: AdditiveNoise, naming: Naming) -> "Gaussian":
        """The result has the simplest covariance type that can hold the sum."""
        extra = widen(noise.errors())
        valid = require(
            namespace(extra).isfinite(extra),
            "The noise has NaN or infinity. For a feature that was not measured, pass NaN with missing=True.",
        )
        if not is_concrete(noise):
            valid &= noise.cleaned(jnp.asarray(self.used))[1].all()
        wide = self.widened()
        high, low = self._plain().points()
        if extra.ndim < 2 and (total := wide.covariance.plus_noise(extra)) is not None:
            return self.with_parameters(Points(nan_unless(valid, high), low), total)
        covariance_type, matrices, exponents = sum_with_noise(
            wide.covariance.triangular(), extra, is_isotropic=not noise.depends_on_order
        )
        # Traced sums are in other units, so they are checked about means of 0.
        means = nan_unless(valid, wide.precise_means() * (1 if exponents is None else 0))
        total, valid = factor_covariances(
            means,
            matrices,
            covariance_type,
            naming,
            None,
            lambda _: "The noise swamps the classes along some directions and not along others.",
        )
        if exponents is not None:
            total = cast_floats(total, self.dtype).in_units(-exponents)
            valid &= jnp.isfinite(total.log_dets()).all()
        return self.with_parameters(Points(nan_unless(valid, high), low), total)

    def chernoff_classes(self) -> ClassesMaker:
        return lambda index, log_priors, valid: GaussianClasses(
            nan_unless(valid, self.recentered().means[index]), self.covariance.of_classes(index), log_priors
        )

    def quadric(self) -> Quadric:
        return Quadric((1,) * self.num_features, lambda *_: self._polynomials())

    def _polynomials(self) -> Polynomials:
        factors = self.covariance.dense_factors()
        means = self.precise_means()
        precisions = namespace(self).broadcast_to(matmul(factors.mT, factors), (*means.shape, means.shape[1]))
        linear = einsum("cij,cj->ci", precisions, means)
        log_peaks = self.covariance.log_dets() - as_float(self.used, means).sum() * LOG_SQRT_2PI
        return Polynomials(-precisions / 2, linear, log_peaks - (linear * means).sum(axis=1) / 2, means)

    def record(self) -> Record:
        options: dict[str, Any] = {"covariance_type": self.covariance_type}
        if isinstance(covariance := self.covariance, LowRank):
            options["rank"] = covariance.rank
        return Record(options, unpacked(self.arrays))

    @classmethod
    def from_record(cls, stored: Stored) -> "Gaussian":
        shape = (stored.num_classes, stored.num_features)
        name = stored.options["covariance_type"]
        shapes = {"column_mask": shape[1:], "means": shape, "mean_remainders": shape}
        if name in LowRank.names:
            tied = name == LowRank.names[True]
            rank = as_count(stored.options["rank"], "rank")
            shapes |= {"whitened_loadings": (*shape[tied:], rank), "inverse_factors": shape[tied:]}
        else:
            shapes["inverse_factors"] = covariance_type_of(name).shape(*shape)
        arrays = {field: stored.array(field, expected) for field, expected in shapes.items()}
        means = Points(arrays["means"], arrays["mean_remainders"])
        parameters = anchored_parameters(means, covariance_from(name, arrays))
        return Gaussian(parameters, name)


def _parameters(means: Points, covariance: Covariance) -> dict[str, Any]:
    return {"means": means.high, "mean_remainders": means.low, **covariance.arrays()}


def _narrowed_parameters(means: Points, covariance: Covariance) -> dict[str, Any]:
    dtype = means.high.dtype
    return {name: narrow(array, dtype) for name, array in _parameters(means, covariance).items()}


def anchored_parameters(means: Points, covariance: Covariance) -> Anchored:
    """The parameters in the precision of the `means`, to be trained in units of each class's own spread."""
    dtype = means.high.dtype
    if is_concrete(covariance):
        with np.errstate(all="ignore"):
            covariance = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), covariance)
            units = _units(covariance)
    else:
        covariance = cast_floats(covariance, dtype)
        units = _compiled_units(lax.stop_gradient(covariance))
    return anchored(_parameters(means, covariance), units, means.high.shape[-1])


def _units(covariance: Covariance) -> dict[str, Any]:
    return {"means": covariance.mean_units(), **covariance.leaf_units()}


_compiled_units = jax.jit(_units)


def assemble(
    means: Float[AnyArray, "classes d"],
    covariances: Float[AnyArray, "stack ..."],
    covariance_type: CovarianceType,
    naming: Naming,
    *,
    given_dtype: np.dtype | None = None,
    may_be_constant: bool = False,
    advice: Callable[[int], str] = lambda _: "Add a small multiple of each variance to its diagonal.",
) -> Gaussian:
    """Checks and factors widened parameters. See `factor_covariances`.

    If the classes `may_be_constant` in every column, they are then all alike, and the priors decide.
    """
    covariance, valid = factor_covariances(means, covariances, covariance_type, naming, given_dtype, advice)
    return from_covariance(means, covariance, valid, naming, may_be_constant, advice)


def from_covariance(
    means: Float[AnyArray, "classes d"],
    covariance: Covariance,
    valid: Bool[AnyArray, ""],
    naming: Naming,
    may_be_constant: bool = False,
    advice: Callable[[int], str] = lambda _: "",
) -> Gaussian:
    """Narrows checked parameters into densities, which are invalid unless they are `valid`."""
    valid &= require(
        covariance.used.any() | may_be_constant,
        lambda: f"{naming.covariance(0, covariance.tied)} is zero: no column varies. {advice(0)}",
    )
    arrays = anchored_parameters(rounded(nan_unless(valid, means), naming.dtype), covariance)
    return Gaussian(arrays, covariance.name)


class _ComponentName(NamedTuple):
    """How an error names a component, after the word "class"."""

    label: Hashable
    place: int

    def __repr__(self) -> str:
        return f"{self.label!r} (component {self.place})"


def component_labels(labels: Names, count: int) -> Names:
    """What errors call `count` Gaussians, which are either the classes or their components."""
    each = count // len(labels)
    return labels if each == 1 else tuple(_ComponentName(label, k) for label in labels for k in range(each))
