"""Makes room for new classes' categories, for `add_classes`."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_jax._core import segments
from bayes_jax._core.arrays import widen
from bayes_jax._families.discrete.density import Discrete
from bayes_jax._families.discrete.fitter import DiscreteFitter
from bayes_jax._families.discrete.tallies import largest_codes
from bayes_jax._fitting.count_tables import checked_smoothing
from bayes_jax._fitting.family import NewClasses
from bayes_jax._inputs.arrays import ArrayInput
from bayes_jax._inputs.columns import as_coded
from bayes_jax._inputs.names import Categories, describe_column
from bayes_jax._inputs.rows import find_columns
from bayes_jax._inputs.schema import categories_of
from bayes_jax._inputs.tables import any_table
from bayes_jax._models.model import Model
from bayes_jax._models.priors import probability_roots
from bayes_jax._sources.training_set import TrainingSet


def fit_in_same_tables(kind: type[DiscreteFitter], old: Discrete, new: NewClasses) -> Discrete:
    try:
        return new.run(kind(new.smoothing, old.sizes, has_all_classes=False)).finish()
    except ValueError as error:
        if all((largest_codes(piece) < old.sizes).all() for piece in new.data.dense_pieces()):
            raise
        remedy = (
            "A binary column cannot grow, so fit the model with fit_categorical."
            if old.fixed_size
            else "To add a category that has a name, pass the values in place of their codes."
        )
        raise ValueError(f"{error} {remedy}") from None


def categories_with_unseen(model: Model, x: ArrayInput, data: TrainingSet) -> Categories | None:
    """The model's categories, and then those that only `x` has. `data` holds `x` in the old codes."""
    if model.categories is None or (table := any_table(x)) is None:
        return model.categories
    table = table.select(find_columns(table, model.feature_names))
    found = list(model.categories)
    is_read = data.with_labels_on_host().weights != 0
    for j, known in enumerate(model.categories):
        if known and (is_unseen := is_read & (data.x[:, j] == len(known))).any():
            places, values, _ = as_coded(table.column(j))
            unseen = {values[place] for place in np.unique(places[is_unseen])}
            in_order = categories_of({*known, *unseen}, table.keys[j])
            if not unseen <= set(in_order):
                raise ValueError(f"The {describe_column(j, model.feature_names)} must hold Booleans.")
            found[j] = known + tuple(value for value in in_order if value in unseen)
    return tuple(found)


def roots_with_room(
    old: Discrete, places: Sequence[Int[np.ndarray, " _"]], sizes: segments.Sizes, new: NewClasses
) -> Float[Array, "classes values"]:
    """The old values go to their `places`. A new one gets what a fit of all classes would have given it.

    A model keeps no count of rows, so the old classes are taken to have had them in the proportion of the
    priors. No new value is likelier in an old class than its rarest old one.
    """
    smoothing = float(checked_smoothing(new.smoothing)[0])
    of_old, of_new = np.split(new.priors, [old.num_classes])
    rows = np.asarray(new.data.with_labels_on_host().weights).sum() * of_old / max(of_new.sum(), 1e-30)
    old_tables = segments.split(jax.tree.map(widen, old).table(), old.sizes)
    tables = []
    for old_table, old_places, size in zip(old_tables, places, sizes, strict=True):
        unseen = smoothing / np.maximum(rows + old_table.shape[1] * smoothing, 1e-300)
        table = np.minimum(unseen, old_table.min(axis=1))[:, None].repeat(size, axis=1)
        table[:, old_places] = old_table
        tables.append(table / table.sum(axis=1, keepdims=True))
    return probability_roots(np.hstack(tables), old.dtype)
