"""The public fit of a tree."""

from collections.abc import Iterable, Sequence
from typing import Any

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._families.blocks.fitter import split_columns
from bayes_jax._families.tree.fitter import TreeFitter
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Dataset, read_source


@fits_collections(in_tasks=True)
def fit_tree(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    num_bins: int | str = "auto",
    smoothing: float | str = "auto",
    categorical: Sequence[Any] | ArrayInput | None = None,
    num_categories: int | NamedInput | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
) -> Model:
    """Bins the measurements, and lets each column depend on the class and on one other column.

    The dependencies form Chow and Liu's tree, which all classes share. A pair that says no more of each other
    than chance would is not linked. Gaps, Chernoff bounds and weights of evidence are exact. The fit takes
    time in proportion to the square of the number of columns, and cannot be traced.

    Args:
        num_bins: the most that a column gets. `"auto"` takes the one of 4, 8, 16 and 32 that best predicts
            each training row's class when it is left out.
        smoothing: each value of a parent gets so many more rows, spread as the column's values are in the
            whole class. `"auto"` chooses 5, 20 or 80 in the same way.

    The other arguments are those of `fit_independent`.

    Returns:
        A `Model` that also has `.parents`, the column that each one depends on, or -1; and `.edges`, with
        None for a categorical column. Its `.hub` is -1: only trees from `fit_best` may have one.

    >>> x = np.random.default_rng(0).normal(size=(2000, 3))
    >>> y = x[:, 0] * x[:, 2] > 0  # Neither column says anything by itself.
    >>> model = bj.fit_tree(x, y)
    >>> int(model.parents[2]), bj.decide(model, [[1.0, 0.0, 1.0], [1.0, 0.0, -1.0]]).tolist()
    (0, [1, 0])
    """
    source = read_source(x, y, weights, num_classes, labels, encode_text=True, missing=missing)
    coded = split_columns(source.schema, categorical)[1]
    return fit_model(
        TreeFitter(num_bins, smoothing, coded=coded, category_counts=num_categories), source, priors
    )
