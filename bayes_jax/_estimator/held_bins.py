"""Binned columns that come in chunks. Quantiles cannot be merged, so the rows wait for the bins."""

import dataclasses

import numpy as np

from bayes_jax._fitting.training_set import TrainingSet

MAX_HELD_CELLS = 2**24
"""They take 128 MiB."""


@dataclasses.dataclass(frozen=True, eq=False)
class HeldRows:
    chunks: tuple[TrainingSet, ...] = ()
    """Each is over twice as long as the next, so there are few, and a row is seldom copied."""

    def update(self, data: TrainingSet) -> "HeldRows":
        """`data` must lie on the host, and have weights. It is copied, since callers reuse their arrays."""
        if (len(data.x) + sum(len(chunk.x) for chunk in self.chunks)) * data.x.shape[1] > MAX_HELD_CELLS:
            raise ValueError(
                "partial_fit holds the binned columns to place their bins, and has room for "
                f"{MAX_HELD_CELLS:,} cells. Call fit on a random sample of the rows, which places the bins "
                "for good, and then partial_fit on the others."
            )
        kept, merged = list(self.chunks), [data]
        while kept and len(kept[-1].x) <= 2 * sum(len(chunk.x) for chunk in merged):
            merged.insert(0, kept.pop())
        return HeldRows((*kept, _joined(merged)))

    def rows(self, scale: float) -> TrainingSet:
        """All the rows, with `scale` times their weights."""
        data = _joined(list(self.chunks))
        return data._replace(weights=np.asarray(data.weights) * scale)


def _joined(chunks: list[TrainingSet]) -> TrainingSet:
    x, classes, weights = (np.concatenate([chunk[part][:] for chunk in chunks]) for part in range(3))  # type: ignore[index]
    return chunks[0]._replace(x=x, classes=classes, weights=weights, row_shape=(len(x),))
