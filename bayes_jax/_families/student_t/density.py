"""Multivariate Student-t classes: a function of the distances that a Gaussian measures."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, narrow, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree
from bayes_jax._families.gaussian.constructors import class_names, gaussian
from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.wrapper import GaussianWrapper
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import Forms
from bayes_jax._models.abilities import Record, Stored
from bayes_jax._models.model import Model


@final
@pytree
class StudentT(GaussianWrapper):
    """See `student_t`."""

    file_name = "student_t"
    attributes = "means", "scales", "df", "covariance_type"

    core: Gaussian
    """The means, and the scale matrices as covariances."""
    log_df: Float[Array, " classes"]

    @property
    def num_classes(self) -> int:
        return self.core.num_classes

    @property
    def means(self) -> Float[Array, "... classes d"]:
        return self.core.means

    @property
    def scales(self) -> Float[Array, "..."]:
        return self.core.covariances

    @property
    def df(self) -> Float[Array, "... classes"]:
        return jnp.exp(self.log_df)

    def forms(self, *, with_covariances: bool = False) -> Forms:
        return dataclasses.replace(self.core.forms(with_covariances=with_covariances), df=self.df)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        radius_key, direction_key = jax.random.split(key)
        half = self.df[classes, None] / 2
        stretch = jnp.exp((jnp.log(half) - jax.random.loggamma(radius_key, half, dtype=self.dtype)) / 2)
        return self.means[classes] + stretch * self.core.draw_deviations(direction_key, classes)

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "StudentT":
        core = self.core.map_classes(function, *(other.core for other in others))
        return StudentT(core, jax.tree.map(function, *(density.log_df for density in (self, *others))))

    def record(self) -> Record:
        options, arrays = self.core.record()
        return Record(options, arrays | {"log_df": self.log_df})

    @classmethod
    def from_record(cls, stored: Stored) -> "StudentT":
        return StudentT(Gaussian.from_record(stored), stored.array("log_df", (stored.num_classes,)))


def student_t(
    means: ArrayInput,
    scales: ArrayInput,
    df: NamedInput,
    priors: NamedInput | None = None,
    *,
    covariance_type: str = "full",
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model whose classes are multivariate Student-t, and so less sure of far rows than Gaussians are.

    Args:
        means: `(C, d)`.
        scales: the scale matrices, which are SciPy's `shape`: `(C, d, d)`, or as `covariance_type` sets.
            A class's covariance is `df / (df - 2)` times its scale.
        df: degrees of freedom, positive and finite: a scalar or `(C,)`.
        priors: as in `gaussian`.
        covariance_type: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.means`, `.scales`, `.df` and `.covariance_type`.

    >>> model = bj.student_t([[0.0], [2.0]], [[[1.0]], [[1.0]]], df=3)
    >>> print(f"{bj.posterior(model, [100.0])[1]:.2f}")
    0.52
    """
    core = gaussian(means, scales, priors, covariance_type=covariance_type, labels=labels)
    df = widen(by_name(df, "df", class_names(means, None if labels is None else core.labels)))
    if df.shape not in ((), (core.num_classes,)):
        raise ValueError(f"df must be a scalar or have shape ({core.num_classes},); got {df.shape}.")
    df = namespace(df).broadcast_to(df, (core.num_classes,))
    return core.with_density(with_heavy_tails(core.density.as_gaussian(), df, core.labels))


def with_heavy_tails(core: Gaussian, df: Float[AnyArray, " classes"], labels: Names) -> StudentT:
    """The classes whose scale matrices are the covariances of `core`."""
    valid = require(
        (df > 0) & (df < jnp.finfo(core.dtype).max),
        lambda c: (
            f"The df of class {labels[c]!r} is {host_value(df)[c]}; it must be positive and finite. "
            "For the limit of infinite df, use gaussian."
        ),
    )
    log_df = namespace(df).log(nan_unless(valid, df))
    return StudentT(core, narrow(log_df, core.dtype))
