"""Confusion matrices, `[outcome, true_class]`: whole, or as a list of entries if the classes are many."""

import abc
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, nan_unless, safe_divide
from bayes_jax._core.pytree import pytree, static

DECLINED = ("reject", "outlier", "invalid")
"""The last rows of a confusion matrix."""
PARTIAL_SUMS = 1024
"""Traced weights are added in this many separate sums, because one float32 sum stalls after 2²⁴ terms."""


class Confusion(abc.ABC):
    """Stands in for the matrices of many classes until one is asked for."""

    @abc.abstractmethod
    def matrix(self, name: str) -> Any:
        """The `counts`, which may be None, the `confusion` or the `rates`."""


@final
@pytree
class Entries(Confusion):
    """An entry for each row. A matrix is built only when it is asked for."""

    outcomes: Int[AnyArray, " rows"]
    classes: Int[AnyArray, " rows"]
    weights: Shaped[AnyArray, " rows"] | None
    class_shares: Float[AnyArray, " classes"]
    """The shares are NaN if the rows are not valid."""
    num_outcomes: int = static()
    has_counts: bool = static(default=True)
    """If not, they are a sample with equally many rows of each class."""

    def matrix(self, name: str) -> Any:
        if name == "counts" and not self.has_counts:
            return None
        self._check_not_combined()
        if self.class_shares.ndim > 1:
            return jax.vmap(lambda record: record.matrix(name))(self)
        shares = self.class_shares[None]
        counts = count_cells(self.outcomes, self.classes, self.weights, (self.num_outcomes, shares.size))
        if name == "counts":
            return counts
        totals = counts.sum(axis=0, keepdims=True).astype(shares.dtype)
        per_row = safe_divide(shares if name == "confusion" else 1 + 0 * shares, totals)
        return counts.astype(shares.dtype) * nan_unless(shares == shares, per_row)

    def cells(
        self,
    ) -> tuple[Int[np.ndarray, " cells"], Int[np.ndarray, " cells"], Shaped[np.ndarray, " cells"]]:
        self._check_not_combined()
        on_host = jax.tree.map(np.asarray, self)
        count = len(self.class_shares)
        cells, values = merged(on_host.outcomes.astype(np.int64) * count + on_host.classes, on_host.weights)
        outcomes, classes = np.divmod(cells[values != 0], count)
        scale = 1 if self.has_counts else on_host.class_shares[classes] * count / len(on_host.classes)
        return outcomes, classes, values[values != 0] * scale

    def _check_not_combined(self) -> None:
        """A sum or mean of records' leaves would mix the rows' classes, and give a plausible wrong matrix."""
        shares = self.class_shares
        is_scaled = is_concrete(shares) and (abs(np.asarray(shares).sum(axis=-1) - 1) > 0.1).any()
        if is_scaled or self.classes.dtype.kind == "f":
            raise ValueError(
                "With this many classes, a record's leaves hold rows and not matrices, so arithmetic on them "
                "loses the matrices. Combine the matrices themselves, as in first.counts + second.counts."
            )


@final
@pytree
class SampleErrors(Confusion):
    """The binomial standard errors of a sample's matrices. One more row allows for what it has not seen."""

    sample: Entries

    def matrix(self, name: str) -> Any:
        if name == "counts":
            return None
        shares = self.sample.class_shares
        rates = self.sample.matrix("rates")
        rows = self.sample.classes.shape[-1] // shares.shape[-1]
        errors = jnp.sqrt(jnp.maximum(rates * (1 - rates), 0) / (rows - 1) + rows**-2)
        return errors if name == "rates" else errors * shares[..., None, :]


def merged(cells: Int[np.ndarray, " rows"], weights: Shaped[np.ndarray, " rows"] | None) -> Any:
    """The distinct cells in order, and the total weight or the number of rows in each."""
    if len(cells) and cells.max() < len(cells):
        distinct = np.flatnonzero(np.bincount(cells))
        return distinct, tally(cells, weights, 0)[distinct]
    distinct, places = np.unique(cells, return_inverse=True)
    return distinct, tally(places, weights, len(distinct))


def count_cells(
    outcomes: Int[AnyArray, " rows"],
    classes: Int[AnyArray, " rows"],
    weights: Shaped[AnyArray, " rows"] | None,
    shape: tuple[int, int],
) -> Shaped[AnyArray, "outcomes classes"]:
    if is_concrete(outcomes, classes, weights):
        outcomes = np.asarray(outcomes, np.intp)
        classes = np.asarray(classes)
    return tally(outcomes * shape[1] + classes, weights, shape[0] * shape[1]).reshape(shape)


def tally(
    cells: Int[AnyArray, " rows"], weights: Shaped[AnyArray, " rows"] | None, size: int
) -> Shaped[AnyArray, " cells"]:
    """Sums the weights, or counts the rows, in each cell. Whole weights give whole sums."""
    if is_concrete(cells, weights):
        sums = np.bincount(cells, weights, size)
        return sums if weights is None or weights.dtype.kind == "f" else sums.astype(int)
    if weights is None:
        return jnp.zeros(size, int).at[cells].add(1)
    num_sums = max(1, min(PARTIAL_SUMS, len(cells) // size))
    parts = jnp.zeros((num_sums, size), jax.dtypes.canonicalize_dtype(weights.dtype))
    return parts.at[jnp.arange(len(cells)) % num_sums, cells].add(weights).sum(axis=0)


def counts_as_floats(counts: Shaped[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    """Converts whole counts to the default float of their library. Weighted counts keep their dtype."""
    return counts if counts.dtype.kind == "f" else counts.astype(float)


def confusion_rows(actions: Any, num_actions: int) -> Any:
    """Maps actions to rows of the confusion matrix, where the negative codes come last."""
    return namespace(actions).where(actions < 0, num_actions - 1 - actions, actions)
