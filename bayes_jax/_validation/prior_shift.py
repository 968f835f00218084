"""Finds the class shares of unlabeled rows."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_jax._core import linalg
from bayes_jax._core.arrays import AnyArray, as_float, namespace, nan_unless, widen
from bayes_jax._core.checks import as_count, refuse_derivatives, require
from bayes_jax._core.loops import repeat
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array, as_rate
from bayes_jax._inputs.tables import column_names
from bayes_jax._models.priors import checked_priors
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.scores import scored_rows
from bayes_jax._validation.share_errors import share_errors

MAX_CLASSES = 5000
LOG_NEGLIGIBLE = -40.0
"""A likelihood this far below its row's best counts as 0. Subnormal products would be slow."""
FIRST_BARRIER = 0.01
EM_STEPS = 5
"""So many steps bring a share that has moved by orders of magnitude within reach of Newton's method."""
HALVINGS = 6
MIN_PART_ROWS = 4096
AUTO_ROWS, MAX_AUTO_ROWS = 1.5, 6.0
"""By default, the prior adds so many rows to a class at most, or takes them from it; and so many in all."""


@pytree
class PriorEstimate:
    """What `estimate_priors` returns."""

    priors: Float[AnyArray, " classes"]
    stderr: Float[AnyArray, " classes"]
    identified: Bool[AnyArray, " classes"]
    converged: Bool[AnyArray, ""]


def estimate_priors(
    log_posterior: ArrayInput,
    priors: NamedInput,
    *,
    prior_strength: ArrayInput | str = "auto",
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
    max_steps: int = 100,
    tolerance: float | None = None,
) -> PriorEstimate:
    """Estimates the class shares of unlabeled rows from any classifier's scores.

    The shares `P` have the log-likelihood `Σ_n ln Σ_j P_j posterior[n, j] / priors[j]` (Saerens, Latinne and
    Decaestecker, 2002), and a weak prior around the old ones.
    The scores must be calibrated, and each class's rows must look as they did before.
    It can be traced, and has no derivative. A step takes time in proportion to `rows * C²`, and `C` may be
    5,000 at most.

    Args:
        log_posterior: `(..., C)`. Logits will do.
        priors: those that the rows were scored under. A class whose prior is 0 keeps it.
        prior_strength: the old shares count as so many rows of known class. 0 gives the plain maximum of the
            likelihood, which can be exactly 0. `"auto"` moves each share toward its old value by adding or
            taking under two rows, however rare the class, and six at most over all classes.
        weights: whole ones count as repeated rows, and others as their effective number of rows.
        labels: the classes' labels, for `priors` or scores that have names.
        tolerance: how far the mean log-likelihood may stay below its maximum. It is near rounding by default.

    Returns:
        A record.

        - `.priors`: the shares.
        - `.stderr`: their standard errors, which take the scores as right. They are infinite for classes that
          cannot be told apart, whose total is then split by the old priors.
        - `.identified`: False for a class of whose share the scores say nothing. Its standard error is over
          one half, or its old prior is 0.
        - `.converged`.

    >>> scores = np.log([[0.8, 0.2]] * 65 + [[0.2, 0.8]] * 35)
    >>> found = bj.estimate_priors(scores, [0.5, 0.5], prior_strength=0)
    >>> found.priors.round(3).tolist(), found.stderr.round(3).tolist()
    ([0.75, 0.25], [0.079, 0.079])
    """
    max_steps = as_count(max_steps, "max_steps")
    limit = None if tolerance is None else as_rate(tolerance, "tolerance")
    strength = _checked_strength(prior_strength)
    if priors is None:
        raise ValueError("priors must be those that the rows were scored under, such as model.priors.")
    rows = scored_rows(
        log_posterior, None, weights, column_names(log_posterior) if labels is None else labels
    )
    if len(rows.labels) > MAX_CLASSES:
        raise ValueError(
            f"estimate_priors takes at most {MAX_CLASSES:,} classes; got {len(rows.labels):,}. "
            "Merge the rare ones, by the logsumexp of their scores and the sum of their priors."
        )
    logs = rows.logits
    old = widen(checked_priors(priors, rows.labels))
    amounts = rows.weights if weights is None else as_row_counts(rows.weights)
    xp = namespace(logs, amounts, old, limit, strength)
    if xp is not np:
        logs, amounts, old = (xp.asarray(array, rows.dtype) for array in (logs, amounts, old))
    valid = require(
        (old > 0) | ~((logs > np.log(1e-6)) & (amounts > 0)[:, None]).any(axis=0),
        lambda c: (
            f"Class {rows.labels[c]!r} has the prior 0, but its posterior is not 0. "
            "Pass the priors that the rows were scored under."
        ),
    )
    default = max(1e-10, 16 * float(np.finfo(logs.dtype).eps))
    arguments = (
        logs,
        nan_unless(valid, amounts),
        old,
        xp.asarray(default if limit is None else limit, old.dtype),
        None if strength is None else xp.asarray(strength, old.dtype),
    )
    if xp is np:
        return _estimate(*arguments, max_steps)
    return _traced(*refuse_derivatives("estimate_priors has no derivative.", arguments), max_steps)


def _checked_strength(given: Any) -> Float[AnyArray, ""] | None:
    """The strength, or None for "auto"."""
    if isinstance(given, str) and given == "auto":
        return None
    message = f"prior_strength must be 'auto', or one finite number of 0 or more; got {given!r}."
    if given is None or isinstance(given, str) or (strength := widen(as_array(given, "prior_strength"))).ndim:
        raise ValueError(message)
    return nan_unless(require((strength >= 0) & (strength < np.inf), message), strength)


class _Search(NamedTuple):
    shares: Float[AnyArray, " classes"]
    multipliers: Float[AnyArray, " classes"]
    """The multipliers of the constraints that no share is negative."""
    mixed: Float[AnyArray, " rows"]
    """Each row's likelihood under the shares."""
    gradient: Float[AnyArray, " classes"]
    steps: Int[AnyArray, ""]


def _estimate(
    logs: Float[AnyArray, "rows classes"],
    amounts: Float[AnyArray, " rows"],
    old: Float[AnyArray, " classes"],
    tolerance: Float[AnyArray, ""],
    strength: Float[AnyArray, ""] | None,
    max_steps: int,
) -> PriorEstimate:
    """A primal-dual interior-point method. Unlike EM, it does not slow down near a share of 0.

    It maximizes the mean log-likelihood less the sum of the shares, whose best shares sum to 1 by themselves.
    The prior adds `Σ_j a_j ln P_j - b_j P_j`. That is `a_j` more rows of class j, and another unit for `P_j`.
    """
    xp = namespace(logs)
    count = len(old)
    rows = amounts.sum()
    eps = float(np.finfo(logs.dtype).eps)
    likelihoods = _likelihoods(logs, old)
    # The barrier is centered on the old priors, so it does not pull on shares that have not moved.
    center = xp.maximum(old, 1e-3 / count)
    center /= center.sum()

    def em_step(shares: Any) -> Any:
        expected = shares * matmul(amounts / rows / matmul(likelihoods, shares), likelihoods)
        return (expected + FIRST_BARRIER * center) / (1 + FIRST_BARRIER)

    start = functools.reduce(lambda shares, _: em_step(shares), range(EM_STEPS), center)
    added, rates = _prior_terms(old, start, strength)
    total = rows + added.sum()
    weights = amounts / total
    units = total / (rows + rates)
    likelihoods = likelihoods * units[None]
    added = added / total

    def at(shares: Any, multipliers: Any, steps: Any) -> _Search:
        mixed = matmul(likelihoods, shares)
        pulls = weights / mixed
        gradient = matmul(pulls, likelihoods) if xp is np else _tree_sum(likelihoods * pulls[:, None])
        return _Search(shares, multipliers, mixed, gradient + added / shares, steps)

    def shortfall(search: _Search) -> Any:
        """By concavity, the mean log-likelihood is within this of its maximum."""
        return (search.shares * (search.gradient.max() - search.gradient)).sum()

    def is_unfinished(search: _Search) -> Any:
        return (shortfall(search) > tolerance) & (search.steps < max_steps)

    def curvature(search: _Search) -> Any:
        scales = (xp.sqrt(weights) / search.mixed)[:, None]
        # On the host, a part that stays in the cache is several times as quick.
        size = max(MIN_PART_ROWS, count) if xp is np else len(scales)
        parts = (
            likelihoods[start : start + size] * scales[start : start + size]
            for start in range(0, len(scales), size)
        )
        return sum(matmul(part.T, part) for part in parts)

    def step(search: _Search) -> _Search:
        shares, multipliers, mixed, gradient, steps = search
        barrier = (
            center
            * xp.maximum((shares * multipliers).sum(), xp.minimum(shortfall(search), FIRST_BARRIER))
            / 20
        )
        uphill = gradient - 1 + barrier / shares
        move = _solve(
            curvature(search) + linalg.diagonal_matrices((multipliers + added / shares) / shares), uphill, eps
        )
        dual_move = (barrier - multipliers * move) / shares - multipliers
        changes = matmul(likelihoods, move) / mixed
        squares = weights * changes**2
        share_changes = move / shares

        def slope(length: Any) -> Any:
            of_rows = (squares / (1 + length * changes)).sum()
            of_barrier = ((barrier + added) * share_changes**2 / (1 + length * share_changes)).sum()
            return (uphill * move).sum() - length * (of_rows + of_barrier)

        # The step is halved while it goes well past the maximum along its line.
        length = _longest_step(share_changes)
        for _ in range(HALVINGS):
            is_past = slope(0.75 * length) < 0
            if xp is np and not is_past:
                break
            length = xp.where(is_past, length / 2, length)
        multipliers = multipliers + _longest_step(dual_move / multipliers) * dual_move
        return at(shares + length * move, multipliers, steps + 1)

    start = (start * rows / total + added) / (rows / total + added.sum())
    search = at(start, FIRST_BARRIER * center / start, xp.int32(0))
    search = repeat(step, is_unfinished, search)
    shares = search.shares
    gradient = search.gradient
    hessian = curvature(search)
    # A class is absent if its own Newton step would take it below 0, and no row depends on it.
    is_absent = (shares * linalg.diagonal(hessian) < 1 - gradient) & (
        shares * (likelihoods * xp.where(weights > 0, 1 / search.mixed, 0)[:, None]).max(axis=0) < 0.01
    )
    converged = shortfall(search) <= tolerance
    # The errors are those that the rows alone leave, in the shares' true units.
    scales = (shares * units).sum() / units
    gradient = (gradient - added / shares) * scales * total / rows
    hessian = hessian * linalg.outer(scales) * total / rows
    shares = xp.where((is_absent & converged & (added == 0)) | (old == 0), 0, shares / scales)
    shares, stderr = share_errors(shares / shares.sum(), old, gradient, hessian, rows)
    valid = xp.isfinite(shortfall(search)) & xp.isfinite(old).all()
    return PriorEstimate(
        nan_unless(valid, shares),
        nan_unless(valid, stderr),
        valid & (stderr <= 0.5) & (old > 0),
        valid & converged,
    )


_traced = jax.jit(_estimate, static_argnums=5)


def _prior_terms(
    old: Float[AnyArray, " classes"], guess: Float[AnyArray, " classes"], strength: Float[AnyArray, ""] | None
) -> tuple[Float[AnyArray, " classes"], Float[AnyArray, " classes"]]:
    """The `a` and `b` of the prior. A given `strength` is Dirichlet's.

    One strength cannot suit both rare and common classes. So the default is `(P / (P + old)²)^a` for each,
    whose long tails let a share move by orders of magnitude. Its `b` is the tangent at the `guess`.
    """
    if strength is not None:
        return strength * old, strength + 0 * old
    is_possible = as_float(old > 0, old)
    added = is_possible * namespace(old).minimum(AUTO_ROWS, MAX_AUTO_ROWS / is_possible.sum())
    return added, 2 * added / (old + guess)


def _likelihoods(
    logs: Float[AnyArray, "rows classes"], old: Float[AnyArray, " classes"]
) -> Float[AnyArray, "rows classes"]:
    """Divides the posteriors by the priors, and scales each row to a largest entry of 1."""
    xp = namespace(logs)
    logs = logs - xp.log(xp.where(old > 0, old, np.inf))[None]
    logs -= logs.max(axis=1, keepdims=True)
    return xp.exp(xp.where(logs < LOG_NEGLIGIBLE, -np.inf, logs))


def _tree_sum(terms: Float[AnyArray, "rows classes"]) -> Float[AnyArray, " classes"]:
    """XLA's own float32 sum of many rows may be wrong in the fifth digit, which would stall the search."""
    while len(terms) > 1:
        terms = functools.reduce(jnp.add, jnp.split(jnp.pad(terms, ((0, -len(terms) % 8), (0, 0))), 8))
    return terms[0]


def _longest_step(changes: Float[AnyArray, " classes"]) -> Float[AnyArray, ""]:
    """The part of a step that keeps positive values positive, given their relative changes."""
    return 0.99 / namespace(changes).maximum(-changes.min(), 0.99)


def _solve(
    matrix: Float[AnyArray, "classes classes"], right: Float[AnyArray, " classes"], eps: float
) -> Float[AnyArray, " classes"]:
    """A ridge the size of rounding keeps the matrix regular where classes cannot be told apart."""
    scales = linalg.diagonal(matrix) ** -0.5
    scaled = matrix * linalg.outer(scales)
    ridge = max(1e-12, 4 * eps) * scaled.sum(axis=1)
    whitening = linalg.invert_lower(linalg.cholesky(scaled + linalg.diagonal_matrices(ridge)))
    return scales * matmul(whitening.T, matmul(whitening, scales * right))
