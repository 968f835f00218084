"""The fit of a tree of dependencies."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.anchors import fixed
from bayes_jax._core.arrays import AnyArray, cast_floats, is_concrete, namespace
from bayes_jax._core.checks import host_value
from bayes_jax._core.products import einsum
from bayes_jax._families.binned.density import Binned, Bins
from bayes_jax._families.binned.fitter import BinnedFitter, checked_num_bins
from bayes_jax._families.binned.placing import LeaveOneOut
from bayes_jax._families.discrete.categorical import CategoricalFitter
from bayes_jax._families.tree.density import Tree
from bayes_jax._families.tree.structure import (
    best_forest,
    best_hub,
    count_pairs,
    left_out_scores,
    link_tables,
    tables_by_group,
)
from bayes_jax._fitting.column_sums import sum_on_devices
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.family import Family, Profile
from bayes_jax._fitting.fitter import Fitter, progress
from bayes_jax._models.priors import probability_roots
from bayes_jax._sources.source import InMemory, Source
from bayes_jax._sources.training_set import TrainingSet

MIN_STATES, MAX_STATES = 16, 32
"""A node has as many states as there are bins, within these limits. Further values share states."""
MAX_GROUPS = 8
"""Rows with gaps are summed once for each group of a hub's states."""
MAX_COUNTS = 2**27
"""The counts of all pairs of columns take 1 GiB at most."""
AUTO_BINS, AUTO_SMOOTHINGS = (4, 8, 16, 32), (5.0, 20.0, 80.0)
SAMPLE_TERMS, HELD_OUT_TERMS = 2**25, 2**21
"""`"auto"` counts about so many pairs of cells, and scores so many cells times classes."""
CANDIDATES = (4, None), (8, None), (16, None), (32, None), (64, 8)
"""The numbers of bins and of states that `fit_best` tries."""
CANDIDATE_SMOOTHING = 8.0


class PairCounts(NamedTuple):
    counts: Float[np.ndarray, " classes"]
    pairs: Float[np.ndarray, "pairs classes states states"]


class Columns(NamedTuple):
    """Each column by itself, as the first pass over the rows finds it."""

    bins: Bins
    counts: Float[np.ndarray, "classes values"]
    states: Int[np.ndarray, " values"]
    num_states: int

    def by_state(
        self, values: Float[np.ndarray, "classes values"]
    ) -> Float[np.ndarray, "classes nodes states"]:
        slots = segments.owners(self.bins.sizes) * self.num_states + self.states
        sums = [np.bincount(slots, row, len(self.bins.sizes) * self.num_states) for row in values]
        return np.reshape(sums, (len(values), -1, self.num_states))


class Hub(NamedTuple):
    node: int
    groups: Int[np.ndarray, " states"]
    num_groups: int

    def parts(self, classes: Int[AnyArray, " rows"], states: Int[AnyArray, "rows nodes"]) -> Any:
        """Splits each class by the groups, with one more part for a gap."""
        groups = namespace(states).asarray(np.append(self.groups, self.num_groups), np.int32)
        return (
            classes.astype(np.int32) * (self.num_groups + 1) + groups[states[:, self.node].astype(np.int32)]
        )


@final
@dataclasses.dataclass(frozen=True, eq=False)
class TreeFitter(Fitter):
    """Counts each column's values in one pass, and each pair of columns in another. See `fit_tree`."""

    takes_more_rows = False

    num_bins: int | str = "auto"
    link_smoothing: float | str = dataclasses.field(default="auto", repr=False)
    num_states: int | None = None
    has_hub: bool = False
    is_second: bool = False
    """Whether it takes the second best hub, or without one, none of the best tree's links."""
    seed: int = dataclasses.field(default=0, repr=False)
    coded: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    category_counts: Any = dataclasses.field(default=None, repr=False)
    """The `num_categories` of the `coded` columns."""
    _: dataclasses.KW_ONLY
    measured_bins: Bins | None = progress()
    columns: Columns = progress()
    hub: Hub | None = progress()

    def __post_init__(self) -> None:
        checked_num_bins(self.num_bins)
        smoothing = self.link_smoothing
        if isinstance(smoothing, str) and smoothing == "auto":
            return
        if not (isinstance(smoothing, numbers.Real) and 0 < float(smoothing) < np.inf):
            raise ValueError(f'smoothing must be a positive number or "auto"; got {smoothing!r}.')

    def absorbing(self, places: tuple[int, ...], categorical: Fitter) -> Self:
        return dataclasses.replace(self, coded=places, category_counts=categorical.options["num_categories"])

    def settled(self, source: Source) -> Self:
        if not (measured := self._measured(source)):
            return self
        bins = BinnedFitter(num_bins=self.num_bins, seed=self.seed).settled(source.select(measured)).bins
        return dataclasses.replace(self, measured_bins=bins)

    def _measured(self, source: Source) -> tuple[int, ...]:
        return tuple(j for j in range(source.schema.num_features) if j not in self.coded)

    def start(self, source: Source) -> Self:
        if source.is_traced or not is_concrete(jnp.zeros(())):
            raise ValueError("A tree cannot be fitted under tracing. Fit outside jit.")
        if source.schema.has_noise:
            raise ValueError("A tree cannot be fitted through noise. Leave out the error bars.")
        fitter = self._chosen(source) if "auto" in (self.num_bins, self.link_smoothing) else self
        columns = fitter._columns(source)
        nodes, classes = source.schema.num_features, len(source.schema.labels)
        if (size := _count_size(nodes, classes, columns.num_states)) > MAX_COUNTS:
            raise ValueError(
                f"A tree of these columns needs {size:,} counts; the limit is {MAX_COUNTS:,}. "
                "Use fewer columns, or a smaller num_bins."
            )
        return dataclasses.replace(fitter, schema=source.schema, goes_on=True, columns=columns)

    def _chosen(self, source: Source) -> Self:
        """Settles each `"auto"` by how well the tree predicts rows that are left out, one at a time."""
        nodes, classes = source.schema.num_features, len(source.schema.labels)
        share = max(SAMPLE_TERMS / nodes**2, 1024) / max(source.num_rows, 1)
        sample = source.sample(share, self.seed)
        counts: Any = (
            AUTO_BINS[: None if self._measured(source) else 1] if self.num_bins == "auto" else [self.num_bins]
        )
        smoothings: Any = AUTO_SMOOTHINGS if self.link_smoothing == "auto" else [self.link_smoothing]
        # The fit of all rows says what is wrong with any of them, and where.
        first = dataclasses.replace(self, num_bins=counts[0], link_smoothing=smoothings[0])
        first._columns(source)
        trial = LeaveOneOut(sample, np.asarray(sample.weights, np.float64), HELD_OUT_TERMS)
        errors = {}
        for count in counts:
            if count != counts[0] and _count_size(nodes, classes, min(count, MAX_STATES)) > MAX_COUNTS / 8:
                break
            fitter = run_fitter(dataclasses.replace(first, num_bins=count), InMemory(sample))
            forest = best_forest(fitter.summary.pairs, nodes)
            states = fitter._states(sample.take(trial.rows))
            marginals = fitter.columns.by_state(fitter.columns.counts + 1)
            for smoothing in smoothings:
                scores = left_out_scores(forest, marginals, smoothing, states, trial.removed)
                errors[count, smoothing] = trial.brier(scores)
        count, smoothing = min(errors, key=errors.__getitem__)
        return dataclasses.replace(self, num_bins=count, link_smoothing=smoothing)

    def _columns(self, source: Source) -> Columns:
        measured = self._measured(source)
        dtype = source.schema.dtype
        parts, counts = [], []
        if measured:
            fitter = BinnedFitter(num_bins=self.num_bins, seed=self.seed, bins=self.measured_bins)  # type: ignore[arg-type]
            binned = run_fitter(fitter, source.select(measured))
            parts.append(binned.bins)
            counts.append(binned.summary.values)
        if self.coded:
            found = run_fitter(
                CategoricalFitter(1.0, self.category_counts), source.select(self.coded)
            ).summary
            codes: Any = np.concatenate([np.arange(size, dtype=dtype) for size in found.sizes])
            parts.append(Bins(np.zeros(len(self.coded), dtype), codes, codes, found.sizes))  # type: ignore[arg-type]
            counts.append(found.values)
        joined = Bins.side_by_side(parts)
        order = tuple(np.argsort(measured + self.coded).tolist())
        found = segments.split(np.concatenate(counts, axis=1), joined.sizes)
        tables = [np.asarray(found[place]) for place in order]
        usual = int(np.clip(int(self.num_bins), MIN_STATES, MAX_STATES))
        size = min(self.num_states or usual, max(joined.sizes))
        states = [_states_of(table.sum(axis=0), size, j in self.coded) for j, table in enumerate(tables)]
        return Columns(joined.of_columns(order), np.concatenate(tables, axis=1), np.concatenate(states), size)

    def _states(self, batch: TrainingSet) -> Int[np.ndarray, "rows nodes"]:
        """Each cell's state. That of a gap is the number of states."""
        bins, _, states, size = self.columns
        x = host_value(batch.x)
        found = np.empty(x.shape, np.int8, order="F")
        for j, (codes, of_values) in enumerate(
            zip(bins.host_codes(x), segments.split(states, bins.sizes), strict=True)
        ):
            is_seen = kernels.is_visible(x[:, j], kernels.MISSING_CODE if j in self.coded else None)
            found[:, j] = np.where(is_seen, of_values[codes], size)
        return found

    def statistics(self, batch: TrainingSet) -> PairCounts:
        return functools.reduce(self.merge, map(self._count, batch.dense_pieces()))

    def _count(self, batch: TrainingSet) -> PairCounts:
        size = self.columns.num_states
        count = len(batch.labels) * (self.hub.num_groups + 1 if self.hub else 1)
        if kernels.is_on_accelerator(batch.x):
            bins = cast_floats(self.columns.bins, batch.dtype)
            states = _states_on_device(batch.x, bins, self.columns.states.astype(np.int32), self.coded)
            classes = self.hub.parts(batch.classes, states) if self.hub else batch.classes
            batch = batch._replace(x=states, classes=classes, labels=tuple(range(count)))
            return PairCounts(*sum_on_devices(_count_on_device, batch, size))
        batch = batch.with_labels_on_host()
        known, weights = self._states(batch), np.asarray(batch.weights, np.float64)
        parts = np.asarray(self.hub.parts(batch.classes, known) if self.hub else batch.classes, np.intp)
        return PairCounts(np.bincount(parts, weights, count), count_pairs(known, parts, weights, count, size))

    def update(self, total: PairCounts) -> Self:
        """The first pass over the pairs chooses any hub, and a second counts them within its groups."""
        if not self.has_hub or self.hub:
            counts = total.counts.reshape(len(self.schema.labels), -1).sum(axis=1)
            return dataclasses.replace(self, summary=total._replace(counts=counts), goes_on=False)
        node = best_hub(total.pairs, self.schema.num_features, self.is_second)
        by_state = self.columns.by_state(self.columns.counts)[:, node].sum(axis=0)
        states = min(len(by_state), self.columns.bins.sizes[node])
        count = min(len(by_state), MAX_GROUPS)
        groups = np.pad(_states_of(by_state[:states], count, node in self.coded), (0, len(by_state) - states))
        return dataclasses.replace(
            self, hub=Hub(node, groups, count) if count > 1 else None, has_hub=count > 1
        )

    def finish(self) -> Tree:
        bins, counts, states, _ = self.columns
        dtype, nodes = self.schema.dtype, self.schema.num_features
        # A class with no rows takes the counts of all classes together.
        smoothed = np.where(self.summary.counts[:, None] > 0, counts, counts.sum(axis=0)) + 1
        values = smoothed / segments.repeat(segments.total(smoothed, bins.sizes), bins.sizes)
        marginals, smoothing, pairs = (
            self.columns.by_state(values),
            float(self.link_smoothing),
            self.summary.pairs,
        )
        hub = self.hub or Hub(nodes, np.zeros(self.columns.num_states, int), 1)
        if self.hub:
            by_part = pairs.reshape(len(pairs), len(values), -1, *pairs.shape[2:])
            forest, tables = tables_by_group(by_part, hub.node, marginals, smoothing)
        else:
            forest = best_forest(pairs, nodes, self.is_second)
            tables = link_tables(forest, marginals, smoothing)[:, :, None]
        groups = np.array(
            [np.bincount(hub.groups, row, hub.num_groups) for row in marginals[:, hub.node % nodes]]
        )
        structure = {"parents": forest.parents, "order": forest.order, "states": states}
        structure |= {"hub": np.array([hub.node]), "groups": hub.groups}
        return Tree(
            Binned.of(probability_roots(values, dtype), cast_floats(bins, dtype)),
            probability_roots(tables, dtype),
            probability_roots(groups, dtype),
            fixed({name: indices.astype(dtype) for name, indices in structure.items()}),
            tuple(sorted(self.coded)),
            tuple(range(nodes)),
        )


def _count_size(nodes: int, classes: int, states: int) -> int:
    return nodes * (nodes - 1) // 2 * classes * (states + 1) ** 2


def _states_of(counts: Float[np.ndarray, " values"], size: int, is_coded: bool) -> Int[np.ndarray, " values"]:
    """If there are too many values, the rarest categories share a state, and so do neighboring bins."""
    places = np.arange(len(counts))
    if len(counts) <= size:
        return places
    if is_coded:
        return np.minimum(np.argsort(np.argsort(-counts, kind="stable")), size - 1)
    return places * size // len(counts)


@functools.partial(jax.jit, static_argnums=3)
def _states_on_device(
    x: Shaped[Array, "rows nodes"], bins: Bins, states: Int[Array, " values"], coded: tuple[int, ...]
) -> Int[Array, "rows nodes"]:
    """That of a gap is -1."""
    x = x.astype(bins.lows.dtype)
    is_gap = jnp.isnan(x) | (np.isin(np.arange(x.shape[1]), coded)[None] & (x == kernels.MISSING_CODE))
    return jnp.where(is_gap, -1, states[bins.codes(x) + segments.starts(bins.sizes)[None]]).astype(jnp.int8)


def _count_on_device(
    states: Array, classes: Array, weights: Array | None, count: int, _: bool, size: int
) -> Any:
    later, earlier = np.tril_indices(states.shape[1], -1)
    amounts = jnp.ones(len(states), jnp.float32) if weights is None else weights

    def add(totals: Any, batch: Any) -> Any:
        states, classes, amounts = batch
        cells = jax.nn.one_hot(states, size, dtype=amounts.dtype)
        members = jax.nn.one_hot(classes, count, dtype=amounts.dtype) * amounts[:, None]
        pairs = einsum("rica,rjb->ijcab", members[:, None, :, None] * cells[:, :, None], cells)
        return totals[0] + members.sum(axis=0), totals[1] + pairs[later, earlier]

    zeros = jnp.zeros(count, amounts.dtype), jnp.zeros((len(later), count, size, size), amounts.dtype)
    rows = max(256, 2**25 // (states.shape[1] * count * size))
    return kernels.fold_rows(add, zeros, (states, classes, amounts), rows)


def _candidates(profile: Profile) -> Iterator[Fitter]:
    """A tree is tried if an average class has a row for each cell of a link's table; with a hub, two rows."""
    nodes = profile.features + profile.coded
    if profile.has_noise or profile.is_sparse or nodes < 2 or not profile.affords(nodes**2, 64):
        return
    for bins, states in CANDIDATES[: None if profile.features else 1]:
        size = states or bins
        is_small = _count_size(nodes, profile.classes, states or max(bins, MIN_STATES)) <= MAX_COUNTS / 8
        if not is_small or profile.rows < profile.classes * max(size**2, 3 * bins):
            continue
        candidate = functools.partial(TreeFitter, bins, CANDIDATE_SMOOTHING, states)
        yield candidate()
        if nodes < 3 or states:
            continue
        yield candidate(is_second=True)
        has_room = _count_size(nodes, profile.classes * (MAX_GROUPS + 1), MIN_STATES) <= MAX_COUNTS / 8
        if has_room and bins <= MIN_STATES and profile.rows >= 2 * profile.classes * size**2:
            yield from (candidate(has_hub=True), candidate(has_hub=True, is_second=True))


FAMILY = Family(TreeFitter, (Tree,), _candidates)
