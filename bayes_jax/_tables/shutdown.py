"""Lets Arrow's threads finish before Python exits. One that needs Python after that aborts the process."""

import atexit
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

MAX_WAIT_SECONDS = 5.0

_held: weakref.WeakSet[Callable[[Any], Any]] = weakref.WeakSet()


def awaited(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Marks a function that is handed to Arrow, so that the exit waits until Arrow has let go of it."""
    _held.add(callback)
    return callback


@atexit.register
def wait_for_arrow() -> bool:
    """Returns whether every callback was released in time."""
    if _held:
        gc.collect()  # The traceback of an error may keep a half-read table open.
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while _held and time.monotonic() < deadline:
        time.sleep(0.01)
    return not _held
