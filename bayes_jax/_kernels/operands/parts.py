"""The blocks of a table's columns, as the operation `blocks` takes them."""

from typing import Any

from jaxtyping import Array, Float

from bayes_jax._core.pytree import pytree, static


@pytree
class BinEdges:
    """The edges that turn measurements into the codes of a `Table`."""

    origins: Float[Array, " features"]
    edges: Float[Array, " values"]
    """The least value of each bin, from its column's origin. That of a column's first bin is not read."""


@pytree
class Part:
    """Columns whose scores add to those of the others."""

    columns: tuple[int, ...] = static()
    parameters: Any
    """`Forms`, `Weights` or a `Table`, each of which has its operation."""
    bins: BinEdges | None = None
