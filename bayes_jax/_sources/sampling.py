"""A bounded random sample of rows that come in batches."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

MAX_CELLS = 2**24


def generator(seed: int, stream: int = 0) -> np.random.Generator:
    """A simulated table may come from NumPy's generator of the same seed, so this one has other draws."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**32, spawn_key=[stream]))


class RowSample:
    """Keeps all rows up to a limit. Beyond it, each has the same chance, and each class keeps a few."""

    def __init__(self, limit: int, seed: int, least_per_class: int = 0) -> None:
        self.limit = max(1, limit)
        self.least_per_class = least_per_class
        self.rng = generator(seed)
        self.parts: list[tuple[np.ndarray, ...]] = []
        self.waiting = 0
        """The rows that came since the last thinning."""
        self.seen = 0

    def add(
        self, rows: Float[np.ndarray, "rows width"], classes: Int[np.ndarray, " rows"] | None = None
    ) -> None:
        classes = np.zeros(len(rows), np.int32) if classes is None else classes
        self.parts.append((self.rng.random(len(rows)), rows, classes))
        self.seen += len(rows)
        self.waiting += len(rows)
        if self.waiting > self.limit:
            self._thin()

    def result(self) -> tuple[Float[np.ndarray, "rows width"], Int[np.ndarray, " rows"]]:
        """The rows and their classes, in the order in which they came."""
        self._thin()
        return self.parts[0][1], self.parts[0][2]

    def _thin(self) -> None:
        draws, rows, classes = map(np.concatenate, zip(*self.parts, strict=True))
        kept: Any = slice(None)
        if len(draws) > self.limit:
            kept = draws <= np.partition(draws, self.limit - 1)[self.limit - 1]
            order = np.lexsort((draws, classes))
            ranks = np.arange(len(order)) - classes[order].searchsorted(classes[order])
            kept[order[ranks < self.least_per_class]] = True
        self.parts = [(draws[kept], rows[kept], classes[kept])]
        self.waiting = 0
