"""Classes of independent categorical features."""

from collections.abc import Iterable
from typing import Any, final

import numpy as np
from jaxtyping import Array, Float

from bayes_jax import _kernels as kernels
from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, float_dtype, namespace, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree, static
from bayes_jax._families.discrete.density import Discrete
from bayes_jax._families.discrete.fitter import DiscreteFitter
from bayes_jax._families.discrete.more_classes import fit_in_same_tables, roots_with_room
from bayes_jax._families.discrete.tallies import largest_codes
from bayes_jax._fitting.family import Family, NewClasses
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name, names_of
from bayes_jax._inputs.names import as_labels, as_names
from bayes_jax._inputs.schema import MAX_CATEGORIES
from bayes_jax._models.abilities import Quadric, Scorer
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model
from bayes_jax._models.priors import SUM_TOLERANCE, probability_roots
from bayes_jax._sources.source import Dataset, read_source


@final
@pytree
class Categorical(Discrete):
    """See `categorical`."""

    file_name = "categorical"
    missing_code = kernels.MISSING_CODE

    roots: Float[Array, "classes values"]
    sizes: segments.Sizes = static()

    @property
    def probabilities(self) -> tuple[Float[AnyArray, "... classes _"], ...]:
        return tuple(segments.split(self.table(), self.sizes))

    def scorer(self, *, whole: bool) -> Scorer:
        return Scorer(kernels.lookup, kernels.Table(self.log_table(), self.sizes))

    def quadric(self) -> Quadric:
        return Quadric(self.sizes, self.one_hot_polynomials)


def categorical(
    probabilities: Iterable[ArrayInput],
    priors: NamedInput | None = None,
    *,
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model of independent features, where feature `i` takes the codes `0..M_i - 1`.

    A row with any other value is `INVALID`, except that `missing=True` reads -1 as a gap.

    Args:
        probabilities: one `(C, M_i)` table for each feature. Each of its rows must sum to 1 within
            0.01, and may have zeros.
        priors: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.probabilities`, as a tuple of tables.

    >>> color, size = [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [[0.5, 0.5], [0.4, 0.6]]
    >>> bj.decide(bj.categorical([color, size]), [[0, 1], [2, 0], [3, 0]]).tolist()
    [0, 1, -3]
    """
    expected = "probabilities must hold one table of shape (classes, values) for each feature"
    labels = None if labels is None else as_names(labels, None, "labels")
    try:
        given = list(probabilities)
    except TypeError:
        raise ValueError(f"{expected}; got {probabilities!r}.") from None
    classes = labels or next(filter(None, (names_of(table, -2) for table in given)), None)
    tables = [by_name(table, "probabilities", classes, None) for table in given]
    if not tables or any(t.ndim != 2 or t.size == 0 or len(t) != len(tables[0]) for t in tables):
        raise ValueError(f"{expected}; got shapes {[table.shape for table in tables]}.")
    names = as_labels(labels, len(tables[0]))
    sizes = tuple(table.shape[1] for table in tables)
    wide = [widen(table) for table in tables]
    table = namespace(wide).concatenate(wide, axis=1)
    valid = require(
        table >= 0,
        lambda c, at: (
            f"Feature {segments.owners(sizes)[at]} has a probability of {host_value(table)[c, at]} in class "
            f"{names[c]!r}; it must be 0 or more."
        ),
    )
    totals = segments.total(table, sizes)
    valid &= require(
        namespace(totals).abs(totals - 1) <= SUM_TOLERANCE,
        lambda c, j: (
            f"The probabilities of feature {j} in class {names[c]!r} sum to "
            f"{host_value(totals)[c, j]:g}, not 1. Each table is (classes, values)."
        ),
    )
    roots = probability_roots(nan_unless(valid, table), float_dtype(*tables))
    return Model.of(Categorical(roots, sizes), priors, names)


@final
class CategoricalFitter(DiscreteFitter):
    density = Categorical


@fits_collections(in_tasks=True)
def fit_categorical(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    smoothing: ArrayInput = 1.0,
    num_categories: int | NamedInput | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Model:
    """Fits independent categorical features: `(count + smoothing) / (rows + M smoothing)` in each class.

    Args:
        x: a column of numbers holds codes from 0. Any other column (text, Booleans, pandas' `category`)
            is coded by its sorted values, which the model keeps in `.categories`.
        smoothing: a count added to each value. With 0, a value that a class never had is impossible in it.
        num_categories: `M`, for all columns of codes or for each feature. By default, one more than the
            largest code. A traced `x` needs it.
        missing: leaves NaN, nulls and the code -1 out of their feature's counts.

    The other arguments are those of `fit_gaussian`.

    >>> model = bj.fit_categorical([["red"], ["red"], ["blue"]], [0, 0, 1])
    >>> model.categories, bj.decide(model, [["blue"], ["green"]]).tolist()
    ((('blue', 'red'),), [1, -3])
    """
    source = read_source(x, y, weights, num_classes, labels, encode_text=True, missing=missing)
    return fit_model(CategoricalFitter(smoothing, num_categories), source, priors)


def _extend(old: Categorical, new: NewClasses) -> tuple[Density, Density]:
    """The tables get the new rows' categories, and in a column of bare codes, all up to the largest there."""
    largest = np.max([largest_codes(piece) for piece in new.data.dense_pieces()], axis=0)
    names = new.data.categories or (None,) * len(largest)
    # A code beyond the limit is left for the fit to refuse.
    sizes = tuple(
        len(values) if values else max(size, int(code) + 1) if code < MAX_CATEGORIES else size
        for values, size, code in zip(names, old.sizes, largest, strict=True)
    )
    if sizes != old.sizes:
        old = Categorical(roots_with_room(old, list(map(np.arange, old.sizes)), sizes, new), sizes)
    return old, fit_in_same_tables(CategoricalFitter, old, new)


FAMILY = Family(CategoricalFitter, (Categorical,), extend=_extend)
