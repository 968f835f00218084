"""The classes as they look through noise that all rows share."""

import dataclasses

import jax
import numpy as np

from bayes_jax._models.base import Model
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.gaussian_factory import assemble
from bayes_jax._models.noise import AdditiveNoise, CorrelatedNoise, Noise, check_noise, gaussian_noise
from bayes_jax._models.operations import as_gaussian
from bayes_jax._models.whitening import DenseWhitening
from bayes_jax._numerics.arrays import is_concrete, namespace, nan_unless, widen
from bayes_jax._numerics.checks import require
from bayes_jax._numerics.linalg import diagonal


def add_noise(model: Model, noise: Noise) -> Gaussian:
    """The model of the observed rows, under Gaussian noise that is the same for every row.

    Bounds, errors and samples of the result are those under the noise. It has the simplest covariance
    type that can hold the sum.

    >>> model = bj.gaussian([[0.0], [2.0]], 9.0, covariance_type="tied_spherical")
    >>> print(f"{bj.add_noise(model, bj.gaussian_noise(4.0)).covariances:.1f}")
    25.0
    """
    model = as_gaussian(model, "add_noise")
    check_noise(noise, model.num_features)
    if not (isinstance(noise, AdditiveNoise) and noise.is_gaussian and noise.is_shared):
        raise ValueError(
            "add_noise needs Gaussian noise that all rows share. Pass other noise to scoring, as noise=."
        )
    spread, rank = jax.tree.map(widen, noise).spread()
    valid = require(namespace(spread).isfinite(spread), "The noise has NaN or infinity.")
    if not is_concrete(noise):
        valid &= noise.cleaned(model.used)[1]

    wide, own = model.widened(), model.structure
    rank = max(own.rank, rank if noise.names_features else 0)
    name = ["spherical", "diag", "full"][rank]
    structure = structure_of(("tied" if rank == 2 else f"tied_{name}") if own.tied else name)
    covariances = wide.covariance_stack()
    if not isinstance(noise, CorrelatedNoise):
        spread = structure.form.from_diagonals(spread * wide.used)
    if rank == 2:
        covariances = own.form.dense(covariances)
    noisy = assemble(
        nan_unless(valid, wide.precise_means()),
        structure.form.isolate(covariances + spread, wide.used, 0.0),
        None,
        structure=structure,
        labels=model.labels,
        dtype=model.dtype,
        feature_names=model.feature_names,
        advice=lambda _: "The noise swamps the classes along some directions and not along others.",
    )
    return dataclasses.replace(noisy, prior_roots=model.prior_roots)


def add_known_noise(model: Model, noise: AdditiveNoise) -> tuple[Gaussian, Noise]:
    """`add_noise` for rows with gaps, where a feature's noise may be NaN as long as it is never seen.

    Also returns what is left: zero noise, with NaN for those features.
    """
    spread, rank = jax.tree.map(widen, noise).spread()
    xp = namespace(spread)
    known = xp.isfinite(diagonal(spread) if rank == 2 else spread)
    kept = DenseWhitening.outer(known) if rank == 2 else known
    known_part = jax.tree.map(lambda leaf: xp.where(kept, widen(leaf), 0), noise)
    return add_noise(model, known_part), gaussian_noise(nan_unless(known, np.float32(0)))
