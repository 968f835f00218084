"""Discriminants and class boundaries as polynomials in the row."""

import jax
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import is_concrete, namespace, nan_unless, narrow, safe_divide, safe_log, widen
from bayes_jax._core.pytree import pytree
from bayes_jax._divergence.classes import checked_pair
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._models.abilities import Polynomials, Quadric
from bayes_jax._models.chernoff import PairIndex
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model, check_model, refuse_calibrated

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


def discriminant_coefficients(model: Model) -> Quadrics:
    """`log_discriminant` of each class as `x' quadratic x + linear' x + constant`.

    A binary feature enters as itself. A categorical one with `M` values takes `M` places in `x`, as its
    one-hot coding. For counts, the factorials that all classes share are left out. Far from the origin the
    terms cancel, so score rows with `log_discriminant`.

    Returns:
        A record with `.quadratic` `(C, d, d)`, `.linear` `(C, d)` and `.constant` `(C,)`.

    Raises:
        ValueError: for Student-t, binned and custom classes, and for a probability or rate of 0, which has
            no finite logarithm.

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
        through the two means. That is NaN for a curved boundary, for equal means, and for multinomial classes
        without a total.

    >>> model = bj.gaussian([[0.0, 0.0], [2.0, 4.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.decision_boundary(model).point.tolist()
    [1.0, 2.0]
    """
    refuse_calibrated(model, "decision_boundary")
    _check_families(model, "decision_boundary")
    index = checked_pair(model, pair)
    index = np.asarray(index) if is_concrete(index) else index
    terms = _terms(model, index)
    xp = namespace(terms, index)
    both = Polynomials(*(nan_unless(index[0] >= 0, xp.asarray(part)[index]) for part in terms))
    with np.errstate(invalid="ignore"):  # A zero prior makes the constant infinite.
        quadratic, linear, constant, gap = (part[0] - part[1] for part in both)
        slope = (linear * gap).sum()
        point = both.means[0] - gap * safe_divide((linear * both.means[0]).sum() + constant, slope)
    point = nan_unless((quadratic == 0).all() & (slope > 0) & xp.isfinite(constant), point)
    return Boundary(*(narrow(part, model.dtype) for part in (quadratic, linear, constant, point)))


def _check_families(model: Model, purpose: str) -> None:
    check_model(model)
    if any(density.quadric() is None for _, density in model.parts):
        raise ValueError(
            f"{purpose} needs Gaussian, Bernoulli or categorical columns, or counts. Use log_discriminant."
        )


def _quadric(density: Density) -> Quadric:
    quadric = density.quadric()
    assert quadric is not None
    return quadric


def _terms(model: Model, needed: PairIndex | None = None) -> Polynomials:
    """Assembles the blocks' coefficients in column order. They are right for the `needed` classes only."""
    widths = model.by_column(lambda density: _quadric(density).widths)
    count = model.num_classes
    width = sum(widths)
    if count * width**2 > MAX_COEFFICIENTS:
        raise ValueError(
            f"{count} quadratic terms in {width:,} columns or one-hot codes are too large. Use marginalize."
        )
    wide = jax.tree.map(widen, model) if is_concrete(model) else model
    xp = namespace(wide, needed)
    positions = segments.split(np.arange(width), widths)
    parts = [_quadric(density).polynomials(needed, model.naming(columns)) for columns, density in wide.parts]
    order = np.argsort(np.concatenate([positions[column] for columns, _ in wide.parts for column in columns]))
    edges = np.cumsum([0] + [part.linear.shape[1] for part in parts])
    rows = [
        xp.zeros((count, high - low, width), part.linear.dtype)
        if part.quadratic is None
        else xp.pad(part.quadratic, ((0, 0), (0, 0), (low, width - high)))
        for part, low, high in zip(parts, edges, edges[1:], strict=False)
    ]
    with np.errstate(divide="ignore"):
        log_priors = np.log(wide.priors) if xp is np else safe_log(xp.asarray(wide.priors))
    terms = Polynomials(
        xp.concatenate(rows, axis=1)[:, order][:, :, order],
        xp.concatenate([part.linear for part in parts], axis=1)[:, order],
        sum(part.constant for part in parts) + log_priors,
        xp.concatenate([part.means for part in parts], axis=1)[:, order],
    )
    valid = widen(model.is_valid()) > 0
    return Polynomials(*(nan_unless(valid, part) for part in terms))
