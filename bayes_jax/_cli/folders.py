"""The output of `score` as a folder with a file for each part of the input. A stopped run can go on in it."""

import hashlib
import json
import os
import re
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from bayes_jax._core.disk import writing
from bayes_jax._files.atomic import atomic_write
from bayes_jax._inputs.names import first_few
from bayes_jax._tables.readers import Reader, common_folder, find_files, fixed_part

RECORD = "_bayes_jax.json"
"""It says which run the folder belongs to. Readers of Parquet pass over a name with an underscore."""


def is_folder(output: str | None) -> bool:
    return output is not None and (output.endswith(("/", os.sep)) or os.path.isdir(output))


def claim_folder(arguments: Namespace, reader: Reader) -> dict[Path, Path]:
    """Makes the folder, or checks that it is this run's. Gives the output for each part."""
    folder = Path(arguments.output)
    root = common_folder([str(fixed_part(pattern)) for pattern in arguments.table])
    for path in (Path(path).resolve() for path in find_files(arguments.table)):
        if path == folder.resolve() or path in folder.resolve().parents or folder.resolve() in path.parents:
            raise ValueError(f"The output {folder} overlaps the input {path}. Choose another folder.")
    record = _record(arguments, root, reader.files)
    if (folder / RECORD).exists():
        earlier = json.loads((folder / RECORD).read_bytes())
        for name in (name for name in record if earlier.get(name) != record[name]):
            raise ValueError(
                f"{folder} holds the results of another run, which differed in its {name.replace('_', '-')}. "
                "Delete it, or choose another folder."
            )
    elif folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise ValueError(f"The output {folder} holds other files. Choose an empty or a new folder.")
    outputs = {
        part: folder / _output_name(Path(os.path.abspath(part)).relative_to(root), reader)
        for part in reader.files
    }
    if len(set(outputs.values())) < len(outputs):
        raise ValueError(
            "Two parts would get the same output, since they differ only in a suffix. Rename one."
        )
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    if others := sorted(map(str, set(files) - {*outputs.values(), folder / RECORD})):
        warnings.warn(
            f"The output also holds {first_few(others)}, which no part of this input gives.", stacklevel=1
        )
    with writing(str(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / RECORD) as file:
            file.write(json.dumps(record, indent=1).encode())
    return outputs


def _record(arguments: Namespace, root: Path, parts: Sequence[Path]) -> dict[str, object]:
    record = {name: value for name, value in vars(arguments).items() if name not in ("table", "output")}
    for name in ("model", "loss"):
        if record[name] is not None:
            with open(record[name], "rb") as file:
                record[name] = hashlib.file_digest(file, "sha256").hexdigest()
    # These two options make each row's result depend on all the others.
    is_joint = arguments.estimate_priors or arguments.review_rate is not None
    states = [
        (os.path.abspath(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts if is_joint
    ]
    record["input"] = hashlib.sha256(repr((root, states)).encode()).hexdigest()
    return {name: str(value) for name, value in record.items()}


def _output_name(part: Path, reader: Reader) -> Path:
    known, usual = (r"\.[ct]sv(\.gz)?$", ".csv") if reader.delimiter else (r"\.parquet$", ".parquet")
    return part if re.search(known, part.name, re.IGNORECASE) else part.with_name(part.name + usual)


def mark_done(part: os.stat_result, output: Path) -> None:
    """An output takes the time that its part had when it was read."""
    os.utime(output, ns=(part.st_mtime_ns, part.st_mtime_ns))


def is_done(part: Path, output: Path) -> bool:
    """An output is written whole or not at all. It is out of date if its part has changed since."""
    if not output.exists():
        return False
    read, written = part.stat(), output.stat()
    return written.st_mtime_ns == read.st_mtime_ns and written.st_ctime_ns >= read.st_ctime_ns
