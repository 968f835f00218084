"""Writes `api.md` from the docstrings: `python docs/make_reference.py`. A test keeps the two in step."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import bayes_jax as bj

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "_models": "Models",
    "_noise": "Noise",
    "_fitting": "Fitting",
    "_rules": "Rules",
    "_scoring": "Scoring",
    "_bounds": "Errors and bounds",
    "_geometry": "Geometry",
    "_evaluation": "Evaluation",
    "_criteria": "Other criteria",
    "_design": "Projections and feature selection",
    "_files": "Model files",
    "_kernels": "Kernels",
    "sklearn": "`bayes_jax.sklearn`",
    "_plots": "`bayes_jax.plot`",
}


def signature(name, function):
    """As it is written in the source, less the annotations."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for argument in arguments.args + arguments.kwonlyargs:
        argument.annotation = None
    # A default that is a private constant is shown by its value.
    for defaults in (arguments.defaults, arguments.kw_defaults):
        for index, node in enumerate(defaults):
            if isinstance(node, ast.Name):
                defaults[index] = ast.Constant(vars(inspect.getmodule(function))[node.id])
    text = f"{name}({ast.unparse(arguments).removeprefix('self, ')})"
    return "```text\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```"


def markdown(docstring):
    prose, arrows, example = inspect.cleandoc(docstring).partition(">>> ")
    prose = re.sub(r"^(Args|Returns|Raises|Attributes):\n", r"**\1**\n\n", prose, flags=re.MULTILINE)
    prose = re.sub(r"^    (\w+): ", r"- `\1`: ", prose, flags=re.MULTILINE)
    prose = re.sub(r"^    (    )?", lambda indent: "  " * bool(indent[1]), prose, flags=re.MULTILINE)
    return prose.strip() + (f"\n\n```pycon\n{arrows}{example}\n```" if example else "")


def entry(name, value):
    parts = [f"### {name}"]
    if not inspect.isabstract(value):
        parts.append(signature(name, value.__init__ if inspect.isclass(value) else value))
    return "\n\n".join([*parts, markdown(value.__doc__)])


def reference():
    public = [
        (name, getattr(module, name)) for module in (bj, bj.sklearn, bj.plot) for name in module.__all__
    ]
    parts = [
        "# API reference",
        "Generated from the docstrings by `python docs/make_reference.py`. The examples use `bj`, "
        "`jax`, `jnp` and `np`.\nThe negative actions are `REJECT = -1`, `OUTLIER = -2` and `INVALID = -3`.",
    ]
    for layer, title in SECTIONS.items():
        own = [
            (name, value)
            for name, value in public
            if callable(value) and value.__module__.split(".")[1] == layer
        ]
        prefix = "plot." if layer == "_plots" else ""
        parts += [f"## {title}", *(entry(prefix + name, value) for name, value in own)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
