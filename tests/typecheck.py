from typing import Self

import beartype


def check_functions(function):
    """Leaves constructors alone: JAX calls them with placeholders and with stacked leaves."""
    if (
        function.__name__ == "__init__"
        or "<locals>" in function.__qualname__
        or function.__annotations__.get("return") is Self
    ):
        return function
    return beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))(function)
