"""Runs a command, and turns any failure into one line."""

import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bayes_jax._cli.arguments import build_parser

FLAGS = {
    r"shrinkage='auto'": "--shrinkage auto",
    r"covariance_type": "--covariance-type",
    r"call jax\.config\.update.*": "pass --float64 to fit.",
    r"\b(reject_cost|min_margin|outlier_level)\b": lambda match: "--" + match[1].replace("_", "-"),
}
"""The library's messages name its arguments."""
EXTRAS = {"pyarrow": "cli", "tqdm": "cli", "sklearn": "demo"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a draft gets removed.
    hook = sys.unraisablehook
    # Arrow prints a traceback if a ragged row is not UTF-8, before it raises the error that is reported.
    sys.unraisablehook = lambda event: None if event.exc_type is UnicodeDecodeError else hook(event)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            importlib.import_module(f"bayes_jax._cli.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again on exit.
        return 141
    except Exception as error:
        _say("error", _explain(error))
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)
        sys.unraisablehook = hook
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (name := str(error.name).partition(".")[0]) in EXTRAS:
        return f"This needs {name}: pip install 'bayes-jax[{EXTRAS[name]}]'"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"


def _say(kind: str, message: Any) -> None:
    text = " ".join(str(message).split())
    flags: Any = FLAGS
    for pattern, flag in flags.items():
        text = re.sub(pattern, flag, text)
    print(f"bayes-jax: {kind}: {text}", file=sys.stderr)
