"""What every kind of covariance provides."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.layout import Layout
from bayes_jax._core.points import Points
from bayes_jax._covariance.conditioning import Conditioner, DenseConditioner
from bayes_jax._covariance.pairs import GaussianPair
from bayes_jax._kernels import Forms

PairMaker = Callable[[Any, Array], GaussianPair]
"""A function of two class indices, and the second class's mean less the first's."""


class Covariance(abc.ABC):
    """The classes' covariances, held in a form that training keeps valid.

    The leaves are JAX arrays, or NumPy arrays for work in float64 on known values, and results are alike.
    In the algebra, an ignored column is an independent standard normal, so that every matrix has an inverse.
    """

    inverse_factors: Any
    """About the inverse deviations. Unless they are tied, their first axis is the class."""
    column_mask: Any
    """The mask is 0 for an ignored column. It is only ever compared with 0, so it has no gradient."""
    tied: bool

    names: ClassVar[tuple[str, str]]
    """The `covariance_type` when each class has its own, and when all share one."""
    class_fields: ClassVar[tuple[str, ...]]
    """Those that run over the classes, unless they are tied."""

    @property
    def name(self) -> str:
        return self.names[self.tied]

    @property
    def used(self) -> Any:
        """Whether each column counts."""
        return self.column_mask != 0

    def arrays(self) -> dict[str, Any]:
        """The leaves by name."""
        return {name: getattr(self, name) for name in (*self.class_fields, "column_mask")}

    def mean_units(self) -> Float[AnyArray, "stack d"]:
        """Moving a mean by this much in one column moves it by one Mahalanobis unit at most."""
        return 1 / self.scales()

    @abc.abstractmethod
    def leaf_units(self) -> dict[str, Any]:
        """For each leaf that trains, the change in an entry that moves a typical whitened row by about 1."""

    @abc.abstractmethod
    def scales(self) -> Float[AnyArray, "stack d"]:
        """For each column, the inverse of its deviation once some of the others are known."""

    @abc.abstractmethod
    def variances(self) -> Float[AnyArray, "stack d"]: ...

    @abc.abstractmethod
    def log_dets(self) -> Float[AnyArray, " stack"]:
        """`-½ ln |Σ|`."""

    @abc.abstractmethod
    def whiten(self, vectors: Float[AnyArray, "*batch d"]) -> Any:
        """Maps vectors to ones that have their Mahalanobis length under a tied covariance."""

    @abc.abstractmethod
    def solve(self, vectors: Float[AnyArray, "*batch d"]) -> Any:
        """`Σ⁻¹ v` under a tied covariance, which is 0 in an ignored column."""

    @abc.abstractmethod
    def color(self, white: Float[Array, "rows d"], classes: Int[Array, " rows"]) -> Float[Array, "rows d"]:
        """Gives each standard normal row the covariance of its class."""

    @abc.abstractmethod
    def projected(self, matrix: Float[AnyArray, "d k"]) -> Float[AnyArray, "stack k k"]:
        """The covariances of `x @ matrix`."""

    @abc.abstractmethod
    def marginal(self, columns: Int[np.ndarray, " kept"]) -> Self: ...

    def of_classes(self, index: Int[AnyArray, " kept"] | slice) -> Self:
        return self.map_classes(lambda leaf: leaf[index])

    def map_classes(self, function: Callable[..., Any], *others: Any) -> Self:
        """Applies `function` to each array that runs over the classes, and to those of the `others`."""
        names = () if self.tied else self.class_fields
        leaves = {
            name: function(*(getattr(covariance, name) for covariance in (self, *others))) for name in names
        }
        return dataclasses.replace(self, **leaves)  # type: ignore[type-var]

    @abc.abstractmethod
    def unit_exponents(self) -> Int32[AnyArray, " d"]:
        """In units of 2 to these powers, the covariances and the precisions are within the dtype's range."""

    @abc.abstractmethod
    def in_units(self, exponents: Int32[AnyArray, " d"]) -> Self:
        """The covariances of the columns over `2 ** exponents`. Spherical ones must stay spherical."""

    @abc.abstractmethod
    def forms(self, means: Points, *, with_covariances: bool = False) -> Forms:
        """Gaussians about the `means`, as the kernels take them. Covariances come in the columns' units."""

    @abc.abstractmethod
    def unequal_pairs(self) -> PairMaker:
        """Serves `pairs` where each class has its own covariance."""

    @property
    @abc.abstractmethod
    def pair_size(self) -> int:
        """About how many parameters each pair has of its own."""

    def pairs(self) -> PairMaker:
        """Does the work that all pairs of classes share, and returns the function that makes each."""
        return self.tied_pairs() if self.tied else self.unequal_pairs()

    @abc.abstractmethod
    def tied_pairs(self) -> PairMaker: ...

    def conditioner(self, *, correlated: bool) -> Conditioner:
        """Conditions on each row's visible features, under noise that may be `correlated`."""
        return DenseConditioner(self.layout.to_dense(self.factors()), self.dense_colorings())

    def plus_noise(self, deviations: Float[AnyArray, "..."]) -> Any:
        """The sum with independent noise in each feature, or None if that takes the matrices."""
        return None

    # The rest works with whole matrices, which a low-rank covariance must first form.

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """That of each stack of matrices."""

    @abc.abstractmethod
    def triangular(self) -> Any:
        """The same covariances as a `Triangular`."""

    @abc.abstractmethod
    def factors(self) -> Any:
        """The inverse Cholesky factors `W`, such that `W (x - mean)` has the identity covariance."""

    @abc.abstractmethod
    def colorings(self) -> Any:
        """The Cholesky factors `W⁻¹`."""

    @abc.abstractmethod
    def matrices(self) -> Any:
        """The covariances."""

    def like(self, matrices: Any, used: Bool[AnyArray, " d"] | None = None) -> "Covariance":
        """Other covariances in the same layout."""
        return self.triangular().from_matrices(matrices, used, tied=self.tied)

    def as_given(self) -> Float[AnyArray, "..."]:
        """The covariances in the users' shape, with a variance of 0 in an ignored column."""
        triangular = self.triangular()
        values = triangular.compress(self.layout.isolate(triangular.matrices(), self.used, 0.0), self.used)
        return values[0] if self.tied else values

    def dense_factors(self) -> Float[AnyArray, "..."]:
        """`W` as `(stack, d, d)`, with zeros for the ignored columns."""
        return self.layout.to_dense(self.layout.isolate(self.factors(), self.used, 0.0))

    def dense_colorings(self) -> Any:
        """`W⁻¹` as `(stack, d, d)`."""
        return self.layout.to_dense(self.colorings())
