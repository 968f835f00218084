"""`bayes-jax fit`: surveys the table, and then reads it again to gather its statistics."""

import collections
import dataclasses
import functools
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from bayes_jax._cli.arguments import FAMILIES
from bayes_jax._cli.fit_settings import FitSettings
from bayes_jax._cli.held_out import HeldOutTable
from bayes_jax._cli.main import with_flags
from bayes_jax._cli.options import data_columns, error_bar_columns, find_columns, open_cells
from bayes_jax._cli.outputs import (
    END_LINES,
    MAX_LINES,
    check_holds_no_data,
    check_output,
    shortened,
    temporary_files,
    writing,
)
from bayes_jax._cli.rule_options import read_rule
from bayes_jax._cli.survey import Column, survey
from bayes_jax._cli.table_fit import TableFit, check_model_size
from bayes_jax._cli.tables.cells import category_key
from bayes_jax._cli.tables.readers import Reader
from bayes_jax._cli.tables.spellings import MISSING, header_key
from bayes_jax._cli.training_table import TrainingTable
from bayes_jax._evaluation.performance import aligned
from bayes_jax._files.model_files import save_with_fit
from bayes_jax._inputs.names import first_few
from bayes_jax._kernels import in_float64


def run(arguments: Namespace) -> None:
    check_output(arguments.output, arguments.table, arguments.loss)
    check_holds_no_data(arguments.output)
    cells = open_cells(arguments, [arguments.label])
    reader = cells.reader
    label = reader.find(arguments.label)
    dropped, categorical, numeric = (
        set(find_columns(reader, own)) for own in (arguments.drop, arguments.categorical, arguments.numeric)
    )
    if clash := categorical & numeric:
        raise ValueError(f"Column {reader.names[min(clash)]!r} is given as both --categorical and --numeric.")
    families, usual = _named_families(arguments, reader, categorical)
    numeric |= families.keys()
    groups = [] if arguments.groups is None else [reader.find(arguments.groups)]
    reserved = {label, *dropped, *groups, *error_bar_columns(arguments, reader).values()}
    offered = {*data_columns(reader), *categorical, *numeric} - reserved
    features = [reader.find(reader.names[j]) for j in sorted(offered)]
    settings = FitSettings.from_options(arguments)
    # The smallest candidate sets the limit, since those that are too large are not tried.
    if arguments.auto:
        settings = dataclasses.replace(settings, covariance_type="tied_diag")

    def check_size(classes: int, numbers: list[int]) -> None:
        check_model_size(settings, classes, sum(families.get(j, usual) is None for j in numbers), 0)

    classes, surveyed = survey(cells, label, features, categorical, numeric, check_size)
    labels = classes.categories if len(classes.values) > 1 else tuple(classes.values)
    for value in classes.values.intersection(map(category_key, arguments.no_data)) - {"0", "1"}:
        warnings.warn(
            f"--no-data leaves labels alone, so {value} is a class. "
            f"To leave its rows out, pass --missing={value}.",
            stacklevel=1,
        )
    columns = {j: column for j, column in surveyed.items() if column.is_categorical is not None}
    if not columns:
        message = f"{reader.path} has no column of features beside {reader.names[label]!r}."
        raise ValueError(" ".join([message, *_describe_identifiers(surveyed.values())]))
    taken = (
        "categorical" if own.is_categorical else families.get(j, usual) or "gaussian"
        for j, own in columns.items()
    )
    settings = dataclasses.replace(settings, families=tuple(taken), has_error_bars=bool(arguments.error_bars))
    remarks = []
    with in_float64() if arguments.float64 else jax.enable_x64(False):
        has_costs = arguments.loss is not None or arguments.reject_cost is not None
        rule = read_rule(arguments, labels, None) if has_costs else None
        open_table = functools.partial(TrainingTable, arguments, cells, label, labels, columns)
        if arguments.auto or settings.calibrate:
            table = open_table(settings.families)
            sizes = tuple(map(len, table.categories))
            held_out = HeldOutTable(table.whole_rows(), labels, table.names, sizes, settings)
        if arguments.auto:
            settings, trials = held_out.choose(settings, rule)
            remarks += [
                f"\n{with_flags(str(trials))}\n",
                f"Chose {trials[0].name}, by {held_out.describe()}.",
            ]
        table = open_table(settings.families)
        with temporary_files() as open_file:
            model: Any = TableFit(table, settings, open_file).model()
        if settings.calibrate:
            model = held_out.calibrate(model, settings)
            remarks.append(f"Calibrated on {held_out.describe()}.")
        if not reader.has_header:
            model = model.with_feature_names(None)
        with writing(arguments.output):
            save_with_fit(arguments.output, model, rule, dataclasses.asdict(settings))
        by_class: dict[str, Any] = {"class": labels, "rows": table.rows, "prior": np.asarray(model.priors)}
        if settings.is_mixture:
            by_class["components"] = np.count_nonzero(model.blocks[0].model.proportions, axis=1)

    print(f"Fitted {table.rows.sum():,} rows of {reader.path}; wrote {arguments.output}.")
    _describe_gaps(classes, columns.values(), arguments.no_data)
    if table.unlabeled:
        print(f"Left out {table.unlabeled:,} rows with no label.")
    for remark in (*cells.remarks(), *_describe_identifiers(surveyed.values())):
        print(remark)
    lines = shortened(list(zip(*by_class.values(), strict=True)), table.rows, "classes")
    print(aligned([[], list(by_class), *lines, []]))
    print(_describe_columns(table, settings, surveyed), *remarks, sep="\n")


def _named_families(
    arguments: Namespace, reader: Reader, categorical: Collection[int]
) -> tuple[dict[int, str], str | None]:
    """The option of `FAMILIES` that names each column, and the one that takes `all` other numbers."""
    named: dict[int, str] = dict.fromkeys(categorical, "categorical")
    usual = None
    for option in FAMILIES:
        given = getattr(arguments, option)
        if given == ["all"] and "all" not in map(header_key, reader.names):
            if usual is not None:
                raise ValueError(f"Only one of --{usual} and --{option} can take all.")
            usual = option
            continue
        for j in find_columns(reader, given):
            if named.setdefault(j, option) != option:
                raise ValueError(f"Column {reader.names[j]!r} is given as both --{named[j]} and --{option}.")
    return {j: option for j, option in named.items() if option in FAMILIES}, usual


def _describe_gaps(classes: Column, features: Iterable[Column], no_data: Iterable[float]) -> None:
    """Says how the fit took each word that could be either a gap or a value."""
    columns = [classes, *(column for column in features if column.is_categorical)]
    gaps = {word for column in columns for word in column.gap_words if word.lower() not in ("", "nan")}
    values = {word for column in columns for word in column.values if word.lower() in MISSING}
    values |= classes.values.intersection(map(category_key, no_data))
    for words, meaning in ((gaps, "to mean missing"), (values, "for classes or categories")):
        if words:
            print(f"Took {', '.join(map(repr, sorted(words)))} {meaning}; --missing sets the words for gaps.")


def _describe_identifiers(columns: Iterable[Column]) -> list[str]:
    names = [column.name for column in columns if column.why_left_out]
    remark = f"Left out {first_few(names)[1:-1]}, which would only tell the rows apart."
    return [f"{remark} --numeric or --categorical takes a column in."] if names else []


def _describe_columns(table: TrainingTable, settings: FitSettings, surveyed: Mapping[int, Column]) -> str:
    """Says how the fit took each column of the table."""
    lines: list[list[Any]] = [["column", "taken as", "missing"]]
    taken = dict(zip(table.columns, zip(settings.families, table.gaps.tolist(), strict=True), strict=True))
    for j, name in enumerate(table.cells.reader.names):
        if j in taken:
            family, gaps = taken[j]
            if family == "categorical":
                lines.append([name, f"categorical, {len(surveyed[j].categories)} values", gaps])
            else:
                lines.append(
                    [name, FAMILIES.get(family, "Gaussian" + " mixture" * settings.is_mixture), gaps]
                )
        elif j in table.bars.values() and j != table.label:
            lines.append([name or "(no name)", "error bars"])
        elif j in table.groups:
            lines.append([name or "(no name)", "groups"])
        elif j != table.label:
            cause = f": {surveyed[j].why_left_out or 'empty'}" if j in surveyed else ""
            lines.append([name or "(no name)", f"left out{cause}"])
    # In a wide table, a few columns stand for those that were taken alike.
    kinds = collections.Counter[str]()
    shown = []
    for line in lines:
        kinds[line[1]] += 1
        if len(lines) <= MAX_LINES or kinds[line[1]] <= END_LINES:
            shown.append(line)
    others = [[f"({count - END_LINES:,} more)", kind] for kind, count in kinds.items() if count > END_LINES]
    return aligned(shown + others * (len(shown) < len(lines)))
