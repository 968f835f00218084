"""Fitting mixtures: against scikit-learn and the textbook's steps, and where other fits break."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn import mixture

import bayes_jax as bj
from bayes_jax._families.mixture import survey
from bayes_jax._fitting import observed_rows
from tests.oracles import all_finite, random_mixtures, with_gaps

pytestmark = pytest.mark.usefixtures("auto")
KEY = jax.random.key(0)
TRUTH = random_mixtures(np.random.default_rng(0), features=3, spread=6)
X, Y = TRUTH.rows(np.random.default_rng(1), 600)
OWN = np.arange(600), Y


def fit(x=X, y=Y, components=2, key=KEY, **options):
    return bj.fit_mixture(x, y, components, key, return_info=True, **options)


def on_host(model):
    """Indexing a JAX array would compile."""
    return [np.asarray(parameter) for parameter in (model.proportions, model.means, model.covariances)]


def shortfalls(model):
    """How much less likely each row is than under the truth."""
    return (TRUTH.log_likelihood(X) - np.asarray(bj.log_likelihood(model, X)))[OWN]


def assert_sound(model, info, x, y=Y, **options):
    """The objective never falls, and the reported likelihood is the model's."""
    assert all_finite(model)
    assert info.converged
    assert np.diff(info.history).min(initial=0) > -2e-5
    densities = np.asarray(bj.log_likelihood(model, x, **options), float)[np.arange(len(y)), y]
    assert_allclose(info.log_likelihood, densities.mean(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
@pytest.mark.quick
def test_steps_match_scikit_learn(covariance_type):
    init = random_mixtures(np.random.default_rng(2), covariance_type, features=3).model()
    options = {
        "covariance_type": covariance_type,
        "shrinkage": 0,
        "init": init,
        "max_steps": 4,
        "tolerance": 0,
    }
    model, info = fit(**options)
    assert (info.steps, info.converged, len(info.history)) == (4, False, 5)
    for c in (0, 1):
        weights, means, covariances = (parameter[c].astype(float) for parameter in on_host(init))
        precisions = np.linalg.inv(covariances) if covariance_type == "full" else 1 / covariances
        start = {"weights_init": weights / weights.sum(), "means_init": means, "precisions_init": precisions}
        peer = mixture.GaussianMixture(
            2, covariance_type=covariance_type, tol=0, reg_covar=0, max_iter=4, **start
        )
        with pytest.warns(UserWarning, match="did not converge"):
            peer.fit(X[c == Y])
        proportions, means, covariances = (parameter[c] for parameter in on_host(model))
        assert_allclose(proportions, peer.weights_, atol=1e-4)
        assert_allclose(means, peer.means_, atol=1e-4)
        assert_allclose(covariances, peer.covariances_, atol=2e-4)


def textbook_step(truth, x, y, noise):
    """Extreme deconvolution, row by row. Returns each component's weight, mean and covariance."""
    means, covariances = truth.components.means, truth.components.dense
    with np.errstate(divide="ignore"):
        joint = truth.components.partial_log_likelihood(x, noise) + np.log(truth.proportions).ravel()
    shares = special.softmax(np.where(np.arange(6) // 2 == y[:, None], joint, -np.inf), axis=1)
    for k in np.flatnonzero(shares.any(axis=0)):
        rows, spreads = [], []
        for row, errors in zip(x, noise, strict=True):
            seen = ~np.isnan(row)
            gain = covariances[k][:, seen] @ np.linalg.inv((covariances[k] + errors)[seen][:, seen])
            rows.append(means[k] + gain @ (row - means[k])[seen])
            spreads.append(covariances[k] - gain @ covariances[k][seen])
        covariance = np.cov(np.transpose(rows), aweights=shares[:, k], ddof=0) + np.average(
            spreads, 0, shares[:, k]
        )
        yield k, shares[:, k].sum(), np.average(rows, 0, shares[:, k]), covariance


@pytest.mark.quick
def test_a_step_of_extreme_deconvolution(rng):
    x, std = with_gaps(rng, X), rng.uniform(0, 1, X.shape)
    seen = {"missing": True, "noise": bj.gaussian_noise(std)}
    proportions, means, covariances = on_host(fit(x, init=TRUTH.model(), shrinkage=0, max_steps=1, **seen)[0])
    for k, weight, mean, covariance in textbook_step(TRUTH, x, Y, std[..., None] ** 2 * np.eye(3)):
        assert_allclose(proportions[k // 2, k % 2], weight / (k // 2 == Y).sum(), atol=1e-5)
        assert_allclose(means[k // 2, k % 2], mean, atol=1e-4)
        assert_allclose(covariances[k // 2, k % 2], covariance, atol=1e-4)


@pytest.mark.parametrize("covariance_type", ["tied", "diag", "tied_spherical"])
def test_one_component_is_the_gaussian_fit(covariance_type, rng):
    options = {"covariance_type": covariance_type, "weights": rng.integers(0, 4, 600)}
    for shrinkage in (0, 0.3):
        model, _ = fit(components=1, shrinkage=shrinkage, **options)
        expected = bj.fit_gaussian(X, Y, ddof=0, shrinkage=shrinkage, **options)
        assert_allclose(np.squeeze(on_host(model)[1]), expected.means, atol=1e-5)
        assert_allclose(np.squeeze(on_host(model)[2]), expected.covariances, rtol=2e-5, atol=2e-5)
        assert_allclose(model.priors, expected.priors, rtol=1e-6)


def test_one_component_with_gaps_and_noise_is_the_gaussian_fit(rng):
    x, noise = with_gaps(rng, X), bj.gaussian_noise(rng.uniform(0, 0.3, X.shape))
    model, _ = fit(x, components=1, shrinkage=0, missing=True, noise=noise)
    expected = bj.fit_gaussian(x, Y, ddof=0, missing=True, noise=noise)
    assert_allclose(on_host(model)[2][:, 0], expected.covariances, atol=1e-3)


@pytest.mark.parametrize("covariance_type", ["full", "tied_spherical"])
def test_the_objective_climbs_to_the_models_likelihood(covariance_type):
    assert_sound(*fit(covariance_type=covariance_type), X)


def test_the_truth_is_found_behind_gaps_and_noise(rng):
    std = rng.uniform(0, 1, X.shape)
    x = np.where(rng.random(X.shape) < 0.15, np.nan, X + std * rng.normal(size=X.shape))
    seen = {"missing": True, "noise": bj.gaussian_noise(std)}
    model, info = fit(x, components=[2, 2, 1], **seen)
    assert_sound(model, info, x, **seen)
    assert np.count_nonzero(model.proportions, axis=1).tolist() == [2, 2, 1]
    assert shortfalls(model).mean() < 0.05


def awkward(name):
    x = X.copy()
    if name == "a third identical":
        x[::3] = X[0]
    elif name == "a constant column":
        x[:, 1] = 0.1
    elif name == "three distinct points":
        x = X[np.arange(600) % 3]
    elif name == "integers":
        x = X.round()
    elif name == "a repeated column":
        x[:, 2] = x[:, 0]
    elif name == "two far rows":
        x[np.flatnonzero(Y == 0)[:2]] = [[1e6] * 3, [1.01e6] * 3]
    elif name == "all identical":
        x[:] = X[0]
    return x


@pytest.mark.parametrize(
    "name",
    ["a third identical", "a constant column", "three distinct points", "integers",
     "a repeated column", "two far rows", "all identical"],
)  # fmt: skip
def test_it_does_not_break(name):
    x = awkward(name)
    model, info = fit(x, components=8)
    assert_sound(model, info, x)
    assert (bj.decide(model, X) >= 0).all()
    if name == "three distinct points":
        assert np.count_nonzero(model.proportions, axis=1).tolist() == [3, 3, 3]
    if name == "a constant column":
        assert_array_equal(bj.posterior(model, X), bj.posterior(model, x))
    if name == "integers":
        assert np.diagonal(model.covariances, axis1=2, axis2=3).min() > 0.1


def test_more_components_than_rows():
    weights = np.isin(np.arange(600), [*np.flatnonzero(Y == 0)[:5], *np.flatnonzero(Y)])
    model, info = fit(components=8, weights=weights)
    assert info.converged
    assert 1 <= np.count_nonzero(model.proportions[0]) <= 5
    assert (np.asarray(bj.log_likelihood(model, X))[weights & (Y == 0)].argmax(axis=1) == 0).all()
    assert (bj.decide(model, X) >= 0).all()


def test_a_collapse_without_a_prior_is_named():
    with pytest.raises(ValueError, match=r"class \d.* singular.*shrinkage"):
        fit(awkward("a third identical"), components=8, shrinkage=0)


@pytest.mark.parametrize("shrinkage", ["auto", 0])
def test_narrow_clusters_far_apart_in_float32(shrinkage, rng):
    is_far = np.arange(600) % 2
    x = np.float32(1e4 * is_far[:, None] + 0.1 * rng.normal(size=X.shape))
    model, info = fit(x, shrinkage=shrinkage)
    assert_sound(model, info, x)
    _, means, covariances = on_host(model)
    for c, m in np.ndindex(3, 2):
        members = x[(c == Y) & (is_far == (means[c, m, 0] > 1))].astype(float)
        assert_allclose(covariances[c, m], np.cov(members.T, ddof=0), atol=1e-6 if shrinkage == 0 else 3e-4)


@pytest.mark.parametrize("huge", [30, 1e4])
def test_a_huge_error_bar_is_as_good_as_a_gap(huge, rng):
    is_lost = rng.random(X.shape) < 0.2
    x, std = np.where(is_lost, huge, X), np.where(is_lost, huge, 0.01)
    model, _ = fit(x, components=[2, 2, 1], missing=True, noise=bj.gaussian_noise(std))
    assert shortfalls(model).mean() < 0.05


@pytest.mark.parametrize("other", ["wide", "narrow", "with a stray value"])
def test_one_class_does_not_spoil_the_others(other):
    x = np.where(Y[:, None] == 2, X * {"wide": 1e3, "narrow": 1e-3}.get(other, 1), X)
    x[np.argmax(Y == 2), 0] -= 9999 * (other == "with a stray value")
    model, _ = fit(x, components=[2, 2, 1])
    assert shortfalls(model)[Y < 2].mean() < 0.02
    ordinary = x[(Y == 2) & ((x[:, 0] > -9000) | (other == "wide"))]
    assert_allclose(np.diagonal(on_host(model)[2][2, 0]), ordinary.var(axis=0), rtol=0.1)


def checkerboard(rng, rows):
    """Three classes of three clumps each, so that no component is to spare. The last column is empty."""
    across, up = rng.integers(3, size=(2, rows))
    return np.c_[5 * np.c_[across, up] + rng.normal(size=(rows, 2)), np.zeros(rows)], (across + up) % 3


NUISANCES = {
    "a rare flag": lambda rng, rows: rng.random(rows) < rng.uniform(0.003, 0.05),
    "a common flag": lambda rng, rows: 100.0 * (rng.random(rows) < rng.uniform(0.1, 0.5)),
    "a spike at zero": lambda rng, rows: (
        (rng.random(rows) < rng.uniform(0.1, 0.6)) * rng.exponential(9, rows)
    ),
    "a rounded column": lambda rng, rows: 0.1 * np.round(rng.normal(0, rng.uniform(0.3, 1.5), rows)),
    "nothing": lambda rng, rows: 0,
}


@pytest.mark.parametrize("wild_cells", [0, 1, 6])
@pytest.mark.parametrize("nuisance", NUISANCES)
def test_nuisance_columns_and_wild_cells_cost_under_a_point(nuisance, wild_cells):
    costs = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        clean, y = checkerboard(rng, 11 * 600)
        x = clean.copy()
        x[:, 2] = NUISANCES[nuisance](rng, len(x))
        sizes = rng.choice([-1, 1], wild_cells) * 10 ** rng.uniform(3, 9, wild_cells)
        x[rng.integers(600, size=wild_cells), rng.integers(3, size=wild_cells)] = sizes
        right = []
        for rows in (clean, x):
            model, info = fit(rows[:600], y[:600], 3, jax.random.key(seed))
            assert info.converged
            right.append(
                np.mean(
                    [bj.decide(model, part) for part in np.split(rows[600:], 10)] == y[600:].reshape(10, -1)
                )
            )
        assert right[0] > 0.97
        costs.append(right[0] - right[1])
    assert max(costs) < 0.01


def test_a_wild_cell_neither_hides_timestamps_nor_takes_a_component():
    origin = np.array([1.7e9, 0, 0])
    x = X * [1000, 1, 1] + origin
    spoiled = x.copy()
    spoiled[0, 0] = 0
    clean, wild = (fit(rows)[0] for rows in (x, spoiled))
    assert np.mean(bj.decide(clean, x) == bj.decide(wild, x)) > 0.99
    assert bj.decide(wild, spoiled, bj.min_risk(outlier_level=1e-6))[0] == bj.OUTLIER


@pytest.mark.parametrize("rows", [4, 12])
def test_a_far_cluster_keeps_its_component(rows):
    x, far = X.copy(), np.flatnonzero(Y == 2)[:rows]
    x[far, 0] += 1e5
    model, _ = fit(x)
    assert_allclose(on_host(model)[1][2, :, 0].max(), x[far, 0].mean(), rtol=1e-6)
    assert shortfalls(model)[Y < 2].mean() < 0.02


def test_a_long_tail_is_not_wild(rng):
    x = np.c_[X[:, :2], rng.lognormal(0, 2, 600)]
    means = on_host(fit(x, components=[1, 1, 2])[0])[1]
    assert_allclose(means[:2, 0, 2], [x[c == Y, 2].mean() for c in (0, 1)], rtol=1e-5)


def test_a_common_code_for_no_data_does_not_hide_its_column(rng):
    x, y = checkerboard(rng, 600)
    is_coded = np.arange(600) % 20 == 0
    coded = np.where(is_coded[:, None] & [True, False, False], -999, x)
    assert np.mean((bj.decide(fit(coded, y, 8)[0], x) == y)[~is_coded]) > 0.97


def test_a_collapse_is_not_convergence():
    proportions, means, covariances = on_host(TRUTH.model())
    init = bj.gaussian_mixture(proportions, means + 1e3 * (np.arange(6) == 1).reshape(3, 2, 1), covariances)
    model, info = fit(init=init)
    assert np.count_nonzero(model.proportions[0]) == 1
    assert not info.converged
    assert "classes [0] collapsed" in info.cause


def test_a_rare_component_gets_no_more_of_the_rounding_than_a_common_one(rng):
    is_rare = np.arange(600) < 60
    x = np.c_[rng.normal(size=(600, 2)) + 20 * is_rare[:, None], np.arange(600) % 2]
    proportions, _, covariances = on_host(fit(x, np.arange(600) % 3)[0])
    assert_allclose(np.sort(proportions), [[0.1, 0.9]] * 3, atol=1e-3)
    assert_allclose(covariances[..., 2, 2], 1 / 4 + 1 / 8, atol=0.03)


def test_units_and_origins_do_not_matter(rng):
    units, origin, std = np.array([2e-19, 3e19, 500]), np.array([0, 0, 1.7e9]), rng.uniform(0, 0.3, X.shape)
    plain, moved = (
        fit(x, missing=True, noise=bj.gaussian_noise(bars))
        for x, bars in ((X, std), (X * units + origin, std * units))
    )
    assert_allclose(bj.posterior(moved[0], X * units + origin), bj.posterior(plain[0], X), atol=1e-3)
    assert_allclose(moved[1].log_likelihood + np.log(units).sum(), plain[1].log_likelihood, atol=1e-3)


def test_a_row_of_weight_zero_leaves_no_trace():
    weights = np.arange(600) % 4 > 0
    spoiled = np.where(weights[:, None], X, [1e6, np.nan, -np.inf])
    for ours, theirs in zip(
        *(jax.tree.leaves(fit(x, components=8, weights=weights)) for x in (X, spoiled)), strict=True
    ):
        assert_array_equal(ours, theirs)


def test_weights_count_as_repeated_rows():
    weights = np.where(np.arange(600) < 300, 2, 0)
    options = {"init": TRUTH.model(), "shrinkage": 0, "max_steps": 4, "tolerance": 0}
    weighted, repeated = (
        fit(weights=weights, **options),
        fit(np.tile(X[:300], (2, 1)), np.tile(Y[:300], 2), **options),
    )
    assert_allclose(weighted[0].covariances, repeated[0].covariances, atol=1e-4)


def test_restarts_keep_each_classes_best():
    (first, one), (model, many) = fit(components=8), fit(components=8, num_starts=4)
    assert_sound(model, many, X)
    assert many.history[-1] > one.history[-1] + 1e-3
    again = fit(components=8, init=first)[1]
    assert again.steps == 0
    assert_allclose(again.log_likelihood, one.log_likelihood, rtol=1e-6)


def test_auto_finds_each_classes_number_of_components(rng):
    centers = 8 * np.eye(4, 3)[np.arange(600) % np.array([4, 2, 1])[Y]]
    x = centers + rng.normal(size=X.shape)
    model, info = fit(x, components="auto")
    assert_sound(model, info, x)
    assert np.count_nonzero(model.proportions, axis=1).tolist() == [4, 2, 1]


def test_pieces_give_the_fit_of_the_whole(monkeypatch, rng):
    x, seen = with_gaps(rng, X), {"missing": True, "noise": bj.gaussian_noise(rng.uniform(0, 0.3, X.shape))}
    whole = fit(x, **seen)
    monkeypatch.setattr(observed_rows, "PIECE_CELLS", 3 * 200)
    pieces = fit(x, **seen)
    assert_allclose(pieces[0].means, whole[0].means, atol=1e-3)
    assert_allclose(*(np.asarray(result[1].history)[:5] for result in (pieces, whole)), atol=1e-5)


def test_under_jit_and_vmap_with_an_absent_class_and_a_bad_row():
    def traced(x, key):
        return fit(x, key=key, num_classes=4, labels=list("abcd"))

    rows = np.stack([X, X])
    rows[1, 7, 0] = np.nan
    models, info = jax.device_get(jax.jit(jax.vmap(traced, (0, None)))(rows, KEY))
    good, bad = (jax.tree.map(lambda leaf, place=place: leaf[place], models) for place in (0, 1))
    assert_allclose(np.asarray(bj.posterior(good, X))[:, :3], bj.posterior(fit()[0], X), atol=0.02)
    assert good.priors[3] == 0
    assert info.converged.tolist() == [True, False]
    assert np.isnan(bj.posterior(bad, X)).all()


def test_memory_does_not_grow_with_rows_times_components():
    def temporary_bytes(rows):
        def traced(x, y):
            return fit(x, y, 16, num_classes=2, noise=bj.gaussian_noise(abs(x)))[0]

        shapes = jax.ShapeDtypeStruct((rows, 8), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
        return jax.jit(traced).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**22) < 2**22 * 8 * 4 * 8


def test_names_are_kept_and_matched():
    frame, y = pd.DataFrame(X, columns=list("uvw")), np.array(list("abc"))[Y]
    model, _ = fit(frame, y, {"c": 1, "a": 2, "b": 2}, priors={"c": 0.5, "a": 0.2, "b": 0.3})
    assert (model.labels, model.feature_names) == (tuple("abc"), tuple("uvw"))
    assert np.count_nonzero(model.proportions, axis=1).tolist() == [2, 2, 1]
    assert_allclose(model.priors, [0.2, 0.3, 0.5], rtol=1e-6)
    with pytest.raises(ValueError, match="different columns"):
        fit(frame[list("wvu")], y, init=model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": 0}, "at least 1"),
        ({"components": 2.5}, "must be an integer"),
        ({"components": "many"}, "'auto'"),
        ({"components": [2, 2]}, "one for each of 3 classes"),
        ({"tolerance": -1}, "tolerance"),
        ({"weights": np.isin(np.arange(600), np.unique(Y, return_index=True)[1])}, "one row each"),
        ({"init": TRUTH.model(), "components": [2, 1, 1]}, "more components in class 1"),
        ({"shrinkage": 2}, "from 0 to 1"),
        ({"init": TRUTH.model(), "components": 3}, "different num_components"),
        ({"init": TRUTH.model(), "covariance_type": "diag"}, "different covariance_type"),
        ({"init": TRUTH.components.model(), "labels": range(3)}, "init must be"),
        ({"x": np.where(X > 3, np.nan, X)}, "missing=True"),
        ({"noise": bj.laplace_noise(1.0)}, "Only Gaussian noise"),
        ({"weights": Y != 2}, "Class 2 has no rows"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_what_cannot_be_traced_says_so():
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda x: fit(x, components="auto"))(X)
    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(lambda x: fit(x)[0].means.sum())(X)
    with pytest.warns(RuntimeWarning, match="did not converge in 4 steps"):
        bj.fit_mixture(X, Y, 2, KEY, shrinkage=0, max_steps=4, tolerance=0)


def test_a_sample_of_a_large_class_is_fair(monkeypatch, rng):
    """Rows of small weight are many, and must not crowd the others out of the seeds."""
    monkeypatch.setattr(survey, "MAX_CLASS_SAMPLE", 0)  # The sample then has 64 rows.
    y, is_heavy = np.arange(600) % 3, np.arange(600) < 6
    x = rng.normal(size=X.shape) + 50 * is_heavy[:, None]
    proportions, means, _ = on_host(fit(x, y, weights=np.where(is_heavy, 99, 1))[0])
    assert_allclose(proportions, 0.5, atol=1e-4)
    assert_allclose(means.max(axis=1), (x[:3] + x[3:6]) / 2, atol=1e-4)
