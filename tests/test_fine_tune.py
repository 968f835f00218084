import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import bayes_jax as bj
from tests.families import KEY

pytestmark = pytest.mark.usefixtures("auto")


def copies(rows, seed):
    """Two columns say the same thing, so naive Bayes counts it twice. The true log-odds are `2 x - 2`."""
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 2
    return rng.normal(2.0 * y)[:, None] + rng.normal(0, 0.01, (rows, 2)), y


def distance_from_truth(model, origin=0.0):
    x = copies(4000, 1)[0]
    found = bj.posterior(model, x + origin, priors=[0.5, 0.5])[:, 1]
    return abs(found - special.expit(2 * x[:, 0] - 2)).mean()


@pytest.mark.parametrize(
    ("options", "origin"), [({"covariance_type": "diag"}, 1e6), ({"binned": True, "num_bins": 16}, 0.0)]
)
def test_it_mends_a_wrong_family_and_keeps_the_priors(options, origin):
    x, y = copies(4000, 0)
    model = bj.fit_independent(x + origin, y, priors=[0.9, 0.1], **options)
    tuned = bj.fine_tune(model, x + origin, y, KEY)
    assert distance_from_truth(tuned, origin) < distance_from_truth(model, origin) / 2
    assert_array_equal(tuned.priors, model.priors)


def test_training_that_only_harms_the_held_out_rows_gives_the_model_back():
    x, y = copies(4000, 0)
    model = bj.gaussian([[0.0, 0.0], [2.0, 2.0]], 2.0, covariance_type="tied_spherical")
    tuned = bj.fine_tune(model, x, 1 - y, KEY, held_out=(x, y), optimizer=optax.sgd(0.1))
    assert_array_equal(tuned.means, model.means)


def test_a_large_generative_weight_gives_the_fit_of_the_rows_that_have_weight():
    x, y = copies(4000, 0)
    weights = np.arange(4000) < 3000
    start = bj.gaussian([[0.5, 0.5], [1.0, 1.0]], 1.0, covariance_type="tied_spherical")
    tuned = bj.fine_tune(
        start, np.where(weights[:, None], x, np.nan), y, KEY, weights=weights, generative_weight=100.0
    )
    assert 0 < tuned.means[0, 0] < 0.3
    assert 1.3 < tuned.means[1, 0] < 2.2


def test_a_gap_that_was_not_allowed_is_named():
    x, y = copies(4000, 0)
    model = bj.fit_gaussian(x, y)
    x[7, 0] = np.nan
    with pytest.raises(ValueError, match=r"Row 7 .*missing=True"):
        bj.fine_tune(model, x, y, KEY)
    with pytest.raises(ValueError, match="Row 7 of held_out"):
        bj.fine_tune(model, x[8:], y[8:], KEY, held_out=(x, y))
    with pytest.raises(ValueError, match="too few rows"):
        bj.fine_tune(model, x[:3], y[:3], KEY)
