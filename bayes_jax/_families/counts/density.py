"""What multinomial and Poisson classes share: rows of counts, whose scores are linear in them."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, float_dtype, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.poisson import log_ratio
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import Names, as_labels, as_names
from bayes_jax._kernels import Entries, Head, Rows, Scores, Summary, Weights
from bayes_jax._models.abilities import Scorer
from bayes_jax._models.density import Density, is_finite
from bayes_jax._models.sparse import SparseScorer
from bayes_jax._noise.base import Noise

NEED_DENSITY = frozenset({"log_likelihood", "log_discriminant", "log_evidence"})
"""The other outputs do without the terms that all classes share."""


class Counts(Density):
    roots: Float[Array, "classes features"]
    """Square roots of the rates or probabilities. See `probability_roots`."""

    @abc.abstractmethod
    def table(self) -> Float[AnyArray, "... classes features"]:
        """The rates or probabilities."""

    @abc.abstractmethod
    def weights(self) -> Weights:
        """The weights that give whole rows' relative scores. The bias is NaN if the model is invalid."""

    @abc.abstractmethod
    def dense_scorer(self, head: Head, with_density: bool) -> Callable[[Rows], Scores]:
        """Scores a batch of rows, for which `weights` are not enough."""

    @abc.abstractmethod
    def general_sparse_scorer(
        self, missing: bool, with_density: bool, log_outlier_level: Any
    ) -> SparseScorer:
        """Likewise for sparse rows."""

    def is_fused(self, outliers: bool, noise: Noise | None) -> bool:
        return True  # `_score` forms its own batches where it needs any.

    def scorer(self, *, whole: bool) -> Scorer:
        return Scorer(_score, _Operands(self, self.weights()))

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        return self.scorer(whole=not missing).score(x, head, missing, None)

    def operand_in_table(
        self, columns: tuple[int, ...], missing: bool, outputs: Sequence[str]
    ) -> kernels.Part | None:
        is_linear = not missing and kernels.NEED_LOG_LIKELIHOOD.isdisjoint(outputs)
        return kernels.Part(columns, self.weights()) if is_linear else None

    def sparse_scorer(
        self, *, missing: bool, outputs: frozenset[str], log_outlier_level: Float[AnyArray, ""] | None
    ) -> SparseScorer:
        with_density = not NEED_DENSITY.isdisjoint(outputs)
        if missing or with_density or log_outlier_level is not None:
            return self.general_sparse_scorer(missing, with_density, log_outlier_level)
        linear = self.weights()
        return SparseScorer(_score_sparse, (linear.weights.T, linear.bias), is_linear=True)

    def has_closed_form(self, noise: Noise) -> bool:
        if noise.additive() is not None or noise.flip_probability() is not None:
            raise ValueError(
                "Counts cannot take added or flipping noise. Pass custom_noise, with guesses that are counts."
            )
        return False

    def normalizers(self) -> Any:
        return self.table()

    def is_valid(self) -> Bool[Array, ""]:
        return is_finite(self.table())


@pytree
class _Operands:
    density: Counts
    weights: Weights


def _score(rows: Rows, operands: _Operands, head: Head) -> Summary:
    with_density = not NEED_DENSITY.isdisjoint(head.outputs)
    if not (rows.missing or with_density or head.log_outlier_level is not None):
        return kernels.linear(rows, operands.weights, head)
    per_row = {name: getattr(head, name) for name, is_per_row in head.by_row().items() if is_per_row}
    missing = rows.missing

    def prepare(shared: tuple[Counts, Head]) -> Callable[[Any, Array], Summary]:
        density, head = shared
        scores_of = density.dense_scorer(head, with_density)
        return lambda batch, _: kernels.reduce(
            scores_of(Rows(batch[0], missing=missing)), dataclasses.replace(head, **batch[1])
        )

    shared_head = dataclasses.replace(
        head, **{name: field[:0].sum(axis=0) for name, field in per_row.items()}
    )
    return kernels.map_rows(prepare, head.memory_budget, (operands.density, shared_head), (rows.x, per_row))


def _score_sparse(entries: Entries, operands: tuple[Array, Array]) -> Scores:
    table, bias = operands
    return Scores(kernels.sparse_sums(entries, table) + bias[None])


def log_ratios(roots: Float[Array, "classes features"]) -> tuple[Array, Float[Array, " features"]]:
    """`ln roots²` less each column's largest, and that. Long sums of the ratios keep more digits."""
    top = lax.stop_gradient(abs(roots)).max(axis=0)
    top = jnp.where(top == 0, 1, top)
    is_zero = roots == 0
    ratios = log_ratio(jnp.where(is_zero, top[None], abs(roots)), top[None], abs(roots) - top[None])
    return jnp.where(is_zero, -jnp.inf, 2 * ratios), 2 * jnp.log(top)


def linear_scores(
    x: Float[Array, "rows features"], weights: Weights, head: Head
) -> Float[Array, "rows classes"]:
    return kernels.linear(Rows(x), weights, head.for_scores("relative"))["relative"]


def cleaned_counts(rows: Rows, dtype: np.dtype) -> tuple[Array, Array, Float[Array, "rows 1"]]:
    """The counts with 0 for gaps and bad values; 1 where they are visible; and NaN or 0 for each row."""
    clean = rows.cleaned(dtype)
    nan_if_bad = nan_unless((clean.x >= 0).all(axis=1), clean.nan_if_bad())
    return jnp.where(clean.x < 0, 0, clean.x), clean.visible.astype(dtype), nan_if_bad[:, None]


def from_best_class(
    relative: Float[Array, "rows classes"], density_in: Callable[[Int[Array, " rows"]], Float[Array, " rows"]]
) -> Float[Array, "rows classes"]:
    """Log-likelihoods from the relative scores, and each row's exact value in its most likely class.

    Adding `-Σ ln x!` to the linear terms would cancel most of their digits at large counts.
    """
    best = relative.argmax(axis=1)
    top = jnp.take_along_axis(relative, best[:, None], axis=1)
    return relative - jnp.where(top == -jnp.inf, 0, top) + density_in(best)[:, None]


def read_table(
    given: ArrayInput, name: str, labels: Iterable[Any] | None
) -> tuple[Float[AnyArray, "classes features"], Names, np.dtype]:
    """A constructor's checked rates or probabilities, its labels, and the model's dtype."""
    labels = None if labels is None else as_names(labels, None, "labels")
    array = by_name(given, name, labels, None)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} must have shape (classes, features); got {array.shape}.")
    table = widen(array)
    names = as_labels(labels, len(array))
    dtype = float_dtype(array)
    valid = require(
        (table >= 0) & (table <= float(np.finfo(dtype).max)),
        lambda c, j: (
            f"{name} has {host_value(table)[c, j]} for feature {j} in class {names[c]!r}; "
            "it must be finite and 0 or more."
        ),
    )
    return nan_unless(valid, table), names, dtype
