"""A model: class densities with their priors, their names and any calibration."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax._core.anchors import Arrays, fixed, unpacked
from bayes_jax._core.arrays import AnyArray, nan_unless
from bayes_jax._core.pytree import pytree, static_names
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import Categories, Names, first_few, pick
from bayes_jax._inputs.rows import Encoded, Rows, SparseRows, read_rows
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.density import Density
from bayes_jax._models.priors import prior_roots
from bayes_jax._models.stack import Stack


class Block(NamedTuple):
    """Columns that are independent of the others within each class."""

    columns: tuple[int, ...]
    model: "Model"


@final
@pytree
class Model:
    """Class densities with their priors: an immutable pytree that an optimizer can train, in any units.

    Build one with a constructor such as `gaussian` or a fit such as `fit_gaussian`. The stable
    attributes are `priors`, `labels`, `feature_names`, `categories`, `num_classes`, `num_features`, `blocks`,
    `base`, `members`, `weights` and those that the constructor lists.
    The methods, and the leaves' layout, are internal.
    """

    density: Density
    prior_roots: Float[Array, " classes"]
    labels: Names = static_names()
    feature_names: Names | None = static_names(default=None)
    categories: Categories | None = static_names(default=None)
    """For each column, the values that its codes stand for, or None where it holds numbers."""
    calibration: Arrays | None = None
    """The arrays of the `corrections`. They were learned from held-out rows, so they do not train."""
    block_names: Names | None = static_names(default=None)
    """The names of the columns, and None for the others, if only some blocks have names."""

    @staticmethod
    def of(
        density: Density,
        priors: NamedInput | None,
        labels: Names,
        feature_names: Names | None = None,
        categories: Categories | None = None,
    ) -> "Model":
        """Checks the priors, which are equal by default."""
        roots = prior_roots(priors, labels, density.dtype)
        return Model(density, roots, labels, feature_names, _unless_empty(categories))

    def __getattr__(self, name: str) -> Any:
        density = getattr(vars(self).get("density"), "base", None)
        if name not in getattr(density, "attributes", ()):
            raise AttributeError(f"A {type(density).__name__} model has no attribute {name!r}.")
        return getattr(density, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.density.base.attributes]

    def __repr__(self) -> str:
        """One line, with the stable attributes that are no arrays."""
        if not hasattr(self.prior_roots, "dtype"):
            # The leaves were mapped to something else, such as their shapes, which are then what matters.
            return f"Model({self.density!r}, prior_roots={self.prior_roots!r})"
        shown = {"labels": first_few(self.labels), "num_features": str(self.num_features)}
        if self.feature_names:
            shown["feature_names"] = first_few(self.feature_names)
        if self.is_stack:
            return f"Stack({len(self.members)} members, base={self.base!r})"
        for name in ("covariance_type", "num_components", "mean_rank", "total"):
            if getattr(self, name, None) is not None:
                shown[name] = repr(getattr(self, name))
        text = f"{type(self.density).__name__}({', '.join(map('='.join, shown.items()))})"
        return text if self.calibration is None else f"Calibrated({text})"

    @property
    def priors(self) -> Float[AnyArray, "... classes"]:
        weights = self.prior_roots**2
        return weights / weights.sum(axis=-1, keepdims=True)

    @property
    def num_classes(self) -> int:
        return len(self.labels)

    @property
    def num_features(self) -> int:
        return self.density.num_features

    @property
    def dtype(self) -> np.dtype:
        return self.prior_roots.dtype

    @property
    def num_categories(self) -> tuple[int | None, ...]:
        """For each column, how many values it can take, or None if they are not counted."""
        return self.by_column(lambda density: density.num_categories)

    def by_column(self, read: Callable[[Density], tuple[Any, ...] | None]) -> tuple[Any, ...]:
        """Gathers what each block says of its columns into the order of a whole row."""
        found = {
            column: value
            for columns, density in self.parts
            for column, value in zip(columns, read(density) or (), strict=False)
        }
        return tuple(map(found.get, range(self.num_features)))

    @property
    def parts(self) -> tuple[tuple[tuple[int, ...], Density], ...]:
        return self.density.parts

    @property
    def blocks(self) -> tuple[Block, ...]:
        """Each of the base's `parts` as a model."""
        base = self.base
        if base.parts[0][1] is base.density:
            return (Block(base.parts[0][0], base),)
        return tuple(Block(columns, base._of_columns(part, columns)) for columns, part in base.parts)

    @property
    def base(self) -> "Model":
        """The model without its calibration, and with its present priors. Of a stack, its first member."""
        return self.uncalibrated().with_density(self.density.base)

    @property
    def is_stack(self) -> bool:
        return isinstance(self.density, Stack)

    @property
    def members(self) -> tuple["Model", ...]:
        """The calibrated models that a stack weighs. Any other model is its only member."""
        if not isinstance(stack := self.density, Stack):
            return (self,)
        return tuple(
            self.with_density(density).with_corrections(Corrections(calibration, None, None))
            for density, calibration in zip(stack.densities, stack.calibrations, strict=True)
        )

    @property
    def weights(self) -> Float[AnyArray, "... members"]:
        return self.density.arrays["weights"] if isinstance(self.density, Stack) else np.ones(1, self.dtype)

    def uncalibrated(self) -> "Model":
        return self if self.calibration is None else dataclasses.replace(self, calibration=None)

    @property
    def calibration_priors(self) -> Float[Array, "... classes"] | None:
        return None if self.calibration is None else jnp.exp(self.calibration["log_priors"])

    def corrections(self) -> Corrections | None:
        """What held-out rows change in its posteriors and outlier levels, if it is calibrated."""
        return None if self.calibration is None else Corrections.from_arrays(unpacked(self.calibration))

    def with_corrections(self, corrections: Corrections) -> "Model":
        return dataclasses.replace(self, calibration=fixed(corrections.arrays()))

    def with_density(self, density: Density) -> "Model":
        return self if density is self.density else dataclasses.replace(self, density=density)

    def with_parts(self, parts: Sequence[Density]) -> "Model":
        return self.with_density(self.density.with_parts(parts))

    def naming(self, columns: tuple[int, ...]) -> Naming:
        """What messages call the classes, and a block's columns."""
        return Naming(self.labels, pick(self.feature_names, columns), self.dtype)

    def is_valid(self) -> Bool[Array, ""]:
        """False for a model that was built from bad traced values, or trained into NaN."""
        return _is_valid(unpacked(self))

    def marginal(self, keep: tuple[int, ...]) -> "Model":
        self.density.check_marginal(keep, self.labels)
        kept = self._of_columns(self.density.marginal(keep), keep)
        if len(self.parts) == 1:
            return kept
        # A block that is invalid must spoil the result, even if it is dropped.
        return dataclasses.replace(kept, prior_roots=nan_unless(self.is_valid(), self.prior_roots))

    def recentered(self) -> "Model":
        return self.with_density(self.density.recentered())

    def _of_columns(self, density: Density, columns: tuple[int, ...]) -> "Model":
        names, some_names = pick(self.feature_names, columns), pick(self.block_names, columns)
        if some_names and None not in some_names:
            names = some_names
            some_names = None
        return dataclasses.replace(
            self,
            density=density,
            feature_names=names,
            categories=_unless_empty(pick(self.categories, columns)),
            block_names=_unless_empty(some_names),
        )


def _unless_empty(entries: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    return entries if entries and any(entry is not None for entry in entries) else None


@functools.partial(jax.jit, inline=True)
def _is_valid(model: Model) -> Bool[Array, ""]:
    valid = model.density.is_valid() & jnp.isfinite(model.prior_roots).all()
    corrections = model.corrections()
    return valid if corrections is None else valid & corrections.is_valid()


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"Expected a model, such as gaussian or fit_gaussian returns; got {type(model).__name__}."
        )
    if model.prior_roots.ndim != 1:
        raise ValueError("This is a stack of models: map over it with jax.vmap.")


def simplified(model: Model) -> Model:
    """Checks the model, and gives it unpacked and uncalibrated, in the form that has the most abilities."""
    check_model(model)
    plain = unpacked(model.base)
    return plain.with_density(plain.density.simplified())


def refuse_calibrated(model: Any, purpose: str, remedy: str = "Pass model.base.") -> None:
    """Guards a call whose formulas would describe the base model's decisions, and not the calibrated ones."""
    if isinstance(model, Model) and model.calibration is not None:
        raise ValueError(f"{purpose} does not take a calibrated model. {remedy}")


def as_rows(model: Model, x: ArrayInput | Encoded | SparseRows) -> Rows:
    """`x` with the model's columns, in its own dtype."""
    rows = read_rows(x, model.feature_names, model.categories)
    check_width(model, rows)
    return rows


def check_width(model: Model, rows: Any) -> None:
    if rows.shape[-1:] != (model.num_features,):
        hint = " For many rows of one feature, pass x[:, None]." if model.num_features == 1 else ""
        raise ValueError(
            f"x must have shape (..., {model.num_features}), features last; got {rows.shape}.{hint}"
        )
