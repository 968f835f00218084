"""Discriminants and class boundaries as polynomials in the row."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    ArrayInput,
    as_float,
    is_concrete,
    namespace,
    nan_unless,
    narrow,
    safe_divide,
    safe_log,
    widen,
)
from bayes_jax._core.checks import require
from bayes_jax._core.products import einsum, matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._divergence.classes import PairIndex, checked_pair, has_chernoff_function
from bayes_jax._models.base import Model, check_model
from bayes_jax._models.discrete import Bernoulli, Categorical, Discrete
from bayes_jax._models.gaussian import LOG_SQRT_2PI, Gaussian

MAX_COEFFICIENTS = 2**28


@pytree
class Quadrics:
    """What `discriminant_coefficients` returns."""

    quadratic: Float[Array, "classes d d"]
    linear: Float[Array, "classes d"]
    constant: Float[Array, " classes"]


@pytree
class Boundary:
    """What `decision_boundary` returns."""

    quadratic: Float[Array, "d d"]
    linear: Float[Array, " d"]
    constant: Float[Array, ""]
    point: Float[Array, " d"]


class _Terms(NamedTuple):
    """Each class's coefficients and mean, in NumPy float64 unless they are traced."""

    quadratic: Any
    linear: Any
    constant: Any
    means: Any


def discriminant_coefficients(model: Model) -> Quadrics:
    """`log_discriminant` of each class as `x' quadratic x + linear' x + constant`.

    A binary feature enters as itself. A categorical one with `M` values takes `M` places in `x`, as its
    one-hot coding. Far from the origin the terms cancel, so score rows with `log_discriminant`.

    Returns:
        A record with `.quadratic` `(C, d, d)`, `.linear` `(C, d)` and `.constant` `(C,)`.

    Raises:
        ValueError: for Student-t and custom classes, and for a probability of 0, which has no finite
            logarithm.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.discriminant_coefficients(model).linear.tolist()
    [[0.0], [2.0]]
    """
    _check_families(model, "discriminant_coefficients")
    return Quadrics(*(narrow(part, model.dtype) for part in _terms(model)[:3]))


def decision_boundary(model: Model, *, pair: ArrayInput | None = None) -> Boundary:
    """The quadric that is 0 between two classes: the first's `discriminant_coefficients` less the second's.

    Returns:
        A record with `.quadratic`, `.linear`, `.constant` and `.point`: where a hyperplane cuts the line
        through the two means. That is NaN for a curved boundary, and for equal means.

    >>> model = bj.gaussian([[0.0, 0.0], [2.0, 4.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.decision_boundary(model).point.tolist()
    [1.0, 2.0]
    """
    _check_families(model, "decision_boundary")
    index = checked_pair(model, pair)
    index = np.asarray(index) if is_concrete(index) else index
    terms = _terms(model, index)
    xp = namespace(terms, index)
    both = _Terms(*(nan_unless(index[0] >= 0, xp.asarray(part)[index]) for part in terms))
    with np.errstate(invalid="ignore"):  # A zero prior makes the constant infinite.
        quadratic, linear, constant, gap = (part[0] - part[1] for part in both)
        slope = (linear * gap).sum()
        point = both.means[0] - gap * safe_divide((linear * both.means[0]).sum() + constant, slope)
    point = nan_unless((quadratic == 0).all() & (slope > 0) & xp.isfinite(constant), point)
    return Boundary(*(narrow(part, model.dtype) for part in (quadratic, linear, constant, point)))


def _check_families(model: Model, purpose: str) -> None:
    check_model(model)
    if not has_chernoff_function(model):
        raise ValueError(f"{purpose} needs Gaussian, Bernoulli or categorical columns. Use log_discriminant.")


def _terms(model: Model, needed: PairIndex | None = None) -> _Terms:
    """Assembles the blocks' coefficients in column order. They are right for the `needed` classes only."""
    sizes = model.by_column(lambda family: family.sizes if isinstance(family, Categorical) else None)
    widths = tuple(size or 1 for size in sizes)
    count = model.num_classes
    width = sum(widths)
    if count * width**2 > MAX_COEFFICIENTS:
        raise ValueError(
            f"{count} quadratic terms in {width:,} one-hot columns are too large. Use marginalize."
        )
    wide = jax.tree.map(widen, model) if is_concrete(model) else model
    xp = namespace(wide, needed)
    positions = segments.split(np.arange(width), widths)
    parts = [
        _discrete(block_model, needed)
        if isinstance(block_model, Discrete)
        else _gaussian(cast(Gaussian, block_model))
        for _, block_model in wide.blocks
    ]
    order = np.argsort(
        np.concatenate([positions[column] for block in wide.blocks for column in block.columns])
    )
    edges = np.cumsum([0] + [part.linear.shape[1] for part in parts])
    rows = [
        xp.pad(part.quadratic, ((0, 0), (0, 0), (low, width - high)))
        for part, low, high in zip(parts, edges, edges[1:], strict=False)
    ]
    with np.errstate(divide="ignore"):
        log_priors = np.log(wide.priors) if xp is np else safe_log(xp.asarray(wide.priors))
    terms = _Terms(
        xp.concatenate(rows, axis=1)[:, order][:, :, order],
        xp.concatenate([part.linear for part in parts], axis=1)[:, order],
        sum(part.constant for part in parts) + log_priors,
        xp.concatenate([part.means for part in parts], axis=1)[:, order],
    )
    valid = widen(model.is_valid()) > 0
    return _Terms(*(nan_unless(valid, part) for part in terms))


def _gaussian(model: Gaussian) -> _Terms:
    whitening = model.whitening()
    means = model.precise_means()
    factors = whitening.dense(whitening.blind_to(~model.used).factors)
    precisions = namespace(model).broadcast_to(matmul(factors.mT, factors), (*means.shape, means.shape[1]))
    linear = einsum("cij,cj->ci", precisions, means)
    log_normalizer = whitening.log_determinants() - as_float(model.used.sum(), means) * LOG_SQRT_2PI
    constant = log_normalizer - (linear * means).sum(axis=1) / 2
    return _Terms(-precisions / 2, linear, constant, means)


def _discrete(model: Discrete, needed: PairIndex | None) -> _Terms:
    table = model.table()
    xp = namespace(model, needed)
    if needed is not None:
        table = xp.where(xp.isin(xp.arange(len(table), dtype=needed.dtype), needed)[:, None], table, 1)
    valid = require(
        table != 0,
        lambda c, at: (
            f"Class {model.labels[c]!r} rules out a value of a discrete feature, so its coefficients are "
            "infinite. Fit with a positive smoothing."
        ),
    )
    logs = xp.log(nan_unless(valid, table))
    constant = xp.zeros(len(table), table.dtype)
    if isinstance(model, Bernoulli):
        # A binary feature enters as itself, so its coefficient is its log-odds.
        constant = logs[:, ::2].sum(axis=1)
        logs = logs[:, 1::2] - logs[:, ::2]
        table = table[:, 1::2]
    return _Terms(xp.zeros((*logs.shape, logs.shape[1]), table.dtype), logs, constant, table)
