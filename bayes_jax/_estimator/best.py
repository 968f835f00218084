"""The estimator's `family="best"`."""

import numbers
from typing import Any

import jax
import numpy as np

from bayes_jax._core.extras import needing
from bayes_jax._inputs.rows import comparable_rows, has_nan
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._sources.training_set import TrainingSet
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.folds import groups_of_copies, stratified_folds
from bayes_jax._validation.selection import NUM_FOLDS, select_default

with needing("sklearn"):
    from sklearn.utils import check_random_state


def best_model(
    data: TrainingSet, coded: tuple[int, ...], rule: Rule, priors: Any, random_state: Any
) -> Model:
    """That of `fit_best`, whose key is `jax.random.key(random_state)` if that is a number."""
    is_seed = isinstance(random_state, numbers.Integral)
    key = jax.random.key(random_state if is_seed else check_random_state(random_state).randint(2**31 - 1))
    data = data.with_labels_on_host()._replace(missing=has_nan(data.x))
    classes = np.asarray(data.classes)
    weights = np.asarray(as_row_counts(np.asarray(data.weights, np.float64), classes, len(data.labels)))
    groups = groups_of_copies(comparable_rows(data.x), classes, weights)
    if (rows := np.count_nonzero(weights)) < NUM_FOLDS:
        raise ValueError(f'family="best" needs {NUM_FOLDS} rows for its folds; got {rows} sample(s).')
    folds = stratified_folds(classes, data.labels, weights, groups, NUM_FOLDS, key)
    return select_default(
        data._replace(weights=weights), folds, key, rule, np.array(coded, int), priors
    ).model
