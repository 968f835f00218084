"""How a model and its rule do on a labeled table, for `report`."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from bayes_jax._cli.deciding import CHUNK_CELLS, Chunk, Decider
from bayes_jax._cli.fit_settings import FitSettings
from bayes_jax._cli.held_out import HeldOutTable
from bayes_jax._cli.probabilities import PosteriorTally, as_text
from bayes_jax._cli.rule_options import read_priors
from bayes_jax._evaluation.confusion import confusion_rows, merged
from bayes_jax._evaluation.evaluation import evaluate, evaluate_outcomes
from bayes_jax._evaluation.performance import MAX_PRINTED_CLASSES, Performance
from bayes_jax._files.model_files import load_fit
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._rules.naming import action_names
from bayes_jax._tables.cells import UNKNOWN_CODE, code_table
from bayes_jax._tables.columns import group_keys
from bayes_jax._tables.training_table import LabeledBatch


class Baseline(NamedTuple):
    """The best that one action for all rows can do, which a model must beat to be of use."""

    action: Any
    expected_cost: float

    @staticmethod
    def of(sizes: Float[np.ndarray, " classes"], model: Model, rule: Rule) -> "Baseline":
        rule = checked_rule(rule, model.labels)
        shares = sizes / sizes.sum()
        loss, reject_cost = rule.exact_costs()
        costs = 1 - shares if loss is None else loss @ shares
        if reject_cost is not None:
            rejecting = float(np.where(shares > 0, reject_cost, 0) @ shares)
            if rejecting < costs.min():
                return Baseline("reject", rejecting)
        return Baseline(action_names(model.labels, rule)[int(costs.argmin())], float(costs.min()))


class Outcome(NamedTuple):
    performance: Performance
    baseline: Baseline
    posteriors: dict[str, Any] | None
    folds: dict[str, Any] | None = None
    """The size of a cross-validation, and the standard errors of its means."""

    def __str__(self) -> str:
        action, cost = self.baseline
        parts = [
            f"{self.performance}\nThe best single action for all rows, {action!r}, would cost {cost:.4g}."
        ]
        if self.posteriors is not None:
            parts.append(
                as_text(self.posteriors, with_bins=len(self.performance.labels) <= MAX_PRINTED_CLASSES)
            )
        if self.folds is not None:
            parts.append(
                "Cross-validated on {folds} folds of {rows:,} rows. The standard error of the cost is "
                "{expected_cost_stderr:.2g}, and of the log loss {log_loss_stderr:.2g}.".format(**self.folds)
            )
        return "\n\n".join(parts)


class _LabeledTable:
    def __init__(self, arguments: Namespace, model: Model, groups: str | None = None) -> None:
        named = [arguments.label] if groups is None else [arguments.label, groups]
        self.decider = Decider(arguments, model, named)
        if len(self.decider.others) != len(named):
            raise ValueError("--label takes one column, and --groups another.")
        self.class_of = code_table(model.labels)
        self.rows = self.labeled = 0

    def classes(self, chunk: Chunk) -> Int[np.ndarray, " rows"]:
        """Takes each chunk in turn. A row with no label has a negative class."""
        labels, *_ = chunk.others.values()
        classes = self.decider.cells.codes(labels, self.class_of, labels=True)
        for row in np.flatnonzero(classes == UNKNOWN_CODE):
            raise ValueError(
                f"{self.decider.reader.place(self.rows + int(row))}: the label {labels[row].as_py()!r} is "
                "not a class of the model."
            )
        self.rows += len(classes)
        self.labeled += int((classes >= 0).sum())
        return classes

    def batches(self) -> Iterator[LabeledBatch]:
        for chunk in self.decider.chunks(max(1, CHUNK_CELLS // self.decider.model.num_features)):
            start = self.rows
            classes = self.classes(chunk)
            bars = chunk.x[:, :0] if chunk.bars is None else np.where(np.isnan(chunk.x), 0, chunk.bars)
            is_bad = np.isinf(chunk.x).any(axis=1) | ~np.isfinite(bars).all(axis=1)
            for row in np.flatnonzero(is_bad & (classes >= 0)):
                place = self.decider.reader.place(start + int(row))
                raise ValueError(f"{place} has an infinite value, or lacks a usable error bar.")
            _, *named = chunk.others.values()
            groups = np.hstack([bars[:, :0], *(group_keys(self.decider.cells, column) for column in named)])
            yield LabeledBatch(*(part[classes >= 0] for part in (chunk.x, bars, groups, classes)))
        self.finish()

    def finish(self) -> None:
        if not self.labeled:
            raise ValueError(f"{self.decider.reader.path} has no row with a label.")
        for remark in self.decider.remarks():
            print(remark, file=sys.stderr)
        if self.rows > self.labeled:
            print(f"{self.rows - self.labeled:,} rows had no label, and were left out.", file=sys.stderr)


def evaluate_table(arguments: Namespace, model: Model, rule: Rule) -> Outcome:
    table = _LabeledTable(arguments, model)
    count = model.num_classes
    actions = rule.num_actions(count)
    tally = PosteriorTally(count, arguments.seed)
    cells, counts = np.zeros((2, 0), np.int64)
    for result, chunk in table.decider.results(rule, posterior=True):
        classes = table.classes(chunk)
        batch_cells = (confusion_rows(result.action, actions).astype(np.int64) * count + classes)[
            classes >= 0
        ]
        batch_cells, amounts = merged(batch_cells, None)
        cells, counts = merged(np.append(cells, batch_cells), np.append(counts, amounts))
        tally.add(result.log_posterior, classes)
    table.finish()
    rule = checked_rule(rule, model.labels)
    rows, classes = np.divmod(cells, count)
    baseline = Baseline.of(np.bincount(classes, counts, count), model, rule)
    return Outcome(evaluate_outcomes(rows, classes, counts, rule, model.labels), baseline, tally.result())


def cross_validate_table(arguments: Namespace, model: Model, rule: Rule) -> Outcome:
    if (settings := load_fit(arguments.model, FitSettings)) is None:
        raise ValueError(
            f"{arguments.model} does not say how it was fitted, so its fit cannot be repeated. Make it anew "
            "with bayes-jax fit, or test it on other rows without --cross-validate."
        )
    settings = dataclasses.replace(
        settings,
        folds=arguments.folds or FitSettings.folds,
        seed=arguments.seed % 2**32,
        groups=arguments.groups or settings.groups,
    )
    table = _LabeledTable(arguments, model, settings.groups)
    if any(settings.families[k] != "gaussian" for k in table.decider.bars):
        raise ValueError("--cross-validate takes error bars only for Gaussian columns.")
    if settings.has_error_bars != bool(table.decider.bars):
        remedy = "Pass them here too" if settings.has_error_bars else "Leave them out, or fit with them"
        raise ValueError(
            f"The model was fitted {'with' if settings.has_error_bars else 'without'} --error-bars, and "
            f"--cross-validate repeats that fit. {remedy}."
        )
    names = tuple(table.decider.reader.names[j] for j in table.decider.features)
    coded = settings.blocks.get("categorical", ())
    sizes = tuple(model.num_categories[k] or 0 for k in coded)
    held_out = HeldOutTable(table.batches(), model.labels, names, sizes, settings)
    found = held_out.cross_validate(rule, read_priors(arguments.priors, model.labels))
    is_held_out = np.asarray(found.folds) >= 0
    if kept := np.count_nonzero(~is_held_out):
        print(f"{kept:,} rows were not held out, since the fit needs them.", file=sys.stderr)
    classes, actions, logs = (
        np.asarray(part)[is_held_out] for part in (held_out.data.classes, found.actions, found.log_posterior)
    )
    tally = PosteriorTally(model.num_classes, arguments.seed)
    tally.add(logs, classes)
    folds = {"folds": settings.folds, "rows": len(classes)}
    folds |= {f"{name}_stderr": error for name, error in vars(found.stderr).items()}
    performance = evaluate(
        actions, jax.device_put(classes), num_classes=model.num_classes, rule=rule, labels=model.labels
    )
    baseline = Baseline.of(np.bincount(classes, minlength=model.num_classes).astype(float), model, rule)
    return Outcome(performance, baseline, tally.result(), folds)
