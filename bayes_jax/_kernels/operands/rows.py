"""What each operation reads row by row, and how bad values in it are set aside."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32, Shaped, UInt32

from bayes_jax._core.arrays import AnyArray
from bayes_jax._core.linalg import is_covariance, outer, symmetric_part
from bayes_jax._core.pytree import pytree, static


@pytree
class Rows:
    """Rows of any real dtype, as they were observed."""

    x: Shaped[Array, "*rows features"]
    errors: Float[Array, "..."] | None = None
    """Each row's Gaussian noise: standard deviations (1 or d of them), or a covariance matrix."""
    missing: bool = static(default=False)
    """Whether NaN is a gap. If not, it makes a bad row."""
    sources: Float[Array, "*rows _"] | None = None
    """Instead of `errors`, those along the directions of the forms' `mixing`. `sources.py` makes them."""

    @property
    def has_correlated_errors(self) -> bool:
        return self.errors is not None and self.errors.ndim > self.x.ndim

    def cleaned(self, dtype: np.dtype, missing_code: int | None = None) -> "CleanRows":
        """Replaces gaps and bad values by 0, so that no NaN can reach a gradient."""
        x = self.x.astype(dtype)
        visible = is_visible(x, missing_code) if self.missing else jnp.ones(x.shape, bool)
        usable = visible & is_usable(x)
        good = usable == visible
        errors = None
        if self.errors is not None:
            clean = clean_covariances if self.has_correlated_errors else clean_deviations
            errors, errors_are_good = clean(self.errors.astype(dtype), visible)
            good &= errors_are_good
        return CleanRows(jnp.where(usable, x, 0), visible, good, errors)


@dataclasses.dataclass(frozen=True)
class CleanRows:
    x: Float[Array, "*rows features"]
    visible: Bool[Array, "*rows features"]
    good: Bool[Array, "*rows features"]
    """False for a value that spoils its row."""
    errors: Float[Array, "..."] | None
    """Standard deviations or covariance matrices, which are 0 where a feature is hidden."""

    @property
    def noise(self) -> Float[Array, "..."] | None:
        """Variances or covariance matrices."""
        return self.errors if self.errors is None or self.errors.ndim > self.x.ndim else self.errors**2

    def nan_if_bad(self) -> Float[Array, " *rows"]:
        """0 for a good row and NaN for a bad one, to be added to its scores."""
        return jnp.where(self.good.all(axis=-1), jnp.zeros((), self.x.dtype), jnp.nan)


def is_usable(x: Float[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Values near the largest float, which often stand for "no data", would overflow in a gradient."""
    return abs(x) < float(jnp.finfo(x.dtype).max) * float(jnp.finfo(x.dtype).eps)


def is_visible(x: Shaped[AnyArray, "*shape"], missing_code: int | None) -> Any:
    """Whether each value was observed: it is neither NaN nor the family's own code for a gap."""
    return x == x if missing_code is None else (x == x) & (x != missing_code)


def clean_deviations(
    deviations: Float[Array, "... #features"], visible: Bool[Array, "*rows features"]
) -> tuple[Float[Array, "*rows features"], Bool[Array, "*rows features"]]:
    """Zeroes the deviations that are hidden or bad, and tells which are good or hidden."""
    deviations = jnp.broadcast_to(deviations, visible.shape)
    kept = visible & (deviations >= 0) & (deviations < jnp.inf)
    return jnp.where(kept, deviations, 0), kept == visible


def clean_covariances(
    matrices: Float[Array, "... features features"], visible: Bool[Array, "*rows features"]
) -> tuple[Float[Array, "*rows features features"], Bool[Array, "*rows 1"]]:
    """Zeroes hidden entries and bad matrices, and tells which matrices are good."""
    matrices = jnp.where(outer(visible), matrices, 0)
    good = is_covariance(lax.stop_gradient(matrices), matrices.dtype)[..., None]
    return jnp.where(good[..., None], symmetric_part(matrices), 0), good


@pytree
class NoisyRows:
    """Clean rows. The noise in each feature is its scale times a draw from the standard `family`."""

    x: Float[Array, "*rows features"]
    scales: Float[Array, "*rows features"]
    df: Float[Array, "*rows features"] | None
    keys: UInt32[Array, "*rows words"]
    """The data of each row's random key."""
    family: str = static()
    key_implementation: Any = static()
    num_samples: int = static()
    visible: Bool[Array, "*rows features"] | None = None
    """If this is given, the other features are integrated out. Their values must be finite."""


@pytree
class Entries:
    """Sparse rows. The rows' entries follow one another, and may have any padding before and after them."""

    values: Shaped[AnyArray, " entries"]
    columns: Int32[AnyArray, " entries"]
    spans: Int32[AnyArray, "rows 2"]
    """Where each row's entries start and end."""

    @property
    def num_rows(self) -> int:
        return self.spans.shape[0]

    def with_values(self, values: Shaped[AnyArray, " entries"]) -> "Entries":
        return dataclasses.replace(self, values=values)

    def rows(self) -> Int32[Array, " entries"]:
        """Each entry's row, which is `num_rows` for padding."""
        places = jnp.arange(len(self.values), dtype=jnp.int32)
        rows = jnp.zeros_like(places).at[self.spans[:, 1]].add(1, mode="drop").cumsum(dtype=jnp.int32)
        return jnp.where(places < self.spans[:1, 0].sum(dtype=jnp.int32), self.num_rows, rows)


@pytree
class Scores:
    """Class scores from anywhere. A row that cannot be scored has no finite score."""

    relative: Shaped[Array, "..."]
    """The log-likelihood, up to a term that the row's classes share. Posteriors come from this."""
    log_likelihood: Float[Array, "..."] | None = None
    """None if it equals `relative`."""
    squared_distance: Float[Array, "..."] | None = None
    outlying: Bool[Array, "..."] | None = None
    """Whether the row lies in the class's outer tail."""
    may_overflow: bool = static(default=False)
    """Whether -inf in every class means that a distance overflowed, not that the row is impossible."""

    def plus(self, term: Float[Array, "..."]) -> "Scores":
        """Adds `term` to the log-likelihoods."""
        log_likelihood = None if self.log_likelihood is None else self.log_likelihood + term
        return dataclasses.replace(self, relative=self.relative + term, log_likelihood=log_likelihood)


@pytree
class Members:
    """Labeled rows, for `moments`. Weights count as repeated rows, and a row of weight 0 is not read."""

    x: Any
    classes: Any
    weights: Any = None


@pytree
class LabeledRows:
    """For `component_moments`. A row of weight 0 is not read, and nor is one whose class is out of range."""

    rows: Rows
    classes: Int[Array, " rows"]
    weights: Float[Array, " rows"] | None

    @property
    def x(self) -> Shaped[Array, "*rows features"]:
        return self.rows.x


@pytree
class SplitRows:
    """The values of a row-major array, in parts. `host/rows.py` says why."""

    middle: Shaped[AnyArray, " many"]
    ends: Shaped[AnyArray, " few"]
    """The values before the middle, and then those after it."""
    start: Any
    """How many come before the middle."""
    shape: tuple[int, ...] = static()
