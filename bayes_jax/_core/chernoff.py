"""Two classes, and their Chernoff function `k(β) = -ln ∫ p0^β p1^(1-β)`."""

import abc
from collections.abc import Callable

from bayes_jax._core.arrays import Scalar


class Pair(abc.ABC):
    """The first class's density takes the exponent β."""

    @abc.abstractmethod
    def k(self, beta: Scalar) -> Scalar:
        """It is differentiable to any order, and infinite if the classes never overlap."""

    @abc.abstractmethod
    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        """A cheap `k` for searches, to be differentiated in β alone; and the number of terms that it adds."""
