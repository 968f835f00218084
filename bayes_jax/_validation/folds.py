"""Deals labeled rows out to folds, and fits a model to all but each."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, safe_divide
from bayes_jax._core.checks import as_count, host_value, key_data
from bayes_jax._fitting.copies import KnownRows, find_copies
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.labels import encode_labels, read_labels
from bayes_jax._inputs.names import Names
from bayes_jax._inputs.rows import comparable_rows
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Dataset
from bayes_jax._sources.weights import as_row_counts, checked_weights

MAX_NEEDED = 16
"""A fit that cannot do without more of a fold's rows, or groups, cannot be cross-validated."""

Fit: TypeAlias = Callable[[Float[AnyArray, " rows"]], Model]
"""A fit, as a function of the rows' weights."""


@dataclasses.dataclass(frozen=True)
class Folds:
    """Each fold has its share of each class, and whole groups."""

    count: int
    places: Int[AnyArray, " rows"]
    """Each row's fold."""
    size: int
    """No fold has more rows."""
    groups: Int[np.ndarray, " rows"]
    """Each row's group. Groups are numbered from 0."""
    classes: Int[np.ndarray, " rows"]
    labels: Names
    weights: Float[np.ndarray, " rows"]
    is_alone: Bool[np.ndarray, " rows"]
    """Whether the row's group is the only one of some class, so that every fit needs it."""
    priors: Float[np.ndarray, " classes"] | None = None
    """The classes' shares in the held-out means, if they are not those of the rows."""

    @functools.cached_property
    def _members(self) -> tuple[Int[AnyArray, " rows"], Int[AnyArray, " folds"], Int[AnyArray, " folds"]]:
        """The rows in the order of their folds, and where each fold starts and ends among them."""
        xp = namespace(self.places)
        order = xp.argsort(self.places.astype(np.min_scalar_type(self.count)), stable=True).astype(np.int32)
        bounds = xp.searchsorted(self.places[order], np.arange(self.count + 1, dtype=np.int32))
        return order, bounds[:-1].astype(np.int32), bounds[1:].astype(np.int32)

    def rows(self, fold: int) -> tuple[Int[AnyArray, " size"], Bool[AnyArray, " size"]]:
        """A fold's rows, padded so that all folds have one shape, and which of them are not padding."""
        order, starts, ends = self._members
        turns = starts[fold] + np.arange(self.size, dtype=np.int32)
        return order[turns % len(order)], turns < ends[fold]

    @functools.cached_property
    def _slots(self) -> Int[AnyArray, " rows"]:
        """Each row's place among the padded `rows` of all folds."""
        order, starts, _ = self._members
        ranks = namespace(order).argsort(order, stable=True).astype(np.int32)
        return self.places * self.size + ranks - starts[self.places]

    def joined(self, parts: Sequence[Shaped[AnyArray, "size ..."]]) -> Shaped[AnyArray, "rows ..."]:
        """Puts values for the `rows` of each fold back in the order of the table."""
        return namespace(parts, self.places).concatenate(parts)[self._slots]

    def held_out_weights(self, is_kept: Bool[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        weights = np.where(is_kept, 0, self.weights)
        if self.priors is None:
            return weights
        return (
            weights
            * safe_divide(self.priors, np.bincount(self.classes, weights, len(self.labels)))[self.classes]
        )

    def fits(self, fit: Fit) -> Iterator[tuple[Model, Bool[np.ndarray, " rows"]]]:
        """Yields each fold's model, and the rows that its fit could not do without."""
        xp = namespace(self.places)
        for fold in range(self.count):
            is_held_out = (self.places == fold) & ~self.is_alone
            try:
                found = fit(xp.where(is_held_out, 0, self.weights)), self.is_alone
            except ValueError as error:
                if xp is not np:
                    raise
                found = self._with_needed_rows(fit, np.asarray(is_held_out) & (self.weights > 0), error)
            yield found

    def _with_needed_rows(
        self, fit: Fit, is_held_out: Bool[np.ndarray, " rows"], error: ValueError
    ) -> tuple[Model, Bool[np.ndarray, " rows"]]:
        """Bisects for the few groups that the fit needs, such as the one row in which a column varies."""
        fit(self.weights)  # If it refuses all the rows too, that is the error to show.
        spare = np.unique(self.groups[is_held_out]).tolist()
        needed = list[int]()

        def without_all_but(groups: list[int]) -> Model | None:
            try:
                return fit(np.where(is_held_out & ~np.isin(self.groups, groups), 0, self.weights))
            except ValueError:
                return None

        while spare and len(needed) < MAX_NEEDED:
            # The shortest run of groups that mends the fit ends with one that it needs.
            last = bisect.bisect_left(
                range(len(spare) - 1),
                True,
                key=lambda k: without_all_but(needed + spare[: k + 1]) is not None,
            )
            needed.append(spare[last])
            del spare[last:]
            if (model := without_all_but(needed)) is not None:
                return model, self.is_alone | np.isin(self.groups, needed)
        raise ValueError(f"With a fold of the rows held out, the fit failed. {error}") from None


def read_folds(
    x: Any,
    y: ArrayInput,
    weights: ArrayInput | None,
    groups: ArrayInput | None,
    num_folds: int,
    key: PRNGKeyArray,
) -> Folds:
    if isinstance(x, Dataset):
        raise ValueError("Cross-validation needs its rows in memory. For a file, use bayes-jax fit --auto.")
    truth = read_labels(y)
    if not is_concrete(truth.cells, weights, groups):
        raise ValueError("Cross-validation needs known labels, weights and groups. Close over them.")
    if truth.cells.ndim != 1:
        raise ValueError(f"y must have shape (rows,); got {truth.cells.shape}.")
    classes, labels = encode_labels(truth, None)
    amounts = np.ones(len(classes))
    if weights is not None:
        amounts = np.asarray(host_value(checked_weights(weights, classes.shape)), float)
        amounts = np.asarray(as_row_counts(amounts, classes, len(labels)))
    if groups is None:
        numbers = groups_of_copies(comparable_rows(x) if is_concrete(x) else None, classes, amounts)
    else:
        numbers = _numbered(groups, classes.shape)
    return stratified_folds(classes, labels, amounts, numbers, num_folds, key)


def _numbered(groups: ArrayInput, shape: tuple[int, ...]) -> Int[np.ndarray, " rows"]:
    message = f"groups must have one value for each row, shape {shape}, all of one kind and none missing."
    try:
        given = read_labels(groups)
        numbers = encode_labels(given, None)[0]
    except ValueError:
        raise ValueError(message) from None
    if given.cells.shape != shape:
        raise ValueError(message)
    return numbers


def groups_of_copies(
    x: KnownRows | None, classes: Int[np.ndarray, " rows"], weights: Float[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"] | None:
    """Each row's group of copies, or None if it has none. A weight is held out whole, and makes no copies."""
    if x is None or x.ndim != 2 or len(x) != len(classes):
        return None
    firsts = find_copies(x, classes, np.sign(weights))
    if firsts is None:
        return None
    return np.unique(np.where(firsts < 0, np.arange(len(firsts)), firsts), return_inverse=True)[1]


def stratified_folds(
    classes: Int[np.ndarray, " rows"],
    labels: Names,
    weights: Float[np.ndarray, " rows"],
    groups: Int[np.ndarray, " rows"] | None,
    num_folds: int,
    key: PRNGKeyArray,
) -> Folds:
    """The groups go to the folds in turn: class by class, the large ones first, and else at random."""
    if key_data(key).ndim != 1:
        raise ValueError("key must be one random key, such as jax.random.key(0).")
    count = as_count(num_folds, "num_folds", minimum=2)
    is_read = weights > 0
    # What has no weight comes last, so that it takes no class's turn.
    strata = np.where(is_read, classes, np.int32(len(labels)))
    if groups is None:
        groups = np.arange(len(classes))
        kind = "rows"
        is_alone = (np.bincount(strata) == 1)[strata] & is_read
        size = -(-len(classes) // count)
    else:
        kind = "groups, or of rows that are not copies"
        sizes = np.bincount(groups)
        strata, is_alone = _of_groups(groups, strata, len(labels))
        size = int(np.sort(sizes)[::-1][: -(-len(sizes) // count)].sum())
    if count > (available := np.count_nonzero(np.bincount(groups, is_read))):
        raise ValueError(f"num_folds must be at most the number of {kind}, {available:,}; got {count:,}.")
    with jax.ensure_compile_time_eval():  # A known key gives known folds, even under jit.
        draws: Any = jax.random.bits(key, classes.shape, np.uint32)[: len(strata)]
    draws = host_value(draws) if is_concrete(draws) else draws
    xp = namespace(draws)
    places = (xp.argsort(xp.lexsort((draws, strata))) % count).astype(np.int32)[groups]
    size = int(np.bincount(places).max()) if xp is np else size
    return Folds(count, places, size, groups, classes, labels, weights, is_alone)


def _of_groups(
    groups: Int[np.ndarray, " rows"], classes: Int[np.ndarray, " rows"], count: int
) -> tuple[Int[np.ndarray, " groups"], Bool[np.ndarray, " rows"]]:
    """Ranks the groups by their rarest class and their size. Also tells which rows are `is_alone`.

    The class `count` marks a row of weight 0.
    """
    owners, kinds = np.divmod(np.unique(groups.astype(np.int64) * (count + 1) + classes), count + 1)
    spread = np.bincount(kinds, minlength=count + 1)
    spread[count] = len(groups) + 1
    rarest = np.full(groups.max() + 1, count)
    np.minimum.at(rarest, owners, spread.argsort(kind="stable").argsort()[kinds])
    sizes = np.bincount(groups, classes < count).astype(np.int64)
    ranks = np.unique(rarest * (sizes.max() + 1) - sizes, return_inverse=True)[1].astype(np.int32)
    return ranks, np.isin(groups, owners[spread[kinds] == 1]) & (classes < count)
