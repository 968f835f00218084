"""What every family of class densities provides, so that scoring never asks which one it has."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._models.schema import Names
from bayes_jax._numerics.distances import ClassScores, Tile
from bayes_jax._numerics.plans import Plan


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
    squared_distance: ClassScores
    dof: Int[Array, "blocks lanes"] | None = None
    """The features behind each row's distances, if that is not all of them."""
    sampling: Sampling | None = None

    def shifted(self, marks: Float[Array, "blocks lanes"]) -> "Scores":
        """Adds `marks`, which are 0 or NaN, to every score of each row."""
        relative, log_likelihood, distance = (part + marks for part in self[:3])
        shared = self.log_likelihood is self.relative
        return Scores(relative, relative if shared else log_likelihood, distance, self.dof, self.sampling)


Scorer: TypeAlias = Callable[[Tile], Scores]
PartialScorer: TypeAlias = Callable[[Tile, Bool[Array, "blocks lanes features"], Any], Scores]
"""Takes rows that are 0 where hidden, which features are visible, and each row's noise or None."""
OutlierTest: TypeAlias = Callable[[Scores], Bool[Array, "classes blocks lanes"]]


class Model(abc.ABC):
    """Class densities with their priors: an immutable pytree that an optimizer can train directly.

    Build one with a constructor such as `gaussian` or a fit such as `fit_gaussian`. The stable
    attributes are `priors`, `labels`, `feature_names`, `num_classes`, `num_features` and those that
    the constructor lists. The methods, and the leaves' layout, are internal.
    """

    prior_roots: Float[Array, " classes"]
    labels: Names
    feature_names: Names | None

    @property
    def priors(self) -> Float[Array, "... classes"]:
        weights = jnp.square(self.prior_roots)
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
    def outlier_test(self, level: Float[Array, ""], *, partial: bool) -> OutlierTest:
        """Tells which rows lie in each class's outer tail of mass `level`."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        """One row from each of the given classes."""

    @abc.abstractmethod
    def marginal(self, keep: tuple[int, ...]) -> "Model":
        """The model of the given columns alone."""


def is_finite(model: Model) -> Bool[Array, ""]:
    """False for a model that was built from bad traced values, or trained into NaN."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]).all()


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"Expected a model, such as gaussian or fit_gaussian returns; got {type(model).__name__}."
        )
    if model.prior_roots.ndim != 1:
        raise ValueError("This is a stack of models: map over it with jax.vmap.")
