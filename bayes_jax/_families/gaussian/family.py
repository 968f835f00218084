"""The registry's entry for Gaussian classes."""

import functools
from collections.abc import Iterator

from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.fitter import GaussianFitter
from bayes_jax._families.gaussian.more_classes import extend
from bayes_jax._families.gaussian.reduced_rank import ReducedRankGaussian
from bayes_jax._fitting.family import MAX_WORK, Family, Profile
from bayes_jax._fitting.fitter import Fitter

FEW_ROWS_PER_FEATURE = 100
"""With fewer in some class, its covariance may gain from the others'."""


def _candidates(profile: Profile) -> Iterator[Fitter]:
    if not profile.may_be_measurements:
        return
    _, features, classes, smallest, passes = profile[:5]
    candidate = functools.partial(GaussianFitter, shrinkage="auto")
    yield from (candidate("tied_diag"), candidate("diag"))
    if features == 1:
        return
    has_few_rows = smallest < FEW_ROWS_PER_FEATURE * features
    if profile.affords(features**2, passes) and features**3 <= MAX_WORK:
        yield candidate("tied")
        if has_few_rows:
            yield candidate("tied", shrinkage=0.5)
        if classes > 2:
            yield candidate("tied", mean_rank="auto")
    if profile.affords(features**2, max(classes, passes)) and classes * features**3 <= MAX_WORK:
        yield candidate()
        if has_few_rows:
            yield from (candidate(pooling=0.9), candidate(pooling=0.5), candidate(shrinkage=0.5))
        else:
            yield candidate(shrinkage=0.0)


FAMILY = Family(GaussianFitter, (Gaussian, ReducedRankGaussian), _candidates, extend)
