"""Holds every family against every public call: each pair works, or refuses and says what to do instead.

The manual's table comes from the same run. `python -m tests.test_every_family` rewrites it.
"""

import inspect
import re
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import bayes_jax as bj
from tests.families import BUILDERS, case
from tests.family_calls import CALLS

pytestmark = pytest.mark.usefixtures("auto")

PAGE = Path(__file__).parents[1] / "docs" / "what-works.md"
ACCEPTED = "✓"
REMEDY = re.compile(r"(?<=\. )(Use|Pass|Build|Call|Compare|Fit|For|If|Join|Plot|Save) .*")
INTRODUCTION = f"""\
# What works with what

A test runs or traces each public call that takes a model on a small model of each family, and `python -m
tests.test_every_family` writes this page. A family that is not listed works. One that is raises a
`ValueError`, with the [advice](#what-to-do-instead) of its number.

The families are {", ".join(BUILDERS)}. The first five are Gaussian. The independent model joins a Gaussian
column and a categorical one, the calibrated one is dense, and the stack adds a tree to that; with other
parts, they take on those parts' limits.
"""


def outcomes(name):
    """For each family, `ACCEPTED` or the remedy that the call's refusal gives."""
    entry, found, shapes = CALLS[name], dict.fromkeys(BUILDERS, ACCEPTED), set()
    for family in BUILDERS:
        try:
            leaves = _checked_result(entry.steps(case(family)), family not in entry.run_on)
        except Exception as error:
            error.add_note(f"This is {name} on the {family} model.")
            raise
        if isinstance(leaves, str):
            found[family] = leaves
        else:
            shapes.add(tuple(np.shape(leaf) for leaf in leaves))
    assert len(shapes) <= 1, f"{name} gives results of different shapes."
    return list(found.values())


def _checked_result(steps, is_traced):
    """The result's leaves, or the remedy."""
    try:
        leaves = jax.tree.leaves(jax.eval_shape(lambda: next(steps)) if is_traced else next(steps))
    except ValueError as error:
        if (remedy := REMEDY.search(str(error))) is None:
            raise
        return remedy[0]
    if not is_traced:
        assert all(np.isfinite(leaf).all() for leaf in leaves)
        next(steps, None)
    return leaves


def page_of(table):
    """Calls of one section that have the same outcomes share a row."""
    sections, notes = {}, {}
    for name, entry in CALLS.items():
        sections.setdefault(entry.section, {}).setdefault(tuple(table[name]), []).append(f"`{name}`")
    lines = [INTRODUCTION]
    for section, rows in sections.items():
        lines += [f"## {section}\n", "| calls | refuse |", "|---|---|"]
        for row, names in rows.items():
            refusals = {}
            for family, outcome in zip(BUILDERS, row, strict=True):
                if outcome != ACCEPTED:
                    refusals.setdefault(notes.setdefault(outcome, len(notes) + 1), []).append(family)
            cell = "; ".join(f"{', '.join(families)} ({number})" for number, families in refusals.items())
            lines.append(f"| {', '.join(names)} | {cell or 'none'} |")
        lines.append("")
    lines += ["## What to do instead\n", *(f"{number}. {_with_code(note)}" for note, number in notes.items())]
    return "\n".join(lines) + "\n"


def _with_code(note):
    """Marks the names of calls and arguments."""
    return re.sub(
        r"posterior\(.*\)|\w+[_.]\w+=?|\w+=\w*|\b(roc|poisson|init|evaluate|decide|posterior|independent(?=\.))\b",
        r"`\g<0>`",
        note,
    )


def table_on_the_page():
    text = PAGE.read_text(encoding="utf-8")
    notes = dict(re.findall(r"^(\d+)\. (.*)", text.replace("`", ""), re.MULTILINE))
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| `")]
    table = {}
    for names, cell in rows:
        refusals = re.findall(r"(?:^|; )([^;]+) \((\d+)\)", cell)
        note_of = {family: notes[number] for families, number in refusals for family in families.split(", ")}
        table |= {
            name.strip("`"): [note_of.get(family, ACCEPTED) for family in BUILDERS]
            for name in names.split(", ")
        }
    return table


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.docs] * entry.is_slow) for name, entry in CALLS.items()]
)
def test_each_family_works_or_is_told_what_to_do(name):
    promised = table_on_the_page().get(name, [])
    assert outcomes(name) == promised, "If this is right, run python -m tests.test_every_family."


def test_the_page_holds_the_table_and_nothing_else():
    assert PAGE.read_text(encoding="utf-8") == page_of(table_on_the_page())


def _is_model(annotation):
    """A function that returns a model, such as a fit, is not one."""
    if typing.get_origin(annotation) is typing.get_origin(typing.Callable):
        return False
    bound = getattr(annotation, "__bound__", annotation)
    return bound is bj.Model or any(map(_is_model, typing.get_args(annotation)))


def test_every_call_that_takes_a_model_has_an_entry():
    public = {name: getattr(bj, name) for name in bj.__all__}
    public |= {f"plot.{name}": getattr(bj.plot, name) for name in bj.plot.__all__}
    expected = {
        name
        for name, call in public.items()
        if callable(call)
        for parameter in inspect.signature(call).parameters.values()
        if parameter.name == "model" or _is_model(parameter.annotation)
    }
    assert expected == {name.partition("(")[0] for name in CALLS} & set(public)


if __name__ == "__main__":
    PAGE.write_text(page_of({name: outcomes(name) for name in CALLS}), encoding="utf-8")
