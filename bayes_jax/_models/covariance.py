"""The six covariance types: the shape that each stores, and the whitening that it expands to."""

import abc
import dataclasses
from typing import ClassVar, final

from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._models.whitening import DenseWhitening, DiagonalWhitening, Whitening


@dataclasses.dataclass(frozen=True)
class Structure(abc.ABC):
    """Converts between a type's own shape and a stack of matrices in its whitening's `form`."""

    name: str
    tied: bool
    form: ClassVar[type[Whitening]]
    rank: ClassVar[int]
    """Feature axes in one class's covariance."""

    def shape(self, classes: int, features: int) -> tuple[int, ...]:
        return (classes,) * (not self.tied) + (features,) * self.rank

    def stack(self, values: Float[AnyArray, "..."], features: int) -> Float[AnyArray, "stack ..."]:
        return self.expand(values[None] if self.tied else values, features)

    def unstack(
        self, stack: Float[AnyArray, "stack ..."], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, "..."]:
        values = self.compress(stack, used)
        return values[0] if self.tied else values

    @abc.abstractmethod
    def expand(self, values: Float[AnyArray, "stack ..."], features: int) -> Float[AnyArray, "stack ..."]: ...

    @abc.abstractmethod
    def compress(
        self, stack: Float[AnyArray, "stack ..."], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, "stack ..."]: ...


@final
class Unconstrained(Structure):
    form = DenseWhitening
    rank = 2

    def expand(self, values: Float[AnyArray, "stack d d"], features: int) -> Float[AnyArray, "stack d d"]:
        return values

    def compress(
        self, stack: Float[AnyArray, "stack d d"], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, "stack d d"]:
        return stack


@final
class AxisAligned(Structure):
    form = DiagonalWhitening
    rank = 1

    def expand(self, values: Float[AnyArray, "stack d"], features: int) -> Float[AnyArray, "stack d"]:
        return values

    def compress(
        self, stack: Float[AnyArray, "stack d"], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, "stack d"]:
        return stack


@final
class Spherical(Structure):
    form = DiagonalWhitening
    rank = 0

    def expand(self, values: Float[AnyArray, " stack"], features: int) -> Float[AnyArray, "stack d"]:
        return namespace(values).broadcast_to(values[:, None], (len(values), features))

    def compress(
        self, stack: Float[AnyArray, "stack d"], used: Bool[AnyArray, " d"]
    ) -> Float[AnyArray, " stack"]:
        """The mean over the used columns, or over all if none is used."""
        counted = (used | ~used.any()).astype(stack.dtype)
        return (stack * counted).sum(axis=-1) / counted.sum()


_STRUCTURES = {
    structure.name: structure
    for structure in (
        Unconstrained("full", tied=False),
        Unconstrained("tied", tied=True),
        AxisAligned("diag", tied=False),
        AxisAligned("tied_diag", tied=True),
        Spherical("spherical", tied=False),
        Spherical("tied_spherical", tied=True),
    )
}


def structure_of(covariance_type: str) -> Structure:
    if covariance_type not in _STRUCTURES:
        raise ValueError(f"covariance_type must be one of {list(_STRUCTURES)}; got {covariance_type!r}.")
    return _STRUCTURES[covariance_type]
