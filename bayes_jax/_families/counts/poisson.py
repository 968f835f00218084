"""Classes of independent Poisson counts."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, safe_divide
from bayes_jax._core.checks import require
from bayes_jax._core.poisson import TAIL_EXPONENTS, draw_poisson, log_poisson, surprisal_cumulants
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.checks import Naming
from bayes_jax._families.counts.density import (
    Counts,
    cleaned_counts,
    from_best_class,
    linear_scores,
    log_ratios,
    read_table,
)
from bayes_jax._families.counts.fitter import CountFitter, overall_means
from bayes_jax._families.counts.pairs import CountClasses
from bayes_jax._families.discrete.density import is_surprising
from bayes_jax._fitting.column_sums import Sums
from bayes_jax._fitting.family import Family
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import describe_column
from bayes_jax._kernels import Entries, Head, Rows, Scores, Weights
from bayes_jax._models.abilities import Polynomials, Quadric, TrueRows, checked_logs
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._models.conditionals import PoissonConditionals
from bayes_jax._models.model import Model
from bayes_jax._models.priors import probability_roots
from bayes_jax._models.sparse import SparseScorer, VisibleSums, log_factorials, split_gaps, visible_sums
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, read_source
from bayes_jax._sources.training_set import check_sparse_rows_are_known


@final
@pytree
class Poisson(Counts):
    """See `poisson`."""

    file_name = "poisson"
    attributes = ("rates",)

    roots: Float[Array, "classes features"]

    @property
    def rates(self) -> Float[AnyArray, "... classes features"]:
        return self.table()

    def table(self) -> Float[AnyArray, "... classes features"]:
        return self.roots**2

    def _excess(self) -> tuple[Float[Array, "classes features"], Float[Array, " features"]]:
        """The rates less each column's least, which all classes share; and that."""
        roots = abs(jnp.asarray(self.roots))
        least = lax.stop_gradient(roots).min(axis=0, keepdims=True)
        return (roots - least) * (roots + least), least[0] ** 2

    def weights(self) -> Weights:
        bias = nan_unless(self.is_valid(), -self._excess()[0].sum(axis=1))
        return Weights(log_ratios(self.roots)[0], bias, nonnegative=True)

    def dense_scorer(self, head: Head, with_density: bool) -> Callable[[Rows], Scores]:
        weights = self.weights()
        rates = jnp.asarray(self.rates)
        log_level = head.log_outlier_level
        excess = self._excess()[0]
        cumulants = None if log_level is None else surprisal_cumulants(rates)

        def score(rows: Rows) -> Scores:
            x, visible, nan_if_bad = cleaned_counts(rows, self.dtype)
            relative = linear_scores(x, Weights(weights.weights), head) + nan_if_bad
            visible = visible if rows.missing else jnp.ones((1, self.num_features), self.dtype)
            relative -= nan_unless(self.is_valid(), einsum("nf,cf->nc", visible, excess))
            if not with_density and log_level is None:
                return Scores(relative)
            density = from_best_class(
                relative, lambda best: log_poisson(x, visible * rates[best]).sum(axis=1)
            )
            if log_level is None or cumulants is None:
                return Scores(relative, density)
            sums = einsum("nf,cft->nct", visible, cumulants)
            return Scores(relative, density, outlying=is_surprising(density, sums, TAIL_EXPONENTS, log_level))

        return score

    def general_sparse_scorer(
        self, missing: bool, with_density: bool, log_outlier_level: Any
    ) -> SparseScorer:
        ratios, log_tops = log_ratios(self.roots)
        excess, least = self._excess()
        rates = nan_unless(self.is_valid(), jnp.hstack([excess.T, least[:, None]]))
        cumulants = None
        if log_outlier_level is not None:
            by_column = surprisal_cumulants(jnp.asarray(self.rates).T).reshape(self.num_features, -1)
            cumulants = visible_sums(by_column, missing)
        logs = jnp.hstack([ratios.T, log_tops[:, None]])
        tables = _SparseTables(
            logs, visible_sums(rates, missing), cumulants, log_outlier_level, missing, with_density
        )
        return SparseScorer(_score_sparse, tables)

    def rounding_error(self) -> Float[Array, ""]:
        ratios = log_ratios(self.roots)[0]
        rates = jnp.asarray(self.rates)
        terms = rates.max(axis=0)[None] * jnp.where(ratios == -jnp.inf, 0, -ratios) + self._excess()[0]
        return 4 * float(jnp.finfo(self.dtype).eps) * terms.sum(axis=1).max()

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        return TrueRows(jnp.where(jnp.isnan(x), self.draw(key, classes), x))

    def conditionals(self, noise: Noise | None) -> PoissonConditionals:
        return PoissonConditionals(jnp.asarray(self.table()))

    def chernoff_classes(self) -> ClassesMaker:
        return lambda index, log_priors, valid: CountClasses(
            nan_unless(valid, abs(jnp.asarray(self.roots))[index]), log_priors, None
        )

    def quadric(self) -> Quadric:
        def polynomials(needed: Int[AnyArray, " needed"] | None, naming: Naming) -> Polynomials:
            logs = checked_logs(self.table(), (1,) * self.num_features, needed, naming)
            return Polynomials(None, logs, -self.rates.sum(axis=1), self.rates)

        return Quadric((1,) * self.num_features, polynomials)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        return draw_poisson(key, jnp.asarray(self.rates)[classes])

    def marginal(self, keep: tuple[int, ...]) -> "Poisson":
        return Poisson(nan_unless(self.is_valid(), self.roots[:, np.array(keep)]))


@pytree
class _SparseTables:
    """The last column of `logs` and of `rates` holds the part that all classes share."""

    logs: Float[Array, "features classes+1"]
    rates: VisibleSums
    cumulants: VisibleSums | None
    log_level: Float[Array, ""] | None
    missing: bool = static()
    with_density: bool = static()


def _score_sparse(entries: Entries, tables: _SparseTables) -> Scores:
    entries, gaps = split_gaps(entries, tables.logs.dtype, tables.missing)
    sums = kernels.sparse_sums(entries, tables.logs) - tables.rates.of(gaps)
    relative = sums[:, :-1]
    if not tables.with_density and tables.cumulants is None:
        return Scores(relative)
    density = relative + (sums[:, -1:] - log_factorials(entries, len(tables.logs)))
    if tables.cumulants is None:
        return Scores(relative, density)
    cumulants = tables.cumulants.of(gaps).reshape(-1, relative.shape[1], len(TAIL_EXPONENTS))
    return Scores(
        relative, density, outlying=is_surprising(density, cumulants, TAIL_EXPONENTS, tables.log_level)
    )


def poisson(
    rates: ArrayInput, priors: NamedInput | None = None, *, labels: Iterable[Any] | None = None
) -> Model:
    """A model of independent counts. A count may be fractional; a negative one makes its row `INVALID`.

    Args:
        rates: `(C, d)`: the mean of each count. Exactly 0 is allowed.
        priors: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.rates`.

    >>> bj.decide(bj.poisson([[1.0, 0.0], [6.0, 2.0]]), [[1, 0], [1, 1], [-1, 0]]).tolist()
    [0, 1, -3]
    """
    table, names, dtype = read_table(rates, "rates", labels)
    return Model.of(Poisson(probability_roots(table, dtype)), priors, names)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class PoissonFitter(CountFitter):
    """The options are those of `fit_poisson`."""

    known_rates: Float[np.ndarray, "known features"] | None = None
    """Those of classes that are fitted already. They count in the means that smoothing pulls toward."""

    def table(self, sums: Sums, smoothing: Float[AnyArray, ""]) -> Float[AnyArray, "classes features"]:
        _, values, seen = sums
        xp = namespace(sums, smoothing)
        means = overall_means(sums)
        all_seen = seen.sum(axis=0)
        valid = require(
            all_seen > 0,
            lambda j: f"The {describe_column(j, self.schema.feature_names)} is all gaps. Drop it.",
        )
        if (known := self.known_rates) is not None:
            means = (known.sum(axis=0, keepdims=True) + len(values) * means) / (len(known) + len(values))
        expected = seen * means + smoothing
        rates = xp.where(expected == 0, means, means * safe_divide(values + smoothing, expected))
        if known is not None:
            # A column that all classes rule out must not count against the new ones alone.
            return rates
        return nan_unless(valid, xp.where(means == 0, safe_divide(smoothing, all_seen)[None], rates))

    def finish(self) -> Poisson:
        return Poisson(self.roots())


@fits_collections(in_tasks=True)
def fit_poisson(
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
    """Fits independent Poisson counts: `(count + smoothing) / (rows + smoothing / m)` in each class.

    Here `m` is the column's mean over all classes. So smoothing pulls a rate toward `m`, and does not count
    against small classes. A column of zeros gets the rate `smoothing / all rows` in every class.

    It can be traced, given `num_classes`, and differentiated. Sparse rows must be known.

    Args:
        x: counts, which may be fractional. Sparse rows are never made dense.
        smoothing: a count added to each column. With 0, the rates are the classes' means.
        missing: leaves a gap out of its column's counts and rows.

    The other arguments are those of `fit_gaussian`.

    >>> model = bj.fit_poisson([[0], [0], [3], [5]], ["a", "a", "b", "b"])
    >>> np.asarray(model.rates, float).round(3).tolist()
    [[0.4], [3.6]]
    """
    check_sparse_rows_are_known(x)
    source = read_source(x, y, weights, num_classes, labels, missing=missing)
    return fit_model(PoissonFitter(smoothing), source, priors)


FAMILY = Family(
    PoissonFitter,
    (Poisson,),
    lambda profile: [PoissonFitter()] * profile.are_counts,
    lambda old, new: (old, new.run(PoissonFitter(new.smoothing, np.asarray(old.rates, float))).finish()),
)
