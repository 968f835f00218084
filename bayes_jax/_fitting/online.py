"""A Gaussian fit of chunks that each come once, and may be too small for EM to run on them alone."""

import dataclasses
from typing import Any

import numpy as np

from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._fitting.gaussian import GaussianAccumulator
from bayes_jax._fitting.training_set import TrainingSet

MAX_HELD_CELLS = 2**20
"""The rows with gaps are held until they have more cells than this."""


@dataclasses.dataclass(frozen=True, eq=False)
class OnlineGaussian:
    """Complete rows merge exactly, and so do all rows if the model has no correlations.

    Other rows with gaps are held, and EM runs on them together with the statistics of the rest. When too many
    are held, they are replaced by the statistics that the fit so far expects of them, which are not revised.
    """

    settled: GaussianAccumulator
    held: TrainingSet | None = None

    def update(self, data: TrainingSet) -> "OnlineGaussian":
        """`data` must lie on the host."""
        if not (data.missing and covariance_type_of(self.settled.covariance_type).layout.dense):
            return dataclasses.replace(self, settled=self.settled.update(data))
        fit = self
        for piece in data.dense_pieces():
            fit = fit._hold(piece)
        return fit

    def scaled(self, factor: float) -> "OnlineGaussian":
        """The fit of the same rows with `factor` times the weights."""
        held = self.held and self.held._replace(weights=np.asarray(self.held.weights) * factor)
        return OnlineGaussian(self.settled.scaled(factor), held)

    def result(self) -> GaussianAccumulator:
        """The fit of all the rows so far."""
        return self.settled if self.held is None else self.settled.update(self.held)

    def _hold(self, data: TrainingSet) -> "OnlineGaussian":
        data = data._replace(weights=np.ones(len(data.x)) if data.weights is None else data.weights)
        has_gap = np.isnan(data.x).any(axis=1)
        settled = self.settled.update(_rows(data, ~has_gap)._replace(missing=False))
        held = _rows(data, has_gap & (data.weights != 0))
        if self.held is not None:
            pairs: Any = zip(self.held[:3], held[:3], strict=True)
            held = _with_rows(held, *(np.concatenate(pair) for pair in pairs))
        if np.size(held.x) <= MAX_HELD_CELLS:
            return OnlineGaussian(settled, held if len(held.x) else None)
        # A class with too few values for a covariance waits for more, if there is room.
        seen = np.zeros(settled.moments.means.shape) + settled.moments.counts[:, None]
        np.add.at(seen, held.classes, ~np.isnan(held.x))
        waits = (seen.min(axis=1) <= seen.shape[1])[held.classes]
        if 2 * waits.sum() * seen.shape[1] > MAX_HELD_CELLS:
            waits[:] = False
        return OnlineGaussian(
            settled.update(_rows(held, ~waits)), _rows(held, waits) if waits.any() else None
        )


def _rows(data: TrainingSet, mask: np.ndarray) -> TrainingSet:
    return _with_rows(data, *(np.asarray(part)[mask] for part in data[:3]))


def _with_rows(data: TrainingSet, x: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> TrainingSet:
    return data._replace(x=x, classes=classes, weights=weights, row_shape=(len(x),), first_row=0)
