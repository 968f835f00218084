"""Several models of the same classes, whose calibrated log-posteriors are weighed and added."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import Arrays, fixed
from bayes_jax._core.arrays import AnyArray, nan_unless
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.logspace import largest
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.conditioning import Chosen
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import Calibration, Head, Rows, Summary
from bayes_jax._models.conditionals import Conditionals, Hidden
from bayes_jax._models.density import Density, is_finite
from bayes_jax._noise.base import Noise

MAX_GAP = 30.0
"""No member counts more than so many nats against a class, so that none can overrule the others."""


@final
@pytree
class Stack(Density):
    """See `fit_best`. The members only decide the posteriors. The densities are those of the first."""

    holds_noise = False

    densities: tuple[Density, ...]
    arrays: Arrays
    """The members' `weights`, `curves` and `biases`, and the `log_priors` that they were calibrated under."""

    @staticmethod
    def of(
        densities: Sequence[Density],
        weights: Float[AnyArray, " members"],
        calibrations: Sequence[Calibration],
    ) -> "Stack":
        arrays = {
            "weights": weights,
            "log_priors": calibrations[0].log_priors,
            "curves": np.concatenate([calibration.curve for calibration in calibrations]),
            "biases": np.concatenate([calibration.biases for calibration in calibrations]),
        }
        dtype = densities[0].dtype
        return Stack(
            tuple(densities), fixed({name: np.asarray(array, dtype) for name, array in arrays.items()})
        )

    @property
    def base(self) -> Density:
        return self.densities[0]

    @property
    def num_classes(self) -> int:
        return self.base.num_classes

    @property
    def num_features(self) -> int:
        return self.base.num_features

    @property
    def num_categories(self) -> tuple[int | None, ...]:
        found = {
            column: size
            for columns, part in self._all_parts()
            for column, size in zip(columns, part.num_categories or (), strict=False)
            if size
        }
        return tuple(map(found.get, range(self.num_features)))

    @property
    def measured_columns(self) -> tuple[int, ...]:
        return noisy_part(self.base)[1]

    @property
    def calibrations(self) -> list[Calibration]:
        curves, biases = (self.arrays[name].reshape(len(self.densities), -1) for name in ("curves", "biases"))
        return [Calibration(*pair, self.arrays["log_priors"]) for pair in zip(curves, biases, strict=True)]

    def _all_parts(self) -> Iterator[tuple[tuple[int, ...], Density]]:
        return (part for density in self.densities for part in density.parts)

    def _map_parts(self, change: Callable[[tuple[int, ...], Density], Density]) -> "Stack":
        densities = (member.with_parts([change(*part) for part in member.parts]) for member in self.densities)
        return dataclasses.replace(self, densities=tuple(densities))

    def combined(
        self, scores: Sequence[Float[Array, "rows classes *more"]]
    ) -> Float[Array, "rows classes *more"]:
        """Turns the members' log-likelihoods into the stack's, up to a term that the classes share."""
        shape = (1, -1) + (1,) * (scores[0].ndim - 2)
        log_priors = self.arrays["log_priors"].reshape(shape)
        total = -log_priors
        for weight, calibration, score in zip(self.arrays["weights"], self.calibrations, scores, strict=True):
            joint = score + log_priors
            top = largest(joint, 1)[:, None]
            is_valid = jnp.isfinite(top) & ~jnp.isnan(joint).any(axis=1, keepdims=True)
            gaps = kernels.bent_gaps(jnp.where(is_valid, top - joint, 0), calibration.curve)
            total += weight * nan_unless(
                is_valid, calibration.biases.reshape(shape) - jnp.minimum(gaps, MAX_GAP)
            )
        return total

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        found: list[kernels.Scores] = []
        for member in self.densities:
            # The base alone says how dense a row is, and whether it is an outlier.
            wanted = (
                head.for_scores("relative")
                if found
                else head.for_scores(
                    *kernels.outputs_of_block(head, has_distances=False),
                    log_outlier_level=head.log_outlier_level,
                )
            )
            summaries = (
                part.score(take_columns(x, columns), wanted, missing, of_part)
                for (columns, part), of_part in zip(member.parts, noises_of(member, noise), strict=True)
            )
            found.append(
                kernels.joint_scores([kernels.scores_of_block(s, has_distances=False) for s in summaries])
            )
        base = found[0]
        relative = self.combined([scores.relative for scores in found])
        density = base.relative if base.log_likelihood is None else base.log_likelihood
        density = nan_unless(~jnp.isnan(relative), density)
        return kernels.reduce(kernels.Scores(relative, density, outlying=base.outlying), head)

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        for index, member in enumerate(self.densities):
            for (_, part), is_noisy in zip(member.parts, noises_of(member, noisy), strict=True):
                part.check_scoring(missing=missing, noisy=bool(is_noisy), outliers=outliers and not index)

    def has_closed_form(self, noise: Noise) -> bool:
        for member in self.densities:
            place, columns = noisy_part(member)
            try:
                if columns == self.measured_columns and member.parts[place][1].has_closed_form(noise):
                    continue
                cause = "It has no closed form there."
            except ValueError as error:
                cause = str(error)
            raise ValueError(
                f"A member of this stack cannot take this noise. {cause} "
                "Use model.base, or give the noise to fit_best."
            )
        return True

    def conditionals(self, noise: Noise | None) -> Conditionals | None:
        blocks = tuple(
            tuple(
                part.conditionals(of_part)
                for (_, part), of_part in zip(member.parts, noises_of(member, noise), strict=True)
            )
            for member in self.densities
        )
        return None if any(None in of_member for of_member in blocks) else _StackConditionals(self, blocks)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        return self.base.draw(key, classes)

    def check_marginal(self, keep: tuple[int, ...], labels: Names) -> None:
        for member in self.densities:
            member.check_marginal(keep, labels)

    def marginal(self, keep: tuple[int, ...]) -> "Stack":
        # All members must read the noise in one order.
        return dataclasses.replace(
            self, densities=tuple(member.marginal(keep).in_column_order() for member in self.densities)
        )

    def is_valid(self) -> Bool[Array, ""]:
        are_finite = is_finite([self.arrays[name] for name in ("weights", "log_priors", "biases")])
        are_valid = [
            are_finite,
            (self.arrays["curves"] > 0).all(),
            *(member.is_valid() for member in self.densities),
        ]
        return jnp.stack(are_valid).all()

    def far_corner(self, deviations: float) -> Float[np.ndarray, " features"]:
        corner = np.zeros(self.num_features)
        for columns, part in reversed(list(self._all_parts())):
            found = part.far_corner(deviations)
            corner[list(columns)] = np.where(found != 0, found, corner[list(columns)])
        for member in self.densities:
            corner[unmovable_columns(member)] = 0
        return corner

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Stack":
        return self._map_parts(
            lambda columns, part: part.moved(shift[list(columns)]) if shift[list(columns)].any() else part
        )

    def on_lifted_rows(self) -> "tuple[tuple[int, ...], Stack] | None":
        """Lifting changes only values that the other members take for 0."""
        lifted: set[int] = set()

        def lift(columns: tuple[int, ...], part: Density) -> Density:
            places, part = part.on_lifted_rows() or ((), part)
            lifted.update(columns[place] for place in places)
            return part

        stack = self._map_parts(lift)
        return (tuple(sorted(lifted)), stack) if lifted else None


def noisy_part(density: Density) -> tuple[int, tuple[int, ...]]:
    """The place of the block that takes a stack's noise, which is the first with measurements; and those."""
    has_measurements = [None in (part.num_categories or (None,)) for _, part in density.parts]
    place = int(np.argmax(has_measurements))
    columns, part = density.parts[place]
    return place, tuple(columns[j] for j in part.measured_columns)


def noises_of(density: Density, noise: Any) -> list[Any]:
    place = noisy_part(density)[0]
    return [noise if index == place else None for index in range(len(density.parts))]


def unmovable_columns(density: Density) -> list[int]:
    """Those of counts, codes and custom densities, which must get their values as they are."""
    return [j for columns, part in density.parts if type(part).moved is Density.moved for j in columns]


@final
@pytree
class _StackConditionals(Conditionals):
    predicts = False

    stack: Stack
    blocks: tuple[tuple[Any, ...], ...]

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        wholes, withouts, falls = [], [], []
        for member, blocks in zip(self.stack.densities, self.blocks, strict=True):
            columns = [columns for columns, _ in member.parts]
            parts = [
                block.hide_each(Rows(take_columns(rows.x, places), missing=rows.missing), of_block, None)
                for block, places, of_block in zip(blocks, columns, noises_of(member, noise), strict=True)
            ]
            each = [
                part.without + sum(other.whole[..., None] for other in parts if other is not part)
                for part in parts
            ]
            wholes.append(jnp.stack([part.whole for part in parts]).sum(axis=0))
            withouts.append(join_columns(each, columns))
            falls.append(join_columns([part.falls for part in parts], columns))
        whole, without = self.stack.combined(wholes), self.stack.combined(withouts)
        is_gap = (jnp.stack(falls) == 0).all(axis=(0, 2))[:, None]
        if chosen is not None:
            whole = jnp.take_along_axis(whole, chosen, axis=1)
            without = jnp.take_along_axis(without, chosen[..., None], axis=1)
        return Hidden(whole, without, jnp.where(is_gap, 0, whole[..., None] - without))
