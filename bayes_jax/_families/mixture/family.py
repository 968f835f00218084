"""The registry's entry for mixtures."""

from collections.abc import Iterator

from bayes_jax._core.checks import one_key
from bayes_jax._families.gaussian.more_classes import check_ignored_columns, check_same_columns
from bayes_jax._families.mixture.density import GaussianMixture
from bayes_jax._families.mixture.fitter import MixtureFitter
from bayes_jax._fitting.family import CANNOT_EXTEND, EM_STEPS, Family, NewClasses, Profile
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._models.density import Density

COMPONENTS = 2, 6, 16

MIN_ROWS_PER_COMPONENT = 30


def _candidates(profile: Profile) -> Iterator[Fitter]:
    """Each component should have twice as many rows as features, or else it is diagonal."""
    rows, features, classes = profile[:3]
    is_dense = rows >= classes * COMPONENTS[0] * 2 * (features + 1)
    needed, each = (
        (max(MIN_ROWS_PER_COMPONENT, 2 * (features + 1)), features**2)
        if is_dense
        else (MIN_ROWS_PER_COMPONENT, features)
    )
    counts = [
        count
        for count in COMPONENTS
        if rows >= classes * count * needed and profile.affords(each * count, max(classes, EM_STEPS))
    ]
    for count in counts if profile.may_be_measurements else ():
        yield MixtureFitter(count, profile.key, "full" if is_dense else "diag", padded_size=counts[-1])


def _extend(old: GaussianMixture, new: NewClasses) -> tuple[Density, Density]:
    if old.core.covariance.tied:
        raise ValueError(CANNOT_EXTEND)
    check_ignored_columns(old.core, new.data)
    if not old.core.used.all():
        raise ValueError("add_classes cannot extend mixtures that ignore a column. Drop it with marginalize.")
    key = one_key(new.key, "A mixture's start")
    shrinkage = "auto" if new.shrinkage is None else new.shrinkage
    fitted = new.run(MixtureFitter(old.num_components, key, old.covariance_type, shrinkage)).finish()
    check_same_columns(old.core, fitted.core, new.data.feature_names)
    return old, fitted


FAMILY = Family(MixtureFitter, (GaussianMixture,), _candidates, _extend)
