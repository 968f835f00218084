"""Every public call that takes a model, with a check of its result.

An entry is a generator. It makes the call and yields some arrays of the result, and the lines after that
check them. Where a call is only traced, those lines are not run.
"""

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


def assert_most_probable(actions, own):
    assert_close(own.posterior[np.arange(ROWS), actions], own.posterior.max(axis=1))


def assert_only_first_half_changes(scores, own):
    assert_close(scores[HALF:], own.log_likelihood[HALF:])
    assert abs(scores[:HALF] - own.log_likelihood[:HALF]).max() > 0.05


scoring = entries_of("Scoring")


@scoring()
def log_likelihood(own):
    yield own.log_likelihood
    # The rows were drawn from the model, so their classes come up as often as the densities say.
    assert_near(own.bayes_posterior.mean(axis=0), PRIORS)
    assert abs((own.joint.argmax(axis=1) != own.y).mean() - own.error) < 2 * SAMPLING_ERROR


@scoring()
def log_posterior(own):
    yield own.posterior
    assert_close(own.posterior.sum(axis=1), 1)
    assert np.allclose(own.posterior, own.bayes_posterior, atol=1e-4) == (own.family != "calibrated")


@scoring(run_on=("dense", "Bernoulli"))
def posterior(own):
    yield (found := bj.posterior(own.model, own.x))
    assert_close(found, own.posterior)


@scoring(run_on=("tied", "Poisson"))
def log_discriminant(own):
    yield (found := bj.log_discriminant(own.model, own.x))
    assert_close(found, own.joint)


@scoring(run_on=("mixture", "multinomial"))
def log_evidence(own):
    yield (found := bj.log_evidence(own.model, own.x))
    assert_close(found, own.log_evidence)


@scoring(run_on=("diagonal", "categorical"))
def decide(own):
    yield (actions := bj.decide(own.model, own.x))
    assert_most_probable(actions, own)


@scoring(run_on=("dense", "independent"))
def classify(own):
    yield (found := bj.classify(own.model, own.x))
    assert_most_probable(found.action, own)
    assert_close(found.risk, 1 - own.posterior.max(axis=1))


@scoring(is_slow=True)
def stream(own):
    yield (chunks := list(bj.stream(own.model, [own.x, own.x], chunk_rows=ROWS)))
    assert_most_probable(chunks[-1].action, own)


@scoring(run_on=("dense", "binned"))
def top_classes(own):
    yield (found := bj.top_classes(own.model, own.x, 2))
    assert_close(np.exp(found.log_posterior), np.sort(own.posterior)[:, :0:-1])


@scoring()
def to_labels(own):
    assert bj.to_labels(own.model, [2, bj.REJECT]).tolist() == [2, "reject"]
    yield ()


@scoring(run_on=("dense", "independent"))
def squared_mahalanobis(own):
    yield (found := bj.squared_mahalanobis(own.model, own.x))
    assert 0.7 < np.asarray(found)[np.arange(ROWS), own.y].mean() < 3.5


options = entries_of("Options of scoring")


@options("missing=True", run_on=("dense", "categorical", "Poisson", "independent"))
def _(own):
    yield (found := bj.log_likelihood(own.model, own.gappy, missing=True))
    assert_only_first_half_changes(np.asarray(found), own)


@options("noise=gaussian_noise", run_on=("dense", "low rank", "independent"))
def _(own):
    noise = own.on_first_block(bj.gaussian_noise(ON_FIRST_HALF))
    yield (found := bj.log_likelihood(own.model, own.x, noise=noise, key=KEY, num_samples=16))
    assert_only_first_half_changes(np.asarray(found), own)


@options("noise=flip_noise")
def _(own):
    noise = own.on_first_block(bj.flip_noise(0.3 * ON_FIRST_HALF))[::-1]
    yield (found := bj.log_likelihood(own.model, own.x, noise=noise))
    assert_only_first_half_changes(np.asarray(found), own)


@options("outlier_level=", run_on=("diagonal", "categorical"))
def _(own):
    yield (actions := bj.decide(own.model, own.x, bj.min_risk(outlier_level=0.1)))
    is_outlier = np.asarray(actions) == bj.OUTLIER
    assert is_outlier.mean() < 0.1 + SAMPLING_ERROR
    assert_most_probable(np.where(is_outlier, own.posterior.argmax(axis=1), actions), own)


@options("x=csr_array(...)")
def _(own):
    yield (found := bj.log_likelihood(own.model, sparse.csr_array(own.x)))
    assert_close(found, own.log_likelihood)


gaps = entries_of("Gaps, noise and reasons")


@gaps(run_on=("dense",))
def monte_carlo_posterior(own):
    noise = own.on_first_block(bj.laplace_noise(0.01))
    yield (found := bj.monte_carlo_posterior(own.model, own.x, noise, KEY, num_samples=16))
    assert_near(found.posterior, own.posterior)


@gaps(run_on=("tied",))
def probit_posterior(own):
    two = own.model if own.family == "calibrated" else bj.select_classes(own.model, PAIR)
    yield (found := jax.jit(bj.probit_posterior)(two, own.x, bj.gaussian_noise(0.01)))
    assert_near(found, special.softmax(own.joint[:, PAIR], axis=1))


@gaps(run_on=("dense",))
def impute(own):
    yield (found := bj.impute(own.model, own.gappy))
    is_gap = np.isnan(own.gappy)
    assert_array_equal(np.asarray(found.std) > 0, is_gap)
    assert_close(np.asarray(found.mean)[~is_gap], own.x[~is_gap])


@gaps()
def add_noise(own):
    is_discrete = own.family in ("Bernoulli", "categorical")
    noise = bj.flip_noise(0.2) if is_discrete else bj.gaussian_noise([0.7] * len(own.model.blocks[0].columns))
    yield (scores := bj.log_likelihood(bj.add_noise(own.model, own.on_first_block(noise)), own.x))
    # By Gibbs's inequality, the rows are less likely under any model but their own.
    assert (np.asarray(scores) - own.log_likelihood)[np.arange(ROWS), own.y].mean() < -1e-3


@gaps(run_on=("dense", "Poisson"))
def weight_of_evidence(own):
    yield (found := bj.weight_of_evidence(own.model, own.x, pair=PAIR))
    falls = (own.log_likelihood - own.gappy_log_likelihood)[:HALF]
    assert_close(np.asarray(found)[:HALF, 1], falls[:, 0] - falls[:, 2])


@gaps(run_on=("categorical",))
def value_of_information(own):
    yield (found := bj.value_of_information(own.model, own.gappy))
    before = special.softmax(own.gappy_log_likelihood + np.log(PRIORS), axis=1).max(axis=1)
    assert_near(np.asarray(found)[:HALF, 1].mean(), (own.posterior.max(axis=1) - before)[:HALF].mean())


models = entries_of("New models from old")


@models()
def with_priors(own):
    yield (scores := bj.log_posterior(bj.with_priors(own.model, PRIORS[::-1]), own.x))
    assert_close(np.exp(scores), special.softmax(np.log(own.posterior * PRIORS[::-1] / PRIORS), axis=1))


@models()
def marginalize(own):
    yield (line := bj.marginalize(own.model, [0])).priors
    assert (line.num_features, type(line)) == (1, type(own.model))


@models()
def project(own):
    yield (means := bj.project(own.model, [[1.0], [2.0]]).means)[0].ravel()[0]
    assert_close(np.asarray(means)[..., 0], np.asarray(own.model.base.means) @ [1, 2])


@models()
def select_classes(own):
    yield (kept := bj.select_classes(own.model, [2, 0])).priors
    assert_close(kept.priors, [2 / 7, 5 / 7])


@models(is_slow=True)
def add_classes(own):
    wider = bj.add_classes(own.model, own.x, np.full(ROWS, 3), None, key=KEY)
    yield wider.priors
    assert wider.labels == (0, 1, 2, 3)
    old = bj.with_priors(bj.select_classes(wider, [0, 1, 2]), PRIORS)
    assert_close(bj.log_likelihood(old, own.x), own.log_likelihood)


@models()
def independent(own):
    yield (joined := bj.independent([([0, 1], own.model), ([2, 3], own.model)])).priors
    assert joined.num_categories == 2 * own.model.num_categories


@models("fit_mixture(init=)", is_slow=True)
def _(own):
    yield (fitted := bj.fit_mixture(own.x, own.y, 2, KEY, init=own.model, num_classes=3)).priors
    gain = np.asarray(bj.log_likelihood(fitted, own.x)) - own.log_likelihood
    assert gain[np.arange(ROWS), own.y].mean() > 0


@models(is_slow=True)
def calibrate(own):
    yield (calibrated := bj.calibrate(own.model, own.x, own.y)).priors
    assert_close(bj.log_likelihood(calibrated.base, own.x), own.log_likelihood)


@models()
def sample(own):
    yield own.x, own.y
    assert abs(np.bincount(own.y) / ROWS - PRIORS).max() < 2 * SAMPLING_ERROR


@models()
def save(own):
    with tempfile.TemporaryDirectory() as folder:
        bj.save(path := Path(folder, "model.npz"), own.model)
        loaded = bj.load(path)
    yield (scores := bj.log_posterior(loaded, own.x))
    assert_close(np.exp(scores), own.posterior)


errors = entries_of("Errors and bounds")


@errors(run_on=("dense", "categorical"))
def bayes_error(own):
    yield (found := bj.bayes_error(own.model, **SAMPLING))
    assert_near(found.value, own.error)


@errors(run_on=("dense", "Poisson"))
def error_bounds(own):
    yield (found := bj.error_bounds(own.model)).lower, found.upper
    assert 0 < found.lower < own.error < found.upper


@errors(run_on=("dense", "Poisson"))
def chernoff_k(own):
    yield (found := bj.chernoff_k(own.model, BETAS, pair=PAIR))
    assert_near(np.exp(-np.asarray(found)[80]), own.overlap(0.4, *PAIR))


@errors(run_on=("dense", "Poisson"))
def bhattacharyya_bound(own):
    yield (found := bj.bhattacharyya_bound(own.model, pair=PAIR))
    assert_near(np.exp(-found.k), own.overlap(0.5, *PAIR))


@errors(run_on=("dense", "Poisson"))
def chernoff_bound(own):
    yield (found := bj.chernoff_bound(own.model, pair=PAIR))
    assert_near(np.exp(-found.k), own.overlap(float(found.beta), *PAIR))


@errors(run_on=("dense",))
def bhattacharyya_distance(own):
    yield (found := bj.bhattacharyya_distance(own.model))
    assert_near(np.exp(-np.asarray(found)[PAIR]), own.overlap(0.5, *PAIR))


@errors(run_on=("dense",))
def chernoff_information(own):
    yield (found := bj.chernoff_information(own.model))
    assert_near(np.exp(-np.asarray(found)[PAIR]), min(own.overlap(beta, *PAIR) for beta in BETAS))


@errors(run_on=("dense",))
def d_prime(own):
    yield (found := bj.d_prime(own.model, pair=PAIR))
    base = own.model.base
    gap = np.subtract(*np.asarray(base.means)[list(PAIR)])
    assert_close(found**2, gap @ np.linalg.solve(_covariances(base)[list(PAIR)].mean(axis=0), gap))


criteria = entries_of("Rules and their performance")


@criteria(run_on=("categorical",))
def expected_performance(own):
    yield (found := bj.expected_performance(own.model, **SAMPLING).error_rate)
    assert_near(found, own.error)


@criteria(run_on=("categorical",))
def minimax(own):
    found = bj.minimax(own.model, **SAMPLING)
    yield found.risk, found.class_risks
    bayes_risks = [1 - own.rates(own.joint.argmax(axis=1) == c)[c] for c in range(3)]
    assert own.error - SAMPLING_ERROR < found.risk < max(bayes_risks)


@criteria(run_on=("categorical",))
def constrained_risk(own):
    found = bj.constrained_risk(own.model, None, 2, 0.1, **SAMPLING)
    yield found.risk, found.class_risks
    assert abs(np.asarray(found.class_risks)[2] - 0.1) < 0.01
    assert found.risk > own.error - SAMPLING_ERROR


def _detection_at(false_alarm, own):
    ratios = own.log_likelihood[:, PAIR[1]] - own.log_likelihood[:, PAIR[0]]
    curve = np.array([own.rates(ratios >= cut) for cut in np.unique(ratios)[::-1]])
    return np.interp(false_alarm, curve[:, PAIR[0]], curve[:, PAIR[1]])


@criteria(run_on=("categorical",))
def neyman_pearson(own):
    found = bj.neyman_pearson(own.model, 0.3, pair=PAIR, **SAMPLING)
    yield found.false_alarm, found.detection
    assert_near([found.false_alarm, found.detection], [0.3, _detection_at(0.3, own)])


@criteria(run_on=("categorical",))
def roc(own):
    yield (found := bj.roc(own.model, pair=PAIR, false_alarm=0.3, **SAMPLING).detection)
    assert_near(found, _detection_at(0.3, own))


geometry = entries_of("Geometry and design")


def _covariances(model):
    """Whole matrices, for each class."""
    values = np.asarray(model.scales if hasattr(model, "scales") else model.covariances)
    if model.covariance_type == "diag":
        return values[..., None] * np.eye(2)
    return np.broadcast_to(values, (3, 2, 2))


def _polynomials(found, own):
    """Evaluates the coefficients on the rows, in which categorical features are one-hot."""
    sizes = own.model.num_categories
    x = np.column_stack(
        [np.eye(3)[np.int32(x)] if n == 3 else x for x, n in zip(own.x.T, sizes, strict=True)]
    )
    quadratic = np.einsum("ni,...ij,nj->n...", x, found.quadratic, x)
    return quadratic + x @ np.asarray(found.linear).T + np.asarray(found.constant)


@geometry()
def discriminant_coefficients(own):
    yield (found := bj.discriminant_coefficients(own.model)).constant
    assert_close(special.softmax(_polynomials(found, own), axis=1), own.bayes_posterior)


@geometry()
def decision_boundary(own):
    yield (found := bj.decision_boundary(own.model, pair=PAIR)).constant
    assert_close(_polynomials(found, own), own.joint[:, 0] - own.joint[:, 2])


@geometry(is_slow=True)
def decision_regions_1d(own):
    found = bj.decision_regions_1d(own.line)
    yield found.boundaries[0]
    regions = np.searchsorted(found.boundaries, own.x[:, 0])
    assert_array_equal(found.labels[regions], bj.decide(own.line, own.x[:, :1]))


@geometry()
def principal_axes(own):
    yield (found := bj.principal_axes(own.model))
    assert_close(found.variances, np.linalg.eigvalsh(_covariances(own.model.base))[:, ::-1])


@geometry()
def whitening(own):
    yield (found := np.asarray(bj.whitening(own.model)))
    assert_close(found.mT @ _covariances(own.model.base) @ found, [np.eye(2)] * 3)


@geometry(run_on=("dense", "Student-t"))
def ellipsoid_volume(own):
    yield (found := bj.ellipsoid_volume(own.model, 1.0))
    assert_close(found, np.pi * np.linalg.det(_covariances(own.model.base)) ** 0.5)


@geometry(run_on=("dense",))
def select_features(own):
    yield (found := bj.select_features(own.model, 2))
    assert sorted(found.indices.tolist()) == [0, 1]
    assert np.diff(found.history) < 0


@geometry(run_on=("tied",))
def optimize_projection(own):
    yield (found := bj.optimize_projection(own.model, 1, steps=2)).matrix
    matrix = np.asarray(found.matrix)
    assert_close(matrix.T @ _covariances(own.model)[0] @ matrix, 1)


plots = entries_of("Plots")


def _axes():
    return Figure().add_axes((0, 0, 1, 1))


@plots("plot.decision_regions", is_slow=True)
def _(own):
    ax = bj.plot.decision_regions(own.model, ax=_axes())
    yield ax.get_xlim()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["0", "1", "2"]


@plots("plot.likelihoods", is_slow=True)
def _(own):
    ax = bj.plot.likelihoods(own.line, ax=_axes())
    yield ax.get_xlim()
    assert_near([np.trapezoid(line.get_ydata(), line.get_xdata()) for line in ax.lines], [1] * 3)


@plots("plot.posteriors", is_slow=True)
def _(own):
    ax = bj.plot.posteriors(own.line, ax=_axes())
    yield ax.get_xlim()
    assert_close(sum(line.get_ydata() for line in ax.lines), 1)


@plots("plot.chernoff_bound", is_slow=True)
def _(own):
    curve, *marks = bj.plot.chernoff_bound(own.model, pair=PAIR, ax=_axes()).lines
    yield curve.get_ydata()
    assert_close(marks[1].get_ydata(), curve.get_ydata().min())


@plots("plot.evidence", is_slow=True)
def _(own):
    ax = bj.plot.evidence(own.model, own.x[0], pair=PAIR, ax=_axes())
    yield (widths := np.array([bar.get_width() for bar in ax.patches]))
    assert abs(widths[0]) >= abs(widths[1])
    assert widths[0] != 0
