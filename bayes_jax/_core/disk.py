"""Says where a disk is full."""

import contextlib
import errno
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(place: str, remedy: str = "choose another output") -> Iterator[None]:
    """The system's error for a full disk has no file name, so this gives it one, and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        raise ValueError(
            f"{place} cannot be written: {error.strerror}. Free some space, or {remedy}."
        ) from None


@contextlib.contextmanager
def temporary_files() -> Iterator[Callable[[], IO[bytes]]]:
    """Gives a function that opens one. All are deleted at the end."""
    place = f"A temporary file in {tempfile.gettempdir()}"
    with writing(place, "set TMPDIR to another folder"), contextlib.ExitStack() as files:
        yield lambda: files.enter_context(tempfile.TemporaryFile())
