"""Student-t, custom and independent models, and their fits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats
from sklearn import datasets, metrics, naive_bayes

import bayes_jax as bj
from bayes_jax._kernels import Head
from tests.oracles import (
    all_finite,
    directional_difference,
    normalized,
    random_tables,
    random_truth,
    stack,
    with_gaps,
)

KEY = jax.random.key(0)
DF = np.array([0.7, 5.0, 3e6])


def t_log_likelihood(means, scales, df, x):
    result = np.zeros((len(x), len(means)))
    for row, scores in zip(x, result, strict=True):
        if (seen := ~np.isnan(row)).any():
            for c in range(len(means)):
                scores[c] = stats.multivariate_t(means[c, seen], scales[c][np.ix_(seen, seen)], df[c]).logpdf(
                    row[seen]
                )
    return result


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.quick
def test_student_t_matches_scipy(covariance_type, rng):
    truth = random_truth(rng, covariance_type, features=3)
    model = bj.student_t(truth.means, truth.covariances, DF, covariance_type=covariance_type)
    x = truth.rows(rng, 60)[0] * np.geomspace(1, 1000, 60)[:, None]
    for rows, missing in ((x, False), (with_gaps(rng, x), True)):
        expected = t_log_likelihood(truth.means, truth.dense, DF, rows)
        assert_allclose(bj.log_likelihood(model, rows, missing=missing), expected, rtol=2e-5, atol=2e-5)


def test_student_t_derivatives_and_marginals(x64, rng):
    truth, other = random_truth(rng), random_truth(rng)
    x, point = truth.rows(rng, 9)[0], (truth.means, truth.covariances, np.array([0.7, 19.0, 60.0]))
    direction = (other.means, other.covariances, np.ones(3))
    value, slope = jax.jit(lambda *args: jax.jvp(lambda *p: bj.log_likelihood(bj.student_t(*p), x), *args))(
        point, direction
    )
    assert_allclose(value, t_log_likelihood(*point, x), rtol=1e-12)
    assert_allclose(
        slope, directional_difference(lambda *p: t_log_likelihood(*p, x), point, direction), atol=1e-6
    )
    x[:, [1, 2]] = np.nan
    marginal = bj.marginalize(bj.student_t(*point), [3, 0])
    assert_allclose(bj.log_likelihood(marginal, x[:, [3, 0]]), t_log_likelihood(*point, x), rtol=1e-12)


@pytest.mark.parametrize("df", [1.5, 30.0, 1e5])
def test_student_t_samples_and_outliers_follow_the_f_distribution(df, rng):
    truth = random_truth(rng, classes=1)
    model = bj.student_t(truth.means, truth.covariances, df)
    x = bj.sample(model, KEY, 20_000)[0]
    ratios = np.asarray(bj.squared_mahalanobis(model, x))[:, 0] / 4
    assert stats.kstest(ratios, stats.f(4, df).cdf).pvalue > 1e-3
    flagged = bj.decide(model, x, bj.min_risk(outlier_level=0.01)) == bj.OUTLIER
    assert_array_equal(flagged, stats.f(4, df).sf(ratios) < 0.01)


def test_the_sampled_error_of_student_t_classes_far_from_the_origin():
    models = (bj.student_t([[shift], [shift + 2]], np.ones((2, 1, 1)), 5) for shift in (0.0, 1e6))
    near, far = (bj.bayes_error(model, key=KEY, num_samples=4000) for model in models)
    assert abs(near.value - stats.t.sf(1, 5)) < 4 * near.stderr < 0.02
    assert_allclose(far.value, near.value, rtol=1e-6)


def blurred(density, y, noise):
    return integrate.quad(
        lambda x: density(x) * noise.pdf(y - x), y - 40, y + 40, points=[0, 2, y], limit=200
    )[0]


def test_student_t_through_noise_matches_quadrature():
    model, y = bj.student_t([[0.0], [2.0]], [[[1.0]], [[0.25]]], [3, 8]), np.array([-3.0, 1.0, 12.0])
    classes = stats.t(3), stats.t(8, 2, 0.5)
    expected = np.log([[blurred(c.pdf, one, stats.norm(0, 1.5)) for c in classes] for one in y])
    ours = bj.log_likelihood(model, y[:, None], noise=bj.gaussian_noise(1.5), key=KEY, num_samples=2**15)
    assert_allclose(ours, expected, atol=0.04)


@pytest.mark.quick
def test_the_predictive_fit_is_the_ratio_of_marginal_likelihoods(x64, rng):
    """The evidence of a normal-inverse-Wishart prior, with and without the new row."""
    x, y = random_truth(rng, classes=2, features=3).rows(rng, 11)
    pooled = sum(x[y == c].var(axis=0) * (y == c).sum() for c in range(2)) / 9

    def log_evidence(rows, kappa=0.01, nu=3 + 1 + 2.5):
        n, prior, gap = len(rows), 2.5 * np.diag(pooled), rows.mean(axis=0) - x.mean(axis=0)
        scatter = prior + np.cov(rows.T, ddof=0) * n + kappa * n / (kappa + n) * np.outer(gap, gap)
        gammas = special.multigammaln((nu + n) / 2, 3) - 1.5 * (n * np.log(np.pi) + np.log(kappa + n))
        return gammas - (nu + n) / 2 * np.linalg.slogdet(scatter)[1]

    new = rng.normal(size=3)
    expected = [log_evidence(np.vstack([x[y == c], new])) - log_evidence(x[y == c]) for c in range(2)]
    model = bj.fit_predictive(x, y, prior_strength=2.5)
    assert_allclose(bj.log_likelihood(model, new), expected, rtol=1e-10)
    assert_allclose(
        t_log_likelihood(*map(np.asarray, (model.means, model.scales, model.df)), new[None])[0], expected
    )

    units = np.array([1e-6, 1.0, 1e6])
    traced = jax.jit(lambda x: bj.fit_predictive(x, y, prior_strength=2.5, num_classes=3))(
        x * units + 5 * units
    )
    assert_allclose(bj.posterior(traced, (new + 5) * units), [*bj.posterior(model, new), 0], rtol=1e-9)


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
def test_with_few_rows_the_predictive_fit_has_less_log_loss(load, rng):
    x, y = load(return_X_y=True)

    def log_loss(fit, train):
        test = np.setdiff1d(np.arange(len(y)), train)
        posterior = bj.posterior(fit(x[train], y[train]), x[test])
        return metrics.log_loss(y[test], normalized(np.float64(posterior)))

    splits = [
        np.concatenate([rng.permutation(np.flatnonzero(y == c))[:5] for c in np.unique(y)]) for _ in range(10)
    ]
    fits = bj.fit_predictive, functools.partial(bj.fit_gaussian, shrinkage="auto")
    ours, plug_in = (np.mean([log_loss(fit, train) for train in splits]) for fit in fits)
    assert ours < 0.9 * plug_in


def test_the_predictive_fit_takes_one_row_a_class_and_constant_columns():
    model = bj.fit_predictive([[0.0, 7.0], [4.0, 7.0]], ["a", "b"])
    assert_array_equal(bj.decide(model, [[1.0, -50.0], [3.0, 7.0]]), [0, 1])


def test_the_predictive_fit_is_steady_where_a_class_weighs_one_row():
    x, y = datasets.load_iris(return_X_y=True)
    below, above = (bj.fit_predictive(x, y, weights=np.full(150, weight)) for weight in (0.0199, 0.0201))
    assert_allclose(below.scales, above.scales, rtol=0.02, atol=1e-4)


def mixture_log_prob(params, row):
    terms = jax.scipy.stats.norm.logpdf(row[0], params["means"], params["deviations"])
    return jax.nn.logsumexp(terms + jnp.log(params["weights"]))


def mixture_sample(params, key):
    which, white = jax.random.split(key)
    k = jax.random.choice(which, 2, p=params["weights"])
    return params["means"][k] + params["deviations"][k] * jax.random.normal(white, (1,))


MIXTURE = {
    "weights": np.array([[0.3, 0.7], [0.5, 0.5]]),
    "means": np.array([[-2.0, 2.0], [0.0, 5.0]]),
    "deviations": np.array([[0.5, 1.0], [0.7, 2.0]]),
}


def mixture_density(x, params=MIXTURE):
    terms = stats.norm.pdf(np.asarray(x)[..., None, None], params["means"], params["deviations"])
    return (terms * params["weights"]).sum(axis=-1)


def mixture(params=MIXTURE, sample=mixture_sample):
    return bj.custom(mixture_log_prob, params, [0.6, 0.4], num_features=1, sample=sample)


@pytest.mark.quick
def test_a_hand_written_mixture(rng):
    x = with_gaps(rng, rng.normal(size=(300, 1)) * 3)
    expected = normalized(np.nan_to_num(mixture_density(x[:, 0]), nan=1) * [0.6, 0.4])
    assert_allclose(bj.posterior(mixture(), x, missing=True), expected, atol=1e-5)
    assert_array_equal(
        bj.decide(mixture(), x), np.where(np.isnan(x[:, 0]), bj.INVALID, expected.argmax(axis=1))
    )


@pytest.mark.parametrize("sample", [mixture_sample, None], ids=["guided", "blind"])
def test_a_mixture_through_noise_matches_quadrature(sample):
    y = np.array([-4.0, 0.5, 3.0, 9.0])
    joint = [
        [blurred(lambda x, c=c: mixture_density(x)[c], one, stats.laplace(0, 1.2)) for c in (0, 1)]
        for one in y
    ]
    result = bj.monte_carlo_posterior(
        mixture(sample=sample), y[:, None], bj.laplace_noise(1.2), KEY, num_samples=2**14
    )
    assert (abs(result.posterior - normalized(np.array(joint) * [0.6, 0.4])) < 4 * result.stderr).all()
    assert result.stderr.max() < 0.01


def test_a_mixtures_error_and_its_gradient_match_quadrature():
    grid = np.linspace(-15, 25, 400_001)

    def error(means):
        return integrate.trapezoid(
            (mixture_density(grid, MIXTURE | {"means": means}) * [0.6, 0.4]).min(axis=1), grid
        )

    def ours(means):
        result = bj.bayes_error(mixture(MIXTURE | {"means": means}), key=KEY)
        return result.value, result.stderr

    (value, stderr), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(MIXTURE["means"])
    assert abs(value - error(MIXTURE["means"])) < 4 * stderr < 0.003
    direction = np.array([[1.0, -1.0], [0.5, 1.0]])
    assert_allclose(
        np.vdot(gradient, direction),
        directional_difference(error, [MIXTURE["means"]], [direction]),
        atol=0.004,
    )


def gamma_log_prob(params, row):
    inside = dist.Gamma(*params, validate_args=False).log_prob(row).sum()
    return jnp.where((row > 0).all(), inside, -jnp.inf)


def test_a_numpyro_distribution_with_a_bounded_support(rng):
    params = (rng.uniform(1, 5, (3, 2)), rng.uniform(0.5, 2, (3, 2)))
    model = bj.custom(
        gamma_log_prob, params, num_features=2, sample=lambda p, key: dist.Gamma(*p).sample(key)
    )
    x, y = bj.sample(model, KEY, 3000)
    assert (
        stats.kstest(x[y == 1, 0], stats.gamma(params[0][1, 0], scale=1 / params[1][1, 0]).cdf).pvalue > 1e-3
    )
    expected = stats.gamma.logpdf(np.asarray(x)[:, None], params[0], scale=1 / params[1]).sum(axis=-1)
    assert_allclose(bj.log_likelihood(model, x), expected, atol=5e-5)

    rows = jnp.concatenate([jnp.array([[-1.0, 1.0], [0.0, 1.0], [np.nan, 1.0]]), x[:5]])
    assert_array_equal(bj.decide(model, rows)[:3], bj.INVALID)
    gradient = jax.jit(jax.grad(lambda model, x: jnp.nansum(bj.log_evidence(model, x)), (0, 1)))
    assert all_finite([gradient(model, rows), gradient(model, -abs(rows))])
    assert_allclose(gradient(model, rows)[0].params, gradient(model, rows[3:])[0].params, atol=1e-5)

    result = bj.monte_carlo_posterior(model, [0.1, 2.0], bj.uniform_noise(0.5), KEY, num_samples=2**14)
    edges = np.array([[0.0, 1.5], [0.6, 2.5]])[:, None]
    masses = np.diff(stats.gamma.cdf(edges, params[0], scale=1 / params[1]), axis=0)[0].prod(axis=-1)
    assert (abs(result.posterior - normalized(masses)) < 4 * result.stderr).all()


def mixed_problem(rng):
    gaussian, tables = random_truth(rng, features=2), random_tables(rng, (3, 4))
    coins = random_tables(rng, (2,))
    inner = bj.independent([([1, 0], tables.model()), ([2], coins.model())])
    model = bj.independent([([3, 0], gaussian.model()), ([1, 4, 2], inner)])
    x = np.empty((200, 5))
    x[:, [3, 0]], x[:, [4, 1]], x[:, [2]] = (part.rows(rng, 200)[0] for part in (gaussian, tables, coins))
    return model, x, gaussian, tables, coins


@pytest.mark.quick
def test_blocks_multiply_with_gaps_and_noise_of_their_own(rng):
    model, x, gaussian, tables, coins = mixed_problem(rng)

    def expected(x, variance=0.0, flip=0.0):
        measured = np.exp(gaussian.partial_log_likelihood(x[:, [3, 0]], variance * np.eye(2)))
        return measured * tables.likelihood(x[:, [4, 1]]) * coins.likelihood(x[:, [2]], flip)

    assert_allclose(bj.log_likelihood(model, x), np.log(expected(x)), atol=2e-5)
    x, bars = with_gaps(rng, x), rng.uniform(size=(200, 1))
    ours = bj.posterior(model, x, missing=True, noise=[bj.gaussian_noise(bars), None, bj.flip_noise(0.2)])
    assert_allclose(ours, normalized(expected(x, bars[..., None] ** 2, 0.2) * gaussian.priors), atol=1e-5)


def test_blocks_sample_marginalize_stack_and_flag_outliers(rng):
    model, x, gaussian, tables, _ = mixed_problem(rng)
    marginal = bj.log_likelihood(bj.marginalize(model, [1, 0]), x[:, [1, 0]])
    assert_allclose(
        marginal, bj.log_likelihood(model, x * [1, 1, np.nan, np.nan, np.nan], missing=True), atol=1e-5
    )
    rows, y = bj.sample(bj.with_priors(model, [0, 1, 0]), KEY, 50_000)
    assert_array_equal(y, 1)
    assert_allclose(rows[:, [3, 0]].mean(axis=0), gaussian.means[1], atol=0.04)
    assert_allclose(np.bincount(np.int32(rows[:, 1])) / len(rows), tables.tables[1][1], atol=0.01)
    actions = bj.decide(model, rows, bj.min_risk(outlier_level=0.05), priors=[0, 1, 0])
    assert 0.9 * (1 - 0.95 ** (1 / 3)) < (actions == bj.OUTLIER).mean() < 0.05
    other = mixed_problem(rng)[0]
    posteriors = jax.vmap(bj.posterior, (0, None))(stack([model, other]), x)
    assert_allclose(posteriors[1], bj.posterior(other, x), atol=1e-6)
    noise = [bj.gaussian_noise(0.8), bj.flip_noise(0.1), None]
    result = bj.monte_carlo_posterior(model, x[:20], noise, KEY)
    assert (
        abs(result.posterior - bj.posterior(bj.add_noise(model, noise), x[:20])) < 4.5 * result.stderr
    ).all()


def test_the_bounds_and_error_of_blocks_match_quadrature(x64, rng):
    gaussian, tables = random_truth(rng, classes=2, features=1), random_tables(rng, (3, 2), 2)
    model = bj.independent([([0, 2], tables.model()), ([1], gaussian.model())], [0.45, 0.55])
    grid = np.linspace(-20, 20, 40_001)
    density = np.exp(gaussian.log_likelihood(grid[:, None]))[:, None] * tables.masses * 1e-3
    betas = np.linspace(0, 1, 41)
    overlaps = np.array([(density[..., 0] ** beta * density[..., 1] ** (1 - beta)).sum() for beta in betas])
    assert_allclose(bj.chernoff_k(model, betas), -np.log(overlaps), atol=1e-10)
    least = (overlaps * 0.45**betas * 0.55 ** (1 - betas)).min()
    assert least * 0.999 < bj.chernoff_bound(model).bound <= least
    result = bj.bayes_error(model, key=KEY)
    assert abs(result.value - (density * [0.45, 0.55]).min(axis=-1).sum()) < 4 * result.stderr < 0.003


@pytest.mark.quick
def test_a_mixed_table_fits_as_its_parts_do(rng):
    x, y = datasets.load_iris(return_X_y=True)
    codes = np.c_[x[:, 2] // 2, x[:, 3] > 1.5, rng.integers(3, size=150)].astype(int)
    frame = pd.DataFrame({"petal": np.array(list("abcd"))[codes[:, 0]], "length": x[:, 0]})
    frame = frame.assign(wide=codes[:, 1] == 1, width=x[:, 1], plot=codes[:, 2])
    model = bj.fit_independent(frame, y, categorical=["plot"], covariance_type="diag", ddof=0)
    peers = (
        naive_bayes.GaussianNB(var_smoothing=0).fit(x[:, :2], y),
        naive_bayes.CategoricalNB().fit(codes, y),
    )
    expected = normalized(peers[0].predict_proba(x[:, :2]) * peers[1].predict_proba(codes))
    assert_allclose(bj.posterior(model, frame.iloc[:, ::-1]), expected, atol=1e-5)
    assert model.categories == (tuple("abcd"), None, (False, True), None, None)

    gappy = frame.mask(rng.random(frame.shape) < 0.2)
    model = bj.fit_independent(gappy, y, categorical=["plot"], missing=True)
    parts = (
        (["length", "width"], bj.fit_gaussian(gappy[["length", "width"]], y, missing=True)),
        (["plot", "petal", "wide"], bj.fit_categorical(gappy[["plot", "petal", "wide"]], y, missing=True)),
    )
    assert_allclose(
        *(bj.posterior(m, gappy, missing=True) for m in (model, bj.independent(parts))), atol=1e-6
    )

    rows = np.c_[codes, x[:, :2]]
    options = {"categorical": [0, 1, 2], "num_categories": (4, 2, 3), "covariance_type": "diag", "ddof": 0}
    traced = jax.jit(lambda x, y: bj.fit_independent(x, y, num_classes=3, **options))(rows, y)
    assert_allclose(bj.posterior(traced, rows), expected, atol=1e-5)


COIN = bj.bernoulli([[0.2], [0.7]])
PLANE = bj.custom(lambda m, x: -((x - m) ** 2).sum(), np.eye(2), num_features=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.independent([([0], COIN), ([0], COIN)]), "column 0 is in 2"),
        (lambda: bj.independent([([0], COIN), ([2], COIN)]), "column 1 is in 0"),
        (lambda: bj.independent([([0, 1], COIN)]), "2 columns for 1"),
        (lambda: bj.independent([([0], COIN), ([1], bj.bernoulli([[0.5]]))]), "agree on the classes"),
        (lambda: bj.independent([]), "list of pairs"),
        (
            lambda: bj.decide(bj.independent([(0, COIN), (1, COIN)]), [0, 0], noise=bj.flip_noise(0.1)),
            "each of",
        ),
        (lambda: bj.student_t([[0.0]], [[[1.0]]], np.inf), "use gaussian"),
        (lambda: bj.student_t([[0.0]], [[[1.0]]], 0), "positive"),
        (lambda: bj.chernoff_bound(bj.student_t([[0.0], [1.0]], np.ones((2, 1, 1)), 3)), "closed form"),
        (lambda: bj.fit_predictive([[0.0], [np.nan]], [0, 0]), "row 1, column 0"),
        (lambda: bj.fit_predictive([[0.0], [1.0]], [0, 0], prior_strength=0), "positive"),
        (lambda: bj.fit_independent([[0, 1.0], [1, np.inf]], [0, 0], categorical=[0]), "row 1, column 1"),
        (lambda: bj.custom(lambda m, x: x - m, np.eye(2), num_features=2), "scalar"),
        (lambda: bj.custom(lambda m, x: x.sum(), (np.ones(2), np.ones(3)), num_features=2), "first axis"),
        (lambda: bj.marginalize(PLANE, [0]), "marginal densities"),
        (lambda: bj.decide(PLANE, [0, 0], missing=True), "marginal densities"),
        (
            lambda: bj.decide(PLANE, [0, 0], missing=True, noise=bj.gaussian_noise(1), key=KEY),
            "marginal densities",
        ),
        (lambda: bj.decide(PLANE, [0, 0], bj.min_risk(outlier_level=0.1)), "log_evidence"),
        (lambda: bj.error_bounds(PLANE), "bayes_error with a key"),
        (lambda: bj.bayes_error(PLANE, key=KEY), "needs sample="),
    ],
)
def test_what_cannot_be_done_says_what_is_needed(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_blocks_score_as_one_density_and_keep_the_names_that_some_have(tmp_path):
    named = bj.fit_gaussian(pd.DataFrame({"u": [0.0, 2, 4, 6]}), [0, 0, 1, 1], ddof=0)
    bj.save(tmp_path / "model.npz", bj.independent([([1], named), ([0], bj.bernoulli([[0.2], [0.5]]))]))
    model = bj.load(tmp_path / "model.npz")
    assert [model.feature_names, *(block.model.feature_names for block in model.blocks)] == [
        None,
        ("u",),
        None,
    ]
    found = model.density.score(
        jnp.array([[1.0, 2.0]]), Head(jnp.zeros(2), outputs=("log_likelihood",)), False, None
    )
    assert_allclose(found["log_likelihood"][0], np.log([0.2, 0.5]) + stats.norm.logpdf(2, [1, 5]), rtol=1e-6)
