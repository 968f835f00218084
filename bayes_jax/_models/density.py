"""What a family of class densities provides. It knows nothing of priors, labels or the columns' names."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.pytree import array_fields
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import Head, Summary
from bayes_jax._models.abilities import Proposal, Quadric, Record, Scorer, Stored, TrueRows
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._models.conditionals import Conditionals, LoneConditionals
from bayes_jax._models.sparse import SparseScorer
from bayes_jax._noise.base import Noise, check_for_measurements

MAX_DEVIATIONS = 256
"""Within this many deviations of 0, float32 rounds a value by under 2e-5 of one."""


class Density(abc.ABC):
    """One density for each class, as a pytree.

    A new one writes `score`, `draw` and `marginal`. The next members suit it as they are if each of its
    arrays is `(classes, features)`. The rest are abilities, which give None where it lacks them.
    """

    file_name: ClassVar[str | None] = None
    """The density's name in model files, if it can be saved."""
    attributes: ClassVar[tuple[str, ...]] = ()
    """Those that users read from its model, such as `means`."""
    missing_code: ClassVar[int | None] = None
    """A value that means "not observed", as NaN does."""
    holds_noise: ClassVar[bool] = True
    """Whether `with_noise` serves for noise that all rows share. If not, `score` is given that too."""

    @abc.abstractmethod
    def score(
        self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Noise | None
    ) -> Summary:
        """Passes the rows to an operation of the kernel layer, and returns what `head` asks for.

        `noise` is None, or has a closed form and a value for each row.
        """

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        """Draws one row from each of the given classes."""

    @abc.abstractmethod
    def marginal(self, keep: tuple[int, ...]) -> "Density":
        """The densities of the given columns alone."""

    @property
    def num_classes(self) -> int:
        return jax.tree.leaves(self)[0].shape[-2]

    @property
    def num_features(self) -> int:
        return jax.tree.leaves(self)[0].shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self)[0].dtype

    @property
    def num_categories(self) -> tuple[int | None, ...] | None:
        """How many values each feature can take, if they are codes."""
        return None

    @property
    def measured_columns(self) -> tuple[int, ...]:
        """The columns that noise is given for. A family that mixes in categories leaves those out."""
        return _all_columns(self.num_features)

    def is_valid(self) -> Bool[Array, ""]:
        """False for densities that were built from bad traced values, or trained into NaN."""
        return is_finite(self)

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "Density":
        """The densities of other classes, whose arrays are `function` of these and those of the `others`.

        What the classes share is left as it is.
        """
        return jax.tree.map(function, self, *others)

    def record(self) -> Record:
        """What a model file holds of it."""
        return Record({}, {name: getattr(self, name) for name in array_fields(type(self))})

    @classmethod
    def from_record(cls, stored: Stored) -> "Density":
        """Raises `ValueError`, `KeyError` or `TypeError` unless everything fits together."""
        shape = stored.num_classes, stored.num_features
        return cls(**{name: stored.array(name, shape) for name in array_fields(cls)})

    @property
    def parts(self) -> "tuple[tuple[tuple[int, ...], Density], ...]":
        """The blocks of columns that are independent within each class, each with its densities."""
        return ((_all_columns(self.num_features), self),)

    def with_parts(self, parts: Sequence["Density"]) -> "Density":
        return parts[0]

    @property
    def base(self) -> "Density":
        """The densities themselves, if this only stands in for them to give better posteriors."""
        return self

    def simplified(self) -> "Density":
        """The same densities, in the form that has the most abilities."""
        return self

    def in_column_order(self) -> "Density":
        """The same densities, with each block's columns rising."""
        return self

    def recentered(self) -> "Density":
        """The same classes moved toward the origin, where rows keep more digits. No error rate changes."""
        return self

    def as_gaussian(self) -> Any:
        """The classes as a `Gaussian`, if the exact formulas for Gaussians apply to them."""
        return None

    def ellipsoids(self) -> Any:
        """A `Gaussian` with the same Mahalanobis distances, if the densities depend on those alone.

        For a mixture, it has a class for each component.
        """
        return None

    def log_proportions(self) -> Float[Array, "classes components"] | None:
        """Each component's share of its class, if the classes are mixtures of the `ellipsoids`."""
        return None

    def with_components(self, components: "Density") -> "Density":
        """Other Gaussians in place of its classes or components, with the same proportions."""
        return components

    def chernoff_classes(self) -> ClassesMaker | None:
        """Makes the classes' pairs, if `∫ p0^β p1^(1-β)` has a closed form."""
        return None

    def is_fused(self, outliers: bool, noise: Noise | None) -> bool:
        """Whether `score` leaves all work on the rows to one operation. If not, it gets them in batches."""
        return False

    def scorer(self, *, whole: bool) -> Scorer | None:
        """The operation and its operands, to be kept between calls. `whole` rows have no gaps or noise."""
        return None

    def operand_in_table(
        self, columns: tuple[int, ...], missing: bool, outputs: Sequence[str]
    ) -> kernels.Part | None:
        """The density's share of a table's one call, which has no noise and no test for outliers."""
        scorer = self.scorer(whole=not missing)
        return None if scorer is None else kernels.Part(columns, scorer.operands)

    def sparse_scorer(
        self, *, missing: bool, outputs: frozenset[str], log_outlier_level: Float[Array, ""] | None
    ) -> SparseScorer | None:
        """Scores sparse rows that have no noise, without making them dense."""
        return None

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        """Raises `ValueError`, with a remedy, if the family cannot score rows in this way."""
        return

    def check_marginal(self, keep: tuple[int, ...], labels: Names) -> None:
        """Raises `ValueError` if a class has no density in these columns."""
        return

    def has_closed_form(self, noise: Noise) -> bool:
        """Whether `score` and `with_noise` take this noise. Raises `ValueError` if it cannot apply at all."""
        check_for_measurements(noise)
        return False

    def far_corner(self, deviations: float) -> Float[np.ndarray, " features"]:
        """What to subtract from wide rows before they are narrowed. It is 0 where they keep enough digits."""
        gaussian = self.ellipsoids()
        return np.zeros(self.num_features) if gaussian is None else gaussian.far_corner(deviations)

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Density":
        """The classes of `x + shift`. Only a family whose `far_corner` is not 0 is asked."""
        raise NotImplementedError

    def on_lifted_rows(self) -> "tuple[tuple[int, ...], Density] | None":
        """The columns whose values may be too small for float32, and the classes once those are `lifted`."""
        return None

    def with_noise(self, noise: Any, naming: Naming) -> "Density | None":
        """The densities of the observed rows, under noise that has a closed form and that all rows share."""
        return None

    def proposal(self) -> Proposal | None:
        """Gaussians that resemble the classes or their components, if they have densities over real rows."""
        return None

    def conditionals(self, noise: Noise | None) -> Conditionals | None:
        """Each feature's distribution given the rest of its row, for rows that have this noise."""
        return LoneConditionals(self) if self.num_features == 1 and noise is None else None

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        """Draws the true rows behind `x` from the given classes. NaN is a gap, and `noise` is cleaned."""
        raise ValueError(
            "The true features of Student-t, multinomial and custom classes cannot be drawn. "
            "Use a Gaussian model, a mixture or a tree of the features."
        )

    def quadric(self) -> Quadric | None:
        return None

    def rounding_error(self) -> Float[Array, ""] | float:
        """How far the fastest kernels' shortcuts may move a log-likelihood."""
        return 0.0

    def normalizers(self) -> Any:
        """Values that are finite unless the densities cannot be normalized. The leaves may be NumPy's."""
        return ()


@functools.lru_cache(maxsize=8)
def _all_columns(count: int) -> tuple[int, ...]:
    """Each scoring call asks for these several times, and there may be as many as words."""
    return tuple(range(count))


def is_finite(tree: Any) -> Bool[Array, ""]:
    return _are_finite(jax.tree.leaves(unpacked(tree)))


@functools.partial(jax.jit, inline=True)  # Outside `jit`, each leaf would compile two programs.
def _are_finite(leaves: list[Any]) -> Bool[Array, ""]:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
