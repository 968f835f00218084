"""Classes of independent measurements, each of which counts only by the bin that it falls in."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.anchors import Arrays, fixed, unpacked
from bayes_jax._core.arrays import AnyArray, Scalar, namespace, nan_unless, narrow, safe_log, widen
from bayes_jax._core.chernoff import Pair
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.conditioning import Chosen
from bayes_jax._families.discrete.categorical import Categorical
from bayes_jax._kernels import Head, Rows, Summary
from bayes_jax._models.abilities import Record, Stored, TrueRows
from bayes_jax._models.chernoff import Classes, ClassesMaker, PairIndex
from bayes_jax._models.conditionals import Conditionals, Hidden, TableConditionals, independent_terms
from bayes_jax._models.density import Density, is_finite
from bayes_jax._models.tiny_values import lifted, lowered, positions
from bayes_jax._noise.base import Noise

RANGE_SHARE = 0.1
"""The test of the columns' ranges gets this share of the outlier level, and that of the bins the rest."""
LEAST_RANGE_LEVEL = 1e-6
"""Calibration can make a level so small that no float would lie far enough beyond a range."""


@pytree
class Bins:
    """Each column's rising bins, side by side. They are fixed: nothing has a derivative in them.

    A bin is kept as the range of the training values in it. A value goes to the nearest range, so an edge
    lies halfway between two training values, and rounding does not carry either across it.
    """

    origins: Float[Array, " features"]
    """The ranges are measured from these. They are 0, unless that would round distinct values together."""
    lows: Float[Array, " bins"]
    highs: Float[Array, " bins"]
    sizes: segments.Sizes = static()
    lifted_columns: tuple[int, ...] = static(default=())
    """The columns whose ranges are those of the `lifted` values, since some were too small for float32."""

    def arrays(self) -> dict[str, Any]:
        return {"origins": self.origins, "lows": self.lows, "highs": self.highs}

    def _is_lifted(self) -> Bool[np.ndarray, "1 features"]:
        return np.isin(np.arange(len(self.sizes)), self.lifted_columns)[None]

    def _positions(self, x: Float[Array, "rows features"]) -> Float[Array, "rows features"]:
        """The values as the ranges measure them."""
        x = lax.stop_gradient(x - self.origins[None])
        return jnp.where(self._is_lifted(), lifted(x), x) if self.lifted_columns else x

    def lower_edges(self) -> Float[AnyArray, "... bins"]:
        """The least value of each bin, from the origin. That of a column's first bin has no meaning."""
        xp = namespace(self)
        below = xp.roll(self.highs, 1, axis=-1)
        middle = below / 2 + self.lows / 2
        return xp.where(middle > below, middle, self.lows)

    def codes(self, x: Float[Array, "rows features"]) -> Int[Array, "rows features"]:
        return kernels.bin_codes(self._positions(x), jnp.asarray(self.lower_edges()), self.sizes)

    def host_codes(self, x: Shaped[np.ndarray, "rows features"]) -> Iterator[Int[np.ndarray, " rows"]]:
        """The `codes` of each column in turn. The bins must have NumPy leaves."""
        for j, edges in enumerate(segments.split(self.lower_edges(), self.sizes)):
            cells = positions(
                x[:, j].astype(np.float64), self.origins[j], j in self.lifted_columns, edges.dtype
            )
            yield np.searchsorted(edges[1:], cells, "right")

    def log_likelihoods(
        self, clean: kernels.CleanRows
    ) -> tuple[Float[Array, "rows bins"], Float[Array, "rows features"]]:
        """How likely each bin makes what was seen, less the largest in its column; and those largest.

        Under an error bar, a bin's true values are spread evenly over its range, as its draws are.
        """
        places = np.concatenate([np.arange(size, dtype=np.int32) for size in self.sizes])[None]
        is_possible = segments.repeat(jnp.where(clean.visible, self.codes(clean.x), -1), self.sizes)
        exact = jnp.where((is_possible == places) | (is_possible < 0), 0, -jnp.inf).astype(clean.x.dtype)
        if clean.errors is None:
            return exact, jnp.zeros_like(clean.x)
        has_error = clean.errors > 0
        std = segments.repeat(jnp.where(has_error, clean.errors, 1), self.sizes)
        half = jnp.asarray(self.highs / 2 - self.lows / 2)[None]
        offsets = abs(segments.repeat(self._positions(clean.x), self.sizes) - self.lows[None] - half)
        logs = _log_blurred_box(lax.stop_gradient(offsets / std), lax.stop_gradient(half / std))
        tops = jnp.full_like(clean.x, -jnp.inf).at[:, segments.owners(self.sizes)].max(logs)
        # An error bar that is too small for floats to tell leaves the nearest bin.
        has_error &= jnp.isfinite(tops)
        relative = jnp.where(
            segments.repeat(has_error, self.sizes), logs - segments.repeat(tops, self.sizes), exact
        )
        return relative, lax.stop_gradient(jnp.where(has_error, tops - safe_log(clean.errors), 0))

    def values_given(
        self,
        codes: Int[Array, "rows features"],
        levels: Float[Array, "rows features"],
        clean: kernels.CleanRows,
    ) -> Float[Array, "rows features"]:
        """True values in these bins. One that was seen is drawn from its error bar, within the range."""
        seen = clean.x
        if clean.errors is not None:
            std = jnp.where(clean.errors > 0, clean.errors, 1)
            low, high = self.values(codes, 0.0), self.values(codes, 1.0)
            first, last = (jax.scipy.special.ndtr((end - seen) / std) for end in (low, high))
            moved = seen + std * jax.scipy.special.ndtri(first + levels * (last - first))
            seen = jnp.where(
                clean.errors > 0, jnp.clip(jnp.where(last > first, moved, seen), low, high), seen
            )
        return jnp.where(clean.visible, seen, self.values(codes, levels))

    def has_far(self, clean: kernels.CleanRows, log_level: Float[Array, ""]) -> Bool[Array, "rows 1"]:
        """Whether a value is so far beyond its range that at most `RANGE_SHARE` of the level has one.

        A column's mean is in its range, and its deviation is half the width at most. Chebyshev's bound then
        limits the share in each column. A constant column has no width to measure by, and is ignored.
        """
        first = segments.starts(self.sizes)
        low = jnp.asarray(self.lows)[first]
        high = jnp.asarray(self.highs)[first + np.array(self.sizes) - 1]
        log_level = jnp.maximum(log_level, math.log(LEAST_RANGE_LEVEL)) + math.log(RANGE_SHARE)
        deviations = jnp.exp((math.log(len(self.sizes)) - log_level) / 2).astype(low.dtype)
        reach = jnp.where(high > low, (high - low) / 2 * deviations, jnp.inf)
        x = self._positions(clean.x)
        is_far = (x < (low - reach)[None]) | (x > (high + reach)[None])
        return (is_far & clean.visible).any(axis=1, keepdims=True)

    def values(
        self, codes: Shaped[Array, "rows features"], levels: Float[Array, "rows features"] | float
    ) -> Float[Array, "rows features"]:
        """The values that lie these shares of the way through the bins' ranges."""
        places = codes.astype(jnp.int32) + segments.starts(self.sizes)[None]
        low, high = jnp.asarray(self.lows)[places], jnp.asarray(self.highs)[places]
        x = jnp.clip(low + levels * (high - low), low, high)
        x = jnp.where(self._is_lifted(), lowered(x), x) if self.lifted_columns else x
        return lax.stop_gradient(self.origins[None] + x)

    def of_columns(self, keep: tuple[int, ...]) -> "Bins":
        places = segments.split(np.arange(sum(self.sizes)), self.sizes)
        kept = np.concatenate([places[j] for j in keep])
        sizes = tuple(self.sizes[j] for j in keep)
        lifted_columns = tuple(place for place, j in enumerate(keep) if j in self.lifted_columns)
        return Bins(self.origins[np.array(keep)], self.lows[kept], self.highs[kept], sizes, lifted_columns)

    @staticmethod
    def side_by_side(parts: Sequence["Bins"]) -> "Bins":
        """Joins bins that have NumPy leaves. Only the first may have lifted columns."""
        arrays: Any = {
            name: np.concatenate([part.arrays()[name] for part in parts]) for name in parts[0].arrays()
        }
        sizes = tuple(size for part in parts for size in part.sizes)
        return Bins(**arrays, sizes=sizes, lifted_columns=parts[0].lifted_columns)

    def are_in_order(self) -> Bool[AnyArray, ""]:
        is_first = np.diff(segments.owners(self.sizes), prepend=-1) > 0
        rises = is_first | (self.lows > namespace(self).roll(self.highs, 1))
        return (rises & (self.lows <= self.highs)).all()


def _log_blurred_box(offset: Float[Array, "*shape"], half: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The log-density of a standard normal plus a uniform within `half` of 0, at an `offset` of 0 or more."""
    near, far = (jax.scipy.special.log_ndtr(end - offset) for end in (half, -half))
    wide = near + jnp.log(-jnp.expm1(far - near)) - jnp.log(2 * half)
    narrow = jax.scipy.stats.norm.logpdf(offset) + half**2 * (offset**2 - 1) / 6
    return jnp.nan_to_num(jnp.where(half * (1 + offset) < 0.1, narrow, wide), nan=-jnp.inf, neginf=-jnp.inf)


@final
@pytree
class Binned(Density):
    """See `fit_independent`. A row's likelihood is the probability of its bins, and not a density."""

    file_name = "binned"
    attributes = "edges", "probabilities"
    holds_noise = False

    roots: Float[Array, "classes bins"]
    """Those of a categorical model of the bins."""
    ranges: Arrays
    """The arrays of the `bins`."""
    bin_counts: segments.Sizes = static()
    lifted_columns: tuple[int, ...] = static()

    @classmethod
    def of(cls, roots: Float[Array, "classes bins"], bins: Bins) -> "Binned":
        return cls(roots, fixed(bins.arrays()), bins.sizes, bins.lifted_columns)

    @property
    def bins(self) -> Bins:
        return Bins(**unpacked(self.ranges), sizes=self.bin_counts, lifted_columns=self.lifted_columns)

    @property
    def num_features(self) -> int:
        return len(self.bin_counts)

    @property
    def probabilities(self) -> tuple[Float[AnyArray, "... classes _"], ...]:
        return self.of_codes().probabilities

    @property
    def edges(self) -> tuple[Float[AnyArray, "... _"], ...]:
        """For each column, the values at which one bin ends and the next begins."""
        origins = segments.repeat(widen(self.bins.origins), self.bins.sizes)
        edges = segments.split(widen(self.bins.lower_edges()) + origins, self.bins.sizes)
        return tuple(
            (lowered(column) if j in self.bins.lifted_columns else column)[..., 1:]
            for j, column in enumerate(edges)
        )

    def map_classes(self, function: Callable[..., AnyArray], *others: Any) -> "Binned":
        roots = jax.tree.map(function, *(density.roots for density in (self, *others)))
        return dataclasses.replace(self, roots=roots)

    def of_codes(self) -> Categorical:
        return Categorical(self.roots, self.bin_counts)

    def read(self, rows: Rows, noise: Any) -> kernels.CleanRows:
        errors = None if noise is None else jnp.broadcast_to(noise.errors(), rows.x.shape)
        return Rows(rows.x, errors, rows.missing).cleaned(self.dtype)

    def log_terms(
        self, clean: kernels.CleanRows
    ) -> tuple[Float[Array, "rows classes features"], Float[Array, "rows features"]]:
        """Each column's log-likelihood under its error bar, less a term that the classes share; and that."""
        logs, scales = self.bins.log_likelihoods(clean)
        chances = segments.total(jnp.exp(logs)[:, None] * self.of_codes().table()[None], self.bin_counts)
        return safe_log(jnp.asarray(chances)), scales

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        clean = self.read(Rows(x, missing=missing), noise)
        if noise is not None:
            terms, scales = self.log_terms(clean)
            relative = terms.sum(axis=-1) + nan_unless(self._has_valid_bins(), clean.nan_if_bad())[:, None]
            return kernels.reduce(
                kernels.Scores(relative, relative + scales.sum(axis=1, keepdims=True)), head
            )
        codes = jnp.where(
            self._has_valid_bins(), kernels.coded_rows(clean, self.bins.codes(clean.x)), jnp.inf
        )
        if (log_level := head.log_outlier_level) is None:
            return self.of_codes().score(codes, head, missing, None)
        scores = self.of_codes().tested_scores(codes, head, missing, log_level + math.log1p(-RANGE_SHARE))
        is_far = self.bins.has_far(clean, log_level)
        return kernels.reduce(dataclasses.replace(scores, outlying=is_far | scores.outlying), head)  # type: ignore[operator]

    def operand_in_table(
        self, columns: tuple[int, ...], missing: bool, outputs: Sequence[str]
    ) -> kernels.Part | None:
        if self.lifted_columns:
            return None
        table = kernels.Table(
            nan_unless(self._has_valid_bins(), self.of_codes().log_table()), self.bin_counts
        )
        edges = kernels.BinEdges(self.bins.origins, jnp.asarray(self.bins.lower_edges()))
        return kernels.Part(columns, table, lax.stop_gradient(edges))

    def has_closed_form(self, noise: Noise) -> bool:
        if not (noise.is_gaussian and noise.additive().rank == 1):
            raise ValueError(
                "Binned columns take no noise but gaussian_noise(std), with an error bar for each. Fit the "
                "bins to rows that are as noisy as those to be scored."
            )
        return True

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        if noisy and outliers:
            raise ValueError("outlier_level on binned columns takes no noise. Leave one of them out.")

    def far_corner(self, deviations: float) -> Float[np.ndarray, " features"]:
        return np.asarray(self.bins.origins, np.float64)

    def moved(self, shift: Float[np.ndarray, " features"]) -> "Binned":
        origins = narrow(widen(self.bins.origins) + shift, self.bins.origins.dtype)
        return dataclasses.replace(self, ranges=unpacked(self.ranges) | {"origins": origins})

    def recentered(self) -> "Binned":
        ranges = self.bins.arrays()
        return dataclasses.replace(
            self, ranges=ranges | {"origins": 0 * ranges["origins"]}, lifted_columns=()
        )

    def on_lifted_rows(self) -> "tuple[tuple[int, ...], Binned] | None":
        if not self.lifted_columns:
            return None
        return self.lifted_columns, dataclasses.replace(self, lifted_columns=())

    def conditionals(self, noise: Noise | None) -> Conditionals:
        if noise is not None:
            return _NoisyConditionals(self)
        return TableConditionals(jnp.asarray(self.of_codes().table()), self.bins, self.bins.sizes, None)

    def chernoff_classes(self) -> ClassesMaker:
        make = self.of_codes().chernoff_classes()
        return lambda *arguments: _BinnedClasses(make(*arguments), self.recentered().bins)

    def _has_valid_bins(self) -> Bool[Array, ""]:
        return is_finite(self.bins) & self.bins.are_in_order()

    def is_valid(self) -> Bool[Array, ""]:
        return self.of_codes().is_valid() & self._has_valid_bins()

    def normalizers(self) -> Any:
        return self.of_codes().table(), nan_unless(self.bins.are_in_order(), np.zeros((), np.float32))

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        code_key, level_key = jax.random.split(key)
        codes = self.of_codes().draw(code_key, classes)
        return self.bins.values(codes, jax.random.uniform(level_key, codes.shape, codes.dtype))

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        clean = self.read(Rows(x, missing=True), noise)
        weights = jnp.asarray(self.of_codes().table())[classes] * jnp.exp(self.bins.log_likelihoods(clean)[0])
        code_levels, levels = jax.random.uniform(key, (2, *x.shape), x.dtype)
        rows = jnp.arange(len(x), dtype=jnp.int32)
        codes = segments.quantiles(lax.stop_gradient(weights), self.bin_counts, rows, code_levels)
        return TrueRows(self.bins.values_given(codes, levels, clean))

    def marginal(self, keep: tuple[int, ...]) -> "Binned":
        roots = nan_unless(self._has_valid_bins(), self.of_codes().marginal(keep).roots)
        return self.of(roots, self.bins.of_columns(keep))

    def record(self) -> Record:
        options = {"lifted_columns": self.lifted_columns} if self.lifted_columns else {}
        return Record({"num_bins": self.bin_counts} | options, {"roots": self.roots} | self.bins.arrays())

    @classmethod
    def from_record(cls, stored: Stored) -> "Binned":
        codes = Categorical.from_record(stored._replace(options={"sizes": stored.options["num_bins"]}))
        lows, highs = (stored.array(name, (sum(codes.sizes),)) for name in ("lows", "highs"))
        origins = stored.array("origins", (stored.num_features,))
        listed = list(stored.options.get("lifted_columns", ()))
        columns = tuple(j for j in np.flatnonzero(np.asarray(origins) == 0).tolist() if j in listed)
        if list(columns) != listed:
            raise ValueError(f"the lifted columns {listed} are not among those with an origin of 0")
        return cls.of(codes.roots, Bins(origins, lows, highs, codes.sizes, columns))


@final
@pytree
class _NoisyConditionals(Conditionals):
    predicts = False

    density: Binned

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        clean = self.density.read(rows, noise)
        terms = self.density.log_terms(clean)[0]
        terms = terms if chosen is None else jnp.take_along_axis(terms, chosen[..., None], axis=1)
        return independent_terms(terms, clean.visible)


@final
class _BinnedClasses(Classes):
    """The classes of the bins' codes, whose draws are turned back into measurements."""

    def __init__(self, of_codes: Classes, bins: Bins) -> None:
        self.of_codes = of_codes
        self.bins = bins
        self.log_priors = of_codes.log_priors

    @property
    def pair_values(self) -> int:
        return self.of_codes.pair_values

    def pair(self, index: PairIndex) -> Pair:
        return self.of_codes.pair(index)

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return self.bins.values(self.of_codes.tilt(index, beta, white), 0.5)
