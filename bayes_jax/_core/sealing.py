"""Seals arrays in one table of floats, which an optimizer's updates leave readable as they were.

A zero gradient does not protect a leaf from weight decay or added noise. Yet these arrays cannot be static,
since models must stack and share programs, nor integers, which `jax.grad` refuses. So the table has:

- a constant first row, the witness. It shows by how much decay has scaled all rows, and reading undoes that;
- rows of hexadecimal digits, each of which is an entry's exponent below the witness's. No scaling rounds
  those. One gives each column of each array its scale, and eight give it an origin, if it is to have one;
- the values less their origins, scaled so that an added step is rounded away.

Decay may round a value's distance from its origin as it would any leaf. Nothing else changes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32

from bayes_jax._core.arrays import AnyArray, as_float, float_dtype, namespace, nan_unless

WITNESS_EXPONENT = 40
"""All entries are about 2 to this power, so sums of their squares still fit in float32."""
SCALE_STEP = 14
"""Scales lie this many powers of two apart, so that sixteen of them span float32."""

_SINGLE = np.finfo(np.float32)
_BIAS = _SINGLE.maxexp - 1
_DIGIT_SHIFTS = range(0, _SINGLE.bits, 4)


class Slot(NamedTuple):
    """An array's place in a table."""

    name: str
    shape: tuple[int, ...]
    has_origins: bool


def seal(arrays: dict[str, Any], slots: tuple[Slot, ...], width: int) -> Float[AnyArray, "rows width"]:
    """The last axis of an array whose columns differ in unit must have the table's `width`."""
    xp = namespace(arrays)
    dtype = float_dtype(*arrays.values())
    blocks = [_as_rows(arrays[slot.name].astype(dtype, copy=False), width) for slot in slots]
    largest = xp.stack([xp.abs(block).max(axis=0) for block in blocks])
    exponents = _bits(largest) >> _SINGLE.nmant
    levels = ((exponents - 1 - WITNESS_EXPONENT + SCALE_STEP) // SCALE_STEP).clip(0, 15)
    scales = as_float(_power_of_two(SCALE_STEP * levels + 1 - _BIAS), largest)
    # A negative digit marks a column of zeros, which noise would otherwise leave only tiny.
    header = [xp.full((1, width), 2.0**WITNESS_EXPONENT, dtype), _as_entries(levels, dtype)]
    header[1] = xp.where(largest == 0, -header[1], header[1])
    entries = []
    for slot, block, scale in zip(slots, blocks, scales, strict=True):
        if slot.has_origins:
            words = _origins(block).view(np.int32)
            header.append(_as_entries(xp.stack([(words >> shift) & 15 for shift in _DIGIT_SHIFTS]), dtype))
            origins = as_float(words.view(np.float32), block)[None]
            block = xp.where(block == origins, 0, block - origins)
        entries.append(block / scale[None])
    return xp.concatenate(header + entries)


def unseal(table: Float[AnyArray, "... rows width"], slots: tuple[Slot, ...]) -> dict[str, Any]:
    """The arrays by name, with the table's leading axes. They are NaN if it was mixed with another."""
    xp = namespace(table)
    stack = table.shape[:-2]
    width = table.shape[-1]
    witness = table[..., :1, :]
    scale_digits = table[..., 1 : 1 + len(slots), :]
    levels, checked = _read_digits(scale_digits, witness)
    powers = as_float(_power_of_two(SCALE_STEP * (levels & 15) + 1 - _BIAS + WITNESS_EXPONENT), table)
    scales = xp.where(scale_digits < 0, 0, powers) / checked
    next_digit = 1 + len(slots)
    next_entry = next_digit + len(_DIGIT_SHIFTS) * sum(slot.has_origins for slot in slots)
    arrays = {}
    for place, (name, shape, has_origins) in enumerate(slots):
        size = math.prod(shape)
        count = math.ceil(size / width)
        rows = scales[..., place : place + 1, :] * table[..., next_entry : next_entry + count, :]
        next_entry += count
        if has_origins:
            rows += _read_origins(table[..., next_digit : next_digit + len(_DIGIT_SHIFTS), :], witness)
            next_digit += len(_DIGIT_SHIFTS)
        rows = rows.reshape(*stack, count * width)[..., :size] if size % width else rows
        arrays[name] = rows.reshape(stack + shape)
    return arrays


def _as_rows(array: Float[AnyArray, "..."], width: int) -> Float[AnyArray, "rows width"]:
    padding = -array.size % width
    return (namespace(array).pad(array.ravel(), (0, padding)) if padding else array).reshape(-1, width)


def _origins(block: Float[AnyArray, "rows width"]) -> Float[AnyArray, " width"]:
    """Each column's first value in float32 if all lie within a factor of 2, so that it subtracts exactly."""
    xp = namespace(block)
    first = block[0].astype(np.float32)
    ratios = block / as_float(first, block)[None]
    return xp.where(((ratios > 0.5) & (ratios < 2) | xp.isinf(block)).all(axis=0), first, 0)


def _read_origins(
    entries: Float[AnyArray, "*stack digits width"], witness: Float[AnyArray, "*stack 1 width"]
) -> Float[AnyArray, "*stack 1 width"]:
    digits, checked = zip(
        *(_read_digits(entries[..., row : row + 1, :], witness) for row in range(len(_DIGIT_SHIFTS))),
        strict=True,
    )
    words: Any = sum(digit << shift for digit, shift in zip(digits, _DIGIT_SHIFTS, strict=True))
    # The divisor is 1 or NaN. XLA stores a quotient, where it would repeat cheaper work for each row.
    return as_float(words.view(np.float32), witness) / (1 + 0 * sum(checked))


def _as_entries(digits: Int32[AnyArray, "rows width"], dtype: np.dtype) -> Float[AnyArray, "rows width"]:
    return _power_of_two(WITNESS_EXPONENT - digits).astype(dtype)


def _read_digits(
    entries: Float[AnyArray, "*stack rows width"], witness: Float[AnyArray, "*stack 1 width"]
) -> tuple[Int32[AnyArray, "*stack rows width"], Float[AnyArray, "*stack rows width"]]:
    """Also gives the witness for each entry, or NaN for one that is no digit."""
    distances: Any = _bits(witness) - _bits(entries)
    digits = (distances + (1 << _SINGLE.nmant - 1)) >> _SINGLE.nmant
    # The mean of two digits misses a whole one by at least 2⁻¹⁵.
    is_whole = abs(distances - (digits << _SINGLE.nmant)) < 1 << _SINGLE.nmant - 18
    return digits, nan_unless(is_whole, witness)


def _bits(values: Float[AnyArray, "*shape"]) -> Int32[AnyArray, "*shape"]:
    """Those of the sizes in float32."""
    return namespace(values).abs(values).astype(np.float32).view(np.int32)


def _power_of_two(exponents: Int32[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    biased: Any = exponents + _BIAS
    return (biased << _SINGLE.nmant).view(np.float32)
