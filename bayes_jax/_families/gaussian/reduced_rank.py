"""Gaussian classes that share a covariance, and whose means span few dimensions."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import Anchored, Arrays, anchored, trained, unpacked
from bayes_jax._core.arrays import AnyArray, as_float, cast_floats, is_concrete, widen
from bayes_jax._core.checks import as_count
from bayes_jax._core.points import rounded
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.checks import Naming
from bayes_jax._families.gaussian.density import Gaussian, anchored_parameters
from bayes_jax._families.gaussian.wrapper import GaussianWrapper
from bayes_jax._kernels import Forms
from bayes_jax._models.abilities import Quadric, Record, Stored
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._noise.additive import AdditiveNoise
from bayes_jax._noise.base import Noise


@final
@pytree
class ReducedRankGaussian(GaussianWrapper):
    """The means are `center + coordinates @ basis`. Whole rows are scored in that small space."""

    file_name = "reduced_rank_gaussian"
    attributes = (*Gaussian.attributes[:-1], "mean_rank", "center", "basis", "coordinates")

    core: Gaussian
    """Gaussians of one class, with the center as its mean, and the tied covariance."""
    span: Arrays
    """The basis and the coordinates."""

    @property
    def mean_rank(self) -> int:
        return trained(self.span, "coordinates").shape[-1]

    @property
    def num_classes(self) -> int:
        return trained(self.span, "coordinates").shape[-2]

    @property
    def basis(self) -> Any:
        return self.span["basis"]

    @property
    def coordinates(self) -> Any:
        return self.span["coordinates"]

    def with_span(
        self, basis: Float[AnyArray, "rank d"], coordinates: Float[AnyArray, "classes rank"]
    ) -> "ReducedRankGaussian":
        """The model with other means about the same center."""
        return dataclasses.replace(self, span=_anchored_span(self.core, basis, coordinates))

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "ReducedRankGaussian":
        coordinates = function(*(model.coordinates for model in (self, *others)))
        return self.with_span(self.basis, coordinates)

    @property
    def center(self) -> Float[AnyArray, "... d"]:
        return self.core.means[..., 0, :]

    @property
    def means(self) -> Float[AnyArray, "... classes d"]:
        return self.as_gaussian().means

    @property
    def covariances(self) -> Float[Array, "..."]:
        return self.core.covariances

    @property
    def loadings(self) -> Float[Array, "..."]:
        return self.core.loadings

    @property
    def variances(self) -> Float[Array, "..."]:
        return self.core.variances

    def as_gaussian(self) -> Gaussian:
        """The same classes, with each mean written out."""
        if not is_concrete(self):
            return self._expanded()
        with jax.core.eval_context():  # Known parameters stay known, even while a caller is being traced.
            return self._expanded()

    def _expanded(self) -> Gaussian:
        plain = unpacked(self)
        high, low = plain.core.points()
        offsets = matmul(plain.coordinates, plain.basis)
        means = high + offsets
        arrays = unpacked(plain.core.arrays) | {
            "means": means,
            "mean_remainders": (high - means) + offsets + low,
        }
        return Gaussian(arrays, self.covariance_type)

    def ellipsoids(self) -> Gaussian:
        return self.as_gaussian()

    def simplified(self) -> Gaussian:
        return self.as_gaussian()

    def recentered(self) -> Gaussian:
        return self.as_gaussian().recentered()

    def marginal(self, keep: tuple[int, ...]) -> "ReducedRankGaussian":
        reduced = self.with_core(self.core.marginal(keep))
        spoiled = jnp.where(self.is_valid(), self.basis[:, np.array(keep)], jnp.nan)
        return reduced.with_span(spoiled, self.coordinates)

    def has_closed_form(self, noise: Noise) -> bool:
        return self.core.has_closed_form(noise)

    def with_noise(self, noise: AdditiveNoise, naming: Naming) -> "ReducedRankGaussian":
        return self.with_core(self.core.with_noise(noise, naming))

    def forms(self, *, with_covariances: bool = False) -> Forms:
        plain = unpacked(self)
        forms = plain.as_gaussian().forms(with_covariances=with_covariances)
        if with_covariances:
            return forms
        basis = plain.basis * as_float(plain.core.used, plain.basis)[None]
        return kernels.with_subspace(forms, plain.core.centers(), basis, plain.coordinates)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        return self.as_gaussian().draw(key, classes)

    def chernoff_classes(self) -> ClassesMaker:
        return lambda *arguments: self.as_gaussian().chernoff_classes()(*arguments)

    def quadric(self) -> Quadric:
        return self.as_gaussian().quadric()

    def record(self) -> Record:
        options, arrays = self.core.record()
        return Record(options | {"mean_rank": self.mean_rank}, arrays | unpacked(self.span))

    @classmethod
    def from_record(cls, stored: Stored) -> "ReducedRankGaussian":
        rank = as_count(stored.options["mean_rank"], "mean_rank")
        core = Gaussian.from_record(stored._replace(num_classes=1))
        if not core.covariance.tied:
            raise ValueError("reduced-rank means need a tied covariance")
        basis = stored.array("basis", (rank, stored.num_features))
        coordinates = stored.array("coordinates", (stored.num_classes, rank))
        return cls(core, _anchored_span(core, basis, coordinates))


def with_reduced_rank(
    gaussian: Gaussian,
    center: Float[AnyArray, " d"],
    basis: Float[AnyArray, "rank d"],
    coordinates: Float[AnyArray, "classes rank"],
) -> ReducedRankGaussian:
    """The tied `gaussian` with other means, from widened parameters. If it is invalid, so is the result."""
    arrays = anchored_parameters(rounded(widen(center)[None], gaussian.dtype), gaussian.covariance)
    core = Gaussian(arrays, gaussian.covariance_type)
    if not is_concrete(gaussian):
        coordinates = coordinates.astype(gaussian.dtype) + 0 * gaussian.means[:, :1]
    span = _anchored_span(core, basis, coordinates)
    return ReducedRankGaussian(core, span)


def _anchored_span(
    core: Gaussian, basis: Float[AnyArray, "rank d"], coordinates: Float[AnyArray, "classes rank"]
) -> Anchored:
    """The coordinates are Mahalanobis units. A step in the basis moves the farthest class by as much."""
    parts = core.covariance, basis, coordinates
    with np.errstate(all="ignore"):
        parts = jax.tree.map(np.asarray, parts) if is_concrete(parts) else parts
        covariance, basis, coordinates = cast_floats(parts, parts[0].column_mask.dtype)
        reach = abs(coordinates).max(axis=0).clip(min=1)
        units = {
            "basis": covariance.mean_units() / reach[:, None],
            "coordinates": np.ones((1, 1), basis.dtype),
        }
    return anchored({"basis": basis, "coordinates": coordinates}, units, core.num_features)
