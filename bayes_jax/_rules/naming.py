"""From action codes back to the user's labels."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from bayes_jax._collections.kinds import is_collection
from bayes_jax._collections.scoring import cell_by_cell
from bayes_jax._core.actions import INVALID, OUTLIER, REJECT
from bayes_jax._core.arrays import is_concrete
from bayes_jax._inputs.arrays import ArrayInput, as_array
from bayes_jax._inputs.labels import check_unmasked
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule

CODE_NAMES = {INVALID: "invalid", OUTLIER: "outlier", REJECT: "reject"}


def action_names(labels: tuple[Hashable, ...], rule: Rule | None) -> Sequence[Hashable]:
    """The rule's labels; else the class labels if there is one action per class; else numbers."""
    if rule is None:
        return labels
    count = rule.num_actions(len(labels))
    return rule.action_labels or (labels if count == len(labels) else range(count))


def to_labels(model: Model, actions: ArrayInput, rule: Rule | None = None) -> Any:
    """Each action's label, or `"reject"`, `"outlier"` or `"invalid"`: as a NumPy array or a collection.

    Pass the rule if its actions are not the classes. The result has the labels' own dtype, or
    `object` when numbers and words are mixed. It is not for use under `jit`.

    >>> model = bj.gaussian([[0.0], [2.0]], [1.0, 1.0], covariance_type="spherical", labels=["a", "b"])
    >>> bj.to_labels(model, [1, 0, bj.REJECT]).tolist()
    ['b', 'a', 'reject']
    """
    name = functools.partial(_labels, action_names(model.labels, rule))
    return cell_by_cell(name, actions) if is_collection(actions) else name(actions)


def _labels(known: Sequence[Hashable], actions: ArrayInput) -> Shaped[np.ndarray, "..."]:
    if not is_concrete(actions):
        raise ValueError("to_labels returns Python objects, so call it outside jit and vmap.")
    check_unmasked(actions, "actions")
    names = list(known)
    codes = np.asarray(as_array(actions, "actions"))
    if codes.size and codes.dtype.kind not in "iu":
        raise ValueError(f"actions must be integers; got dtype {codes.dtype}.")
    unknown = codes[(codes < INVALID) | (codes >= len(names))]
    if unknown.size:
        raise ValueError(
            f"Action {unknown[0]} is not among the {len(names)} known. Pass the rule that made it."
        )
    for code, name in CODE_NAMES.items():
        if name in names and (codes == code).any():
            raise ValueError(
                f"{name!r} is both a label and the name of code {code}. Give other action_labels."
            )
    if (codes < 0).any():
        names += CODE_NAMES.values()  # Negative codes count from the end.
    uniform = len(set(map(type, names))) == 1 and np.isscalar(names[0])
    table = np.array(names) if uniform else np.fromiter(names, object)
    return table[codes.astype(np.intp).reshape(-1)].reshape(codes.shape)
