"""Fisher's discriminants: the directions along which the class means differ most, against their spread.

They solve `B v = λ W v`, where `W` is the shared covariance and `B` is the scatter of the means over `C - 1`.
No matrix here is larger than the means themselves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    in_common_dtype,
    is_concrete,
    namespace,
    widen,
)
from bayes_jax._core.checks import as_count, refuse_derivatives
from bayes_jax._core.linalg import (
    cholesky,
    diagonal,
    diagonal_matrices,
    falling_eigenpairs,
    invert_lower,
)
from bayes_jax._core.products import matmul
from bayes_jax._families.gaussian.density import Gaussian
from bayes_jax._families.gaussian.estimates import weighted_mean

QUADRATURE_POINTS = 1024
EXCESS_SHARE, EXCESS_DEVIATIONS = 0.05, 4.0
"""The weak directions hold more than noise if their sum exceeds it by both of these, added up."""


class Discriminants(NamedTuple):
    center: Float[AnyArray, " d"]
    basis: Float[AnyArray, "k d"]
    """The rows are orthonormal under `W⁻¹`, strongest first. Past the rank of the means they are 0."""
    coordinates: Float[AnyArray, "classes k"]

    def means(self) -> Float[AnyArray, "classes d"]:
        return self.center[None] + matmul(self.coordinates, self.basis)


class Uncertainty(NamedTuple):
    """How well the shared covariance is known, which sets how far sampling noise reaches."""

    correlations: Any
    """How many numbers were estimated for each feature."""
    shrinkage: Any = 0.0
    ddof: Any = 1


def checked_mean_rank(mean_rank: Any) -> int | str | None:
    if isinstance(mean_rank, str) and mean_rank != "auto":
        raise ValueError(f"mean_rank must be a positive integer, 'auto' or None; got {mean_rank!r}.")
    return mean_rank if mean_rank is None or isinstance(mean_rank, str) else as_count(mean_rank, "mean_rank")


def discriminants(
    shared: Gaussian,
    counts: Float[AnyArray, " classes"],
    mean_rank: int | str,
    uncertainty: Uncertainty | None = None,
) -> Discriminants:
    """The leading ones of Gaussians with a tied covariance. "auto" needs the `uncertainty`."""
    if not is_concrete(shared, counts):
        if mean_rank == "auto":
            raise ValueError("mean_rank='auto' decides shapes, so it cannot be traced. Pass a number.")
        shared, counts = refuse_derivatives(
            "A fit with mean_rank cannot be differentiated.", (shared, counts)
        )
    wide = shared.widened()
    xp = namespace(wide, counts)
    means, counts = in_common_dtype(wide.precise_means(), widen(counts))
    center = weighted_mean(means, counts)
    offsets = (means - center[None]) * as_float(wide.used, means)[None]
    whitened = wide.covariance.whiten(offsets)
    roots = xp.sqrt(counts)[:, None]
    values, leading_vectors = _eigenpairs(roots * whitened)
    if isinstance(mean_rank, str):
        assert uncertainty is not None
        mean_rank = _count_above_noise(
            np.asarray(values), np.asarray(counts), int(wide.used.sum()), uncertainty
        )
    rank = max(1, min(mean_rank, len(means) - 1, means.shape[1]))
    eps = float(np.finfo(means.dtype).eps)
    # Each direction is a combination of the classes' offsets.
    mixing = xp.where(values[:rank, None] > 64 * eps * values[0], (roots * leading_vectors(rank)).T, 0)
    directions = matmul(mixing, whitened)
    # Rounding leaves the weak directions slightly oblique, so they are made orthonormal again.
    products = matmul(directions, directions.T)
    slack = xp.where(diagonal(products) > 0, 4 * eps * diagonal(products), 1)
    mixing = matmul(invert_lower(cholesky(products + diagonal_matrices(slack))), mixing)
    coordinates = matmul(whitened, matmul(mixing, whitened).T)
    # The class farthest along each direction lies on its positive side, whatever the solver chose.
    farthest = xp.take_along_axis(coordinates, abs(coordinates).argmax(axis=0)[None], axis=0)
    signs = xp.where(farthest < 0, -1, 1).astype(means.dtype)
    return Discriminants(center, matmul(mixing * signs.T, offsets), coordinates * signs)


def _eigenpairs(rows: Float[AnyArray, "classes n"]) -> tuple[Float[AnyArray, " k"], Callable[[int], Any]]:
    """The eigenvalues of `rows rows'`, and a function for its first few vectors, which have any lengths."""
    if len(rows) <= rows.shape[1]:
        values, vectors = falling_eigenpairs(matmul(rows, rows.T))
        return values, lambda count: vectors[:, :count]
    values, vectors = falling_eigenpairs(matmul(rows.T, rows))
    return values, lambda count: matmul(rows, vectors[:, :count])


def _count_above_noise(
    values: Float[np.ndarray, " k"], counts: Float[np.ndarray, " classes"], features: int, known: Uncertainty
) -> int:
    between = int(np.count_nonzero(counts)) - 1
    within = float(np.maximum(counts - 1, 0).sum())
    if between < 1 or features < 1:
        return 0
    if within <= 0:
        raise ValueError("mean_rank='auto' needs a class with more than one row. Weights count as rows.")
    unbiased = values / between * within / float(np.maximum(counts - float(known.ddof), 0).sum())
    of_covariance = float(known.correlations) / within, float(known.shrinkage)
    count = int((unbiased > noise_edge(features / between, *of_covariance)).sum())
    # Real embeddings have no gap in their spectrum: directions that are each too weak to show add up.
    terms = (features - count) * (between - count)
    masses, shrunk = _shrunk_spectrum(*of_covariance)
    margin = 1 + EXCESS_SHARE + EXCESS_DEVIATIONS * np.sqrt(2 / max(int(terms), 1) + 2 / (within * features))
    has_excess = unbiased[count:].sum() > margin * terms / between * (masses / shrunk).sum()
    return min(features, between) if has_excess else count


def noise_edge(c: float, g: float, shrinkage: float) -> float:
    """The largest `λ` that equal means would give, with `c = d / (C - 1)` and `g = d / (N - C)`.

    Without shrinkage it is Wachter's `((1 + sqrt(c + g - cg)) / (1 - g))²`. Shrinkage draws the eigenvalues
    of `W`, which follow the law of Marchenko and Pastur, toward 1. With `w` for those, the edge is the least
    of `1/b + c mean(1 / (w - b))` over `0 < b < min w` (Silverstein and Choi, 1995), even for `g > 1`.
    """
    masses, shrunk = _shrunk_spectrum(g, shrinkage)
    trials = shrunk.min() / (1 + np.exp(np.linspace(-12, 12, 1024)))
    return float(min(1 / trial + c * (masses / (shrunk - trial)).sum() for trial in trials))


def _shrunk_spectrum(g: float, shrinkage: float) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The masses and the values of the eigenvalues of `W`, if the true ones are all 1."""
    angles = (np.arange(QUADRATURE_POINTS) + 0.5) * np.pi / QUADRATURE_POINTS
    spectrum = 1 + g + 2 * g**0.5 * np.cos(angles)
    masses = np.sin(angles) ** 2 / spectrum
    masses *= min(1, 1 / g) / masses.sum()
    if g > 1:
        spectrum = np.append(spectrum, 0)
        masses = np.append(masses, 1 - 1 / g)
    return masses, np.maximum((1 - shrinkage) * spectrum + shrinkage, np.finfo(float).eps)
