"""Classes of binned and categorical columns, each of which depends on one other at most."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.anchors import Arrays, fixed, unpacked
from bayes_jax._core.arrays import AnyArray, Scalar, namespace, nan_unless, safe_divide, safe_log
from bayes_jax._core.checks import as_count
from bayes_jax._core.pytree import pytree, static
from bayes_jax._families.binned.density import RANGE_SHARE, Binned
from bayes_jax._families.discrete.density import EXPONENTS, is_surprising
from bayes_jax._families.tree.abilities import TreeClasses, TreeConditionals
from bayes_jax._families.tree.links import Evidence, Links
from bayes_jax._kernels import Head, Rows, Scores, Summary
from bayes_jax._models.abilities import Record, Stored, TrueRows
from bayes_jax._models.chernoff import Classes, ClassesMaker
from bayes_jax._models.conditionals import Conditionals
from bayes_jax._models.density import Density, is_finite
from bayes_jax._noise.base import Noise

TREE_EXPONENTS = EXPONENTS[EXPONENTS < 4]
"""Larger powers of a table would overflow."""
SIZE_NAMES = "num_nodes", "num_groups", "num_states"


@final
@pytree
class Tree(Density):
    """See `fit_tree`. Each column is a node, whose state stands for one of its values, or for several.

    A state depends on the parent's state. The values within a state have their shares of it.
    If there is a hub, all states also depend on the group that the hub's state is in.
    """

    file_name = "tree"
    attributes = "parents", "hub", "edges"
    holds_noise = False

    values: Binned
    """Each column by itself. A category is a bin that holds only its code."""
    link_roots: Float[Array, "classes nodes groups states states"]
    """The square roots of each state's probability, given the hub's group and the parent's state."""
    group_roots: Float[Array, "classes groups"]
    structure: Arrays
    """The `parents` and `order` of the `Links`, each value's `states`, the `hub`, and its states' `groups`.

    They are all floats. A tree with one group has no hub.
    """
    coded: tuple[int, ...] = static()
    """The categorical columns."""
    nodes: tuple[int, ...] = static()
    """Each column's node. The other nodes have been integrated out."""

    @property
    def num_classes(self) -> int:
        return self.values.num_classes

    @property
    def num_features(self) -> int:
        return len(self.nodes)

    @property
    def num_states(self) -> int:
        return self.link_roots.shape[-1]

    @property
    def num_categories(self) -> tuple[int | None, ...]:
        return tuple(size if j in self.coded else None for j, size in enumerate(self.values.bin_counts))

    @property
    def measured_columns(self) -> tuple[int, ...]:
        return tuple(j for j in range(self.num_features) if j not in self.coded)

    @property
    def parents(self) -> Int[AnyArray, " features"]:
        """The column that each one depends on, or -1."""
        return self._columns_of(self._indices("parents")[..., np.array(self.nodes)])

    @property
    def hub(self) -> Int[AnyArray, "..."]:
        """The column that all others depend on besides, or -1."""
        return self._columns_of(self._indices("hub")[..., 0])

    def _columns_of(self, nodes: Int[AnyArray, "..."]) -> Int[AnyArray, "..."]:
        columns = np.full(self.link_roots.shape[-4] + 1, -1, np.int32)
        columns[list(self.nodes)] = range(self.num_features)
        return namespace(nodes).asarray(columns)[nodes]

    @property
    def edges(self) -> tuple[Float[AnyArray, "... _"] | None, ...]:
        return tuple(None if j in self.coded else edges for j, edges in enumerate(self.values.edges))

    def _indices(self, name: str) -> Int[AnyArray, " _"]:
        return self.structure[name].astype(np.int32)

    @property
    def _has_all_nodes(self) -> bool:
        return len(self.nodes) == self.link_roots.shape[1]

    def _tables(self) -> Float[AnyArray, "classes nodes groups states states"]:
        """The first root's tables include the groups' probabilities."""
        _, nodes, groups, _, _ = self.link_roots.shape
        weights = self.link_roots**2
        if groups == 1:
            return weights / weights.sum(axis=-1, keepdims=True)
        xp = namespace(self)
        places = np.arange(nodes, dtype=np.int32)[:, None, None]
        is_in_group = np.arange(groups, dtype=np.int32)[None, :, None] == self._indices("groups")[None, None]
        weights = xp.where(((places != self._indices("hub")[0]) | is_in_group)[None, :, :, None], weights, 0)
        shares = self.group_roots**2 / (self.group_roots**2).sum(axis=1, keepdims=True)
        scales = xp.where((places == self._indices("order")[0])[None], shares[:, None, :, None], 1)
        return safe_divide(weights, weights.sum(axis=-1, keepdims=True)) * scales[..., None]

    def links(self) -> Links:
        tables = nan_unless(self.is_valid(), safe_log(jnp.asarray(self._tables())))
        return Links(
            tables.swapaxes(0, 1), *(jnp.asarray(self._indices(name)) for name in ("parents", "order"))
        )

    def slots(self) -> Int[Array, " values"]:
        """Each value's place among all the states of all nodes."""
        nodes = np.repeat(np.array(self.nodes, np.int32), self.values.bin_counts)
        return jnp.asarray(self._indices("states")) + nodes * self.num_states

    def _by_slot(self, weights: Float[Array, "values ..."]) -> Float[Array, "slots ..."]:
        return jax.ops.segment_sum(weights, self.slots(), self.link_roots.shape[1] * self.num_states)

    def shares(self) -> Float[Array, "classes values"]:
        """Each value's probability, given its state."""
        weights = jnp.asarray(self.values.roots).T ** 2
        return safe_divide(weights, self._by_slot(weights)[self.slots()]).T

    def evidence(self, weights: Float[Array, "classes rows values"]) -> Evidence:
        """Sums the weights of each state's values. A node that has no column says nothing."""
        sums = self._by_slot(jnp.moveaxis(weights, -1, 0))
        logs = safe_log(
            jnp.moveaxis(sums.reshape(self.link_roots.shape[1], self.num_states, *sums.shape[1:]), 1, -1)
        )
        return jnp.where(np.isin(np.arange(len(logs)), self.nodes)[:, None, None, None], logs, 0)

    def read(self, rows: Rows, noise: Any) -> tuple[kernels.CleanRows, Int[Array, "rows features"]]:
        """The rows with an error bar for each column if there is noise, and their values' codes."""
        x = rows.x.astype(self.dtype)
        is_coded = np.isin(np.arange(self.num_features), self.coded)[None]
        x = jnp.where(is_coded & (x == kernels.MISSING_CODE), jnp.nan, x)
        errors = None
        if noise is not None:
            shape = len(x), len(self.measured_columns)
            given = jnp.broadcast_to(noise.errors().astype(x.dtype), shape)
            errors = jnp.zeros_like(x).at[:, np.array(self.measured_columns)].set(given)
        clean = Rows(x, errors, rows.missing).cleaned(self.dtype)
        codes, is_code = kernels.as_codes(clean.x, self.values.bin_counts)
        if self.measured_columns:
            codes = self.values.bins.codes(clean.x)
        return dataclasses.replace(clean, good=clean.good & (is_code | ~is_coded)), jnp.asarray(codes)

    def value_weights(
        self, clean: kernels.CleanRows
    ) -> tuple[Float[Array, "classes rows values"], Float[Array, "rows features"]]:
        """Each value's share of its state, times the likelihood of what was seen; and their log-scales."""
        logs, scales = self.values.bins.log_likelihoods(clean)
        return self.shares()[:, None] * jnp.exp(logs)[None], scales

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        clean, codes = self.read(Rows(x, missing=missing), noise)
        if missing or noise is not None or not self._has_all_nodes:
            weights, scales = self.value_weights(clean)
            relative = self.links().log_total(self.evidence(weights)).T + clean.nan_if_bad()[:, None]
            scores = Scores(relative, relative + scales.sum(axis=1, keepdims=True))
        elif head.log_outlier_level is None:
            return self._look_up(clean, codes, head)
        else:
            scores = Scores(self._look_up(clean, codes, head.for_scores("relative"))["relative"])
        if (log_level := head.log_outlier_level) is not None:
            level = log_level + math.log1p(-RANGE_SHARE)
            is_rare = is_surprising(scores.relative, self._cumulants()[None], TREE_EXPONENTS, level)
            scores = dataclasses.replace(
                scores, outlying=is_rare | self.values.bins.has_far(clean, log_level)
            )
        return kernels.reduce(scores, head)

    def _look_up(self, clean: kernels.CleanRows, codes: Int[Array, "rows features"], head: Head) -> Summary:
        """A whole row adds an entry for each link, and one for each value that shares its state."""
        sizes, size = self.values.bin_counts, self.num_states
        links = self.links()
        grouped = [j for j, count in enumerate(sizes) if count > size]
        states = (
            jnp.asarray(self._indices("states"))[codes + segments.starts(sizes)[None]] if grouped else codes
        )
        states = states if self.nodes == tuple(sorted(self.nodes)) else states[:, np.argsort(self.nodes)]
        pairs = jnp.pad(states, ((0, 0), (0, 1)))[:, links.parents] * size + states
        if self.group_roots.shape[1] > 1:
            pairs += jnp.asarray(self._indices("groups"))[states[:, self._indices("hub")]] * size**2
        shares = segments.split(safe_log(self.shares()), sizes) if grouped else []
        entries = [
            links.log_tables.swapaxes(0, 1).reshape(self.num_classes, -1),
            *(shares[j] for j in grouped),
        ]
        table = kernels.Table(
            jnp.concatenate(entries, axis=1),
            (self.link_roots[0, 0].size,) * len(sizes) + tuple(sizes[j] for j in grouped),
        )
        cells = jnp.concatenate([pairs, codes[:, np.array(grouped, np.int32)]], axis=1).astype(self.dtype)
        return kernels.lookup(Rows(cells + clean.nan_if_bad()[:, None]), table, head)

    def _cumulants(self) -> Float[Array, "classes exponents"]:
        """`ln Σ p^(1-t)` over whole rows. That of the rows with any gaps is no larger."""
        links, shares = lax.stop_gradient((self.links(), safe_log(self.shares())))

        def at(power: Scalar) -> Float[Array, " classes"]:
            tables, weights = (
                jnp.where(logs == -jnp.inf, logs, power * logs) for logs in (links.log_tables, shares)
            )
            return links.with_tables(tables).log_total(self.evidence(jnp.exp(weights)[:, None]))[:, 0]

        return lax.map(at, (1 - TREE_EXPONENTS).astype(self.dtype)).T

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        self.values.check_scoring(missing=missing, noisy=noisy, outliers=outliers)

    def has_closed_form(self, noise: Noise) -> bool:
        if not self.measured_columns:
            raise ValueError("A tree takes noise in its binned columns, and this one has none.")
        return self.values.has_closed_form(noise)

    def draw_codes(
        self,
        links: Links,
        weights: Float[Array, " classes #rows values"],
        classes: Int[Array, " rows"],
        levels: Float[Array, "rows nodes"],
        value_levels: Float[Array, "rows features"],
    ) -> Int[Array, "rows features"]:
        """Turns uniform levels into states, and then into values that have these `weights` within them."""
        states = links.draw(self.evidence(weights), classes, levels)[:, np.array(self.nodes)]
        sizes = self.values.bin_counts
        if max(sizes) <= self.num_states:
            return states
        rows = jnp.arange(len(classes), dtype=jnp.int32)
        is_in_state = segments.repeat(states, sizes) == jnp.asarray(self._indices("states"))[None]
        chances = jnp.where(is_in_state, weights[classes, rows % max(weights.shape[1], 1)], 0)
        chances = safe_divide(chances, segments.repeat(segments.total(chances, sizes), sizes))
        return segments.quantiles(chances, sizes, rows, value_levels)

    def _draw_with(
        self, key: PRNGKeyArray, classes: Int[Array, " rows"], weights: Float[Array, " classes #rows values"]
    ) -> tuple[Int[Array, "rows features"], Float[Array, "rows features"]]:
        """Codes, and uniform levels for their places within the bins."""
        levels = jax.random.uniform(key, (3, len(classes), self.link_roots.shape[1]), self.dtype)
        value_levels, bin_levels = levels[1:, :, : self.num_features]
        links, weights = lax.stop_gradient((self.links(), weights))
        return self.draw_codes(links, weights, classes, levels[0], value_levels), bin_levels

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        return self.values.bins.values(*self._draw_with(key, classes, self.shares()[:, None]))

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        clean, _ = self.read(Rows(x, missing=True), noise)
        codes, levels = self._draw_with(key, classes, self.value_weights(clean)[0])
        return TrueRows(self.values.bins.values_given(codes, levels, clean))

    def marginal(self, keep: tuple[int, ...]) -> "Tree":
        places = segments.split(np.arange(sum(self.values.bin_counts)), self.values.bin_counts)
        structure = unpacked(self.structure)
        states = structure["states"][np.concatenate([places[j] for j in keep])]
        coded = tuple(place for place, j in enumerate(keep) if j in self.coded)
        nodes = tuple(self.nodes[j] for j in keep)
        values = self.values.marginal(keep)
        return dataclasses.replace(
            self, values=values, structure=fixed(structure | {"states": states}), coded=coded, nodes=nodes
        )

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "Tree":
        values = self.values.map_classes(function, *(other.values for other in others))
        links, groups = jax.tree.map(
            function, *((one.link_roots, one.group_roots) for one in (self, *others))
        )
        return dataclasses.replace(self, values=values, link_roots=links, group_roots=groups)

    def far_corner(self, deviations: float) -> Float[np.ndarray, " features"]:
        return self.values.far_corner(deviations)

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Tree":
        return dataclasses.replace(self, values=self.values.moved(shift))

    def recentered(self) -> "Tree":
        return dataclasses.replace(self, values=self.values.recentered())

    def on_lifted_rows(self) -> "tuple[tuple[int, ...], Tree] | None":
        found = self.values.on_lifted_rows()
        return found and (found[0], dataclasses.replace(self, values=found[1]))

    def conditionals(self, noise: Noise | None) -> Conditionals:
        return TreeConditionals(self, noise is None)

    def chernoff_classes(self) -> ClassesMaker | None:
        """A power of a sum over hidden nodes is no product along the tree, so it has no closed form."""

        def make(index: Any, log_priors: Array, valid: Array) -> Classes:
            chosen = self.map_classes(lambda array: nan_unless(valid, jnp.asarray(array)[index]))
            return TreeClasses(chosen.recentered(), log_priors)

        return make if self._has_all_nodes else None

    def is_valid(self) -> Bool[Array, ""]:
        return self.values.is_valid() & is_finite((self._tables(), self.structure))

    def normalizers(self) -> Any:
        return self.values.normalizers(), self._tables()

    def record(self) -> Record:
        options, arrays = self.values.record()
        shape = dict(zip(SIZE_NAMES, self.link_roots.shape[1:4], strict=True))
        return Record(
            options | shape | {"coded": self.coded, "nodes": self.nodes},
            arrays
            | {"link_roots": self.link_roots, "group_roots": self.group_roots}
            | unpacked(self.structure),
        )

    @classmethod
    def from_record(cls, stored: Stored) -> "Tree":
        values = Binned.from_record(stored)
        count, groups, size = (as_count(stored.options[name], name) for name in SIZE_NAMES)
        roots = stored.array("link_roots", (stored.num_classes, count, groups, size, size))
        lengths = {
            "parents": count,
            "order": count,
            "states": sum(values.bin_counts),
            "hub": 1,
            "groups": size,
        }
        structure = {name: np.asarray(stored.array(name, (length,))) for name, length in lengths.items()}
        coded, nodes = (
            tuple(as_count(j, name, minimum=0) for j in stored.options[name]) for name in ("coded", "nodes")
        )
        if not (
            _is_forest(structure["parents"], structure["order"])
            and np.isin(structure["states"], range(size)).all()
            and np.isin(structure["groups"], range(groups)).all()
            and structure["hub"][0] in (range(count) if groups > 1 else [count])
            and len(set(nodes) & set(range(count))) == len(nodes) == stored.num_features
            and set(coded) <= set(range(len(nodes)))
        ):
            raise ValueError("its tree does not fit its columns")
        group_roots = stored.array("group_roots", (stored.num_classes, groups))
        return cls(values, roots, group_roots, fixed(structure), coded, nodes)


def _is_forest(parents: Float[np.ndarray, " nodes"], order: Float[np.ndarray, " nodes"]) -> bool:
    count = len(order)
    if not (np.array_equal(np.sort(order), range(count)) and np.isin(parents, range(count + 1)).all()):
        return False
    turns = np.append(np.argsort(order), -1)
    return bool((turns[parents.astype(int)] < turns[:-1]).all())
