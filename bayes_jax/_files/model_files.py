"""Model files: a `.npz` archive of a JSON header and plain arrays. Nothing in one is ever run."""

import contextlib
import io
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from bayes_jax._core.arrays import default_float, is_concrete
from bayes_jax._core.checks import as_count
from bayes_jax._files import records
from bayes_jax._files.atomic import atomic_write
from bayes_jax._models.model import Model, check_model
from bayes_jax._rules.base import Rule, checked_rule

FORMAT = "bayes_jax"
VERSION = 3
"""The format that is written. Every earlier one is read too."""
MAX_BYTES = 2**30
MAX_HEADER_BYTES = 2**26

Path = str | os.PathLike[str]
T = TypeVar("T")


def save(path: Path, model: Model, *, rule: Rule | None = None) -> None:
    """Writes a model, and a rule if given, to exactly `path`. An earlier file there survives any failure.

    Parameters are kept bit for bit, with the labels, feature names and categories. A `custom` model cannot
    be saved.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bj.save(f"{folder}/coins.npz", bj.bernoulli([[0.5], [0.9]], labels=["fair", "bent"]))
    ...     bj.load(f"{folder}/coins.npz").labels
    ('fair', 'bent')
    """
    save_with_fit(path, model, rule, None)


def save_with_fit(path: Path, model: Model, rule: Rule | None, fit: dict[str, Any] | None) -> None:
    """`fit` has the options with which the command line made the model."""
    check_model(model)
    if not is_concrete(model, rule):
        raise ValueError("save writes a file, so call it outside jit and vmap.")
    description, arrays = records.describe_model(model)
    records.check_usable(model)
    records.build_model(json.loads(json.dumps(description)), arrays)  # Never write what cannot be read.
    header = {"format": FORMAT, "version": VERSION, "model": description, "rule": None}
    if fit is not None:
        header["fit"] = fit
    if rule is not None:
        rule = checked_rule(rule, model.labels)
        records.check_usable_rule(rule, model.labels)
        header["rule"], rule_arrays = records.describe_rule(rule)
        arrays |= rule_arrays
    text = json.dumps(header).encode()
    if len(text) >= MAX_HEADER_BYTES - 1024:
        raise ValueError(f"The model's names and categories take {len(text):,} bytes; the limit is 64 MiB.")
    with atomic_write(path) as file:
        np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)  # type: ignore[arg-type]


def load(path: Path, *, max_bytes: int = MAX_BYTES) -> Model:
    """The model that `save` wrote.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release; if its model is invalid; if it
            unpacks to more than `max_bytes`; or if it holds float64 while x64 is off.
    """
    header, arrays = _unpack(path, max_bytes)
    _check_precision(path, [array for name, array in arrays.items() if not name.startswith("rule.")])
    with _reported_as_damage(path):
        model = records.build_model(header["model"], arrays)
        records.check_usable(model)
    return model


def load_rule(path: Path, *, max_bytes: int = MAX_BYTES) -> Rule | None:
    """The rule that `save` wrote with the model, or None if there is none. Errors are as in `load`."""
    header, arrays = _unpack(path, max_bytes)
    _check_precision(path, [array for name, array in arrays.items() if name.startswith("rule.")])
    with _reported_as_damage(path):
        if header["rule"] is None:
            return None
        rule = records.build_rule(header["rule"], arrays)
        records.check_usable_rule(rule, records.read_labels(header["model"]))
        return rule


def load_fit(path: Path, build: Callable[..., T]) -> T | None:
    """Calls `build` with the options that `save_with_fit` wrote, if there are any."""
    header, _ = _unpack(path, MAX_BYTES)
    with _reported_as_damage(path):
        return build(**header["fit"]) if "fit" in header else None


@contextlib.contextmanager
def _reported_as_damage(path: Path) -> Iterator[None]:
    """Turns any error from reading a malformed file into one ValueError that names the file."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        SyntaxError,
        tokenize.TokenError,
        OSError,
    ) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{os.fspath(path)} is damaged, or is not a bayes_jax model file: {detail}"
        ) from None


def _check_precision(path: Path, arrays: list[np.ndarray]) -> None:
    if default_float() != np.float64 and any(array.dtype == np.float64 for array in arrays):
        raise ValueError(
            f"{os.fspath(path)} holds float64, which would be rounded while x64 is off. "
            "First call jax.config.update('jax_enable_x64', True)."
        )


def _unpack(path: Path, max_bytes: int) -> tuple[dict[str, Any], records.Arrays]:
    """Reads the header and the arrays, once the format, the version and the size have been checked."""
    limit = as_count(max_bytes, "max_bytes")
    with open(path, "rb") as file:
        with _reported_as_damage(path):
            archive = zipfile.ZipFile(file)
            if "header.npy" not in archive.namelist():
                raise ValueError("it has no header")
            header = json.loads(
                _read_array(archive, archive.getinfo("header.npy"), MAX_HEADER_BYTES).tobytes()
            )
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            version = as_count(header["version"], "its version")
        if version > VERSION:
            raise ValueError(
                f"{os.fspath(path)} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade bayes_jax."
            )
        size = sum(member.file_size for member in archive.infolist())
        if size > limit:
            raise ValueError(
                f"{os.fspath(path)} unpacks to {size:,} bytes, beyond the limit of {limit:,}. "
                "If you trust it, raise max_bytes."
            )
        with _reported_as_damage(path):
            return header, {
                member.filename.removesuffix(".npy"): _read_array(archive, member, limit)
                for member in archive.infolist()
            }


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, limit: int) -> np.ndarray:
    """Reads one array. NumPy's own reader is avoided, since it allocates whatever size the array claims."""
    if member.file_size > limit or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is too large, or compressed in an unknown way")
    with archive.open(member) as packed:
        file = io.BytesIO(packed.read(member.file_size))  # Reading to the end tests the checksum.
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError(f"{member.filename} is not a plain array")
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
    data = memoryview(file.getvalue())[file.tell() :]
    if dtype.kind not in "fu" or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{member.filename} is not a whole array of numbers")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)
