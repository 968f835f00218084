"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that belongs to the tree structure, so it must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


def per_row(rank: int, **options: Any) -> Any:
    """An array field of `rank` axes. Any axes before those run over the rows being scored."""
    return dataclasses.field(metadata={"rank": rank}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, per_row))
def pytree(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and registers it with JAX.

    JAX rebuilds instances from tracers and placeholders, so checks belong in factory functions.
    """
    # JAX takes two registered dataclasses with equally many fields for the same structure.
    cls.__annotations__["_kind"] = str
    setattr(cls, "_kind", static(default=cls.__name__, repr=False, kw_only=True))  # noqa: B010
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
