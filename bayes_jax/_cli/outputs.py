"""Keeps a command from overwriting the wrong file or printing too much, and says where a disk is full."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayes_jax._files.model_files import load_rule
from bayes_jax._kernels import in_float64

MAX_LINES, END_LINES = 50, 10


def check_output(output: str | None, *inputs: str | None) -> None:
    if output is None:
        return
    if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
        raise ValueError(f"The output {output} must be a file in a folder that exists.")
    for path in filter(None, inputs):
        if os.path.exists(output) and os.path.samefile(output, path):
            raise ValueError(f"The output {output} is also an input. Choose another name.")
        if Path(path).resolve() in Path(output).resolve().parents:
            raise ValueError(f"The output {output} would become a part of {path}. Choose another folder.")


def check_holds_no_data(output: str) -> None:
    """A model may take the place of another model, or of an empty file."""
    if os.path.isfile(output) and os.path.getsize(output):
        try:
            with in_float64():
                load_rule(output)
        except ValueError:
            raise ValueError(
                f"The output {output} exists, and is not a model file. Choose another name, or delete it."
            ) from None


def shortened(lines: Sequence[Sequence[Any]], sizes: Any, kind: str) -> list[Sequence[Any]]:
    """All the lines of a short table. Of a long one, those with the greatest and the least `sizes`."""
    if len(lines) <= MAX_LINES:
        return list(lines)
    ranked = [lines[k] for k in np.argsort(-np.asarray(sizes), kind="stable")]
    return [*ranked[:END_LINES], [f"({len(lines) - 2 * END_LINES:,} more {kind})"], *ranked[-END_LINES:]]
