"""`value_of_information`, against listing the outcomes, and against SciPy's quadrature."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import bayes_jax as bj
from tests.oracles import Mixtures, Truth, random_mixtures, random_tables, random_truth, with_gaps
from tests.test_evidence import gaussians, table_models

pytestmark = pytest.mark.usefixtures("auto")

LOSS, REJECT_COST = np.array([[0, 2, 1], [1, 0, 3], [0.5, 1, 0]]) + 0.25, 0.45
COSTS = np.vstack([LOSS, np.full(3, REJECT_COST)])
RULE = bj.min_risk(LOSS, reject_cost=REJECT_COST)
NOTHING = np.full((1, 1), np.nan)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def least_risk(joint, costs=COSTS):
    return (joint @ costs.T).min(axis=-1)


def by_listing(joint_of, x, outcomes, costs=COSTS):
    """`joint_of` gives the joint probabilities of the classes and rows with gaps."""
    joint, values = joint_of(x), np.zeros(x.shape)
    for j, outcome in enumerate(outcomes):
        after = sum(least_risk(joint_of(np.where(np.arange(x.shape[1]) == j, v, x)), costs) for v in outcome)
        values[:, j] = (least_risk(joint, costs) - after) / joint.sum(axis=1)
    return np.where(np.isnan(x), values, 0)


def by_simpson(log_joint_of, x, grid):
    """Fills each gap with every value of a fine grid, and scores the row again."""
    values = np.zeros(x.shape)
    for i, j in np.argwhere(np.isnan(x)):
        joint, filled = np.exp(log_joint_of(i, x[i][None])[0]), np.repeat(x[i][None], len(grid), axis=0)
        filled[:, j] = grid
        after = integrate.simpson(least_risk(np.exp(log_joint_of(i, filled))), x=grid)
        values[i, j] = (least_risk(joint) - after) / joint.sum()
    return values


def log_densities(truth, rows, noise=0.0):
    """The rows all have the same gaps."""
    seen = ~np.isnan(rows[0])
    block = (truth.dense + noise)[:, seen][:, :, seen]
    return Truth(truth.means[:, seen], block, truth.priors).log_likelihood(rows[:, seen])


def some_gaps(truth, rng):
    return np.where([[1, 0, 0, 1], [0, 1, 1, 1], [0, 0, 1, 0]], np.nan, truth.rows(rng, 3)[0] / 2)


def check(found, expected, tolerance=2e-6):
    assert np.nanmax(expected) > 1e-3
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    assert not (np.asarray(found) < 0).any()


GRID = np.linspace(-20, 20, 40_001)


@pytest.mark.parametrize("kind", ["full", "tied_low_rank"])
def test_gaussians_with_error_bars(rng, kind):
    truth, model = gaussians(rng, kind)
    x, std = some_gaps(truth, rng), rng.uniform(0, 0.7, (3, 4))
    std[0, 0] = np.nan
    noise = np.nan_to_num(std)[..., None] ** 2 * np.eye(4)
    expected = by_simpson(
        lambda i, rows: log_densities(truth, rows, noise[i]) + np.log(truth.priors), x, GRID
    )
    check(bj.value_of_information(model, x, RULE, noise=bj.gaussian_noise(std)), expected)


def test_mixtures_with_correlated_noise(rng):
    truth = random_mixtures(rng, "tied")
    x, roots = some_gaps(truth, rng), rng.normal(size=(3, 4, 4)) / 4
    noise = roots @ roots.mT
    expected = by_simpson(
        lambda i, rows: truth.mix(log_densities(truth.components, rows, noise[i])) + np.log(truth.priors),
        x,
        GRID,
    )
    check(
        bj.value_of_information(truth.model(), x, RULE, noise=bj.gaussian_noise(covariance=noise)), expected
    )


def test_student_t(rng):
    truth, df = random_truth(rng), [1.5, 6.0, 5000.0]
    x = some_gaps(truth, rng)

    def log_joint(_, rows):
        seen = ~np.isnan(rows[0])
        parts = zip(truth.means[:, seen], truth.dense[:, seen][:, :, seen], df, strict=True)
        return np.column_stack(
            [stats.multivariate_t(*part).logpdf(rows[:, seen]) for part in parts]
        ) - np.log(3)

    expected = by_simpson(log_joint, x, np.sinh(np.linspace(-12, 12, 80_001)))
    check(bj.value_of_information(bj.student_t(truth.means, truth.dense, df), x, RULE), expected)


def test_scales_that_differ_widely_match_adaptive_quadrature(rng):
    for _ in range(4):
        means, deviations = rng.normal(size=6), 10 ** rng.uniform(-2, 2, 6)
        proportions, priors = rng.dirichlet([1, 1], 3), rng.dirichlet([3, 3, 3])
        weights = (priors[:, None] * proportions).ravel() / deviations / np.sqrt(2 * np.pi)

        def risk(value, means=means, deviations=deviations, weights=weights):
            return least_risk(
                (weights * np.exp(-(((value - means) / deviations) ** 2) / 2)).reshape(3, 2).sum(1)
            )

        points = np.sort((means + deviations * np.arange(-8, 9)[:, None]).ravel())
        after = integrate.quad(risk, *points[[0, -1]], points=points[1:-1], limit=1000, epsabs=1e-7)[0]
        model = Mixtures(proportions, Truth(means[:, None], deviations**2, None, "spherical"), priors).model()
        check(bj.value_of_information(model, NOTHING, RULE), [[least_risk(priors) - after]], 1e-6)


def test_a_rare_class_that_is_costly_to_miss():
    model = bj.gaussian([[1e6], [1e6 + 2]], 1.0, [1 - 1e-9, 1e-9], covariance_type="tied_spherical")
    found = bj.value_of_information(model, NOTHING, bj.min_risk([[0, 1e9], [1, 0]]))
    check(found, [[1 - 2 * stats.norm.cdf(-1)]])


@pytest.mark.parametrize("scale", [0.1, 30, 1e5])
def test_poisson_counts(scale):
    rates = scale + np.sqrt(scale) * np.array([[0.0], [1.0], [3.0]])
    model = bj.poisson(rates * [[scale > 1], [1], [1]])
    joint = stats.poisson.pmf(np.arange(int(1.1 * scale) + 200)[:, None], np.array(model.rates, float).T) / 3
    expected = least_risk(joint.sum(axis=0)) - least_risk(joint).sum()
    check(bj.value_of_information(model, NOTHING, RULE), [[expected]], 1e-5)


@pytest.mark.quick
def test_discrete_features_are_exact(rng):
    truth = random_tables(rng)
    x, flips = with_gaps(rng, truth.rows(rng, 12)[0]), rng.uniform(0, 0.2, (12, 4))
    outcomes = [range(table.shape[1]) for table in truth.tables]
    expected = by_listing(
        lambda rows: truth.likelihood(rows, flips) * truth.priors, x, outcomes, 1 - np.eye(3)
    )
    found = bj.value_of_information(truth.model(), np.nan_to_num(x, nan=-1), noise=bj.flip_noise(flips))
    check(found, expected)
    assert (np.asarray(found)[abs(expected) < 1e-12] == 0).all()


def test_each_row_has_its_own_costs_and_priors_under_jit(rng):
    truth = random_tables(rng)
    x, priors = with_gaps(rng, truth.rows(rng, 12)[0]), rng.dirichlet([3, 3, 3], 12)
    stakes, outcomes = rng.uniform(0.5, 1, (12, 1)), [range(table.shape[1]) for table in truth.tables]
    expected = stakes * by_listing(lambda rows: truth.likelihood(rows) * priors, x, outcomes)
    x[0, 0], stakes[1], expected[:2] = 7, np.nan, np.nan

    @jax.jit
    def value(model, x, loss, cost):
        rule = bj.min_risk(loss, reject_cost=cost)
        return bj.value_of_information(model, x, rule, priors=priors, memory_budget=1)

    check(value(truth.model(), x, stakes[..., None] * LOSS, stakes * REJECT_COST), expected)


def test_a_class_that_must_never_be_rejected():
    model, rule = bj.bernoulli([[0.5], [0.5], [0.0]]), bj.min_risk(reject_cost=[0.1, 0.1, np.inf])
    # A 1 comes a third of the time, and allows a reject. After a 0, the last class is right half of the time.
    check(bj.value_of_information(model, NOTHING, rule), [[2 / 3 - (0.1 / 3 + 1 / 3)]])
    # A Gaussian class stays possible, though its density underflows.
    far = bj.gaussian([[0.0], [2.0], [100.0]], 1.0, covariance_type="tied_spherical")
    check(bj.value_of_information(far, NOTHING, rule), [[2 / 3 * stats.norm.cdf(1)]])


def test_calibrated_blocks_start_from_the_calibrated_posterior(rng):
    rows, base, model = table_models()
    posterior = np.asarray(bj.posterior(model, rows, missing=True), float)
    loss = (1 - np.eye(3)) / [0.6, 0.3, 0.1]
    found = np.asarray(bj.value_of_information(model, rows, bj.min_risk(loss)))
    expected = np.zeros(rows.shape)
    for (column,), family in (block for block in base.blocks if len(block.columns) == 1):
        table = np.asarray(family.density.table() if column == 1 else family.probabilities[0], float)
        expected[:, column] = least_risk(posterior, loss) - least_risk(
            posterior[:, None] * table.T, loss
        ).sum(axis=1)
    check(found[:, 1:3], (rows.isna().to_numpy() * expected)[:, 1:3])


def test_blocks_that_predict_no_gap(rng):
    words, flag = bj.multinomial([[0.8, 0.2], [0.2, 0.8]]), bj.bernoulli([[0.9], [0.1]])
    model = bj.independent([([0, 2], words), ([1], flag)])
    found = bj.value_of_information(model, [[1, np.nan, 1], [np.nan, 0, 1]])
    check(found, [[0, 0.4, 0], [np.nan, 0, 0]])


def test_refusals():
    model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")

    def value(cost):
        return bj.value_of_information(model, NOTHING, bj.min_risk(reject_cost=cost)).sum()

    with pytest.raises(ValueError, match="least risk"):
        bj.value_of_information(model, NOTHING, bj.neyman_pearson(bj.bernoulli([[0.2], [0.7]]), 0.1).rule)
    with pytest.raises(ValueError, match="infinite error bar spoils to NaN"):
        bj.value_of_information(model, [[1.0]], noise=bj.gaussian_noise([0.1, np.inf], mixing=[[1], [-1]]))
    with pytest.raises(ValueError, match="no derivative"):
        jax.eval_shape(jax.grad(value), 0.2)


def test_many_classes_with_the_zero_one_loss(rng):
    table = rng.dirichlet(np.ones(5), 130)
    check(bj.value_of_information(bj.categorical([table]), NOTHING), [[(table.max(axis=0).sum() - 1) / 130]])
