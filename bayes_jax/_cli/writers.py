"""Writes a table a batch at a time: Parquet, or CSV and TSV with or without gzip."""

import contextlib
import gzip
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from bayes_jax._core.disk import writing
from bayes_jax._files.atomic import atomic_write
from bayes_jax._tables.cells import is_number, plain

DELIMITERS = {".csv": ",", ".tsv": "\t"}
FORMULA = r"^(\s*[-=+@＝＋－＠]|[\t\r])"
SIGNED_NUMBER = r"^([-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|-\d{1,3}((,\d{3})+(\.\d*)?|(\.\d{3})+(,\d*)?))$"
"""These start as a formula does, but a spreadsheet reads them as numbers. A telephone number is none."""


@contextlib.contextmanager
def table_writer(path: str | None, types: Mapping[str, Any]) -> Iterator[Callable[[Any], None]]:
    """Yields a function that writes Arrow record batches: to `path`, or else as CSV to standard output.

    Parquet needs `types` for the columns whose type changes from batch to batch.
    """
    if path is None:
        yield _text_writer(sys.stdout.buffer, ",")
        sys.stdout.buffer.flush()
        return
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in DELIMITERS and not name.endswith(".parquet"):
        raise ValueError(
            f"The output {path} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet. Spreadsheets open .csv."
        )
    with writing(path), contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(atomic_write(path))
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file))
        is_text = suffix in DELIMITERS
        yield _text_writer(file, DELIMITERS[suffix]) if is_text else _parquet_writer(file, types, stack)


def common_types(schemas: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """For each column that the parts of a folder store differently, a type that holds them all."""
    types = {}
    for name in names:
        stored = {schema.field(name).type for schema in schemas if name in schema.names}
        if len(stored) > 1:
            try:
                parts = [pa.schema({name: kind}) for kind in stored]
                types[name] = pa.unify_schemas(parts, promote_options="permissive").types[0]
            except pa.ArrowException:
                types[name] = pa.string()
    return types


def _parquet_writer(
    file: Any, types: Mapping[str, Any], stack: contextlib.ExitStack
) -> Callable[[Any], None]:
    writer = None

    def write(batch: Any) -> None:
        nonlocal writer
        if writer is None:
            repetitive = [field.name for field in batch.schema if not pa.types.is_floating(field.type)]
            schema = pa.schema((field.name, types.get(field.name, field.type)) for field in batch.schema)
            writer = stack.enter_context(
                pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=repetitive)
            )
        try:
            same = batch if batch.schema == writer.schema else batch.cast(writer.schema)
        except pa.ArrowException as error:
            raise ValueError(f"A kept column changes its type ({error}). Write CSV instead.") from None
        writer.write_batch(same)

    return write


def _text_writer(file: Any, delimiter: str) -> Callable[[Any], None]:
    """Joins the cells itself, because Arrow's own writer would put quotes around every piece of text."""
    has_header = False

    def write_lines(columns: list[Any]) -> None:
        cells = pc.binary_join_element_wise(*(_safe_text(column, delimiter) for column in columns), delimiter)
        lines = pc.binary_join_element_wise(cells, "\n", "")
        if len(lines):
            file.write(lines.buffers()[2][: int(np.frombuffer(lines.buffers()[1], np.int32)[len(lines)])])

    def write(batch: Any) -> None:
        nonlocal has_header
        if not has_header:
            write_lines([pa.array([name]) for name in batch.schema.names])
            has_header = True
        write_lines(batch.columns)

    return write


def _safe_text(cells: Any, delimiter: str) -> Any:
    """Quotes the cells that need it. Text that a spreadsheet would take for a formula gets an apostrophe."""
    try:
        text = plain(cells).cast(pa.string()).fill_null("")
    except pa.ArrowException:
        raise ValueError(
            f"A kept column of {cells.type} cannot be written as text. Write Parquet instead."
        ) from None
    if is_number(cells):
        return text
    formula = pc.and_not(*(pc.match_substring_regex(text, pattern) for pattern in (FORMULA, SIGNED_NUMBER)))
    text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, f'[{delimiter};\t"\r\n]'), quoted, text)
