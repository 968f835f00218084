"""How good a model's posteriors are on a table's labeled rows, for `report`."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import special, stats

from bayes_jax._evaluation.performance import aligned
from bayes_jax._sources.sampling import RowSample
from bayes_jax._validation.quality import PosteriorQuality, evaluate_posterior

AUC_SCORES = 2**22


class PosteriorTally:
    """Adds up batches of rows. Only the AUC needs them all at once, so it has a bounded sample."""

    def __init__(self, num_classes: int, seed: int) -> None:
        self.sample = RowSample(AUC_SCORES // num_classes, seed, least_per_class=1)
        self.losses: Any = 0
        self.bins: Any = 0
        self.edges: Any = None

    def add(
        self, log_posterior: Float[np.ndarray, "rows classes"], classes: Int[np.ndarray, " rows"]
    ) -> None:
        """Rows that are invalid or have no label are left out."""
        is_read = (classes >= 0) & ~np.isnan(log_posterior[:, 0])
        if not is_read.any():
            return
        log_posterior, classes = log_posterior[is_read], classes[is_read]
        found = evaluate_posterior(log_posterior, classes)
        self.losses += len(classes) * np.array([found.log_loss, found.brier])
        self.bins += found.bin_counts * np.stack(
            [np.ones_like(found.bin_counts), found.bin_confidence, found.bin_accuracy]
        )
        self.edges = found.bin_edges
        self.sample.add(log_posterior, classes)

    def result(self) -> dict[str, Any] | None:
        if not (rows := self.sample.seen):
            return None
        counts, promised, right = self.bins
        log_loss, brier = self.losses / rows
        means = log_loss, brier, abs(promised - right).sum() / rows
        shares = promised / np.maximum(counts, 1), right / np.maximum(counts, 1)
        return vars(PosteriorQuality(*means, self.edges, counts, *shares)) | {
            "auc": _auc(*self.sample.result())
        }


def _auc(log_posterior: Float[np.ndarray, "rows classes"], classes: Int[np.ndarray, " rows"]) -> np.floating:
    """The mean, over the classes that have rows, of the area under the ROC of each against the rest."""
    count = log_posterior.shape[1]
    rows = np.arange(len(classes))
    sizes = np.bincount(classes, minlength=count)
    if np.count_nonzero(sizes) < 2:
        return np.float64(np.nan)
    # Posteriors near 1 round to the same number, and their log-odds do not.
    best = log_posterior.argmax(axis=1)
    others = log_posterior.copy()
    others[rows, best] = -np.inf
    log_odds = others - np.log1p(-np.exp(others))
    log_odds[rows, best] = log_posterior[rows, best] - special.logsumexp(others, axis=1)
    ranks = np.bincount(classes, stats.rankdata(log_odds.T, axis=1)[classes, rows], count)[sizes > 0]
    sizes = sizes[sizes > 0]
    return np.mean((ranks - sizes * (sizes + 1) / 2) / (sizes * (len(rows) - sizes)))


def as_text(found: dict[str, Any], *, with_bins: bool) -> str:
    quality = PosteriorQuality(**{name: value for name, value in found.items() if name != "auc"})
    lines = quality.lines()
    return aligned([*(lines if with_bins else lines[lines.index([]) + 1 :]), ["auc", found["auc"]]])
