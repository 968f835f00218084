"""Classes that share each row's total out among the columns, as a text's length among the words."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, safe_divide
from bayes_jax._core.checks import as_count, host_value, require
from bayes_jax._core.multinomial import draw_multinomial
from bayes_jax._core.poisson import log_factorial, log_poisson, log_ratio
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
from bayes_jax._fitting.column_sums import Sums
from bayes_jax._fitting.family import MIN_WIDE_FEATURES, Family, Profile
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import Names
from bayes_jax._kernels import Entries, Head, Rows, Scores, Weights
from bayes_jax._models.abilities import Polynomials, Quadric, Record, Stored, checked_logs
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._models.conditionals import MultinomialConditionals
from bayes_jax._models.model import Model
from bayes_jax._models.priors import SUM_TOLERANCE, probability_roots
from bayes_jax._models.sparse import SparseScorer, VisibleSums, log_factorials, split_gaps, visible_sums
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, read_source
from bayes_jax._sources.training_set import check_sparse_rows_are_known


@final
@pytree
class Multinomial(Counts):
    """See `multinomial`."""

    file_name = "multinomial"
    attributes = "probabilities", "total"

    roots: Float[Array, "classes features"]
    total: int | None = static()

    @property
    def probabilities(self) -> Float[AnyArray, "... classes features"]:
        return self.table()

    def table(self) -> Float[AnyArray, "... classes features"]:
        weights = self.roots**2
        return weights / weights.sum(axis=-1, keepdims=True)

    def _unit_roots(self) -> Float[Array, "classes features"]:
        roots = jnp.asarray(self.roots)
        return abs(roots) / jnp.sqrt((roots**2).sum(axis=1, keepdims=True))

    def _log_ratios(self) -> tuple[Float[Array, "classes features"], Float[Array, " features"]]:
        """The log-probabilities, in a part of each class's own and a part that all share."""
        roots = abs(jnp.asarray(self.roots))
        ratios, log_tops = log_ratios(roots)
        # A row's total multiplies any error in the classes' norms, so they are measured from the first's.
        first = lax.stop_gradient(roots[:1])
        norms, base, excess = (
            terms.sum(axis=1, keepdims=True)
            for terms in (roots**2, first**2, (roots - first) * (roots + first))
        )
        return ratios - log_ratio(norms, base, excess), log_tops - jnp.log(base[0])

    def weights(self) -> Weights:
        bias = nan_unless(self.is_valid(), jnp.zeros(self.num_classes, self.dtype))
        return Weights(self._log_ratios()[0], bias, nonnegative=True)

    def dense_scorer(self, head: Head, with_density: bool) -> Callable[[Rows], Scores]:
        weights = self.weights()
        table = jnp.asarray(self.table())

        def score(rows: Rows) -> Scores:
            x, visible, nan_if_bad = cleaned_counts(rows, self.dtype)
            relative = linear_scores(x, weights, head) + nan_if_bad
            totals = x.sum(axis=1)
            if rows.missing:
                relative -= totals[:, None] * _log_or_zero(einsum("nf,cf->nc", visible, table))

            def density_in(classes: Int[Array, " rows"]) -> Float[Array, " rows"]:
                # Multinomial counts are Poisson counts, given their total.
                seen = visible * table[classes]
                rates = seen * safe_divide(totals, seen.sum(axis=1))[:, None]
                return log_poisson(x, rates).sum(axis=1) - log_poisson(totals, totals)

            return Scores(relative, from_best_class(relative, density_in) if with_density else None)

        return score

    def general_sparse_scorer(
        self, missing: bool, with_density: bool, log_outlier_level: Any
    ) -> SparseScorer:
        ratios, log_tops = self._log_ratios()
        logs = jnp.hstack([ratios.T, log_tops[:, None], jnp.ones_like(log_tops)[:, None]])
        probabilities = visible_sums(jnp.asarray(self.table()).T, True) if missing else None
        return SparseScorer(
            _score_sparse, _SparseTables(logs, self.weights().bias, probabilities, with_density)
        )

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        if outliers:
            raise ValueError(
                "outlier_level needs tail probabilities, which for multinomial classes change with a row's "
                "total. Use poisson classes, or set a threshold on log_evidence among rows of like totals."
            )

    def rounding_error(self) -> Float[Array, ""]:
        ratios = self._log_ratios()[0]
        terms = jnp.asarray(self.table()).max(axis=0)[None] * jnp.where(ratios == -jnp.inf, 0, abs(ratios))
        return 4 * float(jnp.finfo(self.dtype).eps) * (self.total or 1) * terms.sum(axis=1).max()

    def conditionals(self, noise: Noise | None) -> MultinomialConditionals:
        return MultinomialConditionals(jnp.asarray(self.table()))

    def chernoff_classes(self) -> ClassesMaker | None:
        if self.total is None:
            return None
        return lambda index, log_priors, valid: CountClasses(
            nan_unless(valid, self._unit_roots()[index]), log_priors, self.total
        )

    def quadric(self) -> Quadric:
        def polynomials(needed: Int[AnyArray, " needed"] | None, naming: Naming) -> Polynomials:
            table = self.table()
            means = table * (np.nan if self.total is None else float(self.total))
            logs = checked_logs(self.table(), (1,) * self.num_features, needed, naming)
            return Polynomials(None, logs, 0 * table[:, 0], means)

        return Quadric((1,) * self.num_features, polynomials)

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        if self.total is None:
            raise ValueError(
                "Drawing rows from multinomial classes needs a row's total: pass total= to multinomial or "
                "fit_multinomial."
            )
        return draw_multinomial(key, jnp.asarray(self.table()), classes, self.total)

    def check_marginal(self, keep: tuple[int, ...], labels: Names) -> None:
        require(
            (self.roots[:, np.array(keep)] != 0).any(axis=1),
            lambda c: f"Class {labels[c]!r} has probability 0 in all of these columns. Keep more.",
        )

    def marginal(self, keep: tuple[int, ...]) -> "Multinomial":
        """As with gaps, the probabilities are those within the kept columns, whose total is not fixed."""
        roots = nan_unless(self.is_valid(), self.roots[:, np.array(keep)])
        return Multinomial(roots, self.total if len(keep) == self.num_features else None)

    def record(self) -> Record:
        return Record({"total": self.total}, {"roots": self.roots})

    @classmethod
    def from_record(cls, stored: Stored) -> "Multinomial":
        roots = stored.array("roots", (stored.num_classes, stored.num_features))
        return cls(roots, checked_total(stored.options["total"]))


def _log_or_zero(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A class with no mass in the visible columns is ruled out by any count there, whatever this gives."""
    return jnp.log(jnp.where(mass > 0, mass, 1))


@pytree
class _SparseTables:
    logs: Float[Array, "features classes+2"]
    """The classes' weights, the part of them that all share, and ones."""
    bias: Any
    probabilities: VisibleSums | None
    """Only gaps need them."""
    with_density: bool = static()


def _score_sparse(entries: Entries, tables: _SparseTables) -> Scores:
    entries, gaps = split_gaps(entries, tables.logs.dtype, tables.probabilities is not None)
    sums = kernels.sparse_sums(entries, tables.logs)
    relative = sums[:, :-2] + tables.bias[None]
    shared = sums[:, -2:-1]
    totals = sums[:, -1:]
    if tables.probabilities is not None:
        relative -= totals * _log_or_zero(tables.probabilities.of(gaps))
    if not tables.with_density:
        return Scores(relative)
    shared += log_factorial(totals) - log_factorials(entries, len(tables.logs))
    return Scores(relative, relative + shared)


def checked_total(total: Any) -> int | None:
    return None if total is None else as_count(total, "total")


def multinomial(
    probabilities: ArrayInput,
    priors: NamedInput | None = None,
    *,
    total: int | None = None,
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model of counts, such as a text's words, given each row's own total.

    A count may be fractional; a negative one makes its row `INVALID`. With gaps, the probabilities are scaled
    to sum to 1 over the visible columns.

    Args:
        probabilities: `(C, d)`. Each class's must sum to 1 within 0.01, and may have zeros.
        priors: as in `gaussian`.
        total: the sum of a row, which samples, bounds and error rates need. Scoring ignores it.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.probabilities` and `.total`.

    >>> model = bj.multinomial([[0.7, 0.3, 0.0], [0.2, 0.3, 0.5]])
    >>> bj.decide(model, [[4, 1, 0], [4, 1, 1], [4, -1, 0]]).tolist()
    [0, 1, -3]
    """
    table, names, dtype = read_table(probabilities, "probabilities", labels)
    sums = table.sum(axis=1)
    valid = require(
        abs(sums - 1) <= SUM_TOLERANCE,
        lambda c: (
            f"The probabilities of class {names[c]!r} sum to {host_value(sums)[c]:g}, not 1. "
            "The table is (classes, features)."
        ),
    )
    roots = probability_roots(nan_unless(valid, table), dtype)
    return Model.of(Multinomial(roots, checked_total(total)), priors, names)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class MultinomialFitter(CountFitter):
    """The options are those of `fit_multinomial`."""

    total: int | None = None

    def table(self, sums: Sums, smoothing: Float[AnyArray, ""]) -> Float[AnyArray, "classes features"]:
        rows, values, seen = sums
        xp = namespace(sums)
        # A class with no rows takes the counts of all classes together.
        rows = xp.where(rows == 0, rows.sum(), rows)[:, None]
        counts = xp.where(seen == 0, rows * overall_means(sums), values * safe_divide(rows, seen))
        counts = counts + smoothing
        totals = counts.sum(axis=1, keepdims=True)
        valid = require(
            totals > 0,
            lambda c, _: f"Class {self.schema.labels[c]!r} has no counts. Pass a positive smoothing.",
        )
        return nan_unless(valid, safe_divide(counts, totals))

    def finish(self) -> Multinomial:
        return Multinomial(self.roots(), self.total)


@fits_collections(in_tasks=True)
def fit_multinomial(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    smoothing: ArrayInput = 1.0,
    total: int | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Model:
    """Fits multinomial classes: `(count + smoothing) / (all counts + d smoothing)` in each class.

    It can be traced, given `num_classes`, and differentiated. Sparse rows must be known.

    Args:
        x: counts, which may be fractional. Sparse rows are never made dense.
        smoothing: a count added to each column, as scikit-learn's `alpha`.
        total: as in `multinomial`.
        missing: counts a gap as the class's mean in that column; or if it has none, as all classes' mean.

    The other arguments are those of `fit_gaussian`.

    >>> model = bj.fit_multinomial([[2, 0], [4, 0], [1, 2]], ["a", "a", "b"])
    >>> np.asarray(model.probabilities, float).round(3).tolist()
    [[0.875, 0.125], [0.4, 0.6]]
    """
    check_sparse_rows_are_known(x)
    source = read_source(x, y, weights, num_classes, labels, missing=missing)
    return fit_model(MultinomialFitter(smoothing, checked_total(total)), source, priors)


def _candidates(profile: Profile) -> Iterator[Fitter]:
    if profile.are_counts and profile.features > 1:
        is_text = profile.is_sparse or profile.features >= MIN_WIDE_FEATURES
        yield from map(MultinomialFitter, (1.0, 0.1, 0.01) if is_text else (1.0,))


FAMILY = Family(
    MultinomialFitter,
    (Multinomial,),
    _candidates,
    lambda old, new: (old, new.run(MultinomialFitter(new.smoothing, old.total)).finish()),
)
