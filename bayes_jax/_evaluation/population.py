"""Rows that stand for a model's classes: every outcome if they can be listed, and else a sample."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax._bounds.outcomes import count_outcomes, map_outcomes, possible_log_likelihood
from bayes_jax._core.arrays import AnyArray, is_concrete, nan_unless
from bayes_jax._core.checks import as_count, one_key
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.memory import require_memory
from bayes_jax._core.pytree import pytree, static
from bayes_jax._models.model import Model

BATCHES = 64
"""A sample is this many independent batches, one after the other."""


@pytree
class Population:
    """Weighted rows, over which a sum gives each class's expectation."""

    rows: Shaped[Array, "rows features"]
    log_likelihood: Float[Array, "classes rows"]
    masses: Float[Array, "classes rows"]
    """Each class's masses sum to 1. A sampled row counts for every class, by its importance weight."""
    rounding_error: Float[Array, " rows"]
    """How far rounding may move a row's log-likelihoods when it is scored again."""
    is_sample: bool = static()

    @property
    def unscored(self) -> Bool[Array, " rows"]:
        """Marks the rows that `decide` finds invalid.

        They have mass only if the model draws rows that it cannot score.
        """
        return (self.log_likelihood == -jnp.inf).all(axis=0)

    @property
    def resolution(self) -> float:
        """The most mass that one more sampled row could have."""
        return self.is_sample * len(self.masses) / len(self.rows)

    def stderr(
        self, values: Float[Array, "#classes rows"], unseen: Float[Array, " classes"]
    ) -> Float[Array, " classes"]:
        """Returns the standard error of each class's mean of `values`. It has no derivative.

        A sample's variance says nothing of events too rare to be in it, so one more row is allowed for.
        `unseen` bounds that row's change of value, times the class's share of the row's density.
        """
        masses, values, unseen = lax.stop_gradient((self.masses, values, unseen))
        deviations = masses * (values - (masses * values).sum(axis=1, keepdims=True))
        observed = jnp.sqrt(jnp.square(deviations).sum(axis=1)) * float(self.is_sample)
        return jnp.hypot(observed, unseen * self.resolution)


def sampling_key(model: Model, key: Any, num_samples: int, subject: str) -> tuple[Any, int]:
    """Returns the checked key and count for `population`, or None and 0 if the outcomes can be listed."""
    count = as_count(num_samples, "num_samples", minimum=2)
    return (None, 0) if count_outcomes(model) else (one_key(key, f"For this model, {subject}"), count)


def has_no_ties(model: Model) -> bool:
    """Tells whether likelihood ratios vary continuously, so that only equal classes need randomizing."""
    return any(density.ellipsoids() is not None for _, density in model.parts)


def may_randomize(model: Model, *arguments: Any) -> bool:
    """Tells whether a solver may return a randomized rule.

    A randomization of probability 0 can be dropped only outside `jit`. Under tracing, a model without ties
    therefore gets a pure rule, which needs no key.
    """
    return is_concrete(model, arguments, jnp.zeros(())) or not has_no_ties(model)


def population(
    model: Model, key: PRNGKeyArray | None, num_samples: int, classes: Int[AnyArray, " kept"] | None = None
) -> Population:
    """Lists every outcome if `key` is None, and otherwise draws equally many rows from each class.

    Derivatives hold a sample and its density fixed. The masses of an invalid model are NaN.
    """
    chosen = jnp.arange(model.num_classes) if classes is None else jnp.asarray(classes)
    if key is None:
        chunks = map_outcomes(lambda rows, scores: (rows, scores[:, chosen]), model)
        rows, scores = (part.reshape(-1, part.shape[-1]) for part in chunks)
        log_masses = scores = scores.T
    else:
        rounds = BATCHES * -(-num_samples // (BATCHES * len(chosen)))
        require_memory(
            2 * rounds * len(chosen) * model.num_features * model.dtype.itemsize,
            f"A sample of {num_samples:,} rows of {model.num_features:,} features",
            "Pass a smaller num_samples.",
            on_host=False,
        )
        rows = lax.stop_gradient(lax.stop_gradient(model.density).draw(key, jnp.tile(chosen, rounds)))
        scores = _scores_among(model, rows, chosen).T
        log_mixture = log_sum_exp(lax.stop_gradient(scores), axis=0)[None]
        # A row that cannot be scored counts only for the class that drew it.
        is_origin = jnp.arange(len(chosen))[:, None] == jnp.arange(len(rows))[None] % len(chosen)
        log_origins = jnp.log(is_origin.astype(scores.dtype))
        log_masses = jnp.where(log_mixture == -jnp.inf, log_origins, scores - log_mixture)
    masses = jnp.exp(log_masses)
    masses = nan_unless(model.is_valid(), masses / masses.sum(axis=1, keepdims=True))
    kernel_error = sum(jnp.asarray(density.rounding_error(), scores.dtype) for _, density in model.parts)
    size = jnp.nan_to_num(abs(scores.max(axis=0)), posinf=0)
    rounding_error = 4 * jnp.finfo(scores.dtype).eps * (2 + size) + kernel_error
    return Population(rows, scores, masses, lax.stop_gradient(rounding_error), key is not None)


def _scores_among(model: Model, rows: Array, chosen: Int[Array, " kept"]) -> Float[Array, "rows kept"]:
    """The other classes' scores are dropped a batch at a time."""

    def of_batch(batch: Array) -> Array:
        return possible_log_likelihood(model, batch)[:, chosen]

    if model.num_classes <= BATCHES or len(chosen) == model.num_classes:
        return of_batch(rows)
    batches = rows.reshape(BATCHES, -1, rows.shape[-1])
    return lax.collapse(lax.map(jax.checkpoint(of_batch, prevent_cse=False), batches), 0, 2)
