"""A scikit-learn estimator for Gaussian classes. It needs the extra `sklearn`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax._core.actions import INVALID
from bayes_jax._core.extras import needing
from bayes_jax._core.rowwise import per_row_bytes
from bayes_jax._fitting.accumulator import warn_unless_converged
from bayes_jax._fitting.estimates import overall_mean
from bayes_jax._fitting.gaussian import GaussianAccumulator
from bayes_jax._fitting.moments import Moments
from bayes_jax._fitting.training_set import training_set
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import as_names
from bayes_jax._models.gaussian import Gaussian
from bayes_jax._rules.min_risk import MinRisk, min_risk
from bayes_jax._scoring.api import decide, log_posterior

with needing("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

__all__ = ["BayesClassifier"]

Data: TypeAlias = Any
"""Rows, labels or weights. scikit-learn's own validation decides what is accepted, and words the errors."""

BATCH_ROWS = (64, 2048, 65536)
"""Rows are padded to one of these, so that few shapes are ever compiled."""
MAX_PADDING_FACTOR = 4
VARIANCE_FLOOR = 1e-9
"""The share of a column's between-class variance that stands in for a within-class variance of 0."""


class BayesClassifier(ClassifierMixin, BaseEstimator):
    """Quadratic, linear or naive Gaussian discriminant analysis, with costs and a reject option.

    NaN in `X` is a missing feature, in fitting and in prediction. It works in float64 whatever JAX's setting.

    Args:
        covariance_type: as in `gaussian`.
        shrinkage: as in `fit_gaussian`.
        ddof: as in `fit_gaussian`. 0 is maximum likelihood, as in scikit-learn.
        priors: in the order of `classes_`, or a dict by label. The class frequencies by default.
        loss: `loss[predicted, true]` in the order of `classes_`. Zero-one by default.
        reject_cost: as in `min_risk`.
        min_margin: as in `min_risk`.
        outlier_level: as in `min_risk`.
        reject_label: what `predict` gives for a rejected row or an outlier. By default -1 among numbers, and
            `"reject"` among anything else. It must not be a class.

    Attributes:
        classes_: the sorted labels.
        model_: the fitted model, with float64 NumPy leaves, for the rest of the library.
        rule_: the rule that `predict` applies.

    >>> from bayes_jax.sklearn import BayesClassifier
    >>> classifier = BayesClassifier(reject_cost=0.1).fit([[0], [2], [5], [7]], ["a", "a", "b", "b"])
    >>> classifier.predict([[0], [3.5], [7]]).tolist()
    ['a', 'reject', 'b']
    """

    classes_: np.ndarray

    def __init__(
        self,
        *,
        covariance_type: str = "full",
        shrinkage: float | str = "auto",
        ddof: float = 0,
        priors: NamedInput | None = None,
        loss: ArrayInput | None = None,
        reject_cost: ArrayInput | None = None,
        min_margin: float | None = None,
        outlier_level: float | None = None,
        reject_label: Any = None,
    ) -> None:
        self.covariance_type = covariance_type
        self.shrinkage = shrinkage
        self.ddof = ddof
        self.priors = priors
        self.loss = loss
        self.reject_cost = reject_cost
        self.min_margin = min_margin
        self.outlier_level = outlier_level
        self.reject_label = reject_label

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Weights count as repeated rows. If they average less than 1, they are scaled up to that."""
        self._add(X, y, sample_weight, None, reset=True)
        self.model_  # noqa: B018 - raises now, if these rows cannot be fitted.
        return self

    def partial_fit(
        self,
        X: Data,
        y: Data,
        classes: Data | None = None,
        sample_weight: Data | None = None,
    ) -> Self:
        """Adds rows to the fit. The first call needs all the `classes`.

        Without NaN, any chunks give the fit of all their rows. With NaN, EM runs on each chunk by itself,
        which must then show each feature in each of its classes.
        """
        is_first = not hasattr(self, "classes_")
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes is not the same as on the first call to partial_fit: {self.classes_}.")
        self._add(X, y, sample_weight, classes, reset=is_first)
        return self

    def _add(self, X: Data, y: Data, weights: Data | None, classes: Any, *, reset: bool) -> None:
        x, y = validate_data(self, X, y, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
        check_classification_targets(y)
        known = np.unique(y if classes is None else classes) if reset else self.classes_
        labels = as_names(known, None, "classes")
        with jax.enable_x64(True):
            data = training_set(x, y, weights, None, labels, missing=bool(np.isnan(x).any()))
            chunk = GaussianAccumulator(self.covariance_type, self.shrinkage)
            if data.weights is not None and not data.weights.any():
                raise ValueError("Every sample weight is zero.")
            chunk = chunk.update(data)
            warn_unless_converged(chunk.info)
            rule = jax.device_get(self._rule(labels))
        self._by_action = self._predictions(known)
        self.rule_ = rule
        if hasattr(self, "feature_names_in_"):
            named = dataclasses.replace(chunk.moments, feature_names=tuple(self.feature_names_in_))
            chunk = dataclasses.replace(chunk, statistics=named)
        self._accumulator: GaussianAccumulator = chunk if reset else self._accumulator.merge(chunk)
        rows = len(x) if data.weights is None else int(np.count_nonzero(data.weights))
        self._rows: int = rows if reset else self._rows + rows
        self.classes_ = known
        # A list, because scikit-learn forbids `predict` to set an attribute when it builds the model.
        self._fitted: list[Gaussian] = []

    def _rule(self, labels: tuple[Any, ...]) -> MinRisk:
        rule = min_risk(
            self.loss,
            reject_cost=self.reject_cost,
            min_margin=self.min_margin,
            outlier_level=self.outlier_level,
        )
        if rule.loss is not None and (
            rule.loss.shape != (len(labels),) * 2 or rule.action_labels not in (None, labels)
        ):
            raise ValueError(f"loss must be loss[predicted, true], with the classes {labels} on both axes.")
        if per_row_bytes(rule):
            raise ValueError("The estimator takes no costs for each row. Use decide on its model_.")
        rule.num_actions(len(labels))
        return rule

    def _predictions(self, classes: np.ndarray) -> np.ndarray:
        """Returns what `predict` gives for each action. The last entry is for declining, if the rule can."""
        if all(option is None for option in (self.reject_cost, self.min_margin, self.outlier_level)):
            return classes
        default = -1 if classes.dtype.kind in "iufb" else "reject"
        label = np.array([default if self.reject_label is None else self.reject_label])
        if label[0] in classes.tolist():
            raise ValueError("reject_label, which is -1 or 'reject' by default, must not be a class.")
        kinds = {classes.dtype.kind, label.dtype.kind}
        return np.concatenate(
            [classes, label], dtype=None if kinds <= set("iufb") or len(kinds) == 1 else object
        )

    @property
    def model_(self) -> Gaussian:
        """The model is built on first use, because the first chunks of `partial_fit` may be too few."""
        check_is_fitted(self, "classes_")
        if not self._fitted:
            moments = _scale_up_weights(self._accumulator.moments, self._rows)
            counts = moments.counts
            if counts.sum() == 1 and np.count_nonzero(counts) == 1:
                raise ValueError("There is 1 sample, and a covariance needs more.")
            with jax.enable_x64(True):
                priors = counts / counts.sum() if self.priors is None else self.priors
                model = dataclasses.replace(
                    self._accumulator,
                    statistics=_floor_variances(moments),
                    shrinkage=self.shrinkage,
                    ddof=self.ddof,
                ).finish(priors)
            self._fitted.append(jax.device_get(model))
        return self._fitted[0]

    def _score(self, function: Callable[..., Any], X: Data, *arguments: Any) -> np.ndarray:
        model = self.model_
        x = validate_data(self, X, reset=False, dtype=np.float64, ensure_all_finite="allow-nan")
        size = max(rows for rows in BATCH_ROWS if rows <= max(BATCH_ROWS[0], MAX_PADDING_FACTOR * len(x)))
        missing = bool(np.isnan(x).any())
        parts = []
        with jax.enable_x64(True):
            model, arguments = jax.device_put((model, arguments))
            for start in range(0, len(x), size):
                rows = x[start : start + size]
                padded = rows if len(rows) == size else np.pad(rows, ((0, size - len(rows)), (0, 0)))
                parts.append(function(model, padded, *arguments, missing=missing))
        return np.concatenate(parts)[: len(x)]

    def _actions(self, X: Data) -> np.ndarray:
        check_is_fitted(self, "classes_")
        actions = self._score(decide, X, self.rule_)
        if (actions == INVALID).any():
            raise ValueError(f"Row {np.argmax(actions == INVALID)} of X is too large to be scored.")
        return actions

    def predict(self, X: Data) -> Shaped[np.ndarray, " rows"]:
        """The class of least risk, or `reject_label`."""
        actions = self._actions(X)
        return self._by_action[np.maximum(actions, -1)]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """The accuracy. A rejected row counts as wrong."""
        predicted = self.predict(X)
        y = column_or_1d(y)
        check_consistent_length(predicted, y, sample_weight)
        return float(np.average(predicted == y, weights=sample_weight))

    def predict_log_proba(self, X: Data) -> Float[np.ndarray, "rows classes"]:
        """The log-posteriors, which the loss and the reject options do not change."""
        return self._score(log_posterior, X)

    def predict_proba(self, X: Data) -> Float[np.ndarray, "rows classes"]:
        """The posteriors."""
        return np.exp(self.predict_log_proba(X))


def _scale_up_weights(moments: Moments, rows: int) -> Moments:
    """Scales the weights to an average of at least 1.

    Boosting passes weights that sum to 1, which shrinkage would take for a single row.
    """
    scale = max(1, rows / moments.counts.sum())
    return dataclasses.replace(moments, counts=moments.counts * scale, scatter=moments.scatter * scale)


def _floor_variances(moments: Moments) -> Moments:
    """A column that varies only between the classes gets a tiny share of that variance within them."""
    layout = moments.layout
    offsets = moments.means - overall_mean(moments)
    between = np.average(offsets**2, axis=0, weights=moments.counts)
    lacking = between * (layout.diagonals(moments.scatter) == 0).all(axis=0)
    counts = layout.pool(moments.counts)
    return dataclasses.replace(
        moments, scatter=moments.scatter + layout.from_diagonals(VARIANCE_FLOOR * np.outer(counts, lacking))
    )
