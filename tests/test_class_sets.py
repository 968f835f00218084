"""Adding and selecting classes, against fits and models of the whole set."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special

import bayes_jax as bj
from tests.oracles import random_truth

pytestmark = pytest.mark.usefixtures("auto")

LABELS = np.array(["a", "b", "c"])
KEY = jax.random.key(0)


def fits(x, y):
    counts, codes = np.rint(abs(x)), (x > 0).astype(int)
    return {
        "full": lambda: (bj.fit_gaussian(x, y), x),
        "tied": lambda: (bj.fit_gaussian(x, y, covariance_type="tied"), x),
        "low rank": lambda: (bj.fit_gaussian(x, y, covariance_type="low_rank", rank=1), x),
        "reduced": lambda: (bj.fit_gaussian(x, y, covariance_type="tied", mean_rank=1), x),
        "Student-t": lambda: (bj.fit_predictive(x, y), x),
        "bernoulli": lambda: (bj.fit_bernoulli(codes, y), codes),
        "multinomial": lambda: (bj.fit_multinomial(counts, y), counts),
        "blocks": lambda: (bj.fit_independent(x, y, binned=[0, 2], num_bins=4), x),
    }


@pytest.fixture
def rows(rng):
    x, y = random_truth(rng).rows(rng, 300)
    return x, LABELS[y]


@pytest.mark.parametrize("name", fits(np.zeros(1), None))
def test_selected_classes_keep_their_densities(name, rows):
    model, x = fits(*rows)[name]()
    kept = bj.select_classes(model, ["c", "a"])
    assert kept.labels == ("c", "a")
    expected = special.softmax(np.float64(bj.log_discriminant(model, x[:64]))[:, [2, 0]], axis=1)
    assert_allclose(bj.posterior(kept, x[:64]), expected, atol=1e-5)


def test_mixtures_and_custom_classes_are_selected_under_jit(rng):
    means = rng.normal(size=(3, 2, 4))
    mixture = bj.gaussian_mixture(
        rng.dirichlet([1, 1], 3), means, 1 + rng.random((3, 2, 4)), covariance_type="diag"
    )
    custom = bj.custom(lambda mean, x: -((x - mean) ** 2).sum(), means[:, 0], num_features=4)
    for model in mixture, custom:
        kept = jax.jit(lambda model: bj.select_classes(model, [2, 0]))(model)
        assert_allclose(bj.log_likelihood(kept, means[0]), bj.log_likelihood(model, means[0])[:, ::-2], 1e-6)


@pytest.mark.parametrize("name", ["full", "low rank", "bernoulli", "multinomial", "blocks"])
@pytest.mark.quick
def test_a_class_that_is_added_back_is_as_in_the_whole_fit(name, rows):
    (whole, x), y = fits(*rows)[name](), rows[1]
    new = sparse.csr_array(x[y == "c"]) if name == "multinomial" else x[y == "c"]
    found = bj.add_classes(bj.select_classes(whole, ["a", "b"]), new, y[y == "c"], whole.priors)
    assert found.labels == whole.labels
    tolerance = (
        0.05 if name == "low rank" else 1e-5
    )  # Its floor on the variances depends on the other classes.
    assert_allclose(bj.posterior(found, x[:64]), bj.posterior(whole, x[:64]), atol=tolerance)


def shrunk_mean(model, seen, rows):
    """The posterior mean in whole matrices, with the spread widened until the mean is a typical draw."""
    means, within = np.float64(model.means), np.float64(model.covariances)
    spread, offset = np.cov(means.T), seen - means.mean(axis=0)
    share = 0.5 * 4 / (4 + 3)
    spread = (1 - share) * spread + share * np.trace(np.linalg.solve(within, spread)) / 4 * within

    def pull(scale):
        return np.linalg.solve(scale * spread + within / rows, offset)

    scale = 1 if offset @ pull(1) <= 4 else optimize.brentq(lambda s: offset @ pull(s) - 4, 1, 1e6)
    return means.mean(axis=0) + scale * spread @ pull(scale)


def test_a_tied_model_takes_one_row_and_keeps_its_covariance(rows):
    model = bj.fit_gaussian(pd.DataFrame(rows[0], columns=list("wxyz")), rows[1], covariance_type="tied")
    new = pd.DataFrame({"z": [4.0, 1, 3], "y": [3.0, 1, np.nan], "x": 2.0, "w": 1.0})
    priors = dict.fromkeys("edabc", 0.1) | {"d": 0.6}
    found = bj.add_classes(model, new, ["e", "d", "d"], priors, missing=True)
    assert found.labels == tuple("abcde")
    assert_array_equal(found.covariances, model.covariances)
    assert_array_equal(found.means[:3], model.means)
    expected = [shrunk_mean(model, [1, 2, 1, 2], 8 / 5), shrunk_mean(model, [1, 2, 3, 4], 1)]
    assert_allclose(found.means[3:], expected, atol=1e-3)
    assert_allclose(found.priors, [0.1, 0.1, 0.1, 0.6, 0.1], rtol=1e-6)


def test_a_new_reduced_mean_within_its_noise_is_the_nearest_in_the_span(rows, rng):
    model = bj.fit_gaussian(*rows, covariance_type="tied", mean_rank=1)
    means = np.float64(model.means)
    row = rng.multivariate_normal(means[2], np.float64(model.covariances))
    direction = means[1] - means[0]
    weights = np.linalg.solve(model.covariances, direction)
    expected = means[0] + direction * (weights @ (shrunk_mean(model, row, 1) - means[0])) / (
        weights @ direction
    )
    assert_allclose(bj.add_classes(model, [row], ["d"], None).means[3], expected, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"covariance_type": "tied"}, {"covariance_type": "tied_low_rank", "rank": 1}]
)
def test_the_span_widens_for_a_mean_that_lies_off_it(options, rng):
    centers = 10.0 * np.array(
        [[0, 0, 0, 0], [1, 0, 0, 0], [2, 0, 0, 0], [0, 1, 0, 0], [1, 2, 0, 0], [0, 0, 1, 0]]
    )
    y = np.arange(600) % 6
    x = centers[y] + rng.normal(size=(600, 4))
    model = bj.fit_gaussian(x[y < 3], y[y < 3], mean_rank="auto", **options)
    found = bj.add_classes(model, x[y >= 3], y[y >= 3], None)
    assert (model.mean_rank, found.mean_rank) == (1, 3)
    assert_allclose(found.means[:3], model.means, atol=1e-6)
    assert_allclose(found.means[3:], centers[3:], atol=0.5)
    assert_array_equal(bj.decide(found, x[:64]), y[:64])


def test_a_class_that_differs_in_an_ignored_column_is_refused(rows):
    x, y = rows
    x[:, 3] = 0.1
    model = bj.fit_gaussian(x, y, covariance_type="tied")
    x[:10, 3] = 9
    assert bj.add_classes(model, x, ["d"] * 300, None).means[3, 3] == np.float32(0.1)
    with pytest.raises(ValueError, match=r"ignores column 3.*class 'd' differs.*set it to 0\.1 "):
        bj.add_classes(model, x[:15], ["d"] * 15, None)


def test_new_classes_outside_the_bins_get_bins(rng):
    y = np.arange(300) % 6
    x = np.array([1, 100, 50, 1e6, 1e-50, 1e-80])[y, None] * rng.uniform(1, 1.1, (300, 4))
    model = bj.fit_independent(x[y < 2], y[y < 2], binned=True, num_bins=4)
    found = bj.add_classes(model, x[y >= 2], y[y >= 2], None)
    assert_array_equal(bj.decide(found, x, bj.min_risk(outlier_level=0.01)), y)


def test_few_rows_borrow_the_variances_and_an_ignored_column_stays_so():
    model = bj.gaussian([[0.0, 5.0], [1.0, 5.0]], [[1.0, 0.0], [3.0, 0.0]], covariance_type="diag")
    found = bj.add_classes(model, [[7.0, 5.0]], [2], None, shrinkage="auto")
    assert_allclose(found.covariances, [[1, 0], [3, 0], [2, 0]], rtol=1e-6)
    with pytest.raises(ValueError, match="shrinkage='auto'"):
        bj.add_classes(model, [[7.0, 5.0]], [2], None)


def test_new_classes_use_the_models_categories():
    model = bj.fit_categorical([["blue"], ["red"], ["green"]], ["a", "a", "b"])
    found = bj.add_classes(model, [["red"]], ["c"], None)
    assert_allclose(found.probabilities[0][2], [0.25, 0.25, 0.5], rtol=1e-6)


@pytest.mark.parametrize("values", [["blue", "green", "red", "pink"], [0, 1, 3, 2]], ids=["names", "codes"])
def test_a_new_category_is_as_in_the_whole_fit(values):
    x = np.array(values)[[0, 0, 1, 0, 1, 1, 1, 0, 2, 2, 3], None]
    y, new = LABELS.repeat([3, 4, 4]), slice(7, None)
    whole = bj.fit_categorical(x, y)
    found = bj.add_classes(bj.fit_categorical(x[:7], y[:7]), x[new], y[new], whole.priors)
    assert_allclose(bj.log_discriminant(found, x), bj.log_discriminant(whole, x), rtol=1e-6)


def test_a_new_mixture_finds_its_modes(rng):
    model = bj.gaussian_mixture([[0.5, 0.5]], [[[0.0], [1.0]]], [[[1.0], [1.0]]], covariance_type="diag")
    x = rng.normal(size=(300, 1)) + np.resize([10, 20], (300, 1))
    found = bj.add_classes(model, x, np.ones(300, int), None, key=KEY)
    assert_allclose(np.sort(found.means[..., 0]), [[0, 1], [10, 20]], atol=0.3)


def test_refusals(rows):
    model = bj.with_priors(bj.fit_gaussian(*rows), [0, 0.5, 0.5])
    for labels, message in [
        (["z"], "'z'"),
        ([], "one or more"),
        (["a"], "prior 0"),
        (["b", "b"], "distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            bj.select_classes(model, labels)
    with pytest.raises(ValueError, match="mask"):
        bj.select_classes(bj.bernoulli([[0.1], [0.2]]), [True, False])
    with pytest.raises(ValueError, match=r"x is 2 in row 0.*fit_categorical"):
        bj.add_classes(bj.bernoulli([[0.1]]), [[2]], [1], None)
    with pytest.raises(ValueError, match=r"x is 1 in row 0.*pass the values"):
        bj.add_classes(bj.fit_categorical([["red"]], [0]), [[1]], [1], None)
    with pytest.raises(ValueError, match="already has"):
        bj.add_classes(model, *rows, None)
    with pytest.raises(ValueError, match="each of 4 classes"):
        bj.add_classes(model, rows[0], ["d"] * 300, model.priors)
    with pytest.raises(ValueError, match="Student-t"):
        bj.add_classes(bj.fit_predictive(*rows), rows[0], ["d"] * 300, None)


def test_a_small_poisson_class_is_added_with_rows_of_the_right_length(rng):
    y = np.arange(3).repeat([40, 40, 2])
    rates = rng.gamma(0.2, 0.25, (3, 400))
    x = rng.poisson(rates[y])
    model = bj.add_classes(bj.fit_poisson(x[:80], y[:80]), x[80:], y[80:], None)
    # The words that two rows lack must stay rare, or the class would expect far longer rows than it has.
    assert_allclose(model.rates[2].sum(), rates[2].sum(), rtol=0.2)
    assert_array_equal(bj.decide(model, x[80:]), [2, 2])
    ruled_out = bj.add_classes(bj.poisson([[1.0, 0.0]]), [[3, 0]], [1], None)
    assert_allclose(ruled_out.rates, [[1, 0], [(3 + 1) / (1 + 1 / 2), 0]], rtol=1e-6)
