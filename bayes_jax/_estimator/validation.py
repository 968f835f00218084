"""Reads rows and labels as the rest of the library does, and holds them to scikit-learn's conventions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.extras import needing
from bayes_jax._inputs.arrays import as_array, is_sparse
from bayes_jax._inputs.columns import as_coded
from bayes_jax._inputs.labels import as_label_array
from bayes_jax._inputs.matching import axis_of
from bayes_jax._inputs.names import Categories, Names, find_names, first_few
from bayes_jax._inputs.rows import Features, Rows, SparseRows, read_features, read_rows
from bayes_jax._inputs.schema import encode
from bayes_jax._inputs.tables import Table, any_table

with needing("sklearn"):
    from sklearn.utils.validation import check_array, column_or_1d, validate_data


def table_of(X: Any, keys: Names | None) -> Table | None:
    """The columns of `X`, in the order of the fit's `keys`; or None if it is one array of numbers."""
    table = any_table(X)
    if table is None or len(table.row_shape) != 1:
        return None
    places = find_names(axis_of(X), keys, "X")
    return (table if places is None else table.select(places)).cached()


def check_names(estimator: Any, X: Any, y: Any = "no_validation", *, reset: bool) -> None:
    """Sets or checks `feature_names_in_`."""
    validate_data(estimator, X, y, reset=reset, skip_check_array=True, ensure_2d=False)


def read_numbers(estimator: Any, X: Any, table: Table | None) -> Rows:
    """Booleans, and text that spells numbers, count as those numbers."""
    try:
        x = X if is_sparse(X) else as_array(X, "X") if table is None else table.numbers("X")
    except ValueError as error:
        if "must be real" in str(error):  # scikit-learn's checks ask for its own words.
            raise ValueError(f"Complex data not supported: {error}") from None
        raise
    return _checked(estimator, x)


def read_mixed(estimator: Any, X: Any, table: Table | None, weights: Any) -> Features:
    """The rows of a fit, with codes in the columns that `fit_independent` takes for categories."""
    if table is None:
        return Features(read_numbers(estimator, X, table), None, None)
    features = read_features(table, weights, with_text=True)
    return features._replace(x=_checked(estimator, features.x))


def read_coded(estimator: Any, X: Any, table: Table | None, categories: Categories) -> Rows:
    """The rows to be scored by a model that has categories. A value that it has not seen is a gap."""
    if table is None:
        return _checked(estimator, X if is_sparse(X) else read_rows(X, None, categories))
    check_width(estimator, len(table.keys))
    x = encode(table, categories)
    for j, known in enumerate(categories):
        if known and (is_unseen := x[:, j] == len(known)).any():
            column = as_coded(table.column(j))
            kinds = {isinstance(value, str | bytes) for value in known}
            for place in np.unique(column.places[is_unseen]):
                if isinstance(value := column.values[place], str | bytes) not in kinds:
                    raise ValueError(
                        f"X has {value!r} in column {table.keys[j]!r}, whose categories are of another type: "
                        f"{first_few(known)}. Give the column the type that it had in the fit."
                    )
            x[is_unseen, j] = np.nan
    return _checked(estimator, x)


def without_unseen_codes(x: Rows, rows: Int[np.ndarray, " rows"], sizes: tuple[int | None, ...]) -> Rows:
    """A copy of those rows, with a gap for each code beyond its column's table."""
    limits = np.array([size or np.inf for size in sizes])

    def hidden(cells: Any, limit: Any) -> Any:
        return np.where((cells >= limit) & (cells == np.floor(cells)), np.nan, cells)

    if not isinstance(x, SparseRows):
        return hidden(np.asarray(x[rows]), limits)
    matrix = x.matrix[rows]
    matrix.data = hidden(matrix.data, limits[matrix.indices])
    return SparseRows(matrix)


def _checked(estimator: Any, x: Any) -> Rows:
    """Rows on an accelerator stay there, in their precision. Any others become float64."""
    if kernels.is_on_accelerator(x) and x.ndim == 2 and x.size and not jnp.isinf(x).any():
        return x
    x = check_array(
        x if is_sparse(x) else np.asarray(x),
        accept_sparse="csr",
        dtype=np.float64,
        ensure_all_finite="allow-nan",
        estimator=estimator,
        input_name="X",
    )
    return SparseRows(x) if is_sparse(x) else x


def check_width(estimator: Any, width: int) -> None:
    if width != estimator.n_features_in_:
        raise ValueError(
            f"X has {width} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )


def read_targets(y: Any, *, warn: bool) -> Shaped[np.ndarray, " rows"]:
    return column_or_1d(as_label_array(y), warn=warn)


def check_same_kind(y: Shaped[np.ndarray, " rows"], classes: Shaped[np.ndarray, " classes"]) -> None:
    """Text never equals a number, so every row would count as wrong."""
    types = set(map(type, y if y.dtype == object else y[:1])) | {type(classes[0])}
    if len({(issubclass(kind, str), issubclass(kind, bytes)) for kind in types}) > 1:
        raise ValueError(
            f"Mix of label input types (string and number): y has {first_few(dict.fromkeys(y.tolist()))}, "
            f"and the classes are {first_few(classes.tolist())}."
        )
