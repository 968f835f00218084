"""The classes as they look through noise that all rows share."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bayes_jax._core import segments
from bayes_jax._core.arrays import is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import require
from bayes_jax._core.linalg import diagonal
from bayes_jax._models.base import Family, Model, check_model
from bayes_jax._models.covariance import structure_of
from bayes_jax._models.discrete import Discrete, flipped
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._models.gaussian_factory import assemble
from bayes_jax._models.independent import with_families
from bayes_jax._models.noise import AdditiveNoise, CorrelatedNoise, FlipNoise, Noise, NoiseInput, check_noise
from bayes_jax._models.noise_factory import gaussian_noise
from bayes_jax._models.priors import probability_roots
from bayes_jax._models.whitening import DenseWhitening


def add_noise(model: Model, noise: NoiseInput) -> Model:
    """The model of the observed rows, under noise that is the same for every row and has a closed form.

    That is Gaussian noise for Gaussian classes, and `flip_noise` for binary and categorical features.
    Bounds, errors and samples of the result are those under the noise. A Gaussian gets the simplest
    covariance type that can hold the sum.

    >>> model = bj.gaussian([[0.0], [2.0]], 9.0, covariance_type="tied_spherical")
    >>> print(f"{bj.add_noise(model, bj.gaussian_noise(4.0)).covariances:.1f}")
    25.0
    """
    check_model(model)
    if noise is None:
        raise ValueError("add_noise needs noise, such as gaussian_noise(std).")
    pairs = zip(model.blocks, noise_by_block(model, noise), strict=True)
    return with_families(
        model, [family if own is None else through(family, own) for (_, family), own in pairs]
    )


def noise_by_block(model: Model, noise: NoiseInput) -> tuple[Noise | None, ...]:
    """One checked noise, or None, for each block."""
    blocks = model.blocks
    if noise is None:
        return (None,) * len(blocks)
    is_list = isinstance(noise, list | tuple) and all(isinstance(own, Noise | None) for own in noise)
    noises: Any = tuple(noise) if is_list else (noise,)  # type: ignore[arg-type]
    if len(noises) != len(blocks):
        raise ValueError(
            f"Pass a list with one noise, or None, for each of the model's {len(blocks)} blocks. "
            f"Their columns are {[list(block.columns) for block in blocks]}."
        )
    for block, own in zip(blocks, noises, strict=True):
        if own is not None:
            check_noise(own, len(block.columns))
    return noises


def through(family: Family, noise: Noise) -> Family:
    if family.noise_method(noise) != "exact" or not noise.is_shared:
        raise ValueError(
            "add_noise needs Gaussian noise that all rows share, on Gaussian classes; or such flip_noise, on "
            "discrete ones. Pass other noise to scoring, as noise=."
        )
    combine: Any = _flip if isinstance(noise, FlipNoise) else _add_gaussian
    return combine(family, noise)


def _flip(model: Discrete, noise: FlipNoise) -> Discrete:
    flip = widen(noise.probability)
    valid = require((flip >= 0) & (flip <= 1), "The noise has NaN or infinity.")
    wide = jax.tree.map(widen, model)
    sizes = np.array(model.sizes, wide.dtype)
    table = flipped(wide.table(), *(segments.repeat(part, model.sizes) for part in (flip + 0 * sizes, sizes)))
    roots = probability_roots(nan_unless(valid, table), model.dtype)
    return dataclasses.replace(model, roots=roots)  # type: ignore[type-var]


def _add_gaussian(model: Gaussian, noise: AdditiveNoise) -> Gaussian:
    spread, rank = jax.tree.map(widen, noise).spread()
    valid = require(namespace(spread).isfinite(spread), "The noise has NaN or infinity.")
    if not is_concrete(noise):
        valid &= noise.cleaned(model.used)[1].all()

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


def through_known(family: Family, noise: Noise) -> tuple[Family, Noise]:
    """`through` for rows with gaps, where a feature's noise may be NaN as long as it is never seen.

    Also returns what is left: zero noise, with NaN for those features.
    """
    (values,) = map(widen, jax.tree.leaves(noise))
    xp = namespace(values)
    known = xp.isfinite(diagonal(values) if values.ndim == 2 else values)
    kept = xp.where(DenseWhitening.outer(known) if values.ndim == 2 else known, values, 0)
    return through(family, jax.tree.map(lambda _: kept, noise)), gaussian_noise(
        nan_unless(known, np.float32(0))
    )
