"""The classes as they look through noise that all rows share."""

from typing import Any

import jax
import numpy as np

from bayes_jax._core.arrays import is_concrete, namespace, nan_unless, widen
from bayes_jax._core.checks import require
from bayes_jax._core.linalg import diagonal, outer
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.names import pick
from bayes_jax._inputs.rows import Header, header_of
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, check_model
from bayes_jax._models.stack import noises_of
from bayes_jax._noise.additive import gaussian_noise
from bayes_jax._noise.base import Noise, NoiseInput, checked_noise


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
    return model.with_parts(
        [
            density if of_block is None else with_shared_noise(density, of_block, model.naming(columns))
            for (columns, density), of_block in zip(model.parts, noise_by_block(model, noise), strict=True)
        ]
    )


def noise_by_block(model: Model, noise: NoiseInput, x: Any = None) -> tuple[Noise | None, ...]:
    """One checked noise, or None, for each block. If `x` is a table, the noise may follow its columns."""
    blocks = model.parts
    if noise is None:
        return (None,) * len(blocks)
    is_list = isinstance(noise, list | tuple) and all(isinstance(entry, Noise | None) for entry in noise)
    noises: Any = tuple(noise) if is_list else (noise,)  # type: ignore[arg-type]
    if (
        len(blocks) == 1
        and noises[1:] == (None,)
        and len(model.density.measured_columns) < model.num_features
    ):
        noises = noises[:1]  # The list for a block of measurements and one of categories serves here too.
    if len(noises) != len(blocks):
        raise ValueError(
            f"Pass a list with one noise, or None, for each of the model's {len(blocks)} blocks. "
            f"Their columns are {[list(columns) for columns, _ in blocks]}."
        )
    names, is_reordered = header_of(x, model.feature_names)
    measured = ([columns[j] for j in density.measured_columns] for columns, density in blocks)
    return tuple(
        None
        if noise is None
        else checked_noise(noise, len(columns), Header(pick(names, columns), is_reordered))
        for columns, noise in zip(measured, noises, strict=True)
    )


def fits_in_model(density: Density, noise: Noise) -> bool:
    """Whether all rows share the noise, and it is not known to be wider than a model's factors can hold."""
    additive = noise.additive()
    if noise.sources() is not None or not density.holds_noise:
        return False
    if not noise.is_shared or additive is None or not is_concrete(noise):
        return noise.is_shared
    errors = widen(additive.errors())
    kind = np.finfo(density.dtype)
    is_too_wide = (errors > float(kind.eps) / float(kind.tiny) / 16) & (errors < np.inf)
    return errors.ndim == 2 or not is_too_wide.any()


def check_all_measured(noise: Noise, purpose: str) -> None:
    """Only the closed form can integrate out the direction of an infinite error bar."""
    if (sources := noise.sources()) is not None:
        require(
            sources[0] != np.inf,
            f"{purpose} needs finite error bars. Use posterior, on Gaussian classes or mixtures.",
        )


def with_shared_noise(density: Density, noise: Noise, naming: Naming) -> Density:
    noisy = density.with_noise(noise, naming) if density.has_closed_form(noise) and noise.is_shared else None
    if noisy is None:
        raise ValueError(
            "add_noise needs Gaussian noise that all rows share, on Gaussian classes; or such flip_noise, on "
            "discrete ones. Pass the noise to each scoring call instead, as noise=."
        )
    return noisy


def with_known_noise(density: Density, noise: Noise, naming: Naming) -> tuple[Density, Noise | None]:
    """Adds shared noise for rows with gaps, where a feature's noise may be NaN as long as it is never seen.

    It also returns what is left, if anything may be: zero noise, with NaN for those features.
    """
    (values,) = map(widen, jax.tree.leaves(noise))
    xp = namespace(values)
    known = xp.isfinite(diagonal(values) if values.ndim == 2 else values)
    kept = xp.where(outer(known) if values.ndim == 2 else known, values, 0)
    noisy = with_shared_noise(density, jax.tree.map(lambda _: kept, noise), naming)
    if is_concrete(known) and known.all():
        return noisy, None
    return noisy, gaussian_noise(nan_unless(known, np.zeros((), np.float32)))


def without_stack(model: Model, noises: tuple[Noise | None, ...]) -> tuple[Model, tuple[Noise | None, ...]]:
    """A stack's base, with the noise of each of its blocks. Any other model is left as it is."""
    return (
        (model.base, tuple(noises_of(model.density.base, noises[0]))) if model.is_stack else (model, noises)
    )
