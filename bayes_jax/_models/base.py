"""What every model provides. Optional abilities return None by default, so no caller asks what it is."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import AnyArray
from bayes_jax._inputs.names import Categories, Names, first_few
from bayes_jax._kernels import Head, Part, Summary
from bayes_jax._models.abilities import Proposal, Quadric, Record, Scorer, Stored
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._models.conditionals import Conditionals, LoneConditionals
from bayes_jax._models.sparse import SparseScorer
from bayes_jax._noise.base import Noise, check_for_measurements


class Block(NamedTuple):
    """Columns that are independent of the others within each class."""

    columns: tuple[int, ...]
    model: "Family"


class Model(abc.ABC):
    """Class densities with their priors: an immutable pytree that an optimizer can train, in any units.

    Build one with a constructor such as `gaussian` or a fit such as `fit_gaussian`. The stable
    attributes are `priors`, `labels`, `feature_names`, `categories`, `num_classes`, `num_features` and
    those that the constructor lists. The methods, and the leaves' layout, are internal.
    """

    prior_roots: Float[Array, " classes"]
    labels: Names
    feature_names: Names | None

    def __init_subclass__(cls) -> None:
        # A dataclass writes a `__repr__` of all its fields, unless the class has one of its own.
        cls.__repr__ = Model.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        """One line, with the stable attributes that are no arrays."""
        if not hasattr(self.prior_roots, "dtype"):
            # The leaves were mapped to something else, such as their shapes, which are then what matters.
            shown = {name: repr(own) for name, own in vars(self).items() if name != "_kind"}
        else:
            shown = {"labels": first_few(self.labels), "num_features": str(self.num_features)}
            if self.feature_names:
                shown["feature_names"] = first_few(self.feature_names)
            for name in ("covariance_type", "num_components", "mean_rank", "total", "base"):
                if getattr(self, name, None) is not None:
                    shown[name] = repr(getattr(self, name))
        return f"{type(self).__name__}({', '.join(map('='.join, shown.items()))})"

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
        if not any(family.value_names for _, family in self.blocks):
            return None
        own = self.by_column(lambda family: family.value_names)
        return own if any(own) else None

    @property
    def num_categories(self) -> tuple[int | None, ...]:
        """For each column, how many values it can take, or None if they are not counted."""
        return self.by_column(lambda family: family.sizes)

    def by_column(self, read: Callable[["Family"], tuple[Any, ...] | None]) -> tuple[Any, ...]:
        """Gathers what each block says of its own columns into the order of a whole row."""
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
    def with_blocks(self, families: Sequence["Family"]) -> "Model":
        """The model with each block's family exchanged."""

    @abc.abstractmethod
    def is_valid(self) -> Bool[Array, ""]:
        """False for a model that was built from bad traced values, or trained into NaN."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        """Draws one row from each of the given classes."""

    @abc.abstractmethod
    def marginal(self, keep: tuple[int, ...]) -> "Model":
        """The model of the given columns alone."""

    def with_feature_names(self, names: Names | None) -> "Model":
        return dataclasses.replace(self, feature_names=names)  # type: ignore[type-var]

    def simplified(self) -> "Model":
        """The same densities, in the form that has the most abilities."""
        return self

    def corrections(self) -> Any:
        """What held-out rows change in its posteriors and outlier levels, if it is calibrated."""
        return None

    def uncalibrated(self) -> "Model":
        return self

    def recentered(self) -> "Model":
        """The same classes moved toward the origin, where rows keep more digits. No error rate changes."""
        return self

    def as_gaussian(self) -> Any:
        """The classes as a `Gaussian` model, if the exact formulas for Gaussians apply to them."""
        return None

    def ellipsoids(self) -> Any:
        """A `Gaussian` model with the same Mahalanobis distances, if the densities depend on those alone.

        For a mixture, it has a class for each component.
        """
        return None

    def log_proportions(self) -> Float[Array, "classes components"] | None:
        """Each component's share of its class, if the classes are mixtures of the `ellipsoids`."""
        return None

    def with_components(self, components: Any) -> "Model":
        """The model of other Gaussians in place of its own classes or components, with the same weights."""
        return with_roots(components, self.prior_roots)

    def chernoff_classes(self) -> ClassesMaker | None:
        """Makes the classes' pairs, if `∫ p0^β p1^(1-β)` has a closed form."""
        return None


class Family(Model):
    """A model that scores all its columns itself."""

    missing_code: ClassVar[int | None] = None
    """A value that means "not observed", as NaN does."""
    file_name: ClassVar[str | None] = None
    """The family's name in model files, if it can be saved."""
    file_version: ClassVar[int] = 1
    """The first version of the file format that can hold it."""
    class_fields: ClassVar[tuple[str, ...]] = ("roots",)
    """The fields whose arrays run over the classes along their first axis, apart from the priors."""
    sizes: tuple[int, ...] | None
    """How many values each feature can take, if they are counted."""
    value_names: Categories | None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (Block(_all_columns(self.num_features), self),)

    @property
    def categories(self) -> Categories | None:
        return self.value_names if self.value_names and any(self.value_names) else None

    def with_blocks(self, families: Sequence["Family"]) -> "Family":
        return families[0]

    @abc.abstractmethod
    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        """Passes the rows to an operation of the kernel layer, and returns what `head` asks for.

        `noise` is None, or has a closed form and a value for each row.
        """

    def map_classes(self, function: Callable[..., Any], labels: Names, *others: Any) -> "Family":
        """The family of other classes, whose arrays are `function` of its own and those of the `others`.

        What its classes share, and its priors, are left as they are.
        """
        fields = {
            name: jax.tree.map(function, *(getattr(own, name) for own in (self, *others)))
            for name in self.class_fields
        }
        return dataclasses.replace(self, labels=labels, **fields)  # type: ignore[type-var]

    def is_fused(self, outliers: bool, noise: Noise | None) -> bool:
        """Whether `score` leaves all work on the rows to one operation. If not, it gets them in batches."""
        return False

    def scorer(self, *, whole: bool) -> Scorer | None:
        """That operation and its operands, to be kept between calls. `whole` rows have no gaps or noise."""
        return None

    def part(self, columns: tuple[int, ...], missing: bool, outputs: Sequence[str]) -> Part | None:
        """The family as a part of a table's one call, which has no noise and no test for outliers."""
        scorer = self.scorer(whole=not missing)
        return None if scorer is None else Part(columns, scorer.operands)

    def sparse_scorer(
        self, *, missing: bool, outputs: frozenset[str], log_outlier_level: Float[Array, ""] | None
    ) -> SparseScorer | None:
        """Scores sparse rows that have no noise, without making them dense."""
        return None

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        """Raises `ValueError`, with a remedy, if the family cannot score rows in this way."""

    def has_closed_form(self, noise: Noise) -> bool:
        """Whether `score` and `with_noise` take this noise. Raises `ValueError` if it cannot apply at all."""
        check_for_measurements(noise)
        return False

    def far_corner(self, deviations: float) -> Float[np.ndarray, " features"]:
        """What to subtract from wide rows before they are narrowed. It is 0 where they keep enough digits."""
        gaussian = self.ellipsoids()
        return np.zeros(self.num_features) if gaussian is None else gaussian.far_corner(deviations)

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Family":
        """The classes of `x + shift`. Only a family whose `far_corner` is not 0 is asked."""
        raise NotImplementedError

    def on_lifted_rows(self) -> "tuple[tuple[int, ...], Family] | None":
        """The columns whose values may be too small for float32, and the classes once those are `lifted`."""
        return None

    def with_noise(self, noise: Any) -> "Family | None":
        """The model of the observed rows, under noise that has a closed form and that all rows share."""
        return None

    def proposal(self) -> Proposal | None:
        """Gaussians that resemble the classes or their components, if they have densities over real rows."""
        return None

    def conditionals(self, noise: Noise | None) -> Conditionals | None:
        """Each feature's distribution given the rest of its row, for rows that have this noise."""
        return LoneConditionals(self) if self.num_features == 1 and noise is None else None

    def quadric(self) -> Quadric | None:
        return None

    def rounding_error(self) -> Float[Array, ""] | float:
        """How far the fastest kernels' shortcuts may move a log-likelihood."""
        return 0.0

    def record(self) -> Record | None:
        return None

    @classmethod
    def from_record(cls, stored: Stored) -> "Family | None":
        """Raises `ValueError`, `KeyError` or `TypeError` unless everything fits together."""
        return None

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


def simplified(model: Model) -> Model:
    """Checks the model, and gives it unpacked, in the form that has the most abilities."""
    check_model(model)
    return unpacked(model).simplified()
