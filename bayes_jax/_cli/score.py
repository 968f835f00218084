"""`bayes-jax score`: one row of output for each row of input."""

import collections
import dataclasses
import os
import sys
import time
import warnings
import zlib
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int
from tqdm import tqdm

from bayes_jax._cli.deciding import Chunk, Decider, model_and_rule, remarks_on_gaps
from bayes_jax._cli.first_pass import review_threshold, with_estimated_priors
from bayes_jax._cli.folders import claim_folder, is_done, is_folder, mark_done
from bayes_jax._cli.outputs import check_output, shortened
from bayes_jax._cli.reasons import Reasons
from bayes_jax._cli.writers import common_types, table_writer
from bayes_jax._core.actions import REJECT
from bayes_jax._core.disk import writing
from bayes_jax._evaluation.confusion import DECLINED, confusion_rows
from bayes_jax._evaluation.performance import aligned
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._rules.min_risk import MinRisk
from bayes_jax._rules.naming import action_names
from bayes_jax._tables.readers import find_files, folder_keys
from bayes_jax._tables.spellings import header_key


def run(arguments: Namespace) -> None:
    began = time.perf_counter()
    if not is_folder(arguments.output):
        check_output(arguments.output, arguments.model, *find_files(arguments.table), arguments.loss)
    with model_and_rule(arguments) as (model, rule):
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
        whole = Decider(arguments, model, arguments.keep)
        scorer = _Scorer(arguments, whole, rule)
        outputs = claim_folder(arguments, whole.reader) if is_folder(arguments.output) else None
        if arguments.review_rate is not None:
            first = scorer.results(Decider(arguments, model, arguments.keep))
            risks = (np.where(decided.action >= 0, decided.risk, np.nan) for decided, _ in first)
            scorer.threshold = review_threshold(risks, arguments.review_rate)
        if outputs is None:
            scorer.write(whole, arguments.output)
            remarks = whole.remarks()
        else:
            remarks = _write_parts(scorer, outputs)

    seconds = time.perf_counter() - began
    if np.isfinite(scorer.threshold):
        word = scorer.words[-len(DECLINED)]
        remarks.insert(0, f"Rows with a risk over {scorer.threshold:.6g} go to review, as {word!r}.")
    total = scorer.counts.sum()
    speed = (
        f"Scored {total:,} rows in {seconds:.1f} s, with compilation: {total / seconds:,.0f} rows a second."
    )
    print(_summary(scorer.words, scorer.counts), *remarks, speed, sep="\n", file=sys.stderr)


class _Scorer:
    """Writes the decisions of a table, or of each of its parts, and counts them."""

    def __init__(self, arguments: Namespace, whole: Decider, rule: Rule) -> None:
        self.arguments = arguments
        self.model = model = whole.model
        self.rule = rule
        actions = list(map(str, action_names(model.labels, rule)))
        self.words = [
            *actions,
            *(f"({word})" if word in map(header_key, actions) else word for word in DECLINED),
        ]
        self.counts = np.zeros(len(self.words), int)
        self.threshold = np.inf
        """Rows with a greater risk go to review."""
        if (arguments.top or 0) > model.num_classes:
            raise ValueError(
                f"--top can be {model.num_classes:,} at most, the number of classes; got {arguments.top}."
            )
        reasons = self._reasons(whole)
        self.added = _added_fields(arguments, model) + (reasons.fields() if reasons else [])
        self.kept = [whole.reader.names[j] for j in whole.others]
        for name in set(self.kept) & set(dict(self.added)):
            raise ValueError(f"--keep {name} clashes with a column of the output. Rename it.")
        self.schemas = whole.reader.schemas

    def _reasons(self, decider: Decider) -> Reasons | None:
        return Reasons(decider, self.rule, self.arguments.reasons) if self.arguments.reasons else None

    def results(self, decider: Decider) -> Iterator[tuple[Any, Chunk]]:
        """All passes ask for the same outputs, so they run one program and get the same risks."""
        return decider.results(self.rule, posterior=self.arguments.posteriors, top=self.arguments.top)

    def write(self, decider: Decider, output: str | None, left_out: Collection[str] = ()) -> None:
        reasons = self._reasons(decider)
        kept = {name: j for name, j in zip(self.kept, decider.others, strict=True) if name not in left_out}
        names = [*kept, *dict(self.added)]
        decisions, classes = pa.array(self.words), pa.array(list(map(str, self.model.labels)))
        is_empty = True
        with table_writer(output, common_types(self.schemas, list(kept))) as write:
            for result, chunk in self.results(decider):
                is_reviewed = (result.action >= 0) & (result.risk > self.threshold)
                actions = np.where(is_reviewed, REJECT, result.action)
                rows = confusion_rows(actions, len(self.words) - len(DECLINED))
                self.counts += np.bincount(rows, minlength=len(self.words))
                columns = [chunk.others[j] for j in kept.values()]
                columns += [decisions.take(rows), *_scores(self.arguments, result, classes)]
                columns += reasons.columns(chunk, result.action) if reasons else []
                write(pa.record_batch(columns, names=names))
                is_empty = False
            if is_empty:
                stored = {field.name: field.type for schema in self.schemas for field in schema}
                kinds = [*(stored.get(name, pa.string()) for name in kept), *dict(self.added).values()]
                write(pa.record_batch([pa.array([], kind) for kind in kinds], names=names))


def _write_parts(scorer: _Scorer, outputs: dict[Path, Path]) -> list[str]:
    """Gives the remarks on all the parts that it wrote."""
    arguments = scorer.arguments
    waiting = {part: output for part, output in outputs.items() if not is_done(part, output)}
    gaps = collections.Counter[str]()
    remarks = []
    for part, output in tqdm(waiting.items(), unit=" parts", leave=False, disable=None):
        place, state = output.relative_to(arguments.output), part.stat()
        seed = zlib.crc32(os.fsencode(place.as_posix()), arguments.seed % 2**32) // 2
        decider = Decider(
            Namespace(**vars(arguments) | {"table": [str(part)], "seed": seed}), scorer.model, arguments.keep
        )
        with writing(str(output)):
            output.parent.mkdir(parents=True, exist_ok=True)
        # A column that the folders' names hold must not be in the files too.
        scorer.write(decider, str(output), () if decider.reader.delimiter else folder_keys(place.parent))
        mark_done(state, output)
        gaps.update(decider.gaps())
        remarks += [f"{part}: {remark}" for remark in decider.cells.remarks()]
    if done := len(outputs) - len(waiting):
        remarks.append(f"{done:,} of the {len(outputs):,} parts were done already, and are not counted here.")
    return remarks_on_gaps(gaps) + remarks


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
