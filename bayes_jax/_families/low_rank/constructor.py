"""Gaussian classes whose covariances are a diagonal plus a few factors."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, float_dtype, in_common_dtype, widen
from bayes_jax._covariance.checks import Naming, factor_low_rank
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._families.gaussian.constructors import class_names
from bayes_jax._families.gaussian.density import Gaussian, from_covariance
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name, names_of
from bayes_jax._inputs.names import as_labels, as_names
from bayes_jax._models.model import Model


def low_rank_gaussian(
    means: ArrayInput,
    loadings: ArrayInput,
    variances: ArrayInput,
    priors: NamedInput | None = None,
    *,
    covariance_type: str = "low_rank",
    labels: Iterable[Any] | None = None,
) -> Model:
    """Gaussian classes with the covariances `loadings @ loadings.T + diag(variances)`, for wide rows.

    Scoring, gaps, error bars, the bounds and sampling never form a `d × d` matrix.

    Args:
        means: `(C, d)`.
        loadings: `(C, d, r)`, or `(d, r)` if tied.
        variances: `(C, d)`, or `(d,)` if tied. They must be positive, except that a column with variance 0,
            no loadings and the same mean in every class is ignored.
        priors: as in `gaussian`.
        covariance_type: `"low_rank"` or `"tied_low_rank"`.
        labels: as in `gaussian`.

    Returns:
        A Gaussian `Model` that also has `.loadings` and `.variances`. Its `.covariances` are whole matrices.

    >>> model = bj.low_rank_gaussian([[0.0, 0.0]], [[[2.0], [1.0]]], [[1.0, 1.0]])
    >>> np.asarray(model.covariances).round(3).tolist()
    [[[5.0, 2.0], [2.0, 2.0]]]
    """
    if covariance_type not in LowRank.names:
        raise ValueError(f"covariance_type must be one of {list(LowRank.names)}; got {covariance_type!r}.")
    tied = covariance_type == LowRank.names[True]
    names = None if labels is None else as_names(labels, None, "labels")
    axes = [class_names(means, names)] * (not tied) + [names_of(means)]
    means = by_name(means, "means", names, None)
    loadings = by_name(loadings, "loadings", *axes, None)
    variances = by_name(variances, "variances", *axes)
    if means.ndim != 2 or means.size == 0:
        raise ValueError(f"means must have shape (classes, features); got {means.shape}.")
    expected = means.shape[tied:]
    if variances.shape != expected or loadings.shape[:-1] != expected or loadings.size == 0:
        raise ValueError(
            f"With means of shape {means.shape} and covariance_type={covariance_type!r}, loadings must have "
            f"shape {(*expected, 'rank')} with a rank of at least 1, and variances {expected}; got "
            f"{loadings.shape} and {variances.shape}.".replace("'rank'", "rank")
        )
    loadings, variances = (
        widen(parameter[None] if tied else parameter) for parameter in (loadings, variances)
    )
    naming = Naming(as_labels(names, len(means)), None, float_dtype(means, loadings, variances))
    density = assemble_low_rank(widen(means), loadings, variances, naming, tied=tied)
    return Model.of(density, priors, naming.labels)


def assemble_low_rank(
    means: Float[AnyArray, "classes d"],
    loadings: Float[AnyArray, "stack d r"],
    variances: Float[AnyArray, "stack d"],
    naming: Naming,
    *,
    tied: bool,
    may_be_constant: bool = False,
    advice: Callable[[int], str] = lambda _: "Raise the variances.",
) -> Gaussian:
    """Checks widened parameters, as `assemble` does for the other types."""
    loadings, variances = in_common_dtype(loadings, variances)
    covariance, valid = factor_low_rank(means, loadings, variances, tied, naming, advice)
    return from_covariance(means, covariance, valid, naming, may_be_constant, advice)
