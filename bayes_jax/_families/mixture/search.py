"""The search around EM: restarts, and the choice of the number of components by held-out rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_jax._core.arrays import AnyArray, narrow, safe_divide
from bayes_jax._core.loops import compiled_unless
from bayes_jax._core.points import Points
from bayes_jax._families.mixture import em
from bayes_jax._families.mixture.em import State, Task
from bayes_jax._families.mixture.grain import MAX_HOST_CELLS, Grain
from bayes_jax._families.mixture.prior import Prior, make_prior, typical_variances
from bayes_jax._families.mixture.sample import Sample
from bayes_jax._families.mixture.seeding import Clusters, cluster
from bayes_jax._fitting.driver import run_em
from bayes_jax._fitting.observed_rows import Pieces

CANDIDATES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
PADDED_SIZES = (16, 32)
"""The candidates are padded to one of these, so that they share their compilations."""
PATIENCE = 2
"""A class's search ends after this many candidates in a row that are no better."""
MIN_GAIN, MIN_GAIN_PER_ROW = 3.0, 2e-3
"""More components must raise the held-out log-likelihood by both of these, added up.

The first guards against chance, so it grows with the square root of the number of added components.
"""


class Setting(NamedTuple):
    """What all runs of EM on these rows share."""

    task: Task
    sample: Sample
    grain: Grain
    variances: Float[Array, " d"]
    """The variances are pooled within the classes."""
    shrinkage: Float[Array, " #classes"] | None
    copies: Float[Array, ""]
    """How often a typical row occurs, if the number of components is chosen. Copies add no evidence."""


def best_of_starts(
    pieces: Pieces,
    setting: Setting,
    counts: Int[np.ndarray, " classes"],
    most: int,
    *,
    num_starts: int = 1,
    max_steps: int,
    init: tuple[Array, Points, Array] | None = None,
) -> State:
    """All starts share the first one's prior, so that their objectives compare. Each class keeps its best."""
    task = setting.task
    best = None
    prior = None
    arguments = (
        setting.sample,
        setting.grain.means,
        setting.grain.seed_variances,
        counts.astype(np.int32),
        most,
    )
    for start in range(num_starts):
        clusters = cluster(start, *arguments)
        if prior is None:
            prior, typical = _prior(setting, clusters, None if init is None else init[0])
        first = _start(task, clusters, setting.grain.means, typical, prior.blur, init, max_steps)
        found = run_em(em.MixtureEM(task, prior), first, pieces)
        best = found if best is None else _better(task, best, found)
    assert best is not None
    return best


@compiled_unless(lambda _, clusters, *__: clusters.centers.size <= MAX_HOST_CELLS)
def _prior(
    setting: Setting, clusters: Clusters, proportions: Float[AnyArray, "classes components"] | None
) -> tuple[Prior, Float[AnyArray, "classes d"]]:
    """Also returns each class's typical variances. `proportions` are those of a given start."""
    typical = typical_variances(clusters, setting.grain.rounding, setting.variances)
    is_present = (clusters.weights if proportions is None else proportions) > 0
    weights = clusters.weights.sum(axis=1) if setting.task.has_unlabeled else setting.task.class_weights
    options = setting.grain.blur, setting.shrinkage, setting.copies
    return make_prior(clusters, is_present, weights, typical, *options), typical


@functools.partial(jax.jit, static_argnums=6)
def _start(
    task: Task,
    clusters: Clusters,
    means: Float[AnyArray, "classes d"],
    typical: Float[AnyArray, "classes d"],
    blur: Float[AnyArray, "classes d"],
    init: tuple[Array, Points, Array] | None,
    max_steps: int,
) -> State:
    totals = clusters.weights.sum(axis=1, keepdims=True)
    frequencies = safe_divide(totals[:, 0], totals.sum())
    used = task.used[None]
    if init is None:
        # A class with no rows is one component.
        proportions = (
            jnp.where(totals > 0, safe_divide(clusters.weights, totals), 0)
            .at[:, :1]
            .add(jnp.where(totals > 0, 0, jnp.ones_like(totals)))
        )
        centers = jnp.where(clusters.weights[..., None] > 0, clusters.centers, means[:, None]).reshape(
            -1, means.shape[1]
        )
        layout = task.covariance_type.layout
        # Each starts with its own cluster's variances, and one row's worth of its class's.
        # The first step charges for the blur, so a component that lacked it would lose all its rows.
        seen = clusters.seen + 1
        squares = clusters.squares + typical[:, None] + seen * blur[:, None]
        squares, seen = squares.reshape(centers.shape), seen.reshape(centers.shape)
        covariances = layout.from_diagonals(layout.pool(squares) / layout.pool(seen))
        init = proportions, Points(centers, jnp.zeros_like(centers)), covariances
    points = Points(*(jnp.where(used, part, 0) for part in init[1]))
    return em.first_state(task, em.parameters_of(task, init[0], frequencies, points, init[2]), max_steps)


@jax.jit
def _better(task: Task, first: State, second: State) -> State:
    ours, theirs = (
        state.objectives.sum() if task.is_joint else state.objectives for state in (first, second)
    )
    stays = jnp.broadcast_to((ours >= theirs) | jnp.isnan(theirs), first.objectives.shape)
    parameters = em.by_class(stays, first.parameters, second.parameters, tied=task.covariance_type.tied)
    steps = jnp.maximum(first.steps, second.steps)
    pairs = zip(first[1:6], second[1:6], strict=True)
    history = jnp.where(stays[None], *(_continued(state, steps) for state in (first, second)))
    return State(parameters, *(jnp.where(stays, *pair) for pair in pairs), steps, history)  # type: ignore[call-arg]


def _continued(state: State, steps: Array) -> Float[Array, "steps classes"]:
    """The history, with its last entry repeated up to `steps`."""
    places = jnp.arange(len(state.history))[:, None]
    return jnp.where((places > state.steps) & (places <= steps), state.objectives[None], state.history)


def choose_counts(pieces: Pieces, setting: Setting, max_steps: int) -> Int[np.ndarray, " classes"]:
    """Fits ever more components to most of the rows, for as long as the others' likelihood rises."""
    task = setting.task
    weights = np.asarray(task.class_weights)
    chosen = np.ones(len(weights), int)
    best = np.full(len(weights), -np.inf)
    failures = np.zeros(len(weights), int)
    for count in CANDIDATES:
        is_wanted: Bool[AnyArray, " classes"] = failures < PATIENCE
        if not is_wanted.any():
            break
        part = functools.partial(dataclasses.replace, task, is_wanted=is_wanted)
        training = part(
            reads=em.TRAINING_ROWS, class_weights=narrow(weights * (1 - em.HELD_OUT_SHARE), weights.dtype)
        )
        most = next(size for size in PADDED_SIZES if size >= count)
        counts = np.where(is_wanted, count, 1)
        found = best_of_starts(pieces, setting._replace(task=training), counts, most, max_steps=max_steps)
        held_out = em.expectations(pieces, part(reads=em.HELD_OUT_ROWS), found.parameters, is_wanted)
        scores = np.where(np.isnan(found.objectives), np.nan, np.asarray(held_out.log_likelihoods, float))
        rows = np.asarray(held_out.statistics.counts, float).reshape(len(weights), -1).sum(axis=1)
        if task.is_joint:
            scores = np.full_like(scores, scores.sum())
            rows = rows.sum()
        margins = float(setting.copies) * MIN_GAIN * np.sqrt(count - chosen) + MIN_GAIN_PER_ROW * rows
        is_better = is_wanted & (scores > best + margins)
        chosen, best = np.where(is_better, count, chosen), np.where(is_better, scores, best)
        failures = np.where(is_better, 0, failures + 1)
    return chosen
