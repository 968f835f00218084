"""`bayes-jax fit`: surveys the table, and then reads it again to gather its statistics."""

import collections
import dataclasses
import functools
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from bayes_jax._cli.fit_settings import FitSettings
from bayes_jax._cli.held_out import HeldOutTable
from bayes_jax._cli.main import with_flags
from bayes_jax._cli.options import error_bar_columns, find_columns, open_cells, place_error_bars
from bayes_jax._cli.outputs import END_LINES, MAX_LINES, check_holds_no_data, check_output, shortened
from bayes_jax._cli.rule_options import read_priors, read_rule
from bayes_jax._core.disk import writing
from bayes_jax._evaluation.performance import aligned
from bayes_jax._families import FAMILIES, flagged
from bayes_jax._families.registry import family_named
from bayes_jax._files.model_files import save_with_fit
from bayes_jax._fitting.running import fit_model
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model
from bayes_jax._tables.cells import category_key
from bayes_jax._tables.readers import Reader, find_files
from bayes_jax._tables.spellings import MISSING, header_key
from bayes_jax._tables.survey import Column
from bayes_jax._tables.training_table import TrainingTable


def run(arguments: Namespace) -> None:
    check_output(arguments.output, *find_files(arguments.table), arguments.loss)
    check_holds_no_data(arguments.output)
    table, settings = _surveyed(arguments)
    labels = table.labels
    remarks = []
    sizes = tuple(len(values) for values in table.categories if values)
    with in_float64() if arguments.float64 else jax.enable_x64(False):
        has_costs = arguments.loss is not None or arguments.reject_cost is not None
        rule = read_rule(arguments, labels, None) if has_costs else None
        if arguments.auto or settings.calibrate:
            held_out = HeldOutTable(table.read("sampling"), labels, table.names, sizes, settings)
        fit_all = functools.partial(_fitted, table, sizes)
        if arguments.auto:
            found, settings = held_out.choose(settings, rule, fit_all)
            model = found.model
            remarks += [
                f"\n{with_flags(str(found))}\n",
                f"Chose {'; '.join(found.member_names)}, by {held_out.describe()}.",
            ]
        elif settings.calibrate:
            model = held_out.calibrate(fit_all(settings), settings)
            remarks.append(f"Calibrated on {held_out.describe()}.")
        else:
            model = fit_all(settings)
        if not table.cells.reader.has_header:
            model = dataclasses.replace(model, feature_names=None)
        with writing(arguments.output):
            save_with_fit(arguments.output, model, rule, dataclasses.asdict(settings))
        by_class: dict[str, Any] = {"class": labels, "rows": table.rows, "prior": np.asarray(model.priors)}
        if settings.is_mixture:
            by_class["components"] = np.count_nonzero(model.blocks[0].model.proportions, axis=1)
    print(f"Fitted {table.rows.sum():,} rows of {table.cells.reader.path}; wrote {arguments.output}.")
    _describe_gaps(table.classes, table.columns.values(), arguments.no_data)
    for remark in (*table.remarks_on_rows(), *table.remarks_on_identifiers()):
        print(with_flags(remark))
    lines = shortened(list(zip(*by_class.values(), strict=True)), table.rows, "classes")
    print(aligned([[], list(by_class), *lines, []]))
    print(_describe_columns(table, settings), *remarks, sep="\n")


def _fitted(table: TrainingTable, sizes: tuple[int, ...], settings: FitSettings) -> Model:
    """`sizes` has the number of values of each categorical column."""
    _take_as(table, settings)
    priors = read_priors(settings.priors, table.labels)
    measured = len(table.measured)
    settings.check_size(len(table.labels), measured, sum(sizes) + len(table.names) - len(sizes) - measured)
    if (options := settings.gaussian_options()) and not measured:
        raise ValueError(f"{options[0]} is for columns of measurements, and the table has none.")
    model, info = fit_model(settings.fitter(table.names, sizes), table, priors, return_info=True)
    if not info.converged:
        warnings.warn(info.cause or "EM did not settle. Try --shrinkage auto.", stacklevel=1)
    return model


def _surveyed(arguments: Namespace) -> tuple[TrainingTable, FitSettings]:
    cells = open_cells(arguments, [arguments.label])
    reader = cells.reader
    label = cells.reader.find(arguments.label)
    dropped, categorical, numeric = (
        find_columns(reader, names) for names in (arguments.drop, arguments.categorical, arguments.numeric)
    )
    families, usual = _named_families(arguments, reader, categorical)
    groups = [] if arguments.groups is None else [reader.find(arguments.groups)]
    bars = error_bar_columns(arguments, reader)
    settings = FitSettings.from_options(arguments)
    # The smallest candidate sets the limit, since those that are too large are not tried.
    if arguments.auto:
        settings = dataclasses.replace(settings, covariance_type="tied_diag")

    def check_size(classes: int, numbers: list[int]) -> None:
        settings.check_size(classes, sum(families.get(j, usual) is None for j in numbers), 0)

    left_out = {*dropped, *groups, *bars.values()}
    table = TrainingTable(cells, label, left_out, categorical, {*numeric, *families}, check_size)
    for value in table.classes.values.intersection(map(category_key, arguments.no_data)) - {"0", "1"}:
        warnings.warn(
            f"--no-data leaves labels alone, so {value} is a class. "
            f"To leave its rows out, pass --missing={value}.",
            stacklevel=1,
        )
    taken = (
        "categorical" if column.is_categorical else families.get(j, usual) or "gaussian"
        for j, column in table.columns.items()
    )
    settings = dataclasses.replace(settings, families=tuple(taken), has_error_bars=bool(bars))
    _take_as(table, settings)
    table.bars = place_error_bars(bars, {k: table.names[k] for k in table.measured})
    table.groups = groups
    return table, settings


def _take_as(table: TrainingTable, settings: FitSettings) -> None:
    """Tells the table which values each family can take, so that its errors name their lines."""
    table.measured = settings.blocks.get("gaussian", ())
    table.ranges = {}
    for flag, family in flagged().items():
        if places := settings.blocks.get(flag):
            allowed = family_named(family).fitter.value_range
            table.ranges[places] = allowed.test if allowed else np.isfinite, f"--{flag}"


def _named_families(
    arguments: Namespace, reader: Reader, categorical: Collection[int]
) -> tuple[dict[int, str], str | None]:
    """The option of a family that names each column, and the one that takes `all` other numbers."""
    named: dict[int, str] = dict.fromkeys(categorical, "categorical")
    usual = None
    for option in flagged():
        given = getattr(arguments, option)
        if given == ["all"] and "all" not in map(header_key, reader.names):
            if usual is not None:
                raise ValueError(f"Only one of --{usual} and --{option} can take all.")
            usual = option
            continue
        for j in find_columns(reader, given):
            if named.setdefault(j, option) != option:
                raise ValueError(f"Column {reader.names[j]!r} is given as both --{named[j]} and --{option}.")
    return {j: option for j, option in named.items() if option in flagged()}, usual


def _describe_gaps(classes: Column, features: Iterable[Column], no_data: Iterable[float]) -> None:
    """Says how the fit took each word that could be either a gap or a value."""
    columns = [classes, *(column for column in features if column.is_categorical)]
    gaps = {word for column in columns for word in column.gap_words if word.lower() not in ("", "nan")}
    values = {word for column in columns for word in column.values if word.lower() in MISSING}
    values |= classes.values.intersection(map(category_key, no_data))
    for words, meaning in ((gaps, "to mean missing"), (values, "for classes or categories")):
        if words:
            print(f"Took {', '.join(map(repr, sorted(words)))} {meaning}; --missing sets the words for gaps.")


def _describe_columns(table: TrainingTable, settings: FitSettings) -> str:
    """Says how the fit took each column of the table."""
    lines: list[list[Any]] = [["column", "taken as", "missing"]]
    taken = dict(zip(table.columns, zip(settings.families, table.gaps.tolist(), strict=True), strict=True))
    for j, name in enumerate(table.cells.reader.names):
        if j in taken:
            family, gaps = taken[j]
            if family == "categorical":
                lines.append([name, f"categorical, {len(table.surveyed[j].categories)} values", gaps])
            elif family == "gaussian":
                lines.append([name, "Gaussian" + " mixture" * settings.is_mixture, gaps])
            else:
                lines.append([name, FAMILIES[flagged()[family]].title, gaps])
        elif j in table.bars.values() and j != table.label:
            lines.append([name or "(no name)", "error bars"])
        elif j in table.groups:
            lines.append([name or "(no name)", "groups"])
        elif j != table.label:
            cause = f": {table.surveyed[j].why_left_out or 'empty'}" if j in table.surveyed else ""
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
