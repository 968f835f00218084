"""Classes that are each a mixture of Gaussians."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, float_dtype, namespace, nan_unless, narrow, safe_log, widen
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.checks import Naming
from bayes_jax._covariance.types import CovarianceType, covariance_type_of
from bayes_jax._families.gaussian.density import Gaussian, assemble, component_labels
from bayes_jax._families.gaussian.wrapper import GaussianWrapper
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import as_labels, as_names
from bayes_jax._kernels import Forms
from bayes_jax._models.abilities import Proposal, Record, Stored
from bayes_jax._models.density import is_finite
from bayes_jax._models.model import Model
from bayes_jax._noise.additive import AdditiveNoise
from bayes_jax._noise.base import Noise

MAX_SUM_ERROR = 1e-3
"""A class's proportions may miss 1 by this much, as rounded ones do."""


@final
@pytree
class GaussianMixture(GaussianWrapper):
    """See `gaussian_mixture`."""

    file_name = "gaussian_mixture"
    attributes = "proportions", "means", "covariances", "covariance_type", "num_components"

    core: Gaussian
    """Gaussians with a class for each component, with those of one class side by side."""
    proportion_roots: Float[Array, "classes components"]
    """The proportions are their squares, scaled to sum to 1. A root of 0 has no gradient, and stays 0."""

    @property
    def num_classes(self) -> int:
        return self.proportion_roots.shape[-2]

    @property
    def num_components(self) -> int:
        return self.proportion_roots.shape[-1]

    @property
    def proportions(self) -> Float[AnyArray, "... classes components"]:
        weights = self.proportion_roots**2
        return weights / weights.sum(axis=-1, keepdims=True)

    @property
    def means(self) -> Float[AnyArray, "... classes components d"]:
        return self.core.means.reshape(*self.proportion_roots.shape, self.num_features)

    @property
    def covariances(self) -> Float[Array, "..."]:
        stacked = self.core.covariances
        if self.core.covariance.tied:
            return stacked
        return stacked.reshape(self.proportion_roots.shape + stacked.shape[self.proportion_roots.ndim - 1 :])

    def log_proportions(self) -> Float[Array, "classes components"]:
        return safe_log(jnp.asarray(self.proportions))

    def with_components(self, components: Any) -> "GaussianMixture":
        return self.with_core(components)

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "GaussianMixture":
        components = self.num_components

        def by_class(*leaves: Any) -> Any:
            shape = leaves[0].shape[1:]
            return function(*(leaf.reshape(-1, components, *shape) for leaf in leaves)).reshape(-1, *shape)

        core = self.core.map_classes(by_class, *(other.core for other in others))
        roots = jax.tree.map(function, *(density.proportion_roots for density in (self, *others)))
        return GaussianMixture(core, roots)

    def has_closed_form(self, noise: Noise) -> bool:
        return self.core.has_closed_form(noise)

    def with_noise(self, noise: AdditiveNoise, naming: Naming) -> "GaussianMixture":
        return self.with_core(self.core.with_noise(noise, _of_components(naming, self.core.num_classes)))

    def forms(self, *, with_covariances: bool = False) -> Forms:
        forms = self.core.forms(with_covariances=with_covariances)
        return dataclasses.replace(forms, log_proportions=self.log_proportions())

    def proposal(self) -> Proposal:
        """Each component is sampled as a class of its own, so that no mode is missed."""
        return self.core.proposal()

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        component_key, row_key = jax.random.split(key)
        within = jax.random.categorical(component_key, self.log_proportions()[classes]).astype(classes.dtype)
        return self.core.draw(row_key, classes * self.num_components + within)

    def is_valid(self) -> Any:
        return is_finite((self, self.proportions))

    def normalizers(self) -> Any:
        return self.core.covariance.log_dets(), self.proportions

    def record(self) -> Record:
        options, arrays = self.core.record()
        options |= {"num_components": self.num_components}
        return Record(options, arrays | {"proportion_roots": self.proportion_roots})

    @classmethod
    def from_record(cls, stored: Stored) -> "GaussianMixture":
        shape = stored.num_classes, as_count(stored.options["num_components"], "num_components")
        roots = stored.array("proportion_roots", shape)
        core = Gaussian.from_record(stored._replace(num_classes=roots.size))
        return GaussianMixture(core, roots)


def gaussian_mixture(
    proportions: ArrayInput,
    means: ArrayInput,
    covariances: ArrayInput,
    priors: NamedInput | None = None,
    *,
    covariance_type: str = "full",
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model whose classes are each a mixture of Gaussians.

    Args:
        proportions: `(C, M)`, summing to 1 in each class. A proportion of 0 pads a class that has fewer
            components; that component's mean and covariance are not read.
        means: `(C, M, d)`.
        covariances: as in `gaussian`, with the component axis after the class axis: `(C, M, d, d)` for
            `"full"`. A tied type shares one covariance over all classes and components.
        priors: as in `gaussian`.
        covariance_type: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.proportions`, `.means`, `.covariances`, `.covariance_type` and
        `.num_components`, which is M. A class's Mahalanobis distance is that of its nearest component.

    >>> means = [[[-3.0], [3.0]], [[0.0], [0.0]]]
    >>> model = bj.gaussian_mixture([[0.5, 0.5], [1, 0]], means, 1.0, covariance_type="tied_spherical")
    >>> bj.decide(model, [[-2.5], [0.5], [2.5]]).tolist()
    [0, 1, 0]
    """
    kind = covariance_type_of(covariance_type)
    names = None if labels is None else as_names(labels, None, "labels")
    shares = by_name(proportions, "proportions", names, None)
    means = as_array(means, "means")
    given = as_array(covariances, "covariances")
    if means.ndim != 3 or means.size == 0 or shares.shape != means.shape[:2]:
        raise ValueError(
            "proportions must have shape (classes, components), and means (classes, components, features); "
            f"got {shares.shape} and {means.shape}."
        )
    count = shares.size
    features = means.shape[2]
    expected = shares.shape * (not kind.tied) + (features,) * kind.kind.feature_axes
    if given.shape != expected:
        raise ValueError(
            f"With means of shape {means.shape} and covariance_type={kind.name!r}, covariances must have "
            f"shape {expected}; got {given.shape}."
        )
    naming = Naming(as_labels(names, len(means)), None, float_dtype(means, given))
    density = assemble_mixture(
        widen(shares),
        widen(means).reshape(count, features),
        kind.to_stack(widen(given).reshape(kind.shape(count, features)), features),
        kind,
        naming,
        given_dtype=given.dtype if given.dtype.kind not in "iub" else None,
    )
    return Model.of(density, priors, naming.labels)


def assemble_mixture(
    proportions: Float[AnyArray, "classes components"],
    means: Float[AnyArray, "forms d"],
    covariances: Float[AnyArray, "stack ..."],
    covariance_type: CovarianceType,
    naming: Naming,
    **options: Any,
) -> GaussianMixture:
    """Checks and factors widened parameters. The `options` are those of `assemble`."""
    valid = require(
        (proportions >= 0).all(axis=1) & (abs(proportions.sum(axis=1) - 1) < MAX_SUM_ERROR),
        lambda c: (
            f"The proportions of class {naming.labels[c]!r} must be 0 or more and sum to 1; "
            f"got {host_value(proportions)[c]}."
        ),
    )
    read = _reader(proportions)
    core = assemble(
        nan_unless(valid, read(means)),
        covariances if covariance_type.tied else read(covariances),
        covariance_type,
        _of_components(naming, proportions.size),
        **options,
    )
    xp = namespace(proportions)
    is_padding = ~(proportions > 0)
    roots = xp.where(is_padding, 0, xp.where(is_padding, 1, proportions) ** 0.5)
    return GaussianMixture(core, narrow(roots, naming.dtype))


def _of_components(naming: Naming, count: int) -> Naming:
    return dataclasses.replace(naming, labels=component_labels(naming.labels, count))


def _reader(proportions: Float[AnyArray, "classes components"]) -> Callable[[Any], Any]:
    """Returns the function that gives padding the parameters of its class's largest component."""
    xp = namespace(proportions)
    places = np.arange(proportions.size).reshape(proportions.shape)
    sources = xp.where(proportions > 0, places, places[:, :1] + proportions.argmax(axis=1)[:, None]).ravel()
    return lambda values: namespace(sources, values).asarray(values)[sources]
