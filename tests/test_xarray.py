"""Labeled arrays give the answers of the plain arrays that they hold, with their coordinates."""

import functools

import jax
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import bayes_jax as bj
from tests.families import KEY, case

pytestmark = pytest.mark.usefixtures("auto")

BANDS = ["red", "nir"]
NAMES = np.array(["crop", "soil", "water"])
COORDS = {"y": np.arange(16.0)[::-1], "x": np.arange(16) * 30, "crs": 4326}


def cube(x=None):
    """It is square, so a transposition would go unnoticed but for its names."""
    values = (case("dense").x if x is None else x).reshape(16, 16, 2)
    return xr.DataArray(values, COORDS | {"band": BANDS}, ("y", "x", "band")).transpose("band", ...)


def truth():
    return xr.DataArray(NAMES[case("dense").y].reshape(16, 16), COORDS, ("y", "x"))


@functools.cache
def model():
    return bj.fit_gaussian(cube(), truth())


FORMS = {
    "bands first": lambda x: x,
    "bands between": lambda x: x.transpose("y", "band", "x"),
    "more bands, in another order": lambda x: x.reindex(band=["blue", "nir", "red"]),
    "data set": lambda x: x.to_dataset("band")[BANDS[::-1]].assign(projection=0),
    "lazy": lambda x: x.chunk(band=1, y=8),
    "lazy data set": lambda x: x.chunk(y=8).to_dataset("band"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_record_keeps_the_coordinates(form):
    found = bj.classify(model(), FORMS[form](cube()), posterior=True)
    expected = bj.classify(model(), case("dense").x, posterior=True)
    assert (found.action.chunks is not None) == form.startswith("lazy")
    xr.testing.assert_equal(found.action, truth().copy(data=np.asarray(expected.action).reshape(16, 16)))
    assert found.log_posterior.dims == ("y", "x", "label")
    assert_allclose(
        found.log_posterior.sel(label="soil").values.ravel(), expected.log_posterior[:, 1], atol=1e-5
    )
    assert_array_equal(bj.to_labels(model(), found.action).values.ravel(), NAMES[expected.action])


@pytest.mark.parametrize("form", [name for name in FORMS if "more" not in name])
def test_a_fit_aligns_its_labels_and_leaves_out_pixels_that_have_none(form):
    is_labeled = truth().x < 300
    found = bj.fit_gaussian(FORMS[form](cube()), truth().where(is_labeled).T)
    kept = np.tile(is_labeled.values, 16)
    expected = bj.fit_gaussian(case("dense").x[kept], NAMES[case("dense").y][kept])
    order = [found.feature_names.index(band) for band in BANDS]
    assert found.labels == expected.labels
    assert_allclose(found.means[:, np.array(order)], expected.means, rtol=1e-5)


def test_a_variable_may_hold_the_labels_and_the_weights():
    weights = 1.0 + (truth().x > 100) * xr.ones_like(truth(), float)
    data = cube().to_dataset("band").assign(cover=truth(), area=weights)
    expected = bj.fit_gaussian(
        case("dense").x, case("dense").y, weights=weights.transpose("y", "x").values.ravel()
    )
    assert_allclose(bj.fit_gaussian(data, "cover", weights="area").means, expected.means, rtol=1e-5)


def test_calls_that_hold_rows_out_take_a_cube():
    found = bj.cross_validate(bj.fit_gaussian, cube(), truth(), KEY)
    expected = bj.cross_validate(bj.fit_gaussian, case("dense").x, case("dense").y, KEY)
    assert_allclose(found.log_loss, expected.log_loss, rtol=1e-5)
    calibrated = bj.calibrate(model(), cube().sel(band=BANDS[::-1]), truth())
    assert_allclose(
        bj.posterior(calibrated, case("dense").x),
        bj.posterior(bj.calibrate(model(), case("dense").x, NAMES[case("dense").y]), case("dense").x),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("call", "dims"),
    [
        (lambda x: bj.impute(model(), x).mean, ("band",)),
        (lambda x: bj.top_classes(model(), x, 2, missing=True).indices, ("rank",)),
        (lambda x: bj.weight_of_evidence(model(), x, missing=True), ("band",)),
        (lambda x: bj.sample_features(model(), x, KEY, 4), ("sample", "band")),
        (
            lambda x: bj.apply_rule(bj.min_risk(reject_cost=0.2), bj.log_posterior(model(), x, missing=True)),
            (),
        ),
    ],
)
def test_other_results_name_their_axes(call, dims):
    found = call(cube(case("dense").gappy))
    assert found.dims == ("y", "x", *dims)
    assert_allclose(found, call(case("dense").gappy.reshape(16, 16, 2)), atol=1e-5)


def test_a_rasters_mark_for_no_data_is_a_gap():
    marked = cube(case("dense").gappy).fillna(-9999).assign_attrs(_FillValue=-9999)
    assert_array_equal(bj.decide(model(), marked).values.ravel(), bj.decide(model(), case("dense").gappy))


def test_a_map_of_priors_is_aligned_and_matched_by_label():
    shares = np.random.default_rng(0).dirichlet(np.ones(3), (16, 16))
    priors = xr.DataArray(shares, COORDS | {"label": NAMES}, ("y", "x", "label")).isel(label=[2, 0, 1])
    expected = bj.posterior(model(), case("dense").x.reshape(16, 16, 2), priors=shares)
    assert_allclose(
        bj.posterior(model(), cube(), priors=priors.transpose("label", "x", "y")), expected, atol=1e-6
    )


def test_a_model_without_names_finds_the_bands_by_their_number_and_can_be_traced():
    plain = case("dense").model
    assert_array_equal(bj.decide(plain, cube()).values.ravel(), bj.decide(plain, case("dense").x))
    assert_allclose(
        jax.jit(lambda one: bj.posterior(one, cube()))(plain), bj.posterior(plain, cube()), atol=1e-6
    )


@pytest.mark.parametrize("source", [cube, lambda: [cube()[:, :5], cube()[:, 5:]]])
def test_a_stream_gives_each_image_its_shape_and_coordinates(source):
    results = list(bj.stream(model(), source(), chunk_rows=64))
    xr.testing.assert_equal(xr.concat([result.action for result in results], "y"), bj.decide(model(), cube()))


def test_a_stream_takes_plain_images_with_values_for_each_pixel():
    x, priors = case("dense").x.reshape(16, 16, 2), np.random.default_rng(0).dirichlet(np.ones(3), (16, 16))
    expected = bj.log_posterior(model(), x, priors=priors)
    chunks = [{"x": x[:5], "priors": priors[:5]}, {"x": x[5:], "priors": priors[5:]}]
    for source, options in (x, {"priors": priors}), (chunks, {}):
        results = bj.stream(model(), source, chunk_rows=64, posterior=True, **options)
        assert_allclose(np.concatenate([result.log_posterior for result in results]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: bj.decide(model(), cube().assign_coords(band=["red", "swir"])),
            r"lacks the model's columns \['nir'",
        ),
        (lambda: bj.fit_gaussian(cube(), truth().sortby("y")), "y has other coordinates"),
        (lambda: bj.fit_gaussian(cube().to_dataset("band"), "cover"), "y names 'cover'"),
    ],
)
def test_what_does_not_match_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_narrow_image_is_not_read_along_its_pixels():
    plain, narrow = case("dense").model, cube().drop_vars("band").isel(x=slice(2))
    assert bj.decide(plain, narrow).dims == ("y", "x")
    with pytest.raises(ValueError, match="could lie along any of"):
        bj.decide(plain, narrow.rename(band="filter"))


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [([0, 1], [0, 1]), ([0.49, 0.56], np.float32([0.49, 0.56])), (BANDS, np.array(BANDS, "S"))],
)
def test_bands_are_matched_however_they_are_spelled(fitted, scored):
    found = bj.fit_gaussian(cube().assign_coords(band=fitted), truth())
    reversed_bands = cube().assign_coords(band=scored).isel(band=[1, 0])
    xr.testing.assert_equal(bj.decide(found, reversed_bands), bj.decide(model(), cube()))
    with pytest.warns(UserWarning, match="go by position"):
        bj.decide(model(), cube().assign_coords(band=["a", "b"]))


@pytest.mark.parametrize("form", ["data set", "lazy data set"])
def test_no_data_is_no_class_and_bounds_are_no_feature(form):
    codes = truth().copy(data=case("dense").y.reshape(16, 16)).where(truth().x < 300, 255)
    found = bj.fit_gaussian(
        FORMS[form](cube()).assign(bounds=("side", [0.0, 1.0])), codes.assign_attrs(nodata=255)
    )
    assert (found.labels, set(found.feature_names)) == ((0, 1, 2), set(BANDS))


def test_maps_are_aligned_beside_scores_and_in_streams():
    logs, y = bj.log_posterior(model(), cube()), truth().copy(data=case("dense").y.reshape(16, 16))
    turned = logs.transpose("label", "x", "y")
    assert bj.evaluate_posterior(turned, y).log_loss == pytest.approx(
        bj.evaluate_posterior(logs.values, y.values).log_loss
    )
    actions = bj.apply_rule(bj.min_risk(), turned)
    assert bj.evaluate(actions, y, num_classes=3).error_rate == pytest.approx(float((actions != y).mean()))
    priors = np.exp(turned).roll(x=3)
    for source, options in (cube(), {"priors": priors}), ([{"x": cube(), "priors": priors}], {}):
        (result,) = bj.stream(model(), source, **options)
        xr.testing.assert_equal(result.action, bj.decide(model(), cube(), priors=priors))


def test_another_classifier_keeps_its_own_labels():
    classifier = LogisticRegression().fit(case("dense").x, np.where(case("dense").y, "land", "sea"))
    found = bj.marginal_log_posterior(classifier, model(), cube(), KEY, num_samples=4)
    assert_allclose(
        np.exp(found.sel(label="sea")).values.ravel(),
        classifier.predict_proba(case("dense").x)[:, 1],
        atol=1e-5,
    )
