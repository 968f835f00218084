"""Scores against SciPy, and the inputs that scoring accepts."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.spatial.distance import cdist

import bayes_jax as bj
from tests.oracles import TYPES, Truth, random_truth
from tests.scores import scores

SCORES = [
    "log_likelihood",
    "log_discriminant",
    "log_posterior",
    "posterior",
    "log_evidence",
    "squared_mahalanobis",
]


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.quick
def test_every_score_matches_scipy(covariance_type, dtype, rng):
    truth = random_truth(rng, covariance_type)
    x = truth.rows(rng, 50)[0].astype(dtype)
    likelihood = truth.log_likelihood(x)
    joint = likelihood + np.log(truth.priors)
    distances = [
        cdist(x, [m], "mahalanobis", VI=np.linalg.inv(c))
        for m, c in zip(truth.means, truth.dense, strict=True)
    ]
    expected = [
        likelihood,
        joint,
        special.log_softmax(joint, 1),
        special.softmax(joint, 1),
        special.logsumexp(joint, 1),
        np.hstack(distances) ** 2,
    ]
    tolerance = 1e-5 if dtype is np.float32 else 1e-12
    results = vars(scores(SCORES, truth.model(), x)).values()
    if covariance_type == "full" and dtype is np.float32:
        results, expected = (
            [*results, *(getattr(bj, name)(truth.model(), x) for name in SCORES)],
            2 * expected,
        )
    for result, right in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert_allclose(result, right, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("covariance_type", "classes", "features"),
    [
        ("full", 3, 4),
        ("full", 131, 35),
        ("tied", 41, 20),
        ("diag", 3, 70),
        ("tied_spherical", 4, 4),
    ],
)
def test_scores_match_scipy_over_several_tiles(covariance_type, classes, features, rng):
    truth = random_truth(rng, covariance_type, classes, features)
    x = truth.rows(rng, 1237)[0].astype(np.float32)
    bad = [0, 700, 1236]
    expected = truth.posterior(x)
    evidence = special.logsumexp(truth.log_likelihood(x), axis=1, b=truth.priors)
    x[bad, [0, 1, -1]] = np.nan, np.inf, -np.inf
    expected[bad], evidence[bad] = np.nan, np.nan
    result = bj.classify(truth.model(), x, posterior=True, memory_budget=classes * features * 1000)
    assert_allclose(np.exp(result.log_posterior), expected, atol=3e-5)
    assert_allclose(result.log_evidence, evidence, rtol=1e-5)
    assert_allclose(result.confidence, expected.max(axis=1), atol=3e-5)
    assert_allclose(result.risk, 1 - expected.max(axis=1), atol=3e-5)
    assert_array_equal(result.action, np.where(np.isnan(evidence), bj.INVALID, expected.argmax(axis=1)))


@pytest.mark.parametrize("count", [1023, 1024, 1025, 100_003])
def test_any_row_count(count, auto, rng):
    truth = random_truth(rng, features=2)
    x = truth.rows(rng, count)[0].astype(np.float32)
    assert_allclose(bj.posterior(truth.model(), x), truth.posterior(x), atol=1e-5)


def test_a_thousand_classes(rng):
    truth = random_truth(rng, classes=1000, features=3, spread=20)
    x = truth.rows(rng, 1100)[0].astype(np.float32)
    assert_array_equal(bj.decide(truth.model(), x), truth.posterior(x).argmax(axis=1))


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_a_bad_row_is_nan_in_every_score(covariance_type, rng):
    model, x = random_truth(rng, covariance_type).model(), np.ones((50, 4), np.float32)
    x[:3, :2] = [np.nan, 1], [0, np.inf], [-np.inf, np.inf]
    for result in vars(scores(SCORES, model, x)).values():
        assert np.isnan(result[:3]).all()
        assert np.isfinite(result[3:]).all()


@pytest.mark.parametrize(
    ("covariance_type", "features"), [("full", 30), ("tied", 3), ("diag", 3), ("tied_diag", 30)]
)
def test_float32_survives_offsets_and_distant_classes(covariance_type, features, rng):
    truth = random_truth(rng, covariance_type, 4, features)
    narrow = np.array([1, 1, 1e-4, 1e-4]).reshape((4,) + (1,) * (truth.covariances.ndim - 1))
    tied = covariance_type.startswith("tied")
    far = np.array([0, 0, 1, 1])[:, None]
    variants = [
        truth._replace(means=truth.means + 1e4),
        truth._replace(means=truth.means + 1e4 * far),
        truth._replace(means=truth.means + 1e6 * far),
    ]
    if not tied:
        variants.append(
            truth._replace(
                means=np.where(far, truth.means / 100 + 100, truth.means),
                covariances=truth.covariances * narrow,
            )
        )
    for variant in variants:
        variant = variant._replace(means=variant.means.astype(np.float32))
        x = variant.rows(rng, 300)[0].astype(np.float32)
        result = np.asarray(bj.posterior(variant.model(), x))
        # At 1e6 the means' own float32 spacing is 0.06, and a tied model may err by as much there.
        trusted = np.abs(x).max(axis=1) < (1e5 if tied else np.inf)
        assert_allclose(result[trusted], variant.posterior(x)[trusted], atol=2e-3)


@pytest.mark.parametrize("covariance_type", ["tied", "tied_diag", "tied_spherical"])
def test_tied_rule_is_right_far_away(covariance_type):
    covariance = {"tied": [[1.0]], "tied_diag": [1.0], "tied_spherical": 1.0}[covariance_type]
    model = bj.gaussian([[0.0], [1.0]], covariance, covariance_type=covariance_type)
    assert_allclose(bj.log_posterior(model, [[1e8], [-1e8]]), [[-1e8, 0], [0, -1e8]], rtol=1e-6)


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.uint64, np.float16, jnp.bfloat16, bool, ">f4"])
def test_narrow_types_are_widened_first(kind, rng):
    truth = Truth(np.array([[10.0, 240], [200, 30]]), np.array([4e3, 6e3]), np.array([0.5, 0.5]), "spherical")
    image = rng.integers(0, 256, (40, 30, 2)).astype(kind)
    result = bj.posterior(truth.model(), image)
    assert result.dtype == np.float32
    assert_allclose(result, truth.posterior(image), atol=1e-5)


def test_large_integers_do_not_wrap():
    model = bj.gaussian([[0.0], [2.0**32]], 1e18, covariance_type="tied_spherical")
    assert bj.decide(model, np.array([[2**32], [5]])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("shape", "covariance_type"),
    [((), "full"), ((0,), "full"), ((2, 0), "tied"), ((1,), "tied"), ((2, 3, 5), "full")],
)
def test_any_leading_shape(shape, covariance_type, rng):
    truth = random_truth(rng, covariance_type, classes=3, features=3)
    x = rng.normal(size=(*shape, 3))
    result = bj.classify(truth.model(), x, posterior=True)
    assert result.action.shape == result.risk.shape == shape
    assert result.action.dtype == np.int32
    assert_allclose(np.exp(result.log_posterior), truth.posterior(x), atol=1e-5)


def test_one_class():
    model = bj.gaussian([[0.0, 1.0]], [np.eye(2)])
    result = bj.classify(model, [[5.0, 5.0], [np.nan, 0.0]], bj.min_risk(reject_cost=0.1, min_margin=1.0))
    assert_array_equal(result.action, [0, bj.INVALID])
    assert_array_equal(result.confidence, [1, np.nan])


def test_priors_per_call_and_per_row(rng):
    truth = random_truth(rng)
    model, x = truth.model(), truth.rows(rng, 600)[0].reshape(20, 30, 4)
    for shape in [(), (20, 30), (20, 1), (30,)]:
        priors = rng.dirichlet(np.ones(3), shape)
        assert_allclose(
            bj.posterior(model, x, priors=priors, memory_budget=20_000), truth.posterior(x, priors), atol=1e-5
        )


def test_bad_per_row_priors_spoil_their_rows_alone(rng):
    priors = np.array([[0, 0, 1], [np.nan, 0.5, 0.5], [-0.5, 1, 0.5], [1, 1, 1], [0, 1, 0]])
    actions = bj.decide(random_truth(rng).model(), np.zeros((5, 4)), priors=priors)
    assert_array_equal(actions, [2, bj.INVALID, bj.INVALID, bj.INVALID, 1])


def test_nulls_and_masks_are_bad_rows(rng):
    model = random_truth(rng, features=2).model()
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False]})
    masked = np.ma.masked_equal([[1, 1], [-99, 0]], -99)
    for x in (frame, masked, [[1, 1], [None, 0]]):
        assert_array_equal(bj.decide(model, x), [bj.decide(model, [1, 1]), bj.INVALID])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros((5, 3)), {}, r"shape \(\.\.\., 4\)"),
        (1.0, {}, "features last"),
        ([["a"] * 4], {}, "numbers"),
        ([[1, 2, 3, 4], [1]], {}, "rectangular"),
        (np.zeros(4, complex), {}, "real"),
        (np.zeros((5, 4)), {"priors": [0.5, 0.5]}, "3 classes"),
        (np.zeros((5, 4)), {"priors": [1, 1, 1]}, "sum to 3"),
        (np.zeros((5, 4)), {"priors": np.full((4, 3), 1 / 3)}, "do not match the rows"),
        (np.zeros((5, 4)), {"memory_budget": 0}, "memory_budget"),
    ],
)
def test_bad_arguments(x, options, message, rng):
    with pytest.raises(ValueError, match=message):
        bj.decide(random_truth(rng).model(), x, **options)


@pytest.mark.parametrize("features", [3, 20])
def test_a_no_data_value_is_invalid_under_a_linear_rule(features, rng):
    x = np.zeros((2, features))
    x[0, 1] = -1e35
    assert_array_equal(
        bj.decide(random_truth(rng, "tied", features=features).model(), x) == bj.INVALID, [1, 0]
    )
