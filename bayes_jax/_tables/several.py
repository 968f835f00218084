"""Opens one table from any number of files."""

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import final

from bayes_jax._inputs.names import first_few
from bayes_jax._tables.csv_layout import TextOptions
from bayes_jax._tables.readers import Batch, Reader, find_files, is_parquet, name_for, open_reader
from bayes_jax._tables.spellings import header_key
from bayes_jax._tables.totals import TableBody


def open_body(
    patterns: Sequence[str],
    wanted: Collection[str],
    options: TextOptions,
    decimal: str | None,
    missing: Collection[str] | None,
    no_data: Collection[float],
) -> TableBody:
    first, *others = paths = find_files(patterns)
    if not others or all(map(is_parquet, paths)):
        return TableBody(open_reader(first, wanted, options, *others), decimal, missing, no_data)
    parts = [TableBody(open_reader(path, wanted, options), decimal, missing, no_data) for path in paths]
    body = TableBody(_Joined(parts), decimal, missing, no_data)
    body.has_totals, body.parts = False, parts
    return body


@final
class _Joined(Reader):
    """Each file has its own header and any row of totals. Columns are matched by name."""

    def __init__(self, parts: list[TableBody]) -> None:
        readers = [part.reader for part in parts]
        first = readers[0]
        for reader in readers:
            if (type(reader), reader.delimiter) != (type(first), first.delimiter):
                raise ValueError(
                    f"{reader.path} has another format or delimiter than {first.path}. Convert one."
                )
            found, expected = (Counter(map(header_key, each.names)) for each in (reader, first))
            if unshared := (found - expected) + (expected - found):
                raise ValueError(
                    f"{reader.path} has other columns than {first.path}: only one has {first_few(unshared)}."
                )
        self.parts = parts
        self.path = name_for([reader.path for reader in readers])
        self.files = [file for reader in readers for file in reader.files]
        self.names, self.has_header, self.delimiter = first.names, first.has_header, first.delimiter
        self.starts = [0]
        """The first row of each file that a pass has reached."""

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        rows = self.blank_rows = 0
        for number, part in enumerate(self.parts):
            reader = part.reader
            reader.keeps_blank_rows = self.keeps_blank_rows
            self.starts[number : number + 1] = [rows]
            places = {j: j if reader.names == self.names else reader.find(self.names[j]) for j in columns}
            for batch in part.batches(list(places.values())):
                rows += len(next(iter(batch.values())))
                yield {j: batch[place] for j, place in places.items()}
            self.blank_rows += reader.blank_rows

    def place(self, row: int) -> str:
        number = bisect.bisect_right(self.starts, row) - 1
        return self.parts[number].reader.place(row - self.starts[number])
