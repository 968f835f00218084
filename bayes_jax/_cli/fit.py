"""`bayes-jax fit`: surveys the table, and then reads it again to gather its statistics."""

import dataclasses
import tempfile
from argparse import Namespace
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from bayes_jax._cli.options import check_output, error_bar_columns, find_columns, open_cells
from bayes_jax._cli.survey import survey
from bayes_jax._cli.table_fit import TableFit
from bayes_jax._evaluation.performance import aligned
from bayes_jax._files.model_files import save


def run(arguments: Namespace) -> None:
    check_output(arguments.output, arguments.table)
    cells = open_cells(arguments, [arguments.label])
    reader = cells.reader
    label = reader.find(arguments.label)
    dropped, categorical, numeric = (
        find_columns(reader, own) for own in (arguments.drop, arguments.categorical, arguments.numeric)
    )
    if clash := set(categorical) & set(numeric):
        raise ValueError(f"Column {reader.names[min(clash)]!r} is given as both --categorical and --numeric.")
    # A nameless column is a saved row index, or what follows a last delimiter.
    named = [j for j, name in enumerate(reader.names) if name and not name.startswith("__index_level_")]
    bars = error_bar_columns(arguments, reader)
    features = [reader.find(reader.names[j]) for j in named if j not in (label, *dropped, *bars.values())]
    labels, surveyed = survey(cells, label, features, categorical, numeric)
    columns = {j: column for j, column in surveyed.items() if column.is_categorical is not None}
    if not columns:
        raise ValueError(f"{reader.path} has no column of features beside {reader.names[label]!r}.")
    with jax.enable_x64(arguments.float64), tempfile.TemporaryFile() as spool:
        fit = TableFit(arguments, cells, labels, columns, spool)
        fit.read(label)
        model: Any = fit.model()
        if not reader.has_header:
            model = dataclasses.replace(model, feature_names=None)
        save(arguments.output, model)
        priors = np.asarray(model.priors)

    print(f"Fitted {fit.rows.sum():,} rows of {reader.path}; wrote {arguments.output}.")
    if cells.gap_words:
        words = ", ".join(map(repr, sorted(cells.gap_words)))
        print(f"Took {words} to mean missing; --missing sets those words.")
    if fit.unlabeled:
        print(f"Left out {fit.unlabeled:,} rows with no label.")
    print(aligned([[], ["class", "rows", "prior"], *zip(labels, fit.rows, priors, strict=True), []]))
    print(_describe_columns(fit, label, surveyed))


def _describe_columns(fit: TableFit, label: int, surveyed: Collection[int]) -> str:
    """Says how the fit took each column of the table."""
    lines: list[list[Any]] = [["column", "taken as", "missing"]]
    for j, name in enumerate(fit.cells.reader.names):
        if j in fit.columns:
            column = fit.columns[j]
            family = f"categorical, {len(column.categories)} values" if column.is_categorical else "Gaussian"
            lines.append([name, family, fit.gaps[j]])
        elif j in fit.bars.values() and j != label:
            lines.append([name or "(no name)", "error bars"])
        elif j != label:
            lines.append([name or "(no name)", "left out: empty" if j in surveyed else "left out"])
    return aligned(lines)
