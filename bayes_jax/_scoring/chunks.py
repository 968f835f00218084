"""Reads a stream's source as chunks of rows, each with its own settings."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayes_jax._collections.kinds import is_labeled, with_flat_rows
from bayes_jax._collections.labeled import labeled_rows
from bayes_jax._core.rowwise import check_row_fields, map_row_fields
from bayes_jax._inputs.matching import as_prior_array
from bayes_jax._inputs.rows import Encoded, as_sliceable, is_empty, is_whole
from bayes_jax._models.model import Model, as_rows
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._rules.base import checked_rule
from bayes_jax._scoring.driver import RowPriors, Settings, rows_between
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI


class Chunk(NamedTuple):
    x: Any
    """This may be anything with a length and slices. It is read only when it is sliced."""
    settings: Settings
    is_borrowed: bool
    """Whether the source may overwrite it once the next chunk is asked for."""
    restore: Callable[[str, np.ndarray], Any] | None = None
    """Gives a field of its one result the leading shape and any coordinates that the rows came with."""


def priors_for(model: Model, x: Any, priors: Any) -> Any:
    """A labeled map of priors, in the order of the rows of `x`."""
    if not (is_labeled(x) and is_labeled(priors)):
        return priors
    return labeled_rows(x, model.feature_names, model.num_features).aligned_priors(priors)


def checked_settings(model: Model, rule: Any, priors: Any, noise: Any, keys: Any, x: Any = None) -> Settings:
    """Checks the settings, and moves their per-row values to the host."""
    rule = checked_rule(MAXIMUM_A_POSTERIORI if rule is None else rule, model.labels)
    values: Any = None if priors is None else as_prior_array(priors, model.labels)
    if values is not None and values.ndim == 1:
        values = np.array(values)  # The source may use its array again.
    settings = Settings(rule, RowPriors(values), noise_by_block(model, noise, x), keys)
    return map_row_fields(lambda value, _: np.asarray(value), settings)


def chunks_of(model: Model, source: Any, whole: Settings, slab_rows: int) -> Iterator[Chunk]:
    """Yields the source's chunks. The per-row values of the stream's `whole` settings run across them."""
    start = 0
    is_in_slabs = is_labeled(source) or (is_whole(source) and len(getattr(source, "shape", ())) > 2)
    if is_in_slabs:
        source, shape = _slabs(model, source, slab_rows)
        whole = with_flat_rows(whole, shape)
    for given in [source] if is_whole(source) or isinstance(source, Mapping) else source:
        parts = dict(given) if isinstance(given, Mapping) else {"x": given}
        if "x" not in parts or not set(parts) <= {"x", "priors", "noise", "rule"}:
            raise ValueError(
                f"A chunk's keys must be x, and any of priors, noise and rule; got {list(parts)}."
            )
        if isinstance(given, tuple) and any(getattr(part, "ndim", 0) > 1 for part in given):
            raise ValueError(
                "A chunk must be its rows alone, and not a tuple of arrays. From a loader of pairs, pass "
                "(x for x, _ in loader)."
            )
        x, shape, restore = _as_table(model, parts["x"])
        rule, priors, noises = map(parts.get, ("rule", "priors", "noise"))
        checked = checked_settings(model, rule, priors_for(model, parts["x"], priors), noises, None, x)
        checked = with_flat_rows(checked, shape) if len(shape) > 1 else checked
        rest = rows_between(whole, start, start + x.shape[0], strict=True)
        settings = Settings(
            rest.rule if rule is None else checked.rule,
            rest.priors if priors is None else checked.priors,
            noise_by_block(model, rest.noises, x) if noises is None else checked.noises,
            rest.keys,
        )
        check_row_fields(settings, x.shape[:1])
        if is_whole(source):
            check_row_fields(whole, x.shape[:1])
        yield Chunk(x, settings, given is not source, restore)
        start += x.shape[0]
    check_row_fields(whole, (start,))


def _slabs(model: Model, source: Any, rows: int) -> tuple[Iterator[Any], tuple[int, ...]]:
    """Cuts an image or the like along its first axis of rows. Also gives the shape of all its rows."""
    if is_labeled(source):
        found = labeled_rows(source, model.feature_names, model.num_features)
        shape = found.shape
    else:
        shape = tuple(source.shape[:-1])
    if not shape:
        return iter([source]), (1,)
    step = max(1, rows // max(1, math.prod(shape[1:])))
    cuts = (slice(start, start + step) for start in range(0, max(1, shape[0]), step))
    return (source.isel({found.dims[0]: cut}) if is_labeled(source) else source[cut] for cut in cuts), shape


def _as_table(model: Model, x: Any) -> tuple[Any, tuple[int, ...], Callable[[str, np.ndarray], Any] | None]:
    """The rows along one axis, the shape that they had, and the `restore` of a `Chunk`."""
    found = labeled_rows(x, model.feature_names, model.num_features) if is_labeled(x) else None
    if found is None and (table := as_sliceable(x)) is not None:
        return table, table.shape[:1], None
    rows: Any = (
        np.zeros((0, model.num_features)) if is_empty(x) else as_rows(model, found.rows() if found else x)
    )
    shape = rows.shape[:-1]

    def restore(field: str, values: np.ndarray) -> Any:
        values = values.reshape(shape + values.shape[1:])
        if found is None:
            return values
        axes: Any = {"rank": None} if field.startswith("top_") else {"label": model.labels}
        return found.labeled(values, field, axes if values.ndim > len(shape) else {})

    return Encoded(rows.reshape(-1, model.num_features)), shape, restore if found or len(shape) > 1 else None
