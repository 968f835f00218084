"""Runs a command, and turns any failure into one line."""

import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from bayes_jax._cli.arguments import build_parser
from bayes_jax._core.extras import needing

FLAGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"shrinkage='auto'": "--shrinkage auto",
    r"covariance_type": "--covariance-type",
    r"call jax\.config\.update.*": "pass --float64 to fit.",
    r"\b(reject_cost|min_margin|outlier_level)\b": lambda match: "--" + match[1].replace("_", "-"),
}
"""The library's messages name its arguments. These patterns turn them into the command's flags."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # SIGTERM is raised as an interrupt, so that a partly written output gets removed.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    hook = sys.unraisablehook
    # Arrow prints a traceback if a ragged row is not UTF-8, before it raises the error that is reported.
    sys.unraisablehook = lambda event: None if event.exc_type is UnicodeDecodeError else hook(event)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            with needing("cli"):
                command = importlib.import_module(f"bayes_jax._cli.{arguments.command}")
            command.run(arguments)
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
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    is_expected = isinstance(error, ValueError | OSError | ModuleNotFoundError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"


def _say(kind: str, message: Any) -> None:
    text = " ".join(str(message).split())
    for pattern, flag in FLAGS.items():
        text = re.sub(pattern, flag, text)
    print(f"bayes-jax: {kind}: {text}", file=sys.stderr)
