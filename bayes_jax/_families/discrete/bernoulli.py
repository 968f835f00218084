"""Classes of independent binary features."""

from collections.abc import Iterable
from typing import Any, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, as_float, float_dtype, namespace, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.checks import Naming
from bayes_jax._families.discrete.density import EXPONENTS, Discrete, is_surprising
from bayes_jax._families.discrete.fitter import DiscreteFitter
from bayes_jax._families.discrete.more_classes import fit_in_same_tables
from bayes_jax._fitting.column_sums import BITS
from bayes_jax._fitting.family import Family
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name
from bayes_jax._inputs.names import as_labels, as_names
from bayes_jax._kernels import Entries, Scores
from bayes_jax._models.abilities import Polynomials, Quadric, Scorer
from bayes_jax._models.model import Model
from bayes_jax._models.priors import probability_roots
from bayes_jax._models.sparse import SparseScorer, VisibleSums, split_gaps, visible_sums
from bayes_jax._sources.source import Dataset, read_source
from bayes_jax._sources.training_set import check_sparse_rows_are_known


@final
@pytree
class Bernoulli(Discrete):
    """See `bernoulli`."""

    file_name = "bernoulli"
    fixed_size = 2

    roots: Float[Array, "classes values"]
    sizes: segments.Sizes = static()

    @property
    def probabilities(self) -> Float[AnyArray, "... classes features"]:
        return self.table()[..., 1::2]

    def scorer(self, *, whole: bool) -> Scorer:
        logs = self.log_table()
        return Scorer(kernels.linear, kernels.Weights(logs[:, 1::2], complement=logs[:, ::2]))

    def sparse_scorer(
        self, *, missing: bool, outputs: frozenset[str], log_outlier_level: Float[Array, ""] | None
    ) -> SparseScorer:
        logs = self.log_table().T
        is_certain = logs[::2] == -jnp.inf
        zeros = nan_unless(self.is_valid(), jnp.where(is_certain, 0, logs[::2]))
        cumulants = None
        if log_outlier_level is not None:
            cumulants = visible_sums(self.surprisal_cumulants().T.reshape(self.num_features, -1), missing)
        tables = _SparseTables(
            logs[1::2] - zeros,
            visible_sums(zeros, missing),
            as_float(is_certain, logs),
            as_float(is_certain, logs).sum(axis=0),
            cumulants,
            log_outlier_level,
            missing,
            "log_likelihood" in outputs,
        )
        return SparseScorer(_score_sparse, tables)

    def rounding_error(self) -> Float[Array, ""]:
        return kernels.weights_rounding_error(self.log_table()[:, ::2])

    def quadric(self) -> Quadric:
        def polynomials(needed: Int[AnyArray, " needed"] | None, naming: Naming) -> Polynomials:
            _, logs, _, table = self.one_hot_polynomials(needed, naming)
            return Polynomials(None, logs[:, 1::2] - logs[:, ::2], logs[:, ::2].sum(axis=1), table[:, 1::2])

        return Quadric((1,) * self.num_features, polynomials)


@pytree
class _SparseTables:
    """A row's score is that of a row of zeros, with a change for each 1."""

    changes: Float[Array, "features classes"]
    zeros: VisibleSums
    certain: Float[Array, "features classes"]
    """The table is 1 where a class rules 0 out, which is left out of the two tables above."""
    num_certain: Float[Array, " classes"]
    cumulants: VisibleSums | None
    log_level: Float[Array, ""] | None
    missing: bool = static()
    with_density: bool = static()


def _score_sparse(entries: Entries, tables: _SparseTables) -> Scores:
    entries, gaps = split_gaps(entries, tables.changes.dtype, tables.missing)
    x = entries.values
    ones = entries.with_values(nan_unless((x == 0) | (x == 1), x))
    scores = kernels.sparse_sums(ones, tables.changes) + tables.zeros.of(gaps)

    def rule_out(scores: Float[Array, "rows classes"]) -> Float[Array, "rows classes"]:
        not_zero = ones if gaps is None else ones.with_values(x + gaps.values)
        met = kernels.sparse_sums(*lax.stop_gradient((not_zero, tables.certain)))
        return scores - jnp.where(met < tables.num_certain[None], jnp.inf, 0)

    # A smoothed model is certain of nothing, and is spared the second pass.
    scores = lax.cond(tables.num_certain.any(), rule_out, lambda scores: scores, scores)
    outlying = None
    if tables.cumulants is not None:
        cumulants = tables.cumulants.of(gaps).reshape(-1, scores.shape[1], len(EXPONENTS))
        outlying = is_surprising(scores, cumulants, EXPONENTS, tables.log_level)
    return Scores(scores, scores if tables.with_density else None, outlying=outlying)


def bernoulli(
    probabilities: ArrayInput, priors: NamedInput | None = None, *, labels: Iterable[Any] | None = None
) -> Model:
    """A model of independent binary features. A row with any value but 0 or 1 is `INVALID`.

    Args:
        probabilities: `(C, d)`: the chance of a 1. Exactly 0 and exactly 1 are allowed.
        priors: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.probabilities`.

    >>> bj.decide(bj.bernoulli([[0.9, 0.0], [0.2, 0.5]]), [[1, 0], [1, 1], [1, 2]]).tolist()
    [0, 1, -3]
    """
    labels = None if labels is None else as_names(labels, None, "labels")
    given = by_name(probabilities, "probabilities", labels, None)
    if given.ndim != 2 or given.size == 0:
        raise ValueError(f"probabilities must have shape (classes, features); got {given.shape}.")
    ones = widen(given)
    names = as_labels(labels, len(given))
    valid = require(
        (ones >= 0) & (ones <= 1),
        lambda c, j: (
            f"The probability of feature {j} in class {names[c]!r} is {host_value(ones)[c, j]}; "
            "it must be from 0 to 1."
        ),
    )
    table = namespace(ones).stack([1 - ones, ones], axis=-1).reshape(len(ones), -1)
    roots = probability_roots(nan_unless(valid, table), float_dtype(given))
    return Model.of(Bernoulli(roots, (2,) * ones.shape[1]), priors, names)


@final
class BernoulliFitter(DiscreteFitter):
    density = Bernoulli
    value_range = BITS


@fits_collections(in_tasks=True)
def fit_bernoulli(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    smoothing: ArrayInput = 1.0,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Model:
    """Fits independent binary features: `(ones + smoothing) / (rows + 2 smoothing)` in each class.

    `x` holds 0 and 1, or Booleans. With `missing`, a NaN is left out of its feature's counts. Sparse rows
    are never made dense. The other arguments are those of `fit_gaussian`. It can be traced, given
    `num_classes`, and differentiated in `weights` and `smoothing`.

    >>> model = bj.fit_bernoulli([[1], [1], [0], [1]], ["a", "a", "b", "b"])
    >>> np.asarray(model.probabilities).round(2).tolist()
    [[0.75], [0.5]]
    """
    check_sparse_rows_are_known(x)
    source = read_source(x, y, weights, num_classes, labels, missing=missing)
    return fit_model(BernoulliFitter(smoothing), source, priors)


FAMILY = Family(
    BernoulliFitter,
    (Bernoulli,),
    lambda profile: (BernoulliFitter(1.0), BernoulliFitter(0.1)) if profile.are_flags else (),
    lambda old, new: (old, fit_in_same_tables(BernoulliFitter, old, new)),
)
