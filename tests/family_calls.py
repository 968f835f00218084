"""Every public call that takes a model, with a check of its result.

An entry is a generator. It makes the call and yields some arrays of the result, and the lines after that
check them. Where a call is only traced, those lines are not run.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import bayes_jax as bj
from tests.families import BUILDERS, KEY, PRIORS, ROWS

PAIR = 0, 2
SAMPLING = {"key": KEY, "num_samples": 1024}
SAMPLING_ERROR = 0.05
"""This is several standard errors of a rate that is estimated from a case's rows."""
HALF = ROWS // 2
ON_FIRST_HALF = (np.arange(ROWS) < HALF)[:, None] * 1.0
BETAS = np.linspace(0, 1, 201)


class Entry(NamedTuple):
    steps: Callable
    section: str
    run_on: tuple[str, ...]
    """The call is only traced for the other families."""
    is_slow: bool
    """It cannot be traced, so it is run for every family, and with the manual's tests."""


CALLS: dict[str, Entry] = {}


def entries_of(section):
    def entry(name=None, *, run_on=tuple(BUILDERS), is_slow=False):
        def register(steps):
            CALLS[name or steps.__name__] = Entry(steps, section, run_on, is_slow)

        return register

    return entry


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_near(actual, estimate):
    assert_allclose(actual, estimate, atol=SAMPLING_ERROR)


def assert_most_probable(actions, case):
    assert_close(case.posterior[np.arange(ROWS), actions], case.posterior.max(axis=1))


def assert_only_first_half_changes(scores, case):
    assert_close(scores[HALF:], case.log_likelihood[HALF:])
    assert abs(scores[:HALF] - case.log_likelihood[:HALF]).max() > 0.05


scoring = entries_of("Scoring")


@scoring()
def log_likelihood(case):
    yield case.log_likelihood
    # The rows were drawn from the model, so their classes come up as often as the densities say.
    assert_near(case.bayes_posterior.mean(axis=0), PRIORS)
    assert abs((case.joint.argmax(axis=1) != case.y).mean() - case.error) < 2 * SAMPLING_ERROR


@scoring()
def log_posterior(case):
    yield case.posterior
    assert_close(case.posterior.sum(axis=1), 1)
    assert np.allclose(case.posterior, case.bayes_posterior, atol=1e-4) == (case.model.base is case.model)


@scoring(run_on=("dense", "Bernoulli"))
def posterior(case):
    yield (found := bj.posterior(case.model, case.x))
    assert_close(found, case.posterior)


@scoring(run_on=("tied", "Poisson"))
def log_discriminant(case):
    yield (found := bj.log_discriminant(case.model, case.x))
    assert_close(found, case.joint)


@scoring(run_on=("mixture", "multinomial"))
def log_evidence(case):
    yield (found := bj.log_evidence(case.model, case.x))
    assert_close(found, case.log_evidence)


@scoring(run_on=("diagonal", "categorical"))
def decide(case):
    yield (actions := bj.decide(case.model, case.x))
    assert_most_probable(actions, case)


@scoring(run_on=("dense", "independent"))
def classify(case):
    yield (found := bj.classify(case.model, case.x))
    assert_most_probable(found.action, case)
    assert_close(found.risk, 1 - case.posterior.max(axis=1))


@scoring(is_slow=True)
def stream(case):
    yield (chunks := list(bj.stream(case.model, [case.x, case.x], chunk_rows=ROWS)))
    assert_most_probable(chunks[-1].action, case)


@scoring(run_on=("dense", "binned"))
def top_classes(case):
    yield (found := bj.top_classes(case.model, case.x, 2))
    assert_close(np.exp(found.log_posterior), np.sort(case.posterior)[:, :0:-1])


@scoring()
def to_labels(case):
    assert bj.to_labels(case.model, [2, bj.REJECT]).tolist() == [2, "reject"]
    yield ()


@scoring(run_on=("dense", "independent"))
def squared_mahalanobis(case):
    yield (found := bj.squared_mahalanobis(case.model, case.x))
    assert 0.7 < np.asarray(found)[np.arange(ROWS), case.y].mean() < 3.5


options = entries_of("Options of scoring")


@options("missing=True", run_on=("dense", "categorical", "Poisson", "independent"))
def _(case):
    yield (found := bj.log_likelihood(case.model, case.gappy, missing=True))
    assert_only_first_half_changes(np.asarray(found), case)


@options("noise=gaussian_noise", run_on=("dense", "low rank", "independent"))
def _(case):
    noise = case.on_first_block(bj.gaussian_noise(ON_FIRST_HALF))
    yield (found := bj.log_likelihood(case.model, case.x, noise=noise, key=KEY, num_samples=16))
    assert_only_first_half_changes(np.asarray(found), case)


@options("noise=flip_noise")
def _(case):
    noise = case.on_first_block(bj.flip_noise(0.3 * ON_FIRST_HALF))[::-1]
    yield (found := bj.log_likelihood(case.model, case.x, noise=noise))
    assert_only_first_half_changes(np.asarray(found), case)


@options("outlier_level=", run_on=("diagonal", "categorical"))
def _(case):
    yield (actions := bj.decide(case.model, case.x, bj.min_risk(outlier_level=0.1)))
    is_outlier = np.asarray(actions) == bj.OUTLIER
    assert is_outlier.mean() < 0.1 + SAMPLING_ERROR
    assert_most_probable(np.where(is_outlier, case.posterior.argmax(axis=1), actions), case)


@options("x=csr_array(...)")
def _(case):
    yield (found := bj.log_likelihood(case.model, sparse.csr_array(case.x)))
    assert_close(found, case.log_likelihood)


gaps = entries_of("Gaps, noise and reasons")


@gaps(run_on=("dense",))
def monte_carlo_posterior(case):
    noise = case.on_first_block(bj.laplace_noise(0.01))
    yield (found := bj.monte_carlo_posterior(case.model, case.x, noise, KEY, num_samples=16))
    assert_near(found.posterior, case.posterior)


@gaps(run_on=("tied",))
def probit_posterior(case):
    two = case.model if case.model.base is not case.model else bj.select_classes(case.model, PAIR)
    yield (found := jax.jit(bj.probit_posterior)(two, case.x, bj.gaussian_noise(0.01)))
    assert_near(found, special.softmax(case.joint[:, PAIR], axis=1))


@gaps(run_on=("dense",))
def impute(case):
    yield (found := bj.impute(case.model, case.gappy))
    is_gap = np.isnan(case.gappy)
    assert_array_equal(np.asarray(found.std) > 0, is_gap)
    assert_close(np.asarray(found.mean)[~is_gap], case.x[~is_gap])


@gaps(run_on=("mixture", "categorical", "Poisson", "binned", "stack"))
def sample_features(case):
    # The second features are drawn as the model would draw them, so the classes' posteriors average out.
    yield (drawn := bj.sample_features(case.model, case.gappy, KEY, 8))
    drawn = np.asarray(drawn)
    assert_array_equal(drawn[HALF:], case.x[HALF:, None].repeat(8, axis=1))
    assert_array_equal(drawn[..., 0], case.x[:, :1].repeat(8, axis=1))
    assert abs(drawn[:HALF, :, 1].mean() - case.x[:HALF, 1].mean()) < 0.3 * case.x[:, 1].std()


@gaps(run_on=("tree",))
def marginal_log_posterior(case):
    classifier = functools.partial(bj.log_posterior, case.model)
    yield (found := bj.marginal_log_posterior(classifier, case.model, case.gappy, KEY, num_samples=64))
    exact = bj.posterior(case.model, case.gappy, missing=True)
    assert abs(np.exp(found) - exact).mean() < 0.02


@gaps()
def add_noise(case):
    is_discrete = case.family in ("Bernoulli", "categorical")
    noise = (
        bj.flip_noise(0.2) if is_discrete else bj.gaussian_noise([0.7] * len(case.model.blocks[0].columns))
    )
    yield (scores := bj.log_likelihood(bj.add_noise(case.model, case.on_first_block(noise)), case.x))
    # By Gibbs's inequality, the rows are less likely under any model but their own.
    assert (np.asarray(scores) - case.log_likelihood)[np.arange(ROWS), case.y].mean() < -1e-3


@gaps(run_on=("dense", "Poisson"))
def weight_of_evidence(case):
    yield (found := bj.weight_of_evidence(case.model, case.x, pair=PAIR))
    falls = (case.log_likelihood - case.gappy_log_likelihood)[:HALF]
    assert_close(np.asarray(found)[:HALF, 1], falls[:, 0] - falls[:, 2])


@gaps(run_on=("categorical",))
def value_of_information(case):
    yield (found := bj.value_of_information(case.model, case.gappy))
    before = special.softmax(case.gappy_log_likelihood + np.log(PRIORS), axis=1).max(axis=1)
    assert_near(np.asarray(found)[:HALF, 1].mean(), (case.posterior.max(axis=1) - before)[:HALF].mean())


models = entries_of("New models from old")


@models()
def with_priors(case):
    yield (scores := bj.log_posterior(bj.with_priors(case.model, PRIORS[::-1]), case.x))
    assert_close(np.exp(scores), special.softmax(np.log(case.posterior * PRIORS[::-1] / PRIORS), axis=1))


@models()
def marginalize(case):
    yield (line := bj.marginalize(case.model, [0])).priors
    assert (line.num_features, type(line)) == (1, type(case.model))


@models()
def project(case):
    yield (means := bj.project(case.model, [[1.0], [2.0]]).means)[0].ravel()[0]
    assert_close(np.asarray(means)[..., 0], np.asarray(case.model.base.means) @ [1, 2])


@models()
def select_classes(case):
    yield (kept := bj.select_classes(case.model, [2, 0])).priors
    assert_close(kept.priors, [2 / 7, 5 / 7])


@models(is_slow=True)
def add_classes(case):
    wider = bj.add_classes(case.model, case.x, np.full(ROWS, 3), None, key=KEY)
    yield wider.priors
    assert wider.labels == (0, 1, 2, 3)
    old = bj.with_priors(bj.select_classes(wider, [0, 1, 2]), PRIORS)
    assert_close(bj.log_likelihood(old, case.x), case.log_likelihood)


@models()
def independent(case):
    yield (joined := bj.independent([([0, 1], case.model), ([2, 3], case.model)])).priors
    assert joined.num_categories == 2 * case.model.num_categories


@models("fit_mixture(init=)", is_slow=True)
def _(case):
    yield (fitted := bj.fit_mixture(case.x, case.y, 2, KEY, init=case.model, num_classes=3)).priors
    gain = np.asarray(bj.log_likelihood(fitted, case.x)) - case.log_likelihood
    assert gain[np.arange(ROWS), case.y].mean() > 0


@models(is_slow=True)
def calibrate(case):
    yield (calibrated := bj.calibrate(case.model, case.x, case.y)).priors
    assert_close(bj.log_likelihood(calibrated.base, case.x), case.log_likelihood)


@models(is_slow=True)
def fine_tune(case):
    tuned = bj.fine_tune(case.model, case.x, case.y, KEY, max_steps=20, held_out=(case.x, case.y))
    yield tuned.priors
    shares = np.bincount(case.y) / ROWS
    after, before = (
        np.asarray(bj.log_posterior(model, case.x, priors=shares))[np.arange(ROWS), case.y].sum()
        for model in (tuned, case.model)
    )
    assert after >= before - 1e-3
    assert_close(tuned.priors, PRIORS)


@models()
def sample(case):
    yield case.x, case.y
    assert abs(np.bincount(case.y) / ROWS - PRIORS).max() < 2 * SAMPLING_ERROR


@models()
def save(case):
    with tempfile.TemporaryDirectory() as folder:
        bj.save(path := Path(folder, "model.npz"), case.model)
        loaded = bj.load(path)
    yield (scores := bj.log_posterior(loaded, case.x))
    assert_close(np.exp(scores), case.posterior)


errors = entries_of("Errors and bounds")


@errors(run_on=("dense", "categorical"))
def bayes_error(case):
    yield (found := bj.bayes_error(case.model, **SAMPLING))
    assert_near(found.value, case.error)


@errors(run_on=("dense", "Poisson"))
def error_bounds(case):
    yield (found := bj.error_bounds(case.model)).lower, found.upper
    assert 0 < found.lower < case.error < found.upper


@errors(run_on=("dense", "Poisson"))
def chernoff_k(case):
    yield (found := bj.chernoff_k(case.model, BETAS, pair=PAIR))
    assert_near(np.exp(-np.asarray(found)[80]), case.overlap(0.4, *PAIR))


@errors(run_on=("dense", "Poisson"))
def bhattacharyya_bound(case):
    yield (found := bj.bhattacharyya_bound(case.model, pair=PAIR))
    assert_near(np.exp(-found.k), case.overlap(0.5, *PAIR))


@errors(run_on=("dense", "Poisson"))
def chernoff_bound(case):
    yield (found := bj.chernoff_bound(case.model, pair=PAIR))
    assert_near(np.exp(-found.k), case.overlap(float(found.beta), *PAIR))


@errors(run_on=("dense",))
def bhattacharyya_distance(case):
    yield (found := bj.bhattacharyya_distance(case.model))
    assert_near(np.exp(-np.asarray(found)[PAIR]), case.overlap(0.5, *PAIR))


@errors(run_on=("dense",))
def chernoff_information(case):
    yield (found := bj.chernoff_information(case.model))
    assert_near(np.exp(-np.asarray(found)[PAIR]), min(case.overlap(beta, *PAIR) for beta in BETAS))


@errors(run_on=("dense",))
def d_prime(case):
    yield (found := bj.d_prime(case.model, pair=PAIR))
    base = case.model.base
    gap = np.subtract(*np.asarray(base.means)[list(PAIR)])
    assert_close(found**2, gap @ np.linalg.solve(_covariances(base)[list(PAIR)].mean(axis=0), gap))


criteria = entries_of("Rules and their performance")


@criteria(run_on=("categorical",))
def expected_performance(case):
    yield (found := bj.expected_performance(case.model, **SAMPLING).error_rate)
    assert_near(found, case.error)


@criteria(run_on=("categorical",))
def minimax(case):
    found = bj.minimax(case.model, **SAMPLING)
    yield found.risk, found.class_risks
    bayes_risks = [1 - case.rates(case.joint.argmax(axis=1) == c)[c] for c in range(3)]
    assert case.error - SAMPLING_ERROR < found.risk < max(bayes_risks)


@criteria(run_on=("categorical",))
def constrained_risk(case):
    found = bj.constrained_risk(case.model, None, 2, 0.1, **SAMPLING)
    yield found.risk, found.class_risks
    assert abs(np.asarray(found.class_risks)[2] - 0.1) < 0.01
    assert found.risk > case.error - SAMPLING_ERROR


def _detection_at(false_alarm, case):
    ratios = case.log_likelihood[:, PAIR[1]] - case.log_likelihood[:, PAIR[0]]
    curve = np.array([case.rates(ratios >= cut) for cut in np.unique(ratios)[::-1]])
    return np.interp(false_alarm, curve[:, PAIR[0]], curve[:, PAIR[1]])


@criteria(run_on=("categorical",))
def neyman_pearson(case):
    found = bj.neyman_pearson(case.model, 0.3, pair=PAIR, **SAMPLING)
    yield found.false_alarm, found.detection
    assert_near([found.false_alarm, found.detection], [0.3, _detection_at(0.3, case)])


@criteria(run_on=("categorical",))
def roc(case):
    yield (found := bj.roc(case.model, pair=PAIR, false_alarm=0.3, **SAMPLING).detection)
    assert_near(found, _detection_at(0.3, case))


geometry = entries_of("Geometry and design")


def _covariances(model):
    """Whole matrices, for each class."""
    values = np.asarray(model.scales if hasattr(model, "scales") else model.covariances)
    if model.covariance_type == "diag":
        return values[..., None] * np.eye(2)
    return np.broadcast_to(values, (3, 2, 2))


def _polynomials(found, case):
    """Evaluates the coefficients on the rows, in which categorical features are one-hot."""
    sizes = case.model.num_categories
    x = np.column_stack(
        [np.eye(3)[np.int32(x)] if n == 3 else x for x, n in zip(case.x.T, sizes, strict=True)]
    )
    quadratic = np.einsum("ni,...ij,nj->n...", x, found.quadratic, x)
    return quadratic + x @ np.asarray(found.linear).T + np.asarray(found.constant)


@geometry()
def discriminant_coefficients(case):
    yield (found := bj.discriminant_coefficients(case.model)).constant
    assert_close(special.softmax(_polynomials(found, case), axis=1), case.bayes_posterior)


@geometry()
def decision_boundary(case):
    yield (found := bj.decision_boundary(case.model, pair=PAIR)).constant
    assert_close(_polynomials(found, case), case.joint[:, 0] - case.joint[:, 2])


@geometry(is_slow=True)
def decision_regions_1d(case):
    found = bj.decision_regions_1d(case.line)
    yield found.boundaries[0]
    regions = np.searchsorted(found.boundaries, case.x[:, 0])
    assert_array_equal(found.labels[regions], bj.decide(case.line, case.x[:, :1]))


@geometry()
def principal_axes(case):
    yield (found := bj.principal_axes(case.model))
    assert_close(found.variances, np.linalg.eigvalsh(_covariances(case.model.base))[:, ::-1])


@geometry()
def whitening(case):
    yield (found := np.asarray(bj.whitening(case.model)))
    assert_close(found.mT @ _covariances(case.model.base) @ found, [np.eye(2)] * 3)


@geometry(run_on=("dense", "Student-t"))
def ellipsoid_volume(case):
    yield (found := bj.ellipsoid_volume(case.model, 1.0))
    assert_close(found, np.pi * np.linalg.det(_covariances(case.model.base)) ** 0.5)


@geometry(run_on=("dense",))
def select_features(case):
    yield (found := bj.select_features(case.model, 2))
    assert sorted(found.indices.tolist()) == [0, 1]
    assert np.diff(found.history) < 0


@geometry(run_on=("tied",))
def optimize_projection(case):
    yield (found := bj.optimize_projection(case.model, 1, steps=2)).matrix
    matrix = np.asarray(found.matrix)
    assert_close(matrix.T @ _covariances(case.model)[0] @ matrix, 1)


plots = entries_of("Plots")


def _axes():
    return Figure().add_axes((0, 0, 1, 1))


@plots("plot.decision_regions", is_slow=True)
def _(case):
    ax = bj.plot.decision_regions(case.model, ax=_axes())
    yield ax.get_xlim()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["0", "1", "2"]


@plots("plot.likelihoods", is_slow=True)
def _(case):
    ax = bj.plot.likelihoods(case.line, ax=_axes())
    yield ax.get_xlim()
    assert_near([np.trapezoid(line.get_ydata(), line.get_xdata()) for line in ax.lines], [1] * 3)


@plots("plot.posteriors", is_slow=True)
def _(case):
    ax = bj.plot.posteriors(case.line, ax=_axes())
    yield ax.get_xlim()
    assert_close(sum(line.get_ydata() for line in ax.lines), 1)


@plots("plot.chernoff_bound", is_slow=True)
def _(case):
    curve, *marks = bj.plot.chernoff_bound(case.model, pair=PAIR, ax=_axes()).lines
    yield curve.get_ydata()
    assert_close(marks[1].get_ydata(), curve.get_ydata().min())


@plots("plot.evidence", is_slow=True)
def _(case):
    ax = bj.plot.evidence(case.model, case.x[0], pair=PAIR, ax=_axes())
    yield (widths := np.array([bar.get_width() for bar in ax.patches]))
    assert abs(widths[0]) >= abs(widths[1])
    assert widths[0] != 0
