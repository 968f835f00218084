"""Scores an estimator's predictions, among which may be rejections."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Int32, Shaped

from bayes_jax._core.actions import REJECT
from bayes_jax._core.extras import needing
from bayes_jax._estimator import validation
from bayes_jax._estimator.decisions import class_rule
from bayes_jax._evaluation.evaluation import evaluate
from bayes_jax._inputs.arrays import ArrayInput, NamedInput, as_array
from bayes_jax._inputs.labels import check_unmasked
from bayes_jax._inputs.matching import names_of
from bayes_jax._inputs.names import Names, as_names
from bayes_jax._kernels import in_float64
from bayes_jax._rules.min_risk import min_risk

with needing("sklearn"):
    from sklearn import config_context
    from sklearn.metrics import make_scorer
    from sklearn.utils import assert_all_finite
    from sklearn.utils.validation import check_consistent_length


def _checked_rows(predicted: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """The predictions, and the labels and weights of their rows."""
    predicted = np.asarray(predicted)
    y = validation.read_targets(y, warn=False)
    check_unmasked(sample_weight, "sample_weight")
    weights = None if sample_weight is None else np.asarray(as_array(sample_weight, "sample_weight"))
    check_consistent_length(predicted, y, weights)
    assert_all_finite(0 if weights is None else weights, input_name="sample_weight")
    assert_all_finite(y, input_name="y")
    return predicted, y, weights


def accuracy(estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    predicted, y, weights = _checked_rows(estimator.predict(X), y, sample_weight)
    validation.check_same_kind(y, estimator.classes_)
    return float(np.average(predicted == y, weights=weights))


def mean_cost(
    y_true: Any,
    y_pred: Any,
    *,
    loss: ArrayInput | None,
    reject_cost: NamedInput | None,
    sample_weight: Any = None,
    classes: Any = None,
) -> float:
    """Without the classifier's `classes`, every prediction is taken for a class."""
    predicted, y, weights = _checked_rows(y_pred, y_true, sample_weight)
    classes = np.unique(predicted) if classes is None else np.asarray(classes)
    validation.check_same_kind(y, classes)
    labels = _all_labels(classes, y, loss)
    with in_float64():
        rule = class_rule(loss, labels, reject_cost=reject_cost)
        actions = _indices(predicted, labels)
        truth = jax.device_put(_indices(y, labels))
        found = evaluate(actions, truth, labels=labels, num_classes=len(labels), rule=rule, weights=weights)
        return float(found.expected_cost)


def _all_labels(classes: Shaped[np.ndarray, " classes"], y: Shaped[np.ndarray, " rows"], loss: Any) -> Names:
    """A rare class may be missing from the rows of the fit, from these rows, or from both."""
    known, seen = set(classes.tolist()), set(y.tolist())
    named = set(names_of(loss) or ())
    others = (named if named >= known | seen else seen) - known
    return as_names(sorted(known | others) if others else classes, None, "classes")


class CostScorer:
    """What `cost_scorer` returns: the scorer that `make_scorer` builds, except that a call sees `classes_`.

    Only they tell a rejection from a class that these rows lack.
    """

    def __init__(self, loss: ArrayInput | None, reject_cost: NamedInput | None) -> None:
        self.loss, self.reject_cost = loss, reject_cost

    def __call__(self, estimator: Any, X: Any, y_true: Any, sample_weight: Any = None) -> float:
        predicted = estimator.predict(X)
        if not hasattr(estimator, "classes_"):
            raise ValueError(
                f"Only a classifier can be scored, and {type(estimator).__name__} has no classes_."
            )
        costs: dict[str, Any] = {"loss": self.loss, "reject_cost": self.reject_cost}
        return 0 - mean_cost(
            y_true, predicted, sample_weight=sample_weight, classes=estimator.classes_, **costs
        )

    def __getattr__(self, name: str) -> Any:
        """Searches and the tuning of a threshold read a scorer's private parts."""
        if not name.startswith("_") or name.startswith("__"):
            raise AttributeError(f"A cost scorer has no attribute {name!r}.")
        return getattr(self._standard_scorer(), name)

    def get_metadata_routing(self) -> Any:
        """Where scikit-learn's routing is enabled, this asks for the weights."""
        return self._standard_scorer().get_metadata_routing()

    def _standard_scorer(self) -> Any:
        scorer = make_scorer(mean_cost, greater_is_better=False, loss=self.loss, reject_cost=self.reject_cost)
        with config_context(enable_metadata_routing=True):
            return scorer.set_score_request(sample_weight=True)

    def __repr__(self) -> str:
        return f"cost_scorer({self.loss!r}, reject_cost={self.reject_cost!r})"


def _indices(values: Shaped[np.ndarray, " rows"], labels: Names) -> Int32[np.ndarray, " rows"]:
    place = {label: j for j, label in enumerate(labels)}
    return np.array([place.get(value, REJECT) for value in values.tolist()], np.int32)


def cost_scorer(loss: ArrayInput | None, reject_cost: NamedInput | None = None) -> CostScorer:
    """A scorer for `scoring=`: minus the mean cost of what `predict` gives, so that greater is better.

    It takes any classifier as it is. To have one decide by these costs too, wrap it in `MinRiskClassifier`.

    Args:
        loss: `loss[predicted, true]` in the order of `classes_`, or a DataFrame by label. None is zero-one.
        reject_cost: what a prediction that is no class costs, as in `min_risk`. By default it is the most
            that the row's class can cost.

    >>> from sklearn.dummy import DummyClassifier
    >>> from bayes_jax.sklearn import cost_scorer
    >>> x, y = [[0], [0], [0], [0]], [0, 0, 0, 1]
    >>> cost_scorer([[0, 5], [1, 0]])(DummyClassifier().fit(x, y), x, y)
    -1.25
    """
    # A search would turn a later error into a warning and a score of NaN.
    with in_float64():
        table = min_risk(loss, reject_cost=reject_cost).loss
    if table is not None and table.shape != (table.shape[-1],) * 2:
        raise ValueError(f"loss must be a square matrix, loss[predicted, true]; got shape {table.shape}.")
    return CostScorer(loss, reject_cost)
