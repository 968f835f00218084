"""What every family of class densities provides, so that scoring never asks which one it has."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.points import Points
from bayes_jax._inputs.schema import Categories, Names
from bayes_jax._kernels.xla.distances import ClassScores, Tile
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.whitening import Whitening


class Sampling(NamedTuple):
    """How far Monte Carlo likelihoods can be trusted."""

    covariance: Float[Array, "classes ..."]
    """Of the estimates' relative errors, class by class."""
    ess: Float[Array, "classes ..."]


class Scores(NamedTuple):
    """A tile's scores, class-major. A row that cannot be scored has no finite score."""

    relative: ClassScores
    """The log-likelihood up to a term that the row's classes share. Posteriors come from this."""
    log_likelihood: ClassScores
    squared_distance: ClassScores | None = None
    dof: Int[Array, "blocks lanes"] | None = None
    """The features behind each row's distances, if that is not all of them."""
    sampling: Sampling | None = None

    @staticmethod
    def of(log_likelihood: ClassScores) -> "Scores":
        return Scores(log_likelihood, log_likelihood)

    def shifted(self, marks: Float[Array, "blocks lanes"]) -> "Scores":
        """Adds `marks`, which are 0 or NaN, to every score of each row."""
        relative = self.relative + marks
        log_likelihood = relative if self.log_likelihood is self.relative else self.log_likelihood + marks
        return self._replace(relative=relative, log_likelihood=log_likelihood)


Scorer: TypeAlias = Callable[[Tile], Scores]
PartialScorer: TypeAlias = Callable[[Tile, Bool[Array, "blocks lanes features"], Any], Scores]
"""Takes rows that are 0 where hidden, which features are visible, and each row's noise or None."""
OutlierTest: TypeAlias = Callable[[Any, Bool[Array, "blocks lanes features"] | None], Array]
"""Takes scores, and which features were visible if not all. Tells for each class and row."""
NoiseMethod: TypeAlias = Literal["exact", "guided", "direct"]
"""A closed form; sampling around a Gaussian `guide`; or sampling from custom noise's own guesses alone."""


class Block(NamedTuple):
    """Columns that are independent of the others within each class."""

    columns: tuple[int, ...]
    model: "Family"


class Model(abc.ABC):
    """Class densities with their priors: an immutable pytree that an optimizer can train directly.

    Build one with a constructor such as `gaussian` or a fit such as `fit_gaussian`. The stable
    attributes are `priors`, `labels`, `feature_names`, `categories`, `num_classes`, `num_features` and
    those that the constructor lists. The methods, and the leaves' layout, are internal.
    """

    prior_roots: Float[Array, " classes"]
    labels: Names
    feature_names: Names | None

    @property
    def priors(self) -> Float[AnyArray, "... classes"]:
        weights = self.prior_roots**2
        return weights / weights.sum(axis=-1, keepdims=True)

    @property
    def num_classes(self) -> int:
        return len(self.labels)

    @property
    def dtype(self) -> np.dtype:
        return self.prior_roots.dtype

    @property
    @abc.abstractmethod
    def num_features(self) -> int: ...

    @property
    def categories(self) -> Categories | None:
        """For each column, the values that its codes stand for, or None where it holds numbers."""
        own = self.by_column(lambda family: family.value_names)
        return own if any(own) else None

    @property
    def num_categories(self) -> tuple[int | None, ...]:
        """For each column, how many values it can take, or None if they are not counted."""
        return self.by_column(lambda family: family.sizes)

    def by_column(self, read: Callable[["Family"], tuple[Any, ...] | None]) -> tuple[Any, ...]:
        found = {
            column: value
            for columns, family in self.blocks
            for column, value in zip(columns, read(family) or (), strict=False)
        }
        return tuple(map(found.get, range(self.num_features)))

    @property
    @abc.abstractmethod
    def blocks(self) -> tuple[Block, ...]: ...

    @abc.abstractmethod
    def is_valid(self) -> Bool[Array, ""]:
        """False for a model that was built from bad traced values, or trained into NaN."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        """One row from each of the given classes."""

    @abc.abstractmethod
    def marginal(self, keep: tuple[int, ...]) -> "Model":
        """The model of the given columns alone."""


class Family(Model):
    """A model that scores all its columns itself."""

    has_distances: ClassVar[bool]
    missing_code: ClassVar[int | None] = None
    """A value that means "not observed", as NaN does."""
    sizes: tuple[int, ...] | None
    value_names: Categories | None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (Block(tuple(range(self.num_features)), self),)

    @abc.abstractmethod
    def scorer(self, plan: Plan) -> Scorer:
        """Scores a tile. The compiler drops the scores that nobody reads."""

    @abc.abstractmethod
    def rounding(self, plan: Plan) -> Float[Array, ""] | None:
        """The error that a tuned plan's shortcuts add to a log-likelihood; None if it takes none."""

    @abc.abstractmethod
    def row_values(self, plan: Plan) -> int:
        """How many intermediate values the scorer holds for each row."""

    @abc.abstractmethod
    def partial_scorer(self, plan: Plan) -> PartialScorer:
        """Scores a tile of rows that have gaps, or noise of their own with a closed form."""

    @abc.abstractmethod
    def partial_row_values(self, plan: Plan, *, noisy: bool) -> int:
        """`row_values` of the partial scorer."""

    @abc.abstractmethod
    def noise_method(self, noise: Any, *, prefer_sampling: bool = False) -> NoiseMethod:
        """How to score rows seen through `noise`. Raises `ValueError` if it cannot apply to these columns."""

    @abc.abstractmethod
    def outlier_test(self, level: Float[Array, ""], *, partial: bool, noisy: bool) -> OutlierTest:
        """Tells which rows lie in each class's outer tail of mass `level`."""


class Guide(NamedTuple):
    """Gaussians that resemble the classes, to place Monte Carlo draws by."""

    means: Points
    whitening: Whitening
    used: Bool[Array, " features"]


class Continuous(Family):
    """A family with densities over real rows, to which noise can be added."""

    sizes = None
    value_names = None

    @abc.abstractmethod
    def guide(self) -> Guide: ...

    @abc.abstractmethod
    def log_density(
        self,
        rows: Float[Array, "#classes features draws"],
        squared: Float[Array, "classes draws"],
        log_dets: Float[Array, "#classes 1"],
        count: Int[Array, ""],
        plan: Plan,
    ) -> Float[Array, "classes draws"]:
        """Of draws with `count` visible features, given also their distances and `ln |W|` under the guide."""


def is_finite(tree: Any) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def is_visible(x: Shaped[AnyArray, "*shape"], missing_code: int | None) -> Bool[AnyArray, "*shape"]:
    return x == x if missing_code is None else (x == x) & (x != missing_code)


def with_roots(model: Any, roots: Float[AnyArray, "... classes"] | None) -> Any:
    """A model inside another keeps no priors of its own. It borrows the outer one's when it is used."""
    return dataclasses.replace(model, prior_roots=roots)


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"Expected a model, such as gaussian or fit_gaussian returns; got {type(model).__name__}."
        )
    if model.prior_roots.ndim != 1:
        raise ValueError("This is a stack of models: map over it with jax.vmap.")
