"""Costs and a reject option around any scikit-learn classifier."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float, Int32, Shaped

from bayes_jax._core.actions import INVALID
from bayes_jax._core.extras import needing
from bayes_jax._estimator.decisions import class_rule, predictions
from bayes_jax._estimator.pickling import restored, stored_rule
from bayes_jax._estimator.scorers import accuracy
from bayes_jax._estimator.validation import read_targets
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.names import as_names
from bayes_jax._kernels import in_float64
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.outside_scores import apply_rule

with needing("sklearn"):
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
    from sklearn.utils import get_tags
    from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import check_is_fitted, has_fit_parameter

BATCH_VALUES = 2**15
"""Probabilities are decided in batches of one size, so that a new number of rows compiles nothing."""


class NamesWeights:
    """A `fit` whose signature has `sample_weight` only if that of the wrapped estimator does.

    Boosting refuses a classifier that does not name it, and bagging passes weights to any that does.
    """

    def __init__(self, fit: Callable[..., Any]) -> None:
        def weighted_fit(self: Any, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Any:
            weights = {} if sample_weight is None else {"sample_weight": sample_weight}
            return fit(self, X, y, **weights, **fit_params)

        # A bound method is pickled by its name.
        weighted_fit.__name__, weighted_fit.__doc__ = fit.__name__, fit.__doc__
        self.fit, self.weighted_fit = fit, weighted_fit

    def __get__(self, wrapper: Any, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self.fit
        is_weighted = has_fit_parameter(wrapper.estimator, "sample_weight")
        return types.MethodType(self.weighted_fit if is_weighted else self.fit, wrapper)


class MinRiskClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Predicts the class of least expected cost, from any classifier's `predict_proba`.

    The decisions are only as good as the probabilities, so calibrate those if they are poor.

    Args:
        estimator: a classifier with `predict_proba`. `fit` fits a clone; to use one that is already fitted,
            wrap it in scikit-learn's `FrozenEstimator`.
        loss: `loss[predicted, true]` in the order of `classes_`, or a DataFrame by label. Zero-one by
            default.
        reject_cost: as in `min_risk`.
        reject_label: what `predict` gives for a rejected row. By default -1 among numbers, and `"reject"`
            among anything else. It must not be a class.

    Attributes:
        estimator_: the fitted classifier.
        classes_: its labels.
        rule_: the rule that `predict` applies.

    >>> from sklearn.naive_bayes import GaussianNB
    >>> from bayes_jax.sklearn import MinRiskClassifier
    >>> careful = MinRiskClassifier(GaussianNB(), reject_cost=0.1).fit([[0], [2], [5], [7]], list("aabb"))
    >>> careful.predict([[0], [3.5], [7]]).tolist()
    ['a', 'reject', 'b']
    """

    def __init__(
        self,
        estimator: Any,
        loss: ArrayInput | None = None,
        reject_cost: NamedInput | None = None,
        *,
        reject_label: Any = None,
    ) -> None:
        self.estimator = estimator
        self.loss = loss
        self.reject_cost = reject_cost
        self.reject_label = reject_label

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inner = get_tags(self.estimator)
        tags.input_tags = dataclasses.replace(inner.input_tags)
        tags.non_deterministic, tags.no_validation = inner.non_deterministic, inner.no_validation
        if inner.classifier_tags is not None:
            tags.classifier_tags = dataclasses.replace(inner.classifier_tags, multi_label=False)
        return tags

    def get_metadata_routing(self) -> Any:
        """Where scikit-learn's routing is enabled, `fit` passes on what the estimator asks for."""
        mapping = MethodMapping().add(caller="fit", callee="fit")
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self.estimator, method_mapping=mapping)

    @NamesWeights
    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        """`X` and any `fit_params`, such as `sample_weight`, go to the estimator as they are."""
        if get_config()["enable_metadata_routing"]:
            fit_params = process_routing(self, "fit", **fit_params).estimator.fit
        fitted = clone(self.estimator).fit(X, read_targets(y, warn=True), **fit_params)
        if not hasattr(fitted, "predict_proba"):
            raise ValueError(
                f"{type(fitted).__name__} has no predict_proba. Wrap it in CalibratedClassifierCV."
            )
        classes = np.asarray(fitted.classes_)
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()}. A decision needs rows of at least two."
            )
        with in_float64():
            rule = class_rule(self.loss, as_names(classes, None, "classes"), reject_cost=self.reject_cost)
        self._by_action = predictions(classes, rule, self.reject_label)
        self.estimator_ = fitted
        self.classes_ = classes
        self.rule_ = jax.device_get(rule)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state if state.pop("rule_", None) is None else state | {"_stored": stored_rule(self.rule_)}

    @functools.cached_property
    def rule_(self) -> Rule:
        return restored(self._stored)

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Shaped[np.ndarray, " features"]:
        return self.estimator_.feature_names_in_

    def predict(self, X: Any) -> Shaped[np.ndarray, " rows"]:
        """The class of least risk, or `reject_label`."""
        actions = _decide(self.predict_proba(X), self.rule_)
        if (actions == INVALID).any():
            raise ValueError(
                f"The probabilities of row {np.argmax(actions == INVALID)} of X are NaN, negative or all 0. "
                "Leave that row out, or use an estimator that can score it."
            )
        return self._by_action[actions]

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """The estimator's probabilities, which costs do not change."""
        check_is_fitted(self, "classes_")
        return np.asarray(self.estimator_.predict_proba(X))

    @available_if(lambda self: hasattr(getattr(self, "estimator_", self.estimator), "predict_log_proba"))
    def predict_log_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """The logarithms of the probabilities, if the estimator has them."""
        check_is_fitted(self, "classes_")
        return np.asarray(self.estimator_.predict_log_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. A rejected row counts as wrong. To score by cost, use `cost_scorer`."""
        return accuracy(self, X, y, sample_weight)


def _decide(probabilities: Float[np.ndarray, "rows classes"], rule: Rule) -> Int32[np.ndarray, " rows"]:
    size = max(1, BATCH_VALUES // probabilities.shape[1])
    actions = np.empty(len(probabilities), np.int32)
    with in_float64(), np.errstate(divide="ignore", invalid="ignore"):
        rule = jax.device_put(rule)
        for start in range(0, len(actions), size):
            logs = np.log(probabilities[start : start + size], dtype=np.float64)
            padded = np.pad(logs, ((0, size - len(logs)), (0, 0)))
            actions[start : start + size] = np.asarray(apply_rule(rule, padded))[: len(logs)]
    return actions
