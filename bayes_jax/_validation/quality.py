"""How good posteriors are as probabilities."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, as_float, is_concrete, namespace, nan_unless, safe_divide
from bayes_jax._core.checks import as_count
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree
from bayes_jax._evaluation.performance import aligned
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._validation.scores import scored_rows

MAX_BINS = 1000


@pytree
class PosteriorQuality:
    """What `evaluate_posterior` returns."""

    log_loss: Float[AnyArray, ""]
    brier: Float[AnyArray, ""]
    calibration_error: Float[AnyArray, ""]
    bin_edges: Float[AnyArray, " bins+1"]
    bin_counts: Float[AnyArray, " bins"]
    bin_confidence: Float[AnyArray, " bins"]
    bin_accuracy: Float[AnyArray, " bins"]

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.log_loss):
            return f"PosteriorQuality(log_loss={self.log_loss!r}, ...)"
        return aligned(self.lines())

    def lines(self) -> list[list[Any]]:
        """The cells of the printed table."""
        edges, *columns = map(
            np.asarray, (self.bin_edges, self.bin_counts, self.bin_confidence, self.bin_accuracy)
        )
        lines: list[list[Any]] = [["confidence", "rows", "promised", "right"]]
        lines += [
            [f"{edges[j]:.3f} to {edges[j + 1]:.3f}", f"{columns[0][j]:,.6g}", columns[1][j], columns[2][j]]
            for j in np.flatnonzero(columns[0])
        ]
        overall = (
            [name, np.asarray(getattr(self, name))[()]] for name in ("log_loss", "brier", "calibration_error")
        )
        return [*lines, [], *overall]


def evaluate_posterior(
    log_posterior: ArrayInput,
    y: ArrayInput,
    *,
    num_bins: int = 15,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> PosteriorQuality:
    """Compares any classifier's posteriors with the true classes. Print the result to read it.

    Args:
        log_posterior: `(..., C)`. Logits will do.
        y: class indices, or with `labels` those.
        num_bins: rows are grouped by their largest posterior, into this many bins of equal width.
        weights: count as repeated rows.

    Returns:
        A record of means over the rows.

        - `.log_loss`: minus the log-posterior of the true class. It is infinite if that was ever ruled out.
        - `.brier`: the squared errors of the posteriors, summed over all classes, so from 0 to 2.
        - `.calibration_error`: how far the share of right answers in a row's bin is from its mean confidence.
        - `.bin_edges`; and `.bin_counts`, `.bin_confidence` and `.bin_accuracy`, which are 0 in an empty bin.

    >>> found = bj.evaluate_posterior(np.log([[0.9, 0.1], [0.9, 0.1]]), [0, 1])
    >>> print(f"{found.log_loss:.3f} {found.brier:.2f} {found.calibration_error:.1f}")
    1.204 0.82 0.4
    """
    bins = as_count(num_bins, "num_bins")
    if bins > MAX_BINS:
        raise ValueError(f"num_bins must be at most {MAX_BINS:,}; got {bins:,}.")
    rows = scored_rows(log_posterior, y, weights, labels)
    logs = rows.log_posterior()
    classes = rows.classes
    amounts = rows.weights
    assert classes is not None
    xp = namespace(logs, classes)
    total = amounts.sum()
    posterior = xp.exp(logs)
    is_true = xp.arange(logs.shape[1], dtype=classes.dtype)[None] == classes[:, None]
    confidence = posterior.max(axis=1)
    is_right = logs.argmax(axis=1).astype(classes.dtype) == classes
    # A bin holds its upper edge, so a confidence of 1 is in the last.
    places = xp.clip(xp.ceil(confidence * bins).astype(np.int32) - 1, 0, bins - 1)
    terms = xp.stack([xp.ones_like(confidence), confidence, as_float(is_right, logs)]) * amounts[None]
    if xp is np:
        counts, promised, right = (np.bincount(places, term, bins) for term in terms)
    else:
        # Unlike a scatter, a product keeps the digits of a long float32 sum.
        counts, promised, right = matmul(
            terms, as_float(places[:, None] == xp.arange(bins, dtype=np.int32)[None], logs)
        )
    return PosteriorQuality(
        -(xp.where(is_true, logs, 0).sum(axis=1) * amounts).sum() / total,
        (((posterior - as_float(is_true, logs)) ** 2).sum(axis=1) * amounts).sum() / total,
        abs(promised - right).sum() / total,
        xp.linspace(0, 1, bins + 1, dtype=logs.dtype),
        counts,
        *(nan_unless(total > 0, safe_divide(sums, counts)) for sums in (promised, right)),
    )
