"""Holds a kernel against the reference on a small batch, before it is trusted with anyone's rows."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from bayes_jax._core.rowwise import split_per_row
from bayes_jax._kernels.backend import Target
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.reference.backend import Reference

TOLERANCE = 1e-3


def signature(call: Call) -> Hashable:
    """Calls with equal signatures share a kernel. The number of rows and the memory budget do not count."""

    def types(tree: Any, first_axis: int) -> Hashable:
        leaves, structure = jax.tree.flatten(tree)
        return structure, *((leaf.shape[first_axis:], leaf.dtype) for leaf in leaves)

    head = call.head and dataclasses.replace(call.head, memory_budget=None)
    shared, per_row = split_per_row(head, (call.num_rows,))
    # A head's cotangents have a value for each row.
    backward = types(call.backward, int(call.head is not None))
    return call.operation, types((call.rows, per_row), 1), types((call.parameters, shared), 0), backward


def devices_for(target: Target) -> list[Any]:
    """A program for several devices is checked on each, which also loads the kernel there.

    Loading can wait for all of a device's work. Within the program, that might be a collective which
    itself waits for another device's launch.
    """
    devices = jax.local_devices(backend=target.platform)
    default = jax.default_device.value
    return devices if target.devices > 1 else [default if default in devices else devices[0]]


def disagreement(
    kernel: Callable[[Call], Any], examples: list[Call], devices: list[Any], platform: str
) -> str | None:
    """Says what went wrong, or returns None if the kernel runs and agrees."""
    x64 = jax.enable_x64.value
    compiled = jax.jit(kernel)

    def check(example: Call) -> str | None:
        with jax.enable_x64(x64), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            # A failure here, such as a lack of memory, is no fault of the kernel.
            copies = [jax.device_put(example, device) for device in devices]
            expected = jax.device_get(_reference(copies[0], Target(platform)))
            try:
                found = jax.device_get([compiled(copy) for copy in copies])
            except Exception as error:
                return " ".join(str(error).split())[:300]
        return next(filter(None, (_difference(copy, expected, example) for copy in found)), None)

    # This is called in the middle of a trace. A new thread is outside it, and outside any mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return next(filter(None, pool.map(check, examples)), None)


@functools.partial(jax.jit, static_argnums=1)
def _reference(call: Call, target: Target) -> Any:
    return Reference().run(call, target)


def _as_defined(result: Any) -> Any:
    """Relative scores may share any term in a row, and a bad row may be outlying or not."""
    if not (isinstance(result, dict) and "relative" in result):
        return result
    best = result["relative"].max(axis=1, keepdims=True)
    defined = {"relative": result["relative"] - np.where(np.isfinite(best), best, 0)}
    if "outlying" in result:
        defined["outlying"] = result["outlying"] & ~np.isnan(best)
    return result | defined


def _difference(found: Any, expected: Any, example: Call) -> str | None:
    found, expected = _as_defined(found), _as_defined(expected)
    is_sum = example.head is None or example.backward is not None
    for (path, right), given in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True):
        right, given = right.astype(np.float64), given.astype(np.float64)
        # Sums over rows err with their largest value. A near tie may go either way.
        slack = np.abs(right).max() if is_sum else 1
        wrong = ~np.isclose(given, right, TOLERANCE, TOLERANCE * slack, equal_nan=True)
        if wrong.sum() > (0 if is_sum else wrong.size // 200):
            name = jax.tree_util.keystr(path, simple=True)
            return f"{wrong.sum()} of {wrong.size} values of {name} differ from the reference's"
    return None
