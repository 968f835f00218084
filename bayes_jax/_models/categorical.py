"""Classes of independent categorical features."""

from collections.abc import Iterable
from typing import Any, final

from jaxtyping import Array, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, float_dtype, namespace, nan_unless, widen
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.pytree import pytree, static, static_names
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import by_name, names_of
from bayes_jax._inputs.names import Categories, Names, as_labels, as_names
from bayes_jax._models.abilities import Quadric, Scorer
from bayes_jax._models.discrete import Discrete, from_table
from bayes_jax._models.priors import SUM_TOLERANCE


@final
@pytree
class Categorical(Discrete):
    """See `categorical`."""

    file_name = "categorical"
    missing_code = kernels.MISSING_CODE

    roots: Float[Array, "classes values"]
    prior_roots: Float[Array, " classes"]
    sizes: segments.Sizes = static()
    labels: Names = static_names()
    feature_names: Names | None = static_names()
    value_names: Categories | None = static_names()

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
) -> Categorical:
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
    names, sizes = as_labels(labels, len(tables[0])), tuple(table.shape[1] for table in tables)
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
    return from_table(Categorical, nan_unless(valid, table), sizes, priors, names, float_dtype(*tables))
