"""Masks, names, ownership and narrowing: inputs that could give a plausible wrong answer."""

import collections
import datetime
import functools
import inspect
import io
import re
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet
from scipy import sparse, special

import bayes_jax as bj
from bayes_jax import plot
from bayes_jax._core.arrays import aligned_zeros
from bayes_jax._inputs import rows
from bayes_jax._inputs.matching import class_indices
from bayes_jax.sklearn import BayesClassifier
from tests.containers import Tensor
from tests.oracles import Truth, random_truth

pytestmark = pytest.mark.usefixtures("auto")

KEY, NAMES, LABELS = jax.random.key(0), list("abcd"), list("npq")
TRUTH = random_truth(np.random.default_rng(0))
X, Y = TRUTH.rows(np.random.default_rng(1), 100)
FRAME = pd.DataFrame(X, columns=NAMES)
MODEL = bj.fit_gaussian(FRAME, np.array(LABELS)[Y])


def hide_one(values):
    values = np.ma.array(values, copy=True)
    values[(1,) * values.ndim] = np.ma.masked
    return values


@pytest.mark.parametrize(
    "call",
    [
        lambda y: bj.fit_gaussian(X, y),
        lambda y: bj.fit_independent(X, y),
        lambda y: bj.fit_predictive(X, y),
        lambda y: bj.fit_bernoulli(X > 0, y),
        lambda y: bj.moments(X, y, 3),
        lambda y: bj.evaluate(Y, y, num_classes=3),
        lambda actions: bj.evaluate(actions, Y, num_classes=3),
        lambda actions: bj.to_labels(MODEL, actions),
        lambda y: bj.reject_curve(np.log(TRUTH.posterior(X)), y),
        lambda y: bj.empirical_roc(X[:, 0], y % 2),
        lambda y: BayesClassifier().fit(X, y),
        lambda y: BayesClassifier().fit(X, Y).score(X, y),
    ],
)
def test_masked_labels_are_refused(call):
    with pytest.raises(ValueError, match="masked in row 1"):
        call(hide_one(Y))


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda given: bj.fit_gaussian(X, Y, weights=given), np.ones(100)),
        (lambda given: bj.with_priors(MODEL, given), TRUTH.priors),
        (lambda given: bj.gaussian(given, TRUTH.covariances), TRUTH.means),
        (lambda given: bj.gaussian(TRUTH.means, given), TRUTH.covariances),
        (lambda given: bj.bernoulli(given), np.full((3, 4), 0.5)),
        (lambda given: bj.min_risk(given), 1 - np.eye(3)),
        (lambda given: bj.min_risk(reject_cost=given), np.ones(3)),
        (lambda given: bj.project(MODEL, given), np.eye(4)),
        (lambda given: bj.marginalize(MODEL, given), np.arange(3)),
        (lambda given: bj.marginalize(MODEL, given), np.ones(4, bool)),
        (lambda given: bj.gaussian(*TRUTH[:2], labels=given), np.arange(3)),
        (lambda given: bj.d_prime(MODEL, pair=given), np.arange(2)),
    ],
)
def test_a_value_under_a_mask_is_never_used(call, values):
    call(np.ma.array(values))
    with pytest.raises(ValueError, match=r"."):
        call(hide_one(values))


@pytest.mark.parametrize(
    ("noise", "as_named"),
    [
        *(
            (bj.gaussian_noise, container)
            for container in (dict, pd.Series, lambda given: pd.DataFrame([given] * 100))
        ),
        (bj.laplace_noise, dict),
        (bj.uniform_noise, dict),
    ],
)
def test_noise_is_matched_by_name(noise, as_named):
    scales = {"d": 3.0, "a": 0.1, "c": 1.0, "b": 0.5}
    found, expected = (
        bj.posterior(
            MODEL, FRAME[list("badc")] if is_named else X, noise=noise(given), key=KEY, num_samples=16
        )
        for is_named, given in ((True, as_named(scales)), (False, [scales[name] for name in NAMES]))
    )
    assert_allclose(found, expected, atol=1e-5)


def test_names_on_the_features_axes(rng):
    order, matrix = list("dacb"), rng.normal(size=(4, 2))
    named = pd.DataFrame(TRUTH.covariances[0], NAMES, NAMES).loc[order, order[::-1]]
    noises = [bj.gaussian_noise(covariance=given) for given in (named, TRUTH.covariances[0])]
    assert_allclose(*(bj.posterior(MODEL, X, noise=noise) for noise in noises), atol=1e-6)
    assert_allclose(*(bj.add_noise(MODEL, noise).covariances for noise in noises), atol=1e-6)
    scales = pd.Series([0.1, 0.2, 0.3, 0], NAMES)
    fits = (
        bj.fit_gaussian(FRAME, Y, noise=bj.gaussian_noise(given))
        for given in (scales[order], scales.to_numpy())
    )
    assert_allclose(*(fit.covariances for fit in fits))
    assert_allclose(
        bj.project(MODEL, pd.DataFrame(matrix, NAMES).loc[order]).means, MODEL.means @ matrix, atol=1e-5
    )
    tied = bj.gaussian(pd.DataFrame(TRUTH.means, columns=NAMES), named, covariance_type="tied")
    assert_allclose(tied.covariances, TRUTH.covariances[0], atol=1e-5)
    assert bj.marginalize(MODEL, pd.Series([True, False, False, True], order)).feature_names == ("b", "d")
    with pytest.raises(ValueError, match="has the names"):
        bj.posterior(MODEL, X, noise=bj.gaussian_noise(scales.rename({"a": "A"})))
    with pytest.raises(ValueError, match="matched by position"):
        bj.posterior(MODEL, FRAME[order], noise=bj.gaussian_noise(scales.to_numpy()))


@pytest.mark.parametrize("as_named", [dict, pd.Series])
def test_names_on_the_classes_axis(as_named):
    named, plain = as_named({"q": 0.7, "n": 0.05, "p": 0.25}), [0.05, 0.25, 0.7]
    for call in (
        lambda given: bj.decide(MODEL, X, bj.min_risk(reject_cost=given)),
        lambda given: (
            bj.evaluate(
                Y - 1, np.array(LABELS)[Y], rule=bj.min_risk(reject_cost=given), labels=LABELS
            ).expected_cost
        ),
        lambda given: bj.posterior(MODEL, X, priors=given),
        lambda given: bj.fit_gaussian(X, np.array(LABELS)[Y], shrinkage=given).covariances,
        lambda given: bj.student_t(*TRUTH[:2], given, labels=LABELS).df,
    ):
        assert_allclose(call(named), call(plain), rtol=1e-6)
        assert not np.allclose(call([0.7, 0.05, 0.25]), call(plain))


def test_a_named_rule_is_matched_to_the_labels_of_outside_scores(rng):
    loss, posterior = rng.uniform(size=(3, 3)) - np.eye(3), TRUTH.posterior(X)
    reject_cost = np.array([-0.3, -0.1, 0.2])
    risks = posterior @ np.c_[loss.T, reject_cost]
    expected = np.array([0, 1, 2, bj.REJECT])[risks.argmin(axis=1)]
    assert len(set(expected)) == 4
    named = pd.DataFrame(loss, list("xyz"), LABELS)[list("qnp")]
    scores, costs = (
        pd.DataFrame(np.log(posterior), columns=LABELS),
        dict(zip(LABELS, reject_cost, strict=True)),
    )
    rule = bj.min_risk(named, reject_cost=costs)
    assert_array_equal(bj.apply_rule(rule, scores.to_numpy(), labels=LABELS), expected)
    assert_array_equal(bj.apply_rule(rule, scores[list("pqn")]), expected)
    assert_array_equal(bj.apply_rule(bj.min_risk(loss, reject_cost=costs), scores), expected)
    assert_array_equal(
        bj.apply_rule(bj.min_risk(loss, reject_cost=costs), scores[list("pqn")], labels=LABELS), expected
    )
    with pytest.raises(ValueError, match="labels must have 3 entries"):
        bj.apply_rule(rule, scores, labels=["n", "p"])


def test_an_unused_level_among_the_priors_is_passed_over():
    y = pd.Series(pd.Categorical(np.array(LABELS)[Y], [*LABELS, "unused"]))
    model = bj.fit_gaussian(X, y, priors=y.value_counts(normalize=True))
    assert_allclose(model.priors, np.bincount(Y) / 100, rtol=1e-6)
    with pytest.raises(ValueError, match="labels are"):
        bj.with_priors(model, {"n": 0.2, "p": 0.2, "q": 0.2, "unused": 0.4})


def spellings(call, given):
    """The two arguments that the refusal of `given` shows: for names, and for positions."""
    with pytest.raises(ValueError, match="could be") as refusal:
        call(given)
    shown = re.findall(r"pass (\w+)=(.*?)\.(?: For|$)", str(refusal.value))
    assert len(shown) == 2
    return [eval(code, {"np": np, "jnp": jax.numpy, name: given}) for name, code in shown]


def test_columns_named_by_numbers():
    model = bj.fit_gaussian(pd.DataFrame(X, columns=[10, 20, 2, 1]), Y)

    def kept(keep):
        return bj.marginalize(model, keep).feature_names

    assert [kept(keep) for keep in ([20, 1], [0, 1], [2], np.arange(4) == 1)] == [
        (20, 1),
        (10, 20),
        (2,),
        (20,),
    ]
    assert list(map(kept, spellings(kept, [1, 2]))) == [(1, 2), (20, 2)]
    with pytest.raises(ValueError, match="all positions or all names"):
        kept([0, 20])
    with pytest.raises(ValueError, match=r"has 7, which is not among the names \[10"):
        kept([7])


@pytest.mark.parametrize("option", ["categorical", "binned"])
@pytest.mark.parametrize(
    "fit",
    [
        lambda x, **option: bj.fit_independent(x, Y, **option),
        lambda x, **option: BayesClassifier(**option).fit(x, Y).model_,
    ],
    ids=["function", "estimator"],
)
def test_a_fit_tells_a_columns_number_from_its_position(fit, option):
    x = pd.DataFrame(np.digitize(X, [-1, 0, 1]), columns=[1, 2, 3, 4])

    def chosen(columns):
        return fit(x, **{option: columns}).blocks[-1].columns

    assert [chosen(columns) for columns in (*spellings(chosen, [1]), [0])] == [(0,), (1,), (0,)]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, pair: bj.d_prime(model, pair=pair),
        lambda model, pair: bj.decision_boundary(model, pair=pair).linear,
        lambda model, pair: bj.weight_of_evidence(model, X, pair=pair),
    ],
    ids=["d_prime", "decision_boundary", "weight_of_evidence"],
)
def test_a_pair_is_labels_or_indices_and_never_a_guess(call):
    plain, numbered = bj.gaussian(*TRUTH[:3]), bj.gaussian(*TRUTH[:3], labels=[1, 2, 3])
    by_label, by_index = spellings(functools.partial(call, numbered), (1, 2))
    for given, meant in (by_label, (0, 1)), (by_index, (1, 2)), ((3, 1), (2, 0)), (np.array([0, 2]), (0, 2)):
        assert_array_equal(call(numbered, given), call(plain, meant))
    with pytest.raises(ValueError, match="pair must be two different"):
        call(numbered, (0, 3))


def test_every_call_that_takes_classes_refuses_integers_with_two_readings():
    model = bj.gaussian(*TRUTH[:3], labels=[1, 2, 3])
    others = {"model": model, "x": X[0], "alpha": 0.1, "beta": 0.5}
    calls = [getattr(module, name) for module in (bj, plot) for name in module.__all__]
    calls = [
        call for call in calls if inspect.isfunction(call) and "pair" in inspect.signature(call).parameters
    ]
    assert len(calls) >= 10
    for call in calls:
        arguments = {name: others[name] for name in inspect.signature(call).parameters if name in others}
        with pytest.raises(ValueError, match="could be labels, or positions"):
            call(**arguments, pair=np.array([1, 2]))
    with pytest.raises(ValueError, match=r"constrained_class=2\.0\..*constrained_class=jnp\.array\(2\)"):
        bj.constrained_risk(model, None, 2, 0.1, key=KEY)
    # The refusal of a limit names the class that was meant.
    for given, label in (2.0, 2), (jax.numpy.array(2), 3), (3, 3), (0, 1):
        with pytest.raises(ValueError, match=f"infeasible: class {label} "):
            bj.constrained_risk(model, None, given, -1.0, key=KEY)


@pytest.mark.parametrize(
    ("labels", "given", "meant"),
    [
        (LABELS, ("q", "n"), [2, 0]),
        (LABELS, pd.Series(["q", "n"]), [2, 0]),
        ((-1, 1), (1, -1), [1, 0]),
        ((True, False), (0, 1), [0, 1]),
        ((True, False), (False, True), [1, 0]),
        ((0, 1, 5), (1, 0), [1, 0]),
        ((1, 2, 3), [[3, 1], [2, 3]], [[2, 0], [1, 2]]),
        ((1, 2, 3), [[bj.REJECT, 1], [2, 1]], [[bj.REJECT, 1], [2, 1]]),
    ],
)
def test_classes_that_have_one_reading_get_it(labels, given, meant):
    assert class_indices(given, tuple(labels), "pair").tolist() == meant


@pytest.mark.parametrize(
    ("labels", "given", "by_label"),
    [((1, 2, 3), 2, 1), ((1.0, 2.0, 3.0), [2, 1], [1, 0]), ((-1, 1), [[1, -1], [-1, 1]], [[1, 0], [0, 1]])],
)
def test_the_spellings_that_a_refusal_shows_work_in_any_shape(labels, given, by_label):
    def read(classes):
        return class_indices(classes, labels, "classes").tolist()

    assert list(map(read, spellings(read, given))) == [by_label, given]


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (bj.min_risk, 1 - np.eye(3)),
        (lambda given: bj.min_risk(reject_cost=given), np.ones(3)),
        (lambda given: bj.min_risk(min_margin=given), np.ones(100)),
        (bj.gaussian_noise, np.ones((100, 4))),
        (lambda given: bj.gaussian_noise(covariance=given), np.eye(4)),
        (lambda given: bj.student_t_noise(given, given), np.ones(4)),
        (bj.flip_noise, np.full(4, 0.1)),
        (lambda given: bj.custom_noise(print, print, given), np.ones(4)),
        (lambda given: bj.custom(lambda params, x: (params * x).sum(), given, num_features=4), TRUTH.means),
        (lambda given: bj.gaussian(given, TRUTH.covariances), TRUTH.means),
        (bj.bernoulli, np.full((3, 4), 0.5)),
        (lambda given: bj.with_priors(MODEL, given), TRUTH.priors),
    ],
)
def test_parameters_are_copied(build, values):
    """JAX may share an array that is aligned to 64 bytes."""
    given = aligned_zeros(values.shape, np.dtype(np.float32))
    given[:] = values
    built = jax.block_until_ready(build(given))
    before = jax.tree.map(np.array, jax.tree.leaves(built))
    given[:] = 0.25
    for leaf, kept in zip(jax.tree.leaves(built), before, strict=True):
        assert_array_equal(leaf, kept)


@pytest.mark.parametrize("choice", ["reference", "auto"])
def test_wide_values_are_centered_before_they_are_narrowed(choice, rng):
    truth = Truth(1.7e9 + 500 * TRUTH.means, 500**2 * TRUTH.covariances, TRUTH.priors)
    x, model = np.round(1.7e9 + 500 * X), truth.model()
    expected, gappy = truth.posterior(x), np.where(rng.random(x.shape) < 0.2, np.nan, x)
    with bj.kernels(choice):
        for given in (
            x,
            x.astype(np.int64),
            x.astype(np.int32),
            x.tolist(),
            pl.DataFrame(x),
            sparse.csr_array(x),
        ):
            assert_allclose(bj.posterior(model, given), expected, atol=1e-5)
        assert_allclose(np.exp(next(bj.stream(model, x, posterior=True)).log_posterior), expected, atol=1e-5)
        found = bj.posterior(model, gappy, missing=True, noise=bj.gaussian_noise(100.0))
        assert_allclose(found, truth.partial_posterior(gappy, 1e4 * np.eye(4)), atol=1e-5)
        for fit in (bj.fit_gaussian, bj.fit_predictive, bj.fit_independent):
            assert_allclose(*(bj.posterior(fit(rows, Y), rows) for rows in (x, x - 1.7e9)), atol=1e-4)


def test_a_cost_that_all_actions_share_changes_no_decision(rng):
    loss, posterior = rng.uniform(size=(3, 3)) - np.eye(3), TRUTH.posterior(X)
    risks = np.c_[posterior @ loss.T, np.full(100, -0.1)]
    expected = np.array([0, 1, 2, bj.REJECT])[risks.argmin(axis=1)]
    assert len(set(expected)) == 4
    rule = bj.min_risk(loss + 1e8, reject_cost=1e8 - 0.1)
    result = bj.classify(TRUTH.model(), X, rule)
    assert_array_equal(result.action, expected)
    assert_allclose(result.risk, 1e8, rtol=1e-6)
    assert_array_equal(bj.apply_rule(rule, np.log(posterior)), expected)
    with pytest.raises(ValueError, match="Subtract the part that they all share"):
        bj.minimax(TRUTH.model(), loss + 1e8, key=KEY)


def test_a_jitted_function_tells_equal_labels_of_other_types_apart():
    same = jax.jit(lambda model: model)
    for labels in ((0, 1), (False, True), (0.0, 1.0)):
        model = bj.gaussian(TRUTH.means[:2], TRUTH.covariances[:2], labels=labels)
        assert repr(same(model).labels) == repr(labels)


@pytest.mark.parametrize("implementation", ["rbg", "unsafe_rbg"])
def test_a_rows_own_key_gives_its_result_under_vmap(implementation):
    keys = jax.random.split(jax.random.key(0, impl=implementation), 5)

    def posterior(x, key):
        return bj.posterior(MODEL, x, noise=bj.laplace_noise(1.0), key=key, num_samples=16)

    def fourth_row(order):
        return np.asarray(jax.vmap(posterior)(X[:5], keys[np.array(order)]))[3]

    assert_allclose(fourth_row([0, 1, 2, 3, 4]), fourth_row([4, 2, 1, 3, 0]), atol=1e-5)
    assert not np.allclose(fourth_row([0, 1, 2, 3, 4]), fourth_row([0, 1, 2, 0, 4]), atol=1e-3)


@pytest.mark.parametrize("choice", ["reference", "xla", "auto"])
def test_rows_that_are_all_equal_give_the_priors(choice):
    model = bj.fit_gaussian(np.ones_like(X), Y, shrinkage="auto")
    with bj.kernels(choice):
        assert_allclose(bj.posterior(model, X), np.tile(np.bincount(Y) / 100, (100, 1)), atol=1e-6)


def test_sparse_rows_are_never_dense_all_at_once(monkeypatch, rng):
    monkeypatch.setattr(rows, "BATCH_CELLS", 2**16)
    x, y = sparse.random_array((4096, 1024), density=0.002, rng=rng, format="csr").sign(), np.arange(4096) % 2

    def posterior():
        model = bj.fit_bernoulli(x, y)
        return model, np.asarray(bj.posterior(model, x))

    posterior()
    tracemalloc.start()
    model, found = posterior()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.prod(x.shape) * 8 / 4
    chances = (np.stack([x[y == c].sum(axis=0) for c in (0, 1)]) + 1) / 2050
    assert_allclose(model.probabilities, chances, rtol=1e-5)
    joint = x @ special.logit(chances).T + np.log1p(-chances).sum(axis=1)
    assert_allclose(found, special.softmax(joint, axis=1), atol=1e-4)


def test_a_tensor_that_numpy_cannot_hold():
    x = jax.numpy.asarray(X, jax.numpy.bfloat16)
    assert_array_equal(bj.posterior(MODEL, Tensor(x)), bj.posterior(MODEL, x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (FRAME.assign(b=pd.Timestamp("2024-03-01")), "'b' holds dates"),
        (pl.from_pandas(FRAME.assign(b=pd.Timestamp("2024-03-01"))), "'b' holds dates"),
        (FRAME.assign(b=[1, "one"] * 50), "'b' mixes kinds"),
        (FRAME.assign(b=[[1, 2]] * 100), "'b' holds lists"),
        (pl.from_pandas(FRAME.assign(b=[[1, 2]] * 100)), "'b' holds lists"),
        (FRAME.rename(columns={"b": "a"}), "'a' occurs more than once"),
        (FRAME.assign(b=pd.Timestamp("2024-03-01", tz="UTC")), "'b' holds dates"),
        (pl.from_pandas(FRAME.assign(b=datetime.time(9))), "'b' holds times"),
        (pl.from_pandas(FRAME.assign(b=[[1], [1, 2]] * 50)), "'b' holds lists"),
        (X * 1j, "must be real"),
        ([[1.0, {}]] * 100, "one number or category"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_cannot_be_read_is_told_why(x, message):
    with pytest.raises(ValueError, match=message):
        bj.fit_independent(x, Y)


def through_parquet(frame):
    file = io.BytesIO()
    frame.to_parquet(file)
    return parquet.read_table(file)


@pytest.mark.parametrize(
    "cell",
    [
        datetime.date(2024, 3, 1),
        datetime.datetime(2024, 3, 1),
        datetime.time(9),
        datetime.timedelta(1),
        np.datetime64(1, "ns"),
        np.timedelta64(1, "ns"),
        pd.Period("2024-03"),
        pd.DateOffset(months=1),
        pa.MonthDayNano([1, 2, 3]),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_times_as_objects_are_neither_categories_nor_numbers(cell):
    x = FRAME.assign(b=pd.Series([None, *[cell] * 99], dtype=object))
    for fit in (bj.fit_independent, bj.fit_gaussian, BayesClassifier().fit):
        with pytest.raises(ValueError, match=r"'b'( of .)? holds (dates|times).*Convert it to numbers"):
            fit(x, Y)
        with pytest.raises(ValueError, match=r"holds (dates|times)|array of numbers"):
            fit(x.to_numpy()[1:], Y[1:])


def test_the_types_that_parquet_turns_into_numbers_are_kept():
    codes = pd.Categorical(np.array([30, 10, 20])[Y])
    for x in (
        through_parquet(FRAME.assign(b=codes)),
        FRAME.assign(b=pd.arrays.ArrowExtensionArray(pa.array(codes))),
    ):
        assert bj.fit_independent(x, Y).categories == (None, (10, 20, 30), None, None)
    with pytest.raises(ValueError, match="'b' holds dates"):
        bj.fit_gaussian(through_parquet(FRAME.assign(b=pd.period_range("2024-03", periods=100, freq="M"))), Y)


def test_a_lazy_table_is_told_to_collect():
    with pytest.raises(ValueError, match="collect"):
        BayesClassifier().fit(pl.from_pandas(FRAME).lazy(), Y)


def test_polars_needs_neither_pandas_nor_pyarrow():
    program = """
import sys
sys.modules["pandas"] = sys.modules["pyarrow"] = None
import polars as pl, bayes_jax as bj
x = pl.DataFrame({"color": ["red", None, "blue", "blue"]})
assert bj.fit_categorical(x, pl.Series(list("aabb")), missing=True).categories == (("blue", "red"),)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_masks_deep_in_lists_are_gaps():
    row, expected = hide_one(X[0]), bj.posterior(MODEL, hide_one(X[0]).filled(np.nan), missing=True)
    for x in ([[row]], collections.deque([row])):
        assert_allclose(np.ravel(bj.posterior(MODEL, x, missing=True)), expected, atol=1e-6)


def test_lists_of_named_rows_are_matched_by_name():
    shuffled = FRAME[list("dacb")]
    series = [(FRAME if row % 2 else shuffled).iloc[row] for row in range(100)]
    classifier = BayesClassifier().fit(FRAME, Y)
    for x in (series, list(shuffled.itertuples(index=False))):
        assert_allclose(bj.posterior(MODEL, x), bj.posterior(MODEL, X), atol=1e-6)
        with pytest.warns(UserWarning, match="valid feature names"):
            assert_allclose(classifier.predict_proba(x), classifier.predict_proba(FRAME))
        with pytest.raises(ValueError, match="matched by position"):
            bj.posterior(MODEL, x, noise=bj.gaussian_noise([1, 2, 3, 4]))
    assert_allclose(bj.fit_gaussian(series, Y).means, MODEL.means[:, [3, 0, 2, 1]])
    priors, matrix = (
        pd.Series({"q": 0.7, "n": 0.05, "p": 0.25}),
        pd.DataFrame(TRUTH.covariances[0], NAMES, NAMES),
    )
    for named, plain in (
        ({"priors": [priors] * 100}, {"priors": [0.05, 0.25, 0.7]}),
        ({"noise": bj.gaussian_noise([abs(row) for row in series])}, {"noise": bj.gaussian_noise(abs(X))}),
        (
            {"noise": bj.gaussian_noise(covariance=[matrix.loc[list("badc"), list("dacb")], matrix] * 50)},
            {"noise": bj.gaussian_noise(covariance=matrix.to_numpy())},
        ),
    ):
        assert_allclose(bj.posterior(MODEL, X, **named), bj.posterior(MODEL, X, **plain), atol=1e-5)


def test_a_dict_never_goes_by_position():
    scores, loss = np.log(TRUTH.posterior(X)), [[0, 1], [5, 0]]
    found = bj.apply_rule(bj.min_risk(reject_cost={2: 0.7, 0: 0.05, 1: 0.25}), scores)
    assert_array_equal(found, bj.apply_rule(bj.min_risk(reject_cost=[0.05, 0.25, 0.7]), scores))
    assert bj.reject_interval(loss, {1: 0.3, 0: 0.1}).lower == bj.reject_interval(loss, [0.1, 0.3]).lower
    with pytest.raises(ValueError, match="has the names"):
        bj.apply_rule(bj.min_risk(reject_cost={"q": 0.7, "n": 0.05, "p": 0.25}), scores)
    with pytest.raises(ValueError, match="has the names"):
        bj.reject_interval(loss, {"p": 0.3, "n": 0.1})
    assert bj.marginalize(MODEL, {"d": True, "a": False, "b": True, "c": False}).feature_names == ("b", "d")


def test_a_stray_word_among_numerals_is_named():
    x = FRAME.assign(b=["?", *map(str, X[1:, 1])])
    with pytest.raises(ValueError, match=r"'b' holds numbers, but also \['\?'\]"):
        bj.fit_independent(x, Y)
    with pytest.raises(ValueError, match="'b' holds numbers, but also"):
        BayesClassifier().fit(x, Y)
    assert bj.fit_independent(x, Y, categorical=["b"]).num_categories[1] == 100


def test_a_missing_label_among_words_is_no_class():
    with pytest.raises(ValueError, match="missing labels"):
        BayesClassifier().fit(X, [np.nan, *np.array(LABELS)[Y[1:]]])


def test_costs_that_would_round_to_zero_are_refused():
    with pytest.raises(ValueError, match="too small for float32"):
        bj.min_risk(1e-50 * (1 - np.eye(3)))


@pytest.mark.parametrize(
    "call",
    [
        lambda y, names: bj.fit_gaussian(X, y, num_classes=3, labels=names).means,
        lambda y, names: bj.evaluate(Y, y, num_classes=3, labels=names).counts,
        lambda y, names: bj.reject_curve(pd.DataFrame(X[:, :3], columns=names), y).error_rate,
        lambda y, names: bj.evaluate_posterior(pd.DataFrame(X[:, :3], columns=names), y).log_loss,
    ],
)
def test_a_y_that_could_hold_labels_is_not_taken_for_indices(call):
    expected = call(Y, LABELS)
    for y, names in (Y + 1, [1, 2, 3]), (Y, [1, 2, 3]), (jax.numpy.array(Y), [2, 0, 1]):
        assert_array_equal(call(y, names), expected)
    with pytest.raises(ValueError, match="integers in y could be labels"):
        call(Y, [2, 0, 1])
