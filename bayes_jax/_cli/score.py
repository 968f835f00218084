"""`bayes-jax score`: one row of output for each row of input."""

import contextlib
import dataclasses
import sys
import time
import warnings
from argparse import Namespace
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from bayes_jax._cli.deciding import Decider, model_and_rule
from bayes_jax._cli.first_pass import review_threshold, with_estimated_priors
from bayes_jax._cli.outputs import check_output, shortened
from bayes_jax._cli.reasons import Reasons
from bayes_jax._cli.writers import common_types, table_writer
from bayes_jax._core.actions import REJECT
from bayes_jax._evaluation.confusion import DECLINED, confusion_rows
from bayes_jax._evaluation.performance import aligned
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._rules.naming import action_names
from bayes_jax._tables.spellings import header_key


def run(arguments: Namespace) -> None:
    began = time.perf_counter()
    check_output(arguments.output, arguments.model, arguments.table, arguments.loss)
    with model_and_rule(arguments) as (model, rule), contextlib.ExitStack() as outputs_open:
        if arguments.review_rate is not None:
            rule = _without_rejects(arguments, rule)
        if arguments.estimate_priors:
            if arguments.priors is not None:
                raise ValueError("--estimate-priors does not go with --priors. Leave one of them out.")
            if not rule.reads_priors:
                warnings.warn(
                    "The model file's rule does not depend on the priors, so --estimate-priors changes no "
                    "decision.",
                    stacklevel=1,
                )
            model = with_estimated_priors(Decider(arguments, model, arguments.keep))
        decider = Decider(arguments, model, arguments.keep)
        reasons = Reasons(decider, rule, arguments.reasons) if arguments.reasons else None
        actions = list(map(str, action_names(model.labels, rule)))
        words = [*actions, *(f"({word})" if word in map(header_key, actions) else word for word in DECLINED)]
        kept = [decider.reader.names[j] for j in decider.others]
        if (arguments.top or 0) > model.num_classes:
            raise ValueError(
                f"--top can be {model.num_classes:,} at most, the number of classes; got {arguments.top}."
            )
        added = _added_fields(arguments, model) + (reasons.fields() if reasons else [])
        names = [*kept, *(name for name, _ in added)]
        for name in set(kept) & set(names[len(kept) :]):
            raise ValueError(f"--keep {name} clashes with a column of the output. Rename it.")
        types = common_types(decider.reader.schemas, kept)
        write = outputs_open.enter_context(table_writer(arguments.output, types))

        counts = np.zeros(len(words), int)
        decisions = pa.array(words)
        classes = pa.array(list(map(str, model.labels)))
        # Both passes ask for the same outputs, so they run one program and get the same risks.
        outputs = {"posterior": arguments.posteriors, "top": arguments.top}
        threshold = np.inf
        if arguments.review_rate is not None:
            first = Decider(arguments, model, arguments.keep).results(rule, **outputs)
            risks = (np.where(decided.action >= 0, decided.risk, np.nan) for decided, _ in first)
            threshold = review_threshold(risks, arguments.review_rate)
        for result, chunk in decider.results(rule, **outputs):
            is_reviewed = (result.action >= 0) & (result.risk > threshold)
            rows = confusion_rows(np.where(is_reviewed, REJECT, result.action), len(actions))
            counts += np.bincount(rows, minlength=len(words))
            columns = [*chunk.others.values(), decisions.take(rows), *_scores(arguments, result, classes)]
            columns += reasons.columns(chunk, result.action) if reasons else []
            write(pa.record_batch(columns, names=names))
        if not counts.any():
            kinds = [*[pa.string()] * len(kept), *(kind for _, kind in added)]
            write(pa.record_batch([pa.array([], kind) for kind in kinds], names=names))

    seconds = time.perf_counter() - began
    remarks = decider.remarks()
    if np.isfinite(threshold):
        remarks.insert(0, f"Rows with a risk over {threshold:.6g} go to review, as {words[len(actions)]!r}.")
    total = counts.sum()
    speed = (
        f"Scored {total:,} rows in {seconds:.1f} s, with compilation: {total / seconds:,.0f} rows a second."
    )
    print(_summary(words, counts), *remarks, speed, sep="\n", file=sys.stderr)


def _added_fields(arguments: Namespace, model: Model) -> list[tuple[str, Any]]:
    """The names and types of the decision, and of the columns of `_scores`."""
    number = pa.from_numpy_dtype(model.dtype)
    fields = [("decision", pa.string()), ("confidence", number), ("risk", number)]
    fields += [(f"posterior_{label}", number) for label in model.labels if arguments.posteriors]
    for place in range(1, (arguments.top or 0) + 1):
        fields += [(f"top_{place}", pa.string()), (f"top_{place}_posterior", number)]
    return fields


def _scores(arguments: Namespace, result: Any, classes: Any) -> list[Any]:
    posteriors = np.exp(result.log_posterior.T) if arguments.posteriors else ()
    columns = [pa.array(values, from_pandas=True) for values in (result.confidence, result.risk, *posteriors)]
    if arguments.top:
        for indices, logs in zip(result.indices.T, result.log_posterior.T, strict=True):
            columns.append(classes.take(pa.array(indices, mask=indices < 0)))
            columns.append(pa.array(np.exp(logs), from_pandas=True))
    return columns


def _summary(words: list[str], counts: Int[np.ndarray, " words"]) -> str:
    """How many rows got each decision. The last words are those for declining, which are always listed."""
    used = np.flatnonzero(counts)
    actions = len(words) - len(DECLINED)
    lines = [[words[k], f"{counts[k]:,}"] for k in used]
    taken = used[used < actions]
    shown = shortened(lines[: len(taken)], counts[taken], "actions")
    return aligned([["decision", "rows"], *shown, *lines[len(taken) :]])


def _without_rejects(arguments: Namespace, rule: Rule) -> Rule:
    """The review rate takes the place of a saved reject cost."""
    if arguments.reject_cost is not None or arguments.min_margin is not None:
        raise ValueError(
            "--review-rate chooses the rows to reject. Leave out --reject-cost and --min-margin."
        )
    if not isinstance(rule, MinRisk):
        raise ValueError("--review-rate needs a rule of least risk, and the model file has another kind.")
    if rule.reject_cost is not None and np.ptp(np.asarray(rule.reject_cost)):
        message = (
            "The loss's row 'reject' is the cost of review, and --review-rate takes its place. If you meant "
            "it as an action, give it another name, such as 'refuse'."
        )
        if rule.loss is not None and len(rule.loss) == 1:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
    return dataclasses.replace(
        rule, reject_cost=None, reject_axis=None, reject_remainder=None, min_margin=None
    )
