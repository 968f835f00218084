"""Blocks of columns that are independent within each class, each with a family of its own."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.pytree import pytree, static
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._inputs.names import Names, as_names, pick
from bayes_jax._kernels import Head, Summary
from bayes_jax._models.chernoff import ClassesMaker, JointClasses
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, check_model, refuse_calibrated
from bayes_jax._models.operations import with_priors
from bayes_jax._noise.base import Noise


@final
@pytree
class Independent(Density):
    """See `independent`. None of its densities has blocks of its own."""

    densities: tuple[Density, ...]
    columns: tuple[tuple[int, ...], ...] = static()

    @property
    def num_classes(self) -> int:
        return self.densities[0].num_classes

    @property
    def num_features(self) -> int:
        return sum(map(len, self.columns))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(density.dtype for density in self.densities))

    @property
    def parts(self) -> tuple[tuple[tuple[int, ...], Density], ...]:
        return tuple(zip(self.columns, self.densities, strict=True))

    def with_parts(self, parts: Sequence[Density]) -> "Independent":
        return Independent(tuple(parts), self.columns)

    def score(
        self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Noise | None
    ) -> Summary:
        """The scoring calls take the blocks apart, to give each its noise. This serves what nests them."""
        wanted = head.for_scores(*kernels.outputs_of_block(head, has_distances=False))
        found = (part.score(take_columns(x, columns), wanted, missing, None) for columns, part in self.parts)
        scores = [kernels.scores_of_block(summary, has_distances=False) for summary in found]
        return kernels.reduce(kernels.joint_scores(scores), head)

    def simplified(self) -> Density:
        """A lone Gaussian or Student-t block is taken out, so that the formulas of its family apply."""
        (columns, density), *others = self.parts
        if others or density.ellipsoids() is None:
            return self
        is_in_order = list(columns) == sorted(columns)
        ordered = density if is_in_order else density.marginal(tuple(np.argsort(columns).tolist()))
        return ordered.simplified()

    def in_column_order(self) -> "Independent":
        densities = tuple(
            density.marginal(tuple(np.argsort(columns).tolist())) for columns, density in self.parts
        )
        return Independent(densities, tuple(tuple(sorted(columns)) for columns in self.columns))

    def recentered(self) -> "Independent":
        return self.with_parts([density.recentered() for density in self.densities])

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "Independent":
        each = zip(self.densities, *(other.densities for other in others), strict=True)
        return self.with_parts([density.map_classes(function, *alike) for density, *alike in each])

    def chernoff_classes(self) -> ClassesMaker | None:
        makers = [make for density in self.densities if (make := density.chernoff_classes())]
        if len(makers) < len(self.densities):
            return None
        return lambda index, log_priors, valid: JointClasses(
            tuple(make(index, log_priors, valid) for make in makers), log_priors, self.columns
        )

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.stack([density.is_valid() for density in self.densities]).all()

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        keys = jax.random.split(key, len(self.densities))
        drawn = [density.draw(key, classes) for density, key in zip(self.densities, keys, strict=True)]
        return join_columns(drawn, self.columns)

    def check_marginal(self, keep: tuple[int, ...], labels: Names) -> None:
        for density, kept, _ in self._kept(keep):
            density.check_marginal(kept, labels)

    def marginal(self, keep: tuple[int, ...]) -> "Independent":
        found = ((density.marginal(kept), places) for density, kept, places in self._kept(keep))
        return Independent(*zip(*found, strict=True))

    def _kept(self, keep: tuple[int, ...]) -> Iterator[tuple[Density, tuple[int, ...], tuple[int, ...]]]:
        """Each block that has a column in `keep`, with those columns' places in it and in `keep`."""
        position = {column: place for place, column in enumerate(keep)}
        for columns, density in self.parts:
            if kept := tuple(place for place, column in enumerate(columns) if column in position):
                yield density, kept, tuple(position[columns[place]] for place in kept)


def independent(blocks: Iterable[tuple[Any, Model]], priors: NamedInput | None = None) -> Model:
    """Joins models of separate columns, which are taken to be independent within each class.

    Args:
        blocks: pairs `(columns, model)`, where `columns` gives the position in a row of each of the
            model's features. Together they must cover each column once. Names instead of positions
            become `feature_names`, in the order given. The models must have the same labels.
        priors: as in `gaussian`. The first block's by default.

    Returns:
        A `Model` that also has `.blocks`: the pairs, with any nested blocks listed one by one.
        `noise=` takes a list with one noise, or None, for each of them.

    >>> size = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> color = bj.categorical([[[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]])
    >>> bj.decide(bj.independent([([0], size), ([1], color)]), [[1.5, 0], [1.5, 1]]).tolist()
    [0, 1]
    """
    try:
        pairs = [(np.atleast_1d(np.asarray(columns, object)).tolist(), model) for columns, model in blocks]
        first = pairs[0][1]
    except (TypeError, ValueError, IndexError):
        raise ValueError("independent takes a list of pairs (columns, model), with static columns.") from None
    for index, (columns, model) in enumerate(pairs):
        check_model(model)
        refuse_calibrated(model, "independent", "Join the base models, and calibrate the result.")
        if model.labels != first.labels:
            raise ValueError(
                f"The blocks must agree on the classes, but block 0 has {first.labels} "
                f"and block {index} has {model.labels}."
            )
        if len(columns) != model.num_features:
            raise ValueError(f"Block {index} lists {len(columns)} columns for {model.num_features} features.")
    positions, names = _positions(pairs)
    joined = join(
        [(tuple(places), model) for places, (_, model) in zip(positions, pairs, strict=True)], names
    )
    return joined if priors is None else with_priors(joined, priors)


def _positions(pairs: list[tuple[list[Any], Model]]) -> tuple[list[list[int]], Names | None]:
    """Where each block's features lie in a row, and the row's column names if they were given."""
    listed = [column for columns, _ in pairs for column in columns]
    if all(isinstance(column, str) for column in listed):
        for index, (columns, model) in enumerate(pairs):
            if model.feature_names not in (None, tuple(columns)):
                raise ValueError(f"Block {index} lists {columns}, but its model has {model.feature_names}.")
        names = as_names(listed, None, "The blocks' columns")
        position = {name: place for place, name in enumerate(names)}
        return [[position[column] for column in columns] for columns, _ in pairs], names
    if not all(isinstance(column, int | np.integer) and not isinstance(column, bool) for column in listed):
        raise ValueError(f"The blocks' columns must be all positions or all names; got {listed}.")
    times = Counter(listed)
    for column in range(len(listed)):
        if times[column] != 1:
            raise ValueError(
                f"The blocks must cover each of the columns 0 to {len(listed) - 1} once, "
                f"but column {column} is in {times[column]} of them."
            )
    return [list(map(int, columns)) for columns, _ in pairs], None


def join(blocks: Sequence[tuple[tuple[int, ...], Model]], names: Names | None = None) -> Model:
    """The model of all the blocks' columns, with the first one's priors. Without `names`, it takes theirs."""
    parts = [(part, pick(places, inner)) for places, model in blocks for inner, part in model.parts]
    density = Independent(*zip(*parts, strict=True))
    first = blocks[0][1]

    def by_column(read: Callable[[Model], tuple[Any, ...] | None]) -> tuple[Any, ...] | None:
        pairs = (zip(places, read(model) or (), strict=False) for places, model in blocks)
        found = dict(itertools.chain.from_iterable(pairs))
        return tuple(map(found.get, range(density.num_features))) if found else None

    some_names = None if names else by_column(lambda model: model.feature_names or model.block_names)
    if some_names and all(model.feature_names for _, model in blocks):
        names = as_names(some_names, None, "column names")
        some_names = None
    categories = by_column(lambda model: model.categories)
    roots = first.prior_roots.astype(density.dtype)
    return Model(density, roots, first.labels, names, categories, block_names=some_names)
