"""Fills `reference.md` from the docstrings, and links each public name on any page to its entry."""

import ast
import dataclasses
import inspect
import re
import textwrap

from docutils import nodes
from sphinx import addnodes
from sphinx.util import logging

import bayes_jax as bj

PAGE = "docs/reference"
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in (("", bj), ("plot.", bj.plot), ("sklearn.", bj.sklearn))
    for name in module.__all__
    if callable(getattr(module, name))
}
ESTIMATOR_METHODS = "fit, partial_fit, predict, predict_proba, predict_log_proba, transform"


def syntax(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def entry(name):
    value = PUBLIC[name]
    if not inspect.isclass(value):
        directive = f".. autofunction:: bayes_jax.{name}"
    elif inspect.isabstract(value) or value is bj.Model:
        directive = f".. autoclass:: bayes_jax.{name}()"
    else:
        members = ", ".join(method for method in ESTIMATOR_METHODS.split(", ") if method in vars(value))
        directive = f".. autoclass:: bayes_jax.{name}\n   :members: {members}\n   :undoc-members:"
    return f"\n### {name}\n\n```{{eval-rst}}\n{directive}\n```\n"


def add_entries(app, page, source):
    """A paragraph that holds nothing but names is followed by their entries."""
    if page != PAGE:
        return
    listed = []

    def with_entries(paragraph):
        names = re.findall(r"`(.*?)`", paragraph[0])
        listed.extend(names)
        return paragraph[0] + "\n" + "".join(map(entry, names))

    source[0] = re.sub(r"(?<=\n\n)(`[\w.]+`,\s)*`[\w.]+`(?=\n$|\n\n)", with_entries, source[0])
    for name in PUBLIC:
        if listed.count(name) != 1:
            logging.getLogger(__name__).warning(f"{name} must be listed once.", location=page)


def signature_as_written(app, kind, name, value, options, signature, returned):
    """An alias such as `ArrayInput` says more than the long union that it stands for."""
    if inspect.isabstract(value) or value is bj.Model:
        return None
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    if not inspect.isfunction(function):
        return None
    tree = syntax(function)
    for defaults in (tree.args.defaults, tree.args.kw_defaults):
        for index, node in enumerate(defaults):
            if isinstance(node, ast.Name):  # A private constant is shown by its value.
                defaults[index] = ast.Constant(function.__globals__[node.id])
    arguments = ast.unparse(tree.args).removeprefix("self, ")
    return f"({arguments})", "" if inspect.isclass(value) else ast.unparse(tree.returns)


def add_result_fields(app, kind, name, value, options, lines):
    """The records are not public classes, so their fields' types are listed with the call."""
    record = inspect.get_annotations(inspect.unwrap(value)).get("return") if kind == "function" else None
    is_record = dataclasses.is_dataclass(record) or hasattr(record, "_fields")
    if not is_record or issubclass(record, bj.Model | bj.Rule):
        return
    fields = [statement for statement in syntax(record).body if isinstance(statement, ast.AnnAssign)]
    shown = [
        f"``{field.target.id}: {ast.unparse(field.annotation)}``"
        for field in fields
        if field.target.id[0] != "_"
    ]
    if shown:
        example = next((k for k, line in enumerate(lines) if line.startswith(">>>")), len(lines))
        lines[example:example] = ["", f":Fields: {', '.join(shown)}", ""]


def link_names(app, tree):
    for node in list(tree.findall(nodes.literal)):
        if isinstance(node.parent, nodes.reference | nodes.title | addnodes.pending_xref):
            continue
        written = re.fullmatch(r"(?:bj\.)?([\w.]+)(\(.*\))?", node.astext())
        for name in (written[1], f"sklearn.{written[1]}") if written else ():
            if name in PUBLIC:
                link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=f"bayes_jax.{name}")
                node.replace_self(link)
                link += node


def leave_types_unlinked(app, environment, node, text):
    """Types of other packages, and private ones, have no entry to link to."""
    return text if node.get("reftype") in ("class", "exc") or node.get("py:module") else None


def setup(app):
    app.connect("source-read", add_entries)
    app.connect("autodoc-process-signature", signature_as_written)
    app.connect("autodoc-process-docstring", add_result_fields, priority=600)
    app.connect("doctree-read", link_names)
    app.connect("missing-reference", leave_types_unlinked)
