"""What the true features are likely to be, given the gaps and errors with which they were seen."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import AnyArray, cast_floats, float_dtype, nan_unless, with_rank
from bayes_jax._core.checks import as_count
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.logspace import safe_sqrt
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._kernels import Forms, Head
from bayes_jax._models.abilities import observed
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, as_rows, check_model
from bayes_jax._models.noisy_classes import noise_by_block, without_stack
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._scoring.centering import centered
from bayes_jax._scoring.driver import Settings, over_rows
from bayes_jax._scoring.engine import row_log_priors
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI, with_call_priors
from bayes_jax._scoring.prepared import kept
from bayes_jax._scoring.windows import with_any_length


@pytree
class Imputation:
    """What `impute` returns."""

    mean: Float[AnyArray, "*rows features"]
    std: Float[AnyArray, "*rows features"]


@row_by_row("feature")
def impute(
    model: Model,
    x: ArrayInput,
    *,
    noise: NoiseInput = None,
    priors: NamedInput | None = None,
    memory_budget: int | None = None,
) -> Imputation:
    """The mean and standard deviation of each true feature, given what was seen. NaN is always a gap.

    It averages over the classes, and a mixture's components, by their posteriors. So `.std` includes the
    doubt about the class, and a mean may lie between two modes. Where the class is known, give it prior 1.

    Args:
        model: Gaussian classes or mixtures, or an `independent` model that has such a block. Its other
            blocks inform the posterior. Their own columns come back as they were, gaps included.
        noise: `gaussian_noise`, which is taken out of the values that were seen.

    The other arguments are those of `decide`.

    Returns:
        A record with `.mean` and `.std`, both `(..., d)` in the order of the model's features. A value that
        was seen exactly is returned as it is, with deviation 0. A bad row is all NaN. If the rows lie on the
        host and have more digits than JAX's floats hold, both are NumPy arrays, and `.mean` is float64.

    >>> model = bj.gaussian([[0.0, 0.0]], [[[1.0, 0.8], [0.8, 1.0]]])
    >>> found = bj.impute(model, [2.0, np.nan])
    >>> print(f"{found.mean[1]:.2f} ± {found.std[1]:.2f}")
    1.60 ± 0.60
    """
    check_model(model)
    if not any(_is_gaussian(density) for _, density in model.base.parts):
        raise ValueError(
            "impute needs Gaussian classes, or mixtures of them. Use fit_gaussian or fit_mixture with "
            "missing=True, and impute with that model."
        )
    rows = as_rows(model, x)
    model, noises = without_stack(model, noise_by_block(model, noise, x))
    for (_, density), of_block in zip(model.parts, noises, strict=True):
        density.check_scoring(missing=True, noisy=of_block is not None, outliers=False)
        if of_block is not None and not (_is_gaussian(density) and density.has_closed_form(of_block)):
            raise ValueError("impute takes gaussian_noise, on Gaussian columns, and no other noise.")
    # The results are dense in any case.
    given = rows[:] if isinstance(rows, SparseRows) else rows
    model, rows, origin = centered(model, given, noises)
    model, row_priors = with_call_priors(model, priors)
    settings = Settings(MAXIMUM_A_POSTERIORI, row_priors, noises, None)
    budget = None if memory_budget is None else as_count(memory_budget, "memory_budget")
    layout = row_layout(rows, settings)
    dtype = float_dtype(rows, model.prior_roots)
    forms = kept(model, ("impute", dtype), lambda: _forms(model, dtype))
    compiled = functools.partial(_impute, layout, budget, model, forms)
    mean, std = with_any_length("impute", compiled, model, rows, settings)
    is_rounded = isinstance(given, np.ndarray) and not np.can_cast(given.dtype, mean.dtype)
    if is_rounded and layout is None and not isinstance(mean, jax.core.Tracer):
        return Imputation(_widened(np.asarray(mean), rows, origin, given), np.asarray(std))
    if origin is not None:
        mean += with_rank(origin.astype(mean.dtype), mean.ndim)
    return Imputation(mean, std)


def _widened(
    mean: Float[np.ndarray, "*rows features"],
    narrow: Shaped[AnyArray, "*rows features"],
    origin: Float[np.ndarray, " features"] | None,
    given: Shaped[AnyArray, "*rows features"],
) -> Float[np.ndarray, "*rows features"]:
    """The means in float64. Those that equal their `narrow` value get back the digits that it lost."""
    wide = np.where(mean == narrow, given, mean if origin is None else mean + origin)
    return wide.astype(np.float64, copy=False)


def _is_gaussian(density: Density) -> bool:
    return density.as_gaussian() is not None or density.log_proportions() is not None


@functools.partial(jax.jit, static_argnums=1)
def _forms(model: Model, dtype: np.dtype) -> tuple[Forms | None, ...]:
    """Each Gaussian block's classes, with their covariances."""
    blocks = cast_floats(model, dtype).parts
    return tuple(
        density.forms(with_covariances=True) if _is_gaussian(density) else None for _, density in blocks
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _impute(
    layout: RowLayout | None,
    budget: int | None,
    model: Model,
    forms: tuple[Forms | None, ...] | None,
    x: Shaped[Array, "..."],
    settings: Settings,
) -> list[Array]:
    dtype = float_dtype(x, model.prior_roots)
    parameters = cast_floats(model, dtype), forms or _forms(model, dtype)
    return over_rows(
        functools.partial(_impute_rows, budget), parameters, x, settings, layout, budget, is_fused=False
    )


def _impute_rows(
    budget: int | None,
    parameters: tuple[Model, Any],
    x: Shaped[Array, "rows features"],
    settings: Settings,
    _: Array,
) -> list[Array]:
    model, forms = parameters
    head = Head(row_log_priors(model, settings.priors), memory_budget=budget)
    blocks = [
        (density, take_columns(x, columns).astype(head.dtype), noise)
        for (columns, density), noise in zip(model.parts, settings.noises, strict=True)
    ]
    scores = [
        density.score(cells, head.for_scores("relative"), True, noise)["relative"]
        for density, cells, noise in (blocks if len(blocks) > 1 else ())
    ]
    parts = []
    for index, (density, cells, noise) in enumerate(blocks):
        if _is_gaussian(density):
            # What the other blocks say of the class acts as this block's prior.
            others = [score for place, score in enumerate(scores) if place != index]
            log_priors = sum(others, with_rank(head.log_priors, 2)) if others else head.log_priors
            informed = dataclasses.replace(head, log_priors=log_priors)
            parts.append(_true_rows(density, forms[index], cells, noise, informed))
        else:
            parts.append((cells, 0 * cells, jnp.ones(len(cells), bool)))
    means, deviations, are_valid = zip(*parts, strict=True)
    is_valid = jnp.stack(are_valid).all(axis=0)[:, None]
    columns = tuple(columns for columns, _ in model.parts)
    return [nan_unless(is_valid, join_columns(list(pieces), columns)) for pieces in (means, deviations)]


def _true_rows(
    density: Density, forms: Any, x: Float[Array, "rows d"], noise: Noise | None, head: Head
) -> tuple[Array, ...]:
    """The means, the deviations, and which rows could be scored."""
    gaussians = density.ellipsoids()
    found = kernels.true_rows(*observed(x, forms, True, noise), head)
    exponents = forms.scale.unit_exponents
    is_seen = ~jnp.isnan(x)
    mean = kernels.scale_columns(found["true_mean"], exponents)
    std = kernels.scale_columns(safe_sqrt(found["true_variance"]), exponents)
    # An ignored column holds the same value in every class.
    used = gaussians.used[None]
    mean = jnp.where(used, mean, gaussians.means[:1])
    std = jnp.where(used, std, 0)
    is_exact = is_seen & _has_no_error(noise)
    return jnp.where(is_exact, x, mean), jnp.where(is_exact, 0, std), ~jnp.isnan(found["true_mean"][:, 0])


def _has_no_error(noise: Any) -> Any:
    if noise is None:
        return np.True_
    errors = jnp.asarray(noise.errors())
    return with_rank(errors if noise.rank == 1 else errors.diagonal(axis1=-2, axis2=-1), 2) == 0
