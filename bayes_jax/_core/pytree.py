"""Frozen dataclasses that are pytrees."""

import dataclasses
import json
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that belongs to the tree structure, so it must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


def static_names(**options: Any) -> Any:
    """A static field with users' names. Their types count too, although 1, 1.0 and True are equal."""
    return dataclasses.field(metadata={"static": True, "names": True}, **options)


def per_row(rank: int, **options: Any) -> Any:
    """An array field of `rank` axes. Any axes before those run over the rows being scored."""
    return dataclasses.field(metadata={"rank": rank}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, static_names, per_row))
def pytree(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and registers it with JAX.

    JAX rebuilds instances from tracers and placeholders, so checks belong in factory functions.
    """
    return jax.tree_util.register_dataclass(_frozen(cls))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, static_names, per_row))
def lazy_pytree(cls: type[T]) -> type[T]:
    """Like `pytree`, for fields that are built when they are read. JAX gets the stored values.

    The record's method `built_leaves` returns those that JAX should get in their place, by name.
    """
    fields = dataclasses.fields(_frozen(cls))  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(record: T) -> Any:
        stored = vars(record) | record.built_leaves()  # type: ignore[attr-defined]
        children = [(jax.tree_util.GetAttrKey(name), stored[name]) for name in leaves]
        return children, tuple(stored[name] for name in fixed)

    def unflatten(values: Any, children: Any) -> T:
        return cls(**dict(zip([*fixed, *leaves], [*values, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def exportable(cls: type[T]) -> type[T]:
    """Lets `jax.export` serialize a function that returns this `pytree`."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"bayes_jax.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda data: tuple(json.loads(data)),
    )


def _frozen(cls: type[T]) -> type[T]:
    # JAX takes two registered dataclasses with equally many fields for the same structure.
    cls.__annotations__["_kind"] = str
    setattr(cls, "_kind", static(default=cls.__name__, repr=False, kw_only=True))  # noqa: B010
    named = [name for name, attribute in vars(cls).items() if getattr(attribute, "metadata", {}).get("names")]

    def note_types(self: Any) -> None:
        types = (",".join(sorted(_types_in(getattr(self, name)))) for name in named)
        object.__setattr__(self, "_kind", " ".join([cls.__name__, *types]))

    if named:
        setattr(cls, "__post_init__", note_types)  # noqa: B010
    return dataclasses.dataclass(frozen=True, eq=False)(cls)


def _types_in(names: Any) -> set[str]:
    """Nested tuples are searched only if there are any, since this runs whenever a tree is rebuilt."""
    kinds = set(map(type, names or ()))
    found = {kind.__name__ for kind in kinds}
    if tuple in kinds:
        found = found.union(*(_types_in(name) for name in names if type(name) is tuple))
    return found


def array_fields(cls: Any) -> list[str]:
    """The names of a `pytree`'s fields that are not static."""
    return [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]
