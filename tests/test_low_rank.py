"""Low-rank covariances and reduced-rank means, against SciPy on the matrices written out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import bayes_jax as bj
from bayes_jax._families.gaussian.reduced_rank import with_reduced_rank
from tests.oracles import Truth, random_truth, stack, with_gaps
from tests.padding import padded

both_types = pytest.mark.parametrize("kind", ["low_rank", "tied_low_rank"])


def problem(rng, kind, classes=3, features=4, rank=2, floor=1.0):
    """A model, and the truth with whole matrices. Every parameter is a float32."""
    shape = (features,) if kind.startswith("tied") else (classes, features)
    loadings, variances = rng.normal(size=(*shape, rank)), rng.uniform(0.5, 2, shape) * floor
    means, priors = rng.normal(size=(classes, features)) * floor**0.5, rng.dirichlet(np.full(classes, 5.0))
    means, loadings, variances = (
        np.float64(np.float32(parameter)) for parameter in (means, loadings, variances)
    )
    matrices = loadings @ loadings.mT + variances[..., None] * np.eye(features)
    model = bj.low_rank_gaussian(means, loadings, variances, priors, covariance_type=kind)
    return model, Truth(means, matrices, priors, "tied" if kind.startswith("tied") else "full")


def chernoff_k(truth, beta):
    (first, second), gap = truth.dense[:2], truth.means[1] - truth.means[0]
    blend = (1 - beta) * first + beta * second
    logs = np.linalg.slogdet([blend, first, second])[1] @ [1, beta - 1, -beta]
    return (beta * (1 - beta) * gap @ np.linalg.solve(blend, gap) + logs) / 2


@both_types
@pytest.mark.quick
def test_densities_gaps_and_every_gaussian_noise(kind, rng):
    model, truth = problem(rng, kind)
    x, std = truth.rows(rng, 64)[0], rng.random((64, 4))
    gappy, mixing = with_gaps(rng, x), rng.normal(size=(4, 4))
    assert_allclose(model.covariances, truth.covariances, rtol=1e-5, atol=1e-6)
    assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=1e-5)
    matrices = np.einsum("nk,ki,kj->nij", std**2, mixing, mixing)
    for noise, covariance in [
        (None, 0.0),
        (bj.gaussian_noise(std), std[:, None] ** 2 * np.eye(4)),
        (bj.gaussian_noise(std[0]), np.diag(std[0] ** 2)),
        (bj.gaussian_noise(covariance=matrices), matrices),
        (bj.gaussian_noise(covariance=matrices[0]), matrices[0]),
        (bj.gaussian_noise(std, mixing=mixing), matrices),
    ]:
        found = bj.log_likelihood(model, gappy, missing=True, noise=noise)
        assert_allclose(found, truth.partial_log_likelihood(gappy, covariance), rtol=2e-5, atol=2e-5)
    assert bj.add_noise(model, bj.gaussian_noise(0.5)).covariance_type == kind


@both_types
@pytest.mark.parametrize("choice", ["reference", "native"])
def test_a_tiny_diagonal_in_float32(kind, choice, rng):
    """Woodbury's short form would be off by about 1 here."""
    model, truth = problem(rng, kind, floor=1e-7)
    x = np.float32(truth.rows(rng, 64)[0])
    gappy = np.float32(with_gaps(rng, x))
    with bj.kernels(choice):
        assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=1e-3, atol=5e-3)
        assert_allclose(bj.posterior(model, x), truth.posterior(x), atol=2e-3)
        found = bj.log_likelihood(model, gappy, missing=True)
    assert_allclose(found, truth.partial_log_likelihood(gappy), rtol=1e-3, atol=5e-3)


@both_types
def test_bounds_match_the_formula_on_whole_matrices(kind, rng):
    model, truth = problem(rng, kind, classes=2)
    betas = [0.0, 0.2, 0.5, 1.0]
    assert_allclose(bj.chernoff_k(model, betas), [chernoff_k(truth, beta) for beta in betas], atol=1e-5)
    logs = np.log(truth.priors)
    best = optimize.minimize_scalar(lambda b: logs @ [b, 1 - b] - chernoff_k(truth, b), bounds=(0, 1))
    bound = bj.chernoff_bound(model)
    assert bound.converged
    assert_allclose([bound.log_bound, bound.beta], [best.fun, best.x], atol=1e-4)
    assert_allclose(bj.bayes_error(model).value, bj.bayes_error(padded(truth).model()).value, rtol=1e-4)


@both_types
def test_gradients_match_differences(kind, rng, x64):
    model, truth = problem(rng, kind, classes=2)
    x = with_gaps(rng, truth.rows(rng, 64)[0])

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def value(loadings, variances):
        built = bj.low_rank_gaussian(truth.means, loadings, variances, covariance_type=kind)
        evidence = bj.log_evidence(built, x, missing=True) + bj.log_evidence(built, np.nan_to_num(x))
        return bj.chernoff_bound(built).log_bound + evidence.mean()

    given = np.asarray(model.loadings), np.asarray(model.variances)
    steps = [rng.normal(size=parameter.shape) * 1e-6 for parameter in given]
    ahead, behind = (
        value(*(parameter + sign * step for parameter, step in zip(given, steps, strict=True)))[0]
        for sign in (1, -1)
    )
    slope = sum(map(np.vdot, value(*given)[1], steps))
    assert_allclose(slope, (ahead - behind) / 2, rtol=1e-6)


@both_types
def test_samples_marginals_projections_and_imputation(kind, rng):
    model, truth = problem(rng, kind)
    x, y = map(np.asarray, bj.sample(model, jax.random.key(0), 60_000))
    scales = np.diag(truth.dense[1]) ** -0.5
    assert_allclose((np.cov(x[y == 1].T) - truth.dense[1]) * np.outer(scales, scales), 0, atol=0.05)
    marginal, matrix = bj.marginalize(model, [3, 0]), rng.normal(size=(4, 2))
    assert marginal.covariance_type == kind
    assert_allclose(marginal.covariances, truth.covariances[..., [3, 0], :][..., [3, 0]], 1e-5, 1e-6)
    assert_allclose(bj.project(model, matrix).covariances, matrix.T @ truth.covariances @ matrix, rtol=1e-4)
    gappy = with_gaps(rng, x[:64])
    assert_allclose(bj.impute(model, gappy).mean, bj.impute(truth.model(), gappy).mean, atol=1e-4)


def test_nothing_has_a_matrix_of_all_features():
    features = 50_000
    shapes = (2, features), (2, features, 3), (2, features), (4, features)

    def work(means, loadings, variances, x):
        model = bj.low_rank_gaussian(means, loadings, variances)
        scores = bj.log_posterior(model, x, missing=True, noise=bj.gaussian_noise(x)) + bj.log_posterior(
            model, x
        )
        return bj.chernoff_bound(model).bound + scores.sum() + bj.sample(model, jax.random.key(0), 4)[0].sum()

    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    text = str(jax.make_jaxpr(jax.grad(work, (0, 1, 2)))(*arguments))
    assert f"{features},3]" in text
    assert f"{features},{features}" not in text
    wide = bj.low_rank_gaussian(*(np.ones(shape) for shape in shapes[:3]))
    with pytest.raises(ValueError, match=r"50,000 x 50,000 matrix.*project"):
        bj.principal_axes(wide)


@both_types
def test_files_and_stacks_keep_the_parts(kind, rng, tmp_path):
    model, truth = problem(rng, kind)
    bj.save(tmp_path / "model.npz", model)
    loaded = bj.load(tmp_path / "model.npz")
    jax.tree.map(assert_array_equal, loaded, model)
    loadings, variances = np.asarray(loaded.loadings), np.asarray(loaded.variances)
    assert_allclose(loadings @ loadings.mT + variances[..., None] * np.eye(4), truth.covariances, 1e-5, 1e-6)
    assert_allclose(stack([model, loaded]).loadings[1], loadings, rtol=1e-6)


def test_a_constant_column_is_ignored_and_units_change_nothing(rng):
    model, truth = problem(rng, "low_rank")
    x, units = truth.rows(rng, 64)[0], np.array([1e-15, 1, 1e15, 0])
    parts = model.means, model.loadings, model.variances
    means, loadings, variances = (np.float64(part) for part in parts)
    scaled = bj.low_rank_gaussian(
        means * units, loadings * units[:, None], variances * units**2, truth.priors
    )
    expected = truth.partial_posterior(np.where(units == 0, np.nan, x))
    for missing in False, True:
        assert_allclose(bj.posterior(scaled, x * units + (units == 0), missing=missing), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variances": [[1.0, 0.0]]}, "class 0 needs a positive variance of its own in column 1"),
        ({"variances": [[1.0, 1e-12]]}, "too close to singular for float32"),
        ({"loadings": [[[np.nan], [1.0]]]}, "NaN or infinity"),
        ({"loadings": [[1.0], [1.0]]}, r"loadings must have shape \(1, 2, rank\)"),
        ({"covariance_type": "full"}, "must be one of"),
    ],
)
def test_bad_parameters_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        bj.low_rank_gaussian(
            **{"means": [[0.0, 0]], "loadings": [[[1.0], [1]]], "variances": [[1.0, 1]]} | changes
        )


def test_bad_traced_parameters_give_invalid():
    def decide(variances):
        return bj.decide(
            bj.low_rank_gaussian(jnp.zeros((1, 2)), jnp.ones((1, 2, 1)), variances), jnp.zeros(2)
        )

    assert jax.vmap(decide)(jnp.array([[[1.0, 1]], [[1.0, -1]]])).tolist() == [0, bj.INVALID]
    with pytest.raises(ValueError, match="only for low_rank_gaussian"):
        bj.gaussian([[0.0]], [[1.0]], covariance_type="low_rank")


@pytest.mark.parametrize("kind", ["tied", "tied_diag", "tied_low_rank"])
@pytest.mark.quick
def test_reduced_rank_means_act_as_the_means_written_out(kind, rng, auto, tmp_path):
    model, truth = problem(rng, kind) if "low_rank" in kind else (None, random_truth(rng, kind))
    center, basis, coordinates = 100 + rng.normal(size=4), rng.normal(size=(2, 4)), rng.normal(size=(3, 2))
    model = model or truth.model()
    model = model.with_density(with_reduced_rank(model.density, center, basis, coordinates))
    truth = truth._replace(means=center + coordinates @ basis)
    bj.save(tmp_path / "model.npz", model)
    model, x = bj.load(tmp_path / "model.npz"), np.float32(truth.rows(rng, 64)[0])
    assert (model.mean_rank, model.covariance_type) == (2, kind)
    assert_allclose(model.means, truth.means, rtol=1e-6)
    assert_allclose(bj.posterior(model, x), truth.posterior(x), atol=1e-5)
    assert_allclose(bj.log_likelihood(model, x), truth.log_likelihood(x), rtol=2e-5)
    hidden = np.where([False, True, False, True], np.nan, x)
    assert_allclose(bj.posterior(model, hidden, missing=True), truth.partial_posterior(hidden), atol=1e-5)
    noisy = bj.posterior(bj.marginalize(model, [0, 2]), x[:, ::2], noise=bj.gaussian_noise(0.5))
    assert_allclose(noisy, truth.partial_posterior(hidden, np.eye(4) / 4), atol=1e-5)
    assert_allclose(bj.bhattacharyya_distance(model)[0, 1], chernoff_k(truth, 0.5), rtol=1e-4)
