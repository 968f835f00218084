"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a binary file that takes the place of `path` if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:  # A pipe or a device cannot be replaced.
            yield device
        return
    target = Path(path).resolve()
    draft = target.with_name(f".bayes-jax-{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename in (draft, str(draft)):
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
