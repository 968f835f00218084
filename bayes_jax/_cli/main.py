"""Runs a command, and turns any failure into one line."""

import contextlib
import errno
import functools
import importlib
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

from bayes_jax._cli.arguments import build_parser
from bayes_jax._core.extras import needing

TABLE_OPTIONS = "drop|categorical|numeric|no_data|decimal|delimiter|encoding|header_line"
FLAGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\b(drop|categorical)=\[('.*?'|\".*?\")]": r"--\1 \2",
    r"\bmissing_values=\[(.*)]": lambda match: "--missing=" + match[1].replace("'", "").replace(", ", ","),
    r"(?<= )missing_values=": "--missing",
    rf"(?<= )({TABLE_OPTIONS})=(?:'([.,])'|(\d+)|(?!\w))": (
        lambda match: f"--{match[1].replace('_', '-')} {match[2] or match[3] or ''}".strip()
    ),
    r"Is it the right column\?$": "Is --label right?",
    r"(?<=[Pp]ass )shrinkage='auto'": "--shrinkage auto",
    r"(?<=use a simpler )covariance_type": "--covariance-type",
    r"call jax\.config\.update\('jax_enable_x64', True\).*": "pass --float64 to fit.",
    r"num_folds(?= must be at most the number of rows)": "--folds",
    r"If it has a gap, pass missing=True\. (If every class rules it out), fit with smoothing": (
        r"\1, fit with a larger --smoothing"
    ),
    r"^(reject_cost|min_margin|outlier_level)(?= must be [ai0]| needs | on discrete )": (
        lambda match: "--" + match[1].replace("_", "-")
    ),
}
"""The library's messages name its arguments. These patterns turn them into the command's flags.

Each takes the words around the argument too, because a user's column or file may have the same name.
"""


def main(argv: Sequence[str] | None = None) -> int:
    lacks_output = sys.stdout is None
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a label's letters.
    arguments = build_parser().parse_args(argv)
    warn = functools.cache(functools.partial(_say, "warning"))  # A table may be read more than once.
    try:
        if lacks_output and getattr(arguments, "output", None) is None:
            raise ValueError("Standard output is closed, so the result would be lost. Send it to a file.")
        with _stopping_as_on_interrupt(), warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            with needing("cli"):
                command = importlib.import_module(f"bayes_jax._cli.{arguments.command}")
            command.run(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        return 130
    except BrokenPipeError:
        _abandon_standard_output()
        return 141
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC and not error.filename:
            _abandon_standard_output()
            error = ValueError(f"Standard output cannot be written: {error.strerror}. Free some space.")
        _say("error", _explain(error))
        return 1
    return 0


def _replace_closed_streams() -> None:
    """A file that is opened later would take a closed stream's descriptor, and get its messages."""
    for name, mode in (("stdin", os.O_RDONLY), ("stdout", os.O_WRONLY), ("stderr", os.O_WRONLY)):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, mode), "r" if name == "stdin" else "w"))


@contextlib.contextmanager
def _stopping_as_on_interrupt() -> Iterator[None]:
    """Raises an interrupt for the signals that ask for an end, so that a partly written output is removed."""
    numbers = [signal.SIGTERM]
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _abandon_standard_output() -> None:
    """Python flushes it again on exit, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    is_expected = isinstance(error, ValueError | OSError | ModuleNotFoundError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"


def _say(kind: str, message: str) -> None:
    text = re.sub(r"\s*\n\s*", " ", message.strip())
    print(f"bayes-jax: {kind}: {with_flags(text)}", file=sys.stderr)


def with_flags(text: str) -> str:
    for pattern, flag in FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text
