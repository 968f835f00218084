"""Estimators and a scorer for scikit-learn. They need the extra `sklearn`."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax import __version__
from bayes_jax._core.actions import INVALID
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.extras import needing
from bayes_jax._estimator import counts, validation
from bayes_jax._estimator.availability import Unless, why_no_partial_fit, why_no_transform
from bayes_jax._estimator.batches import score_in_batches, value_limits
from bayes_jax._estimator.best import best_model
from bayes_jax._estimator.coefficients import hyperplanes
from bayes_jax._estimator.column_kinds import Kind, column_kinds, has_categories, with_numerals_parsed
from bayes_jax._estimator.coordinates import Projection
from bayes_jax._estimator.decisions import checked_class_priors, class_rule, predictions
from bayes_jax._estimator.min_risk import MinRiskClassifier
from bayes_jax._estimator.pickling import restored, stored_model, stored_rule
from bayes_jax._estimator.running_fit import Columns, FitSoFar, with_rows
from bayes_jax._estimator.scorers import accuracy, cost_scorer
from bayes_jax._families import flagged
from bayes_jax._families.blocks.fitter import split_binned, split_columns
from bayes_jax._fitting.convergence import warn_unless_converged
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.labels import check_unmasked
from bayes_jax._inputs.matching import column_indices, names_of
from bayes_jax._inputs.names import Names, as_names, first_few
from bayes_jax._inputs.rows import Features, Rows
from bayes_jax._inputs.tables import Table
from bayes_jax._kernels import in_float64
from bayes_jax._models.model import Model
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.api import decide, log_posterior
from bayes_jax._sources.training_set import TrainingSet, labeled
from bayes_jax._sources.weights import checked_decay

with needing("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.exceptions import NotFittedError
    from sklearn.utils import assert_all_finite
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_consistent_length, check_is_fitted

__all__ = ["BayesClassifier", "MinRiskClassifier", "cost_scorer"]

Data: TypeAlias = Any
"""Rows, labels or weights, in any container that the rest of the library takes."""
RESTORED = "rule_", "_fit", "_fitted"
"""A pickle holds these attributes in other forms."""


class BayesClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """Quadratic, linear or naive Gaussian discriminant analysis, with costs and a reject option.

    NaN, a null or a masked cell in `X` is a missing feature, in fitting and in prediction. So is a
    category that the fit did not see. A table with words, codes such as "01067", Booleans or declared
    categories gets the model of `fit_independent`. It works in float64 whatever JAX's setting.

    Args:
        covariance_type: as in `fit_gaussian`. The low-rank types have no `partial_fit`.
        shrinkage: as in `fit_gaussian`.
        ddof: as in `fit_gaussian`. 0 is maximum likelihood.
        priors: in the order of `classes_`, or a dict by label. The class frequencies by default.
        loss: `loss[predicted, true]` in the order of `classes_`, or a DataFrame by label. Zero-one by
            default.
        reject_cost: as in `min_risk`.
        min_margin: as in `min_risk`.
        outlier_level: as in `min_risk`.
        reject_label: what `predict` gives for a rejected row or an outlier. By default -1 among numbers, and
            `"reject"` among anything else. It must not be a class.
        categorical: as in `fit_independent`.
        smoothing: as in `fit_categorical`.
        num_components: anything but 1 fits a mixture to each class's measurements, as `fit_mixture` does.
            `shrinkage` is then that function's, `ddof` is not used, and there is no `partial_fit`.
        random_state: it seeds a mixture's fit, or the folds of `"best"`, as elsewhere in scikit-learn.
        rank: as in `fit_gaussian`. Only the low-rank types use it.
        pooling: as in `fit_gaussian`.
        mean_rank: as in `fit_gaussian`. It is also the number of columns that `transform` gives.
        family: `"gaussian"`; or for counts `"multinomial"`, `"poisson"` or `"bernoulli"`, which use
            `smoothing` in place of the Gaussian's parameters, and never make a sparse `X` dense. They refuse
            `rank`, `pooling`, `mean_rank`, `num_components` and `binned=True`. So do `"tree"`, which is
            `fit_tree` with `num_bins`, and `"best"`, which is `fit_best` with the costs. Neither has
            `partial_fit`.
        binned: as in `fit_independent`.
        num_bins: as in `fit_independent`.

    Attributes:
        classes_: the sorted labels.
        model_: the fitted model, with float64 NumPy leaves, for the rest of the library.
        rule_: the rule that `predict` applies.
        coef_, intercept_: `X @ coef_.T + intercept_` gives the log-posteriors up to a constant, or with two
            classes the log-odds of the second. They need one Gaussian a class, with a tied covariance.
            Costs leave them as they are, and move the threshold instead.

    >>> from bayes_jax.sklearn import BayesClassifier
    >>> classifier = BayesClassifier(reject_cost=0.1).fit([[0], [2], [5], [7]], ["a", "a", "b", "b"])
    >>> classifier.predict([[0], [3.5], [7]]).tolist()
    ['a', 'reject', 'b']
    """

    classes_: np.ndarray
    _stored: dict[str, Any]

    def __init__(
        self,
        *,
        covariance_type: str = "full",
        shrinkage: float | str = "auto",
        ddof: float = 0,
        priors: NamedInput | None = None,
        loss: ArrayInput | None = None,
        reject_cost: NamedInput | None = None,
        min_margin: float | None = None,
        outlier_level: float | None = None,
        reject_label: Any = None,
        categorical: Any = None,
        smoothing: float = 1.0,
        num_components: int | NamedInput | str = 1,
        random_state: Any = None,
        rank: int | None = None,
        pooling: float = 0.0,
        mean_rank: int | str | None = None,
        family: str = "gaussian",
        binned: Any = None,
        num_bins: int | str = "auto",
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
        self.categorical = categorical
        self.smoothing = smoothing
        self.num_components = num_components
        self.random_state = random_state
        self.rank = rank
        self.pooling = pooling
        self.mean_rank = mean_rank
        self.family = family
        self.binned = binned
        self.num_bins = num_bins

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.input_tags.positive_only = tags.classifier_tags.poor_score = counts.is_for_counts(self.family)
        if why_no_transform(self):
            tags.transformer_tags = None
        return tags

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Weights count as in `fit_gaussian`."""
        self._add(X, y, sample_weight, None, reset=True)
        if not self._fitted:
            self._build_model()
        return self

    def partial_fit(
        self,
        X: Data,
        y: Data,
        classes: Data | None = None,
        sample_weight: Data | None = None,
        *,
        decay: float = 1.0,
    ) -> Self:
        """Adds rows to the fit. The first call needs all the `classes`.

        Without gaps, or with a diagonal or spherical covariance, any chunks give the fit of all their rows.
        Otherwise rows with gaps are held for EM, which is exact too until they have a million cells. Then
        they are replaced by the statistics that the fit so far expects of them, which are not revised.
        Binned columns are held too, up to 2²⁴ cells, unless `fit` has placed their bins.

        The earlier rows count `decay` times as much as before, which follows classes that drift.
        """
        is_first = not hasattr(self, "classes_")
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes is not the same as on the first call to partial_fit: {self.classes_}.")
        check_unmasked(classes, "classes")
        self._add(X, y, sample_weight, classes, reset=is_first, decay=float(checked_decay(decay)))
        return self

    def _add(
        self, X: Data, y: Data, weights: Data | None, classes: Any, *, reset: bool, decay: float = 1.0
    ) -> None:
        if reset:  # If this fit fails, the earlier one must not answer for its columns.
            self.__dict__.pop("classes_", None)
        if self.family not in (families := ["gaussian", *flagged().values(), "best"]):
            raise ValueError(f"family must be one of {families}; got {self.family!r}.")
        features = self._read_features(X, y, weights, reset=reset)
        y = validation.read_targets(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_consistent_length(np.empty(len(features.x), bool), y)
        check_classification_targets(y)
        known = np.unique(y if classes is None else classes) if reset else self.classes_
        labels = as_names(known, None, "classes")
        if (classes is not None or not reset) and (
            others := set(np.unique(y).tolist()) - set(known.tolist())
        ):
            raise ValueError(f"y has {first_few(others)}, but classes has only {first_few(labels)}.")
        with in_float64():
            data = labeled(features, y, weights, None, labels, is_chunk=True)
            if data.weights is not None and not data.weights.any():
                raise ValueError("Every sample weight is zero.")
            priors = None if self.priors is None else checked_class_priors(self.priors, labels)
            declines = {name: getattr(self, name) for name in ("reject_cost", "min_margin", "outlier_level")}
            rule = jax.device_get(class_rule(self.loss, labels, **declines))
            by_action = predictions(known, rule, self.reject_label)
            columns = self._columns_of(data) if reset else self._columns
            columns.check_kinds(data)
            if self.family != "gaussian":
                counts.check_options(self, has_counts=bool(columns.measured) or not columns.binned)
                counts.check_not_negative(self, data.x, columns.measured)
            data = data._replace(feature_names=columns.feature_names)
            # A list, because scikit-learn forbids `predict` to set an attribute when it builds the model.
            fitted = []
            if self.family == "best":
                self._fit = None
                fitted = _for_scoring(best_model(data, columns.coded, rule, priors, self.random_state))
            else:
                fitter = columns.fitter(
                    {name: getattr(self, name) for name in BayesClassifier._get_param_names()}
                )
                earlier = None if reset else self._fit_so_far()
                self._fit = with_rows(earlier, fitter, data, is_whole=reset and classes is None, decay=decay)
        self._columns: Columns = columns
        self._priors = priors
        self._by_action = by_action
        self.rule_ = rule
        self.classes_ = known
        self._fitted = fitted

    def _columns_of(self, data: TrainingSet) -> Columns:
        # The model may lack names that are not text, but `categorical` and `binned` can still mean them.
        named = data.schema._replace(feature_names=data.feature_names or self._keys)
        measured, coded = split_columns(named, self.categorical)
        measured, binned = split_binned(named, measured, self.binned)
        return Columns(self.family, measured, coded, binned, data.feature_names)

    def _fit_so_far(self) -> FitSoFar:
        if self._fit is None:
            raise ValueError(
                "This estimator was pickled by another release, and takes no more rows. Call fit."
            )
        return self._fit

    def __getstate__(self) -> dict[str, Any]:
        """The statistics that `partial_fit` goes on from are internal, so only this release reads them."""
        state = {name: value for name, value in super().__getstate__().items() if name not in RESTORED}
        if "_columns" not in state:
            return state
        model = getattr(self, "model_", None)
        fit = __version__, pickle.dumps(self._fit)
        stored = {"fit": fit, "model": model and stored_model(model), "rule": stored_rule(self.rule_)}
        return state | {"_columns": tuple(self._columns), "_stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The rest is restored on first use. That starts JAX, after which a server could not fork."""
        super().__setstate__(dict(state))
        if "_columns" in state:
            self._columns = Columns(*state["_columns"])

    @functools.cached_property
    def rule_(self) -> Rule:
        return restored(self._stored["rule"])

    @functools.cached_property
    def _fit(self) -> FitSoFar | None:
        release, fit = self._stored["fit"]
        with in_float64():
            return pickle.loads(fit) if release == __version__ else None

    @functools.cached_property
    def _fitted(self) -> list[Any]:
        return _for_scoring(restored(self._stored["model"])) if self._stored["model"] else []

    def _read_features(self, X: Data, y: Data, weights: Data | None, *, reset: bool) -> Features:
        validation.check_names(self, X, y, reset=reset)
        table = validation.table_of(X, None if reset else self._keys)
        kinds = column_kinds(table)
        if reset:
            self._keys: Names | None = names_of(X) if table else None
            # A shared covariance is linear in a Boolean, as counting is, and also keeps its correlations.
            is_tied = self.family == "gaussian" and str(self.covariance_type).startswith("tied")
            is_linear = is_tied or self.family not in ("gaussian", "tree", "best")
            self._is_mixed = self.categorical is not None or has_categories(
                kinds, counts_booleans=not is_linear
            )
        if self._is_mixed or "categories" in kinds:
            table = table and with_numerals_parsed(table, self._measured_text(table, kinds, reset=reset))
            features = validation.read_mixed(self, X, table, weights)
        else:
            is_named = self._keys and all(isinstance(key, str) for key in self._keys)
            features = Features(
                validation.read_numbers(self, X, table), self._keys if is_named else None, None
            )
        if reset:
            self.n_features_in_ = features.x.shape[1]
        validation.check_width(self, features.x.shape[1])
        return features

    def _measured_text(self, table: Table, kinds: list[Kind], *, reset: bool) -> set[int]:
        """The positions of the columns of numerals that are measurements."""
        if not reset:
            return {j for j, kind in enumerate(kinds) if kind in ("digits", "decimals")} - set(
                self._columns.coded
            )
        decimals = {j for j, kind in enumerate(kinds) if kind == "decimals"}
        if decimals and self.categorical is not None:
            decimals -= set(
                column_indices(self.categorical, len(kinds), table.names, "categorical", minimum=0)
            )
        return decimals

    @property
    def model_(self) -> Any:
        """The model is built on first use, because the first chunks of `partial_fit` may be too few."""
        check_is_fitted(self, "classes_")
        if not self._fitted:
            try:
                self._build_model()
            except ValueError as error:  # `hasattr`, and so `dir`, passes over only an `AttributeError`.
                raise NotFittedError(f"The rows so far give no model. {error}") from None
        return self._fitted[0]

    def _build_model(self) -> None:
        with in_float64():
            fit = self._fit_so_far()
            fitter = fit.result()
            totals = fit.weight_sums.totals
            priors = totals / totals.sum() if self._priors is None else self._priors
            self._fitted[:] = _for_scoring(fitter.model(priors))
        warn_unless_converged(fitter.info)

    @property
    def coef_(self) -> Float[np.ndarray, "planes features"]:
        return hyperplanes(self.model_)[0]

    @property
    def intercept_(self) -> Float[np.ndarray, " planes"]:
        return hyperplanes(self.model_)[1]

    def _read_rows(self, X: Data) -> Rows:
        model = self.model_
        validation.check_names(self, X, reset=False)
        table = validation.table_of(X, self._keys)
        if model.categories is None:
            x = validation.read_numbers(self, X, table)
        else:
            x = validation.read_coded(self, X, table, model.categories)
        validation.check_width(self, x.shape[1])
        return x

    def _score(self, function: Callable[..., Any], X: Data, *arguments: Any) -> np.ndarray:
        x = self._read_rows(X)
        _, limits, model, *_ = self._fitted
        result = score_in_batches(function, model, limits, x, *arguments)
        if self._columns.coded:  # Unseen codes are rare, so only the rows that failed are searched for them.
            failed = np.flatnonzero(result == INVALID if result.ndim == 1 else np.isnan(result[:, 0]))
            if failed.size:
                x = validation.without_unseen_codes(x, failed, model.num_categories)
                result[failed] = score_in_batches(function, model, limits, x, *arguments)
        return result

    def predict(self, X: Data) -> Shaped[np.ndarray, " rows"]:
        """The class of least risk, or `reject_label`."""
        check_is_fitted(self, "classes_")
        actions = self._score(decide, X, self.rule_)
        for row in np.flatnonzero(actions == INVALID):
            values = np.asarray(self._read_rows(X)[row : row + 1])[0, list(self._columns.measured)]
            cause = "is too large to be scored, or has a code that is no whole number from 0"
            if counts.is_for_counts(self._columns.family) and (values < 0).any():
                cause = f"has a negative count, which family={self._columns.family!r} cannot score"
            raise ValueError(
                f"Row {row} of X {cause}. If such a value stands for no data, replace it by NaN."
            )
        return self._by_action[np.maximum(actions, -1)]

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """The accuracy. A rejected row counts as wrong. To score by cost, use `cost_scorer`."""
        return accuracy(self, X, y, sample_weight)

    def predict_log_proba(self, X: Data) -> Float[np.ndarray, "rows classes"]:
        """The log-posteriors, which costs do not change. They are NaN for a row that cannot be scored."""
        return self._score(log_posterior, X)

    def predict_proba(self, X: Data) -> Float[np.ndarray, "rows classes"]:
        """The posteriors."""
        logs = self.predict_log_proba(X)
        return np.exp(logs, out=logs)

    @property
    def _projection(self) -> Projection:
        model = self.model_
        if len(self._fitted) == 3:
            self._fitted.append(Projection.of(model))
        return self._fitted[3]

    @property
    def _n_features_out(self) -> int:
        return len(self._projection.directions)

    def transform(self, X: Data) -> Float[np.ndarray, "rows directions"]:
        """Fisher's discriminant coordinates, strongest first, in which the covariance is the identity.

        There are `mean_rank`, or else one fewer than the classes, and no more than the features. It needs one
        Gaussian a class, with a tied covariance. A gap counts as the value that `impute` gives it.
        """
        return self._projection.apply(self._fitted[2], self._fitted[1], self._read_rows(X))

    def fit_transform(self, X: Data, y: Data = None, **fit_params: Any) -> Data:
        """`fit`, and then `transform`."""
        return self.fit(X, y, **fit_params).transform(X)


def _for_scoring(model: Model) -> list[Any]:
    """The model with NumPy leaves, the limits of its values, and the model unpacked."""
    with in_float64():
        model = jax.device_get(model)
        plain = unpacked(model)
        return [model, value_limits(plain), plain]


# scikit-learn wraps the transforms for `set_output` as it makes the class, so the conditions come afterwards.
for _name, _why_not in {
    "partial_fit": why_no_partial_fit,
    "transform": why_no_transform,
    "fit_transform": why_no_transform,
    "get_feature_names_out": why_no_transform,
}.items():
    setattr(BayesClassifier, _name, Unless(_why_not, getattr(BayesClassifier, _name)))
