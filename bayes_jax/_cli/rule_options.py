"""The options that give priors and a rule, and the loss file."""

import re
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_jax._inputs.names import Names
from bayes_jax._rules.base import Rule
from bayes_jax._rules.min_risk import MinRisk, min_risk
from bayes_jax._tables.cells import Cells, category_key, code_table
from bayes_jax._tables.columns import without_numbers
from bayes_jax._tables.csv_layout import TextOptions
from bayes_jax._tables.readers import open_reader
from bayes_jax._tables.spellings import header_key

TRANSPOSED = r"(y[ _]?)?(true|truth|actual)|(class|label)(es|s)?(?![a-z])"
"""A corner cell like this says that the rows are the classes."""


def class_order(names: Sequence[str], labels: Names, subject: str) -> list[int]:
    """Finds each class's place among `names`."""
    keys = [list(map(category_key, names)), list(code_table(labels))]
    if len(set(map(header_key, keys[1]))) == len(labels):
        keys = [list(map(header_key, key)) for key in keys]
    if sorted(keys[0]) != sorted(keys[1]):
        raise ValueError(
            f"{subject} must name each class once: {_first_few(labels)}. It has {_first_few(names)}."
        )
    place = {key: k for k, key in enumerate(keys[0])}
    return [place[key] for key in keys[1]]


def _first_few(names: Sequence[Any]) -> str:
    return ", ".join(map(str, names[:12])) + ", ..." * (len(names) > 12)


def read_priors(text: str | None, labels: Names) -> Any:
    if text is None:
        return None
    if text == "equal":
        return np.full(len(labels), 1 / len(labels))
    items = re.findall(r"[^=]*=[^,]*,?|.+", text)  # A class's name may have commas.
    names, _, values = zip(*(item.removesuffix(",").rpartition("=") for item in items or [""]), strict=True)
    given = set(map(header_key, map(category_key, names)))
    absent = [key for key in code_table(labels) if header_key(key) not in given]
    rest = absent if len(absent) == 1 and len(names) < len(labels) else []
    order = class_order([*names, *rest], labels, "--priors, as CLASS=P,...,")
    try:
        shares = np.array(values, float)
    except ValueError:
        raise ValueError(f"--priors must give a number for each class; got {text}.") from None
    # One class may be left out, and gets what the others leave.
    return np.append(shares, max(0, 1 - shares.sum()))[order]


def read_rule(arguments: Namespace, labels: Names, saved: Rule | None) -> Rule:
    """Returns the saved rule, with whatever the options change."""
    changes = {
        name: getattr(arguments, name, None) for name in ("reject_cost", "min_margin", "outlier_level")
    }
    changes = {name: value for name, value in changes.items() if value is not None}
    if arguments.loss is not None:
        changes = _read_loss(arguments.loss, labels) | changes
    if saved is None or not changes:
        return saved or min_risk(**changes)
    if not isinstance(saved, MinRisk):
        raise ValueError(
            "The model file has a Neyman-Pearson, constrained or minimax rule, which takes no options."
        )
    kept = {
        name: getattr(saved, name)
        for name in ("loss", "reject_cost", "min_margin", "outlier_level", "action_labels")
    }
    return min_risk(**kept | changes)


def _read_loss(path: str, labels: Names) -> dict[str, Any]:
    reader = open_reader(path, ["action", *without_numbers(labels)], TextOptions())
    if not reader.has_header or re.match(TRANSPOSED, header_key(reader.names[0])):
        raise ValueError(
            f"{path} must have a row for each action and a column for each true class. "
            f"Start it with the header: action,{_first_few(labels).replace(', ', ',')}"
        )
    columns = [j for j, name in enumerate(reader.names) if j and name]
    order = class_order(
        [reader.names[j] for j in columns], labels, f"After its first cell, the header of {path}"
    )
    actions: list[str] = []
    cells = Cells(reader, None, None, ())
    parts = [np.zeros((0, len(labels)))]
    for batch in reader.batches([0, *columns]):
        parts.append(cells.numbers({columns[k]: batch[columns[k]] for k in order}, len(actions), float).T)
        actions += [str(name).strip() for name in batch[0].to_pylist()]
    loss = np.concatenate(parts)
    for row in np.flatnonzero(~np.isfinite(loss).all(axis=1) | (np.array(actions, str) == "")):
        raise ValueError(
            f"{reader.place(int(row))} needs an action's name, and a finite cost for each class."
        )
    options = {}
    keys = list(map(header_key, actions))
    if "reject" in keys and "reject" not in map(header_key, labels):
        place = keys.index("reject")
        options["reject_cost"] = loss[place]
        loss = np.delete(loss, place, axis=0)
        del actions[place]
    if sorted(map(header_key, map(category_key, actions))) == sorted(map(header_key, code_table(labels))):
        loss = loss[class_order(actions, labels, path)]
        if not header_key(reader.names[0]).startswith("action") and (loss != loss.T).any():
            warnings.warn(
                f"The rows of {path} are taken as the actions. Make its first cell 'action' to say so.",
                stacklevel=1,
            )
        return options | {"loss": loss, "action_labels": None}
    return options | {"loss": loss, "action_labels": actions}
