"""Holds the package's functions to their annotations, shapes included, while the tests run."""

import functools
import inspect
import itertools
from typing import Self

import beartype
import jax
import jaxtyping
import numpy as np

_beartype = beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))
_jaxtyped = jaxtyping.jaxtyped


def checked(function):
    """Leaves constructors alone: JAX calls them with placeholders and with stacked leaves."""
    if (
        inspect.isclass(function)
        or function.__name__ == "__init__"
        or "<locals>" in function.__qualname__
        or function.__annotations__.get("return") is Self
    ):
        return function

    if inspect.isgeneratorfunction(function):
        # Alone, beartype would check a generator at its first step, among another call's shapes.
        return _jaxtyped(typechecker=_beartype)(function)
    passed, known_results = {}, []

    @functools.cache
    def checker():
        @functools.wraps(function)
        def run_or_repeat(*arguments, **keywords):
            return known_results.pop() if known_results else function(*arguments, **keywords)

        return _beartype(run_or_repeat)

    @functools.wraps(function)
    def call(*arguments, **keywords):
        """The checks take a seventh of the suite's time, so each kind of arguments and result gets one."""
        __tracebackhide__ = True
        kind = kind_of((arguments, keywords))
        if kind in passed:
            result = function(*arguments, **keywords)
            if kind_of(result) in passed[kind]:
                return result
            known_results.append(result)
        with _jaxtyped("context"):
            result = checker()(*arguments, **keywords)
        passed.setdefault(kind, set()).add(kind_of(result))
        return result

    return call


def kind_of(value):
    """All that an annotation can tell of a value. Of a long container, beartype too reads only a little."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return kind, len(value), *map(kind_of, value[:24])
    if kind is dict:
        return kind, *((name, kind_of(entry)) for name, entry in itertools.islice(value.items(), 24))
    if isinstance(value, np.ndarray | jax.Array):
        return kind, value.shape, value.dtype
    return value if isinstance(value, type) else kind


def install():
    """It must come before the first import of the package."""
    # The hook puts `jaxtyped` around each function. That builds its checks at import, and checks each
    # argument twice, which would take a quarter of the suite's time. So `checked` takes its place.
    jaxtyping.jaxtyped = lambda *, typechecker: typechecker
    jaxtyping.install_import_hook("bayes_jax", "tests.typecheck.checked")
