"""Bayesian decision theory as compiled, vmappable, differentiable JAX functions.

Rows go through a model (log-likelihoods), its priors (log-posteriors) and a rule (actions).
"""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

__version__ = "0.3.0"


def _after_fork() -> None:
    if "jax" in _sys.modules:
        _importlib.import_module(f"{__name__}._core.forks").guard_forked_process()


if hasattr(_os, "register_at_fork"):  # Windows has no fork.
    _os.register_at_fork(after_in_child=_after_fork)

if _typing.TYPE_CHECKING:
    from bayes_jax._api import *  # noqa: F403
else:
    # Importing JAX takes a second, which `bayes-jax --help` should not wait for.

    def __getattr__(name: str) -> object:
        if name in ("plot", "sklearn"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = _importlib.import_module("bayes_jax._api")
            globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
