"""The features that speak most for each row's action, for `score --reasons`."""

from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from bayes_jax._cli.deciding import CHUNK_CELLS, Chunk, Decider, without_categories
from bayes_jax._reasons.evidence import weight_of_evidence
from bayes_jax._rules.base import Rule, checked_rule
from bayes_jax._scoring.api import log_posterior
from bayes_jax._tables.cells import plain


class Reasons:
    def __init__(self, decider: Decider, rule: Rule, count: int) -> None:
        model = decider.model
        if count > model.num_features:
            raise ValueError(
                f"--reasons can be {model.num_features:,} at most, the number of features; got {count}."
            )
        self.decider = decider
        self.count = count
        self.model = without_categories(model)
        self.loss = checked_rule(rule, model.labels).exact_costs()[0]
        if model.num_classes < 2 or rule.num_actions(model.num_classes) < 2:
            raise ValueError(
                "--reasons needs two classes, and two actions other than 'reject', which declines."
            )
        self.classes = pa.array(list(map(str, model.labels)))
        self.features = pa.array([decider.reader.names[j] for j in decider.features])
        categories = [values or () for values in model.categories or [()] * model.num_features]
        self.categories = pa.array([str(value) for category in categories for value in category], pa.string())
        self.sizes = np.array(list(map(len, categories)))

    def fields(self) -> list[tuple[str, Any]]:
        fields = [("reasons_for", pa.string()), ("reasons_against", pa.string())]
        for place in range(1, self.count + 1):
            fields += [
                (f"reason_{place}", pa.string()),
                (f"reason_{place}_value", pa.string()),
                (f"reason_{place}_weight", pa.from_numpy_dtype(self.model.dtype)),
            ]
        return fields

    def columns(self, chunk: Chunk, actions: Int[np.ndarray, " rows"]) -> list[Any]:
        size = max(1, CHUNK_CELLS // (self.model.num_features + self.model.num_classes))
        parts = [
            self._weigh(chunk, actions, start, min(size, len(actions) - start))
            for start in range(0, len(actions), size)
        ]
        pairs, weights = map(np.concatenate, zip(*parts, strict=True))
        is_invalid = np.isnan(weights).all(axis=1)
        columns = [self.classes.take(pa.array(indices, mask=is_invalid)) for indices in pairs.T]
        for features in np.argsort(-weights, axis=1, kind="stable")[:, : self.count].T:
            amounts, values = (table[np.arange(len(weights)), features] for table in (weights, chunk.x))
            is_blank = ~(amounts > 0)
            columns += [
                self.features.take(pa.array(features, mask=is_blank)),
                self._as_text(chunk, features, values, is_blank),
                pa.array(amounts, mask=is_blank),
            ]
        return columns

    def _as_text(
        self,
        chunk: Chunk,
        features: Int[np.ndarray, " rows"],
        values: Float[np.ndarray, " rows"],
        is_blank: Bool[np.ndarray, " rows"],
    ) -> Any:
        """Codes become their categories' names. Numbers come from the table, as `values` are rounded."""
        is_named = (self.sizes[features] > 0) & ~is_blank
        places = (self.sizes.cumsum() - self.sizes)[features] + np.where(is_named, values, 0).astype(int)
        names = self.categories.take(pa.array(places, mask=~is_named))
        order = np.argsort(features, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(features[order])) + 1)
        cells = [plain(chunk.given[features[rows[0]]]).take(rows).cast(pa.string()) for rows in groups]
        given = pa.concat_arrays(cells).take(pa.array(np.argsort(order), mask=is_blank))
        return pc.coalesce(names, pc.utf8_trim_whitespace(given))

    def _weigh(
        self, chunk: Chunk, actions: Int[np.ndarray, " all"], start: int, count: int
    ) -> tuple[Int[np.ndarray, "rows 2"], Float[np.ndarray, "rows features"]]:
        # The last row is repeated up to a power of two, so that few shapes are compiled.
        rows = start + np.minimum(np.arange(1 << (count - 1).bit_length()), count - 1)
        x = chunk.x[rows]
        noise = self.decider.noise(None if chunk.bars is None else chunk.bars[rows])
        logs = np.asarray(log_posterior(self.model, x, missing=chunk.has_gaps, noise=noise), float)
        pairs = _pairs(np.nan_to_num(logs, neginf=-1e300), actions[rows], self.loss)
        indices = jax.device_put(pairs)  # A NumPy array could also hold labels.
        weights = weight_of_evidence(self.model, x, pair=indices, missing=chunk.has_gaps, noise=noise)
        return pairs[:count], np.asarray(weights, self.model.dtype)[:count]


def _pairs(
    logs: Float[np.ndarray, "rows classes"],
    actions: Int[np.ndarray, " rows"],
    loss: Float[np.ndarray, "actions classes"] | None,
) -> Int[np.ndarray, "rows 2"]:
    """The class that weighs most for each action against the next best, and the one that weighs most against.

    A row that was declined has those of the action of least risk.
    """
    rows = np.arange(len(logs))
    risks = -logs if loss is None else np.exp(logs) @ loss.T
    taken = np.where(actions >= 0, actions, risks.argmin(axis=1))
    risks[rows, taken] = np.inf
    if loss is None:
        return np.c_[taken, risks.argmin(axis=1)].astype(np.int32)
    savings = loss[risks.argmin(axis=1)] - loss[taken]
    # A class that saves nothing comes last, so it is taken only if no other is on that side.
    weights = [
        logs + np.log(np.maximum(amounts, 1e-300)) - 1e301 * (amounts <= 0) for amounts in (savings, -savings)
    ]
    first = weights[0].argmax(axis=1)
    weights[1][rows, first] = -np.inf
    return np.c_[first, weights[1].argmax(axis=1)].astype(np.int32)
