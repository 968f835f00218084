"""The fitter of Gaussian classes with low-rank covariances."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, is_concrete, namespace, nan_unless, safe_divide, widen
from bayes_jax._core.checks import as_count, refuse_derivatives
from bayes_jax._covariance.checks import Naming
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.discriminants import Uncertainty, checked_mean_rank, discriminants
from bayes_jax._families.gaussian.estimates import degrees_of_freedom, filled_means
from bayes_jax._families.gaussian.from_moments import singular_advice
from bayes_jax._families.gaussian.moments import Moments
from bayes_jax._families.gaussian.options import GaussianOptions
from bayes_jax._families.gaussian.reduced_rank import with_reduced_rank
from bayes_jax._families.gaussian.shrinkage import by_class, checked_pooling, pooled_dof, shared_amount
from bayes_jax._families.low_rank.analysis import analyze, check_size, column_statistics, gathered
from bayes_jax._families.low_rank.constructor import assemble_low_rank
from bayes_jax._families.low_rank.iteration import Limits
from bayes_jax._families.low_rank.regularization import pool, shrink
from bayes_jax._families.low_rank.rows import error_bars
from bayes_jax._families.low_rank.start import Factors
from bayes_jax._fitting.convergence import merge_info
from bayes_jax._fitting.family import EM_STEPS, MIN_WIDE_FEATURES, Family, Profile
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._models.density import Density
from bayes_jax._sources.source import InMemory, Source
from bayes_jax._sources.training_set import TrainingSet

MAX_DEFAULT_RANK = 16


class FittedFactors(NamedTuple):
    columns: Moments
    """The counts, the fitted means, and the squares of the values seen."""
    separate: Factors | None
    """For each class, unless they are tied."""
    shared: Factors | None
    """For all classes together, if they are tied, pooled or have reduced means."""

    @property
    def counts(self) -> Float[AnyArray, " classes"]:
        return self.columns.counts


@final
@dataclasses.dataclass(frozen=True, eq=False)
class LowRankFitter(GaussianOptions):
    """Fits each class, or all together, by factor analysis. Its `start` does all the work."""

    takes_more_rows = False

    def __post_init__(self) -> None:
        if self.rank is not None:
            as_count(self.rank, "rank")
        super().__post_init__()

    @property
    def tied(self) -> bool:
        return self.covariance_type == LowRank.names[True]

    def start(self, source: Source) -> Self:
        schema = source.schema
        share = checked_pooling(self.pooling)
        if schema.has_unlabeled:
            raise ValueError(
                "A low-rank fit cannot take unlabeled rows. Leave them out, or use another covariance_type."
            )
        is_known = not source.is_traced and is_concrete(self.tolerance)
        features = schema.num_features
        rank = (
            min(math.isqrt(features), MAX_DEFAULT_RANK)
            if self.rank is None
            else min(int(self.rank), features)
        )
        dtype = np.dtype(np.float64) if is_known and not source.is_on_accelerator else schema.dtype
        tolerance = widen(as_array(self.tolerance, "tolerance")).astype(dtype)
        tolerance = namespace(tolerance).maximum(tolerance, 32 * float(np.finfo(dtype).eps))
        limits = Limits(as_count(self.max_steps, "max_steps"), tolerance)
        needs_shared = self.mean_rank is not None or not is_concrete(share) or share > 0
        kinds = [True] if self.tied else [False, True] if needs_shared else [False]
        # Known rows give a known fit, even while a caller is being traced.
        with jax.core.eval_context() if is_known else contextlib.nullcontext():
            source = gathered(source).without_idle_gaps()
            if source.whole is not None:
                error_bars(source.whole)  # Refuses correlated errors.
                source = source if is_known else InMemory(_traced(source.whole))
            for tied in kinds:
                check_size(source, rank, tied=tied)
            columns = column_statistics(source)
            found = [analyze(source, columns, rank, limits, tied=tied) for tied in kinds]
            info = merge_info(found[0].info, found[-1].info)
        columns = dataclasses.replace(columns, means=found[0].means)
        factors = {tied: analysis.factors for tied, analysis in zip(kinds, found, strict=True)}
        if self.variance_floor:
            lacking = self.lacking_variances(columns)
            factors = {
                tied: part._replace(variances=part.variances + lacking) for tied, part in factors.items()
            }
        fitted = FittedFactors(columns, factors.get(False), factors.get(True))
        return dataclasses.replace(self, schema=schema, summary=fitted, info=info)

    def finish(self) -> Density:
        columns, separate, shared = self.summary
        naming = self.schema.naming
        counts = columns.counts
        means = filled_means(columns)
        amounts = by_class(self.shrinkage, naming.labels)
        if shared is not None:
            pooled = dataclasses.replace(
                columns, scatter=columns.scatter.sum(axis=0, keepdims=True), covariance_type="tied_diag"
            )
            shared, dof, valid = _with_divisor(shared, pooled, self.ddof)
        if self.tied or self.mean_rank is not None:
            assert shared is not None
            factors, amount = shrink(
                shared,
                dof,
                shared.diagonals(),
                amounts if self.tied else shared_amount(amounts, counts),
                tied=True,
            )
            density = _assemble(nan_unless(valid, means), factors, pooled, naming)
            if (mean_rank := checked_mean_rank(self.mean_rank)) is None:
                return density
            uncertainty = Uncertainty(shared.loadings.shape[-1] + 1, amount.mean(), self.ddof)
            kept = discriminants(density, counts, mean_rank, uncertainty)
            if self.tied:
                return with_reduced_rank(density, *kept)
            means = kept.means()
        assert separate is not None
        factors, valid = self._regularized(separate, shared, columns, amounts)
        return _assemble(nan_unless(valid, means), factors, columns, naming)

    def _regularized(
        self, separate: Factors, shared: Factors | None, columns: Moments, shrinkage: ArrayInput | str
    ) -> tuple[Factors, Any]:
        separate, dof, valid = _with_divisor(separate, columns, self.ddof)
        target = safe_divide((dof[:, None] * separate.diagonals()).sum(axis=0, keepdims=True), dof.sum())
        # A class with no rows borrows the pooled variances.
        separate = separate._replace(
            variances=namespace(columns, target).where(
                columns.counts[:, None] == 0, target, separate.variances
            )
        )
        share = checked_pooling(self.pooling)
        if not is_concrete(share) or share > 0:
            assert shared is not None
            separate = pool(separate, shared, share)
            dof = pooled_dof(dof, share)
        return shrink(separate, dof, target, shrinkage, tied=False)[0], valid


def _traced(data: TrainingSet) -> TrainingSet:
    given = jnp.asarray(data.x[:], data.dtype), data.weights, data.noise
    x, weights, noise = refuse_derivatives(
        "A low-rank fit cannot be differentiated with respect to its rows.", given
    )
    return data._replace(x=x, weights=weights, noise=noise)


def _with_divisor(factors: Factors, columns: Moments, ddof: ArrayInput) -> tuple[Factors, Any, Any]:
    """The covariances with `ddof` taken off their divisor, that divisor, and whether the counts allow it."""
    dof, valid = degrees_of_freedom(columns, ddof)
    return factors.times(safe_divide(columns.layout.pool(columns.counts), dof)[:, None]), dof, valid


def _assemble(
    means: Float[AnyArray, "classes d"], factors: Factors, columns: Moments, naming: Naming
) -> Gaussian:
    return assemble_low_rank(
        means,
        *factors,
        naming,
        tied=columns.layout.tied,
        may_be_constant=True,
        advice=lambda index: singular_advice(columns, index),
    )


def _candidates(profile: Profile) -> Iterator[Fitter]:
    is_wide = profile.features >= MIN_WIDE_FEATURES and profile.may_be_measurements
    for rank in (4, 16) if is_wide else ():
        products = 4 * profile.features * rank
        if profile.affords(products, EM_STEPS) and profile.rows > 4 * rank:
            yield LowRankFitter("tied_low_rank", "auto", rank=rank)
        if profile.affords(products, max(profile.classes, EM_STEPS)) and profile.smallest_class > 4 * rank:
            yield LowRankFitter("low_rank", "auto", rank=rank)


FAMILY = Family(LowRankFitter, (), _candidates)
