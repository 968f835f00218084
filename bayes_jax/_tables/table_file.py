"""`open_table`: a table in a file as the rows of a fit."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, final

from bayes_jax._core.extras import needing
from bayes_jax._inputs.names import as_names
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, Source


@final
@dataclasses.dataclass(frozen=True)
class TableFile(Dataset):
    """See `open_table`."""

    paths: Sequence[str]
    drop: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    no_data: Sequence[float]
    missing_values: Sequence[str] | None
    delimiter: str | None
    header_line: int | None
    decimal: str | None
    encoding: str | None

    def labeled_by(
        self,
        column: Any,
        labels: Iterable[Any] | None,
        *,
        encode_text: bool,
        missing: bool,
        noise: Noise | None,
    ) -> Source:
        with needing("tables"):
            from bayes_jax._tables.columns import without_numbers
            from bayes_jax._tables.csv_layout import TextOptions
            from bayes_jax._tables.several import open_body
            from bayes_jax._tables.training_table import TrainingTable
        if not isinstance(column, str | int):
            raise ValueError("For a table in a file, y must be the name of its column of labels.")
        options = TextOptions(self.encoding, self.delimiter, self.header_line, self.missing_values or ())
        wanted = without_numbers([column])
        cells = open_body(self.paths, wanted, options, self.decimal, self.missing_values, self.no_data)
        reader = cells.reader
        named = (set(map(reader.find, names)) for names in (self.drop, self.categorical, self.numeric))
        table = TrainingTable(cells, reader.find(column), *named)  # type: ignore[arg-type]
        for name, values in zip(table.names, table.categories, strict=True):
            if values not in (None, (False, True)) and not encode_text:
                raise ValueError(
                    f"The column {name!r} has categories. Use fit_independent, or drop=[{name!r}]."
                )
        if labels is not None:
            table.order_classes(as_names(labels, None, "labels"))
        table.template = {
            "feature_names": table.names if reader.has_header else None,
            "missing": missing,
            "noise": noise,
        }
        table.template |= {} if encode_text else {"categories": None}
        table.warns = True
        return table


def open_table(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    no_data: Sequence[float] = (),
    missing_values: Sequence[str] | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> TableFile:
    """A table in a file, for the `x` of a fit whose `y` is then the name of the column of labels.

    The fit reads it as `bayes-jax fit` does: twice, in memory that does not grow with the rows. It warns of
    what it leaves out, such as IDs, rows with no label, or a row of totals. It needs the extra `tables`.
    Name columns in the fit's arguments: positions there count only the features.

    Args:
        path: a CSV or TSV file, which may be gzipped; a Parquet file or folder; or a `.npy` file. It may be a
            list of those, or a pattern such as `"days/*.csv"`.
        drop: the columns to leave out.
        categorical: columns that hold categories, though they look like numbers.
        numeric: columns that hold measurements, though they look like codes or IDs.
        no_data: numbers that mark a gap, such as -999. A fit takes gaps with `missing=True`.
        missing_values: the words that mark a gap, in place of NA, null, ? and the like.
        delimiter, header_line, decimal, encoding: they are found from a text file by default. The line 0
            means that there is no header, and the columns are then called 0, 1 and so on.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "fish.csv")
    ...     _ = path.write_text("length;kind\\n1,5;bass\\n2,5;bass\\n6,0;pike\\n8,0;pike\\n")
    ...     bj.fit_gaussian(bj.open_table(path), "kind").means.tolist()
    [[2.0], [7.0]]
    """
    lists: dict[str, Any] = {"drop": drop, "categorical": categorical, "numeric": numeric, "no_data": no_data}
    for name, values in (
        lists | {"missing_values": () if missing_values is None else missing_values}
    ).items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise ValueError(f"{name} must be a list; got {values!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise ValueError(
            f"delimiter must be one ASCII character, and no quote or line break; got {delimiter!r}."
        )
    drop, categorical, numeric, no_data = map(tuple, lists.values())
    words = None if missing_values is None else tuple(missing_values)
    paths = tuple(os.fspath(one) for one in ([path] if isinstance(path, str | os.PathLike) else path))
    if not paths:
        raise ValueError("path must name a file at least.")
    return TableFile(
        paths, drop, categorical, numeric, no_data, words, delimiter, header_line, decimal, encoding
    )
