"""Reads from a traced function how much working memory it needs for each row."""

import math
from typing import Any

import jax

HEADROOM = 1.5
"""The compiler also keeps transposed copies, and frees buffers later than it could."""


def bytes_per_row(jaxpr: Any, num_rows: int) -> int:
    """`jaxpr` takes only arrays of `num_rows` rows. What depends on constants alone is not counted."""
    return max(1, math.ceil(HEADROOM * _peak_bytes(jaxpr) / num_rows))


def _peak_bytes(jaxpr: Any) -> int:
    """The most bytes that values which depend on the arguments take at any one time."""
    last_read = {id(atom): step for step, eqn in enumerate(jaxpr.eqns) for atom in eqn.invars}
    last_read |= {id(atom): len(jaxpr.eqns) for atom in jaxpr.outvars}
    live = dict.fromkeys(map(id, jaxpr.invars), 0)
    total = peak = 0
    for step, eqn in enumerate(jaxpr.eqns):
        if not any(id(atom) in live for atom in eqn.invars):
            continue
        results = {id(atom): _bytes(atom.aval) for atom in eqn.outvars}
        peak = max(peak, total + max([sum(results.values()), *map(_peak_bytes, _inner_jaxprs(eqn))]))
        live |= results
        total += sum(results.values())
        for atom in (*eqn.invars, *eqn.outvars):
            if last_read.get(id(atom), step) == step:
                total -= live.pop(id(atom), 0)
    return peak


def _inner_jaxprs(eqn: Any) -> list[Any]:
    """The bodies of a loop, a branch or a call."""
    values = (getattr(value, "jaxpr", value) for value in jax.tree.leaves(eqn.params))
    return [value for value in values if hasattr(value, "eqns")]


def _bytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
