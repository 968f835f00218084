"""Pooling, reduced-rank means, and fits of many classes or features."""

import tracemalloc

import jax
import numpy as np
import pytest
from scipy import linalg, sparse

import bayes_jax as bj
from bayes_jax._core import memory
from bayes_jax._core.linalg import cholesky, invert_lower
from bayes_jax._families.gaussian.discriminants import noise_edge
from tests.oracles import densify


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def draw(classes=5, features=4, rows=(12, 30), span=2, seed=0, spread=1.5):
    """The means span `span` dimensions."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(classes), rng.integers(*rows, classes)))
    means = spread * rng.normal(size=(classes, span)) @ rng.normal(size=(span, features))
    return (means[y] + rng.normal(size=(len(y), features))) * rng.uniform(0.5, 2, features), y


def summary(x, y):
    groups = [x[y == c] for c in range(y.max() + 1)]
    counts, by_class = np.bincount(y), np.stack([np.cov(rows.T) for rows in groups])
    return (
        counts,
        np.stack([rows.mean(axis=0) for rows in groups]),
        by_class,
        np.average(by_class, axis=0, weights=counts - 1),
    )


def reduced_means(counts, means, within, rank):
    center = np.average(means, axis=0, weights=counts)
    offsets = means - center
    vectors = linalg.eigh(offsets.T * counts @ offsets, within)[1][:, -rank:]
    return center + offsets @ vectors @ vectors.T @ within


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.quick
def test_pooling_comes_before_shrinkage(covariance_type):
    x, y = draw()
    _, _, by_class, pooled = summary(x, y)
    expected = 0.9 * (0.7 * by_class + 0.3 * pooled) + 0.1 * np.diag(np.diag(pooled))
    expected = expected if covariance_type == "full" else np.einsum("cii->ci", expected)
    options = {"pooling": 0.3, "shrinkage": 0.1}
    moments = bj.moments(x, y, 5, covariance_type=covariance_type)
    for model in (
        bj.fit_gaussian(x, y, covariance_type=covariance_type, **options),
        bj.gaussian_from_moments(moments, **options),
    ):
        np.testing.assert_allclose(model.covariances, expected, atol=1e-12)


def test_pooling_has_a_gradient_and_lowers_the_automatic_shrinkage():
    x, y = draw()
    _, _, by_class, pooled = summary(x, y)
    slope = jax.jit(jax.grad(lambda p: bj.fit_gaussian(x, y, pooling=p).covariances.sum()))(0.0)
    assert slope == pytest.approx((pooled - by_class).sum())
    x = x @ np.triu(np.ones((4, 4)))
    kept = [bj.fit_gaussian(x, y, pooling=p, shrinkage="auto").covariances[0, 2, 3] for p in (0.0, 1.0)]
    _, _, by_class, pooled = summary(x, y)
    assert kept[0] / by_class[0, 2, 3] < kept[1] / pooled[2, 3] < 1


def test_pooling_fits_a_small_class_with_gaps():
    x, y = draw()
    keep = (y != 0) | (np.cumsum(y == 0) <= 3)
    x, y = x[keep], y[keep]
    x[::7, 1] = np.nan
    model = bj.fit_gaussian(x, y, missing=True, pooling=0.5)
    shared = bj.fit_gaussian(x, y, missing=True, covariance_type="tied").covariances
    assert linalg.eigh(model.covariances[0], shared)[0].min() > 0.45


@pytest.mark.parametrize(("classes", "features"), [(5, 4), (4, 9)])
@pytest.mark.parametrize(
    "covariance_type", ["tied", "tied_diag", "tied_spherical", "tied_low_rank", "full", "diag"]
)
@pytest.mark.quick
def test_reduced_means_solve_the_generalized_eigenproblem(covariance_type, classes, features):
    x, y = draw(classes, features, span=3)
    counts, means, *_ = summary(x, y)
    shared = {"full": "tied", "diag": "tied_diag"}.get(covariance_type, covariance_type)
    within = np.asarray(bj.fit_gaussian(x, y, covariance_type=shared, shrinkage=0.1).covariances)
    within = within if shared == "tied_low_rank" else densify(within, shared, classes, features)[0]
    model = bj.fit_gaussian(x, y, covariance_type=covariance_type, shrinkage=0.1, mean_rank=2)
    np.testing.assert_allclose(model.means, reduced_means(counts, means, within, 2), atol=1e-10)
    plain = bj.fit_gaussian(x, y, covariance_type=covariance_type, shrinkage=0.1)
    np.testing.assert_allclose(model.covariances, plain.covariances, atol=1e-12)
    if shared == covariance_type:
        basis = np.asarray(model.basis)
        np.testing.assert_allclose(basis @ np.linalg.solve(within, basis.T), np.eye(2), atol=1e-10)


def test_reduced_means_take_weights_gaps_constant_columns_and_tracing():
    x, y = draw()
    x[:, 3] = 0.1
    weights = np.random.default_rng(1).integers(0, 3, len(y))

    def fit(x, y, **options):
        return bj.fit_gaussian(x, y, covariance_type="tied", mean_rank=2, num_classes=5, **options)

    repeated = fit(x.repeat(weights, axis=0), y.repeat(weights))
    assert (np.asarray(repeated.means)[:, 3] == 0.1).all()
    for model in (fit(x, y, weights=weights), jax.jit(fit)(x, y, weights=weights)):
        np.testing.assert_allclose(model.means, repeated.means, atol=1e-10)
    x[::7, 1] = np.nan
    plain = bj.fit_gaussian(x, y, covariance_type="tied", missing=True)
    expected = reduced_means(
        np.bincount(y), np.asarray(plain.means)[:, :3], np.asarray(plain.covariances)[:3, :3], 2
    )
    np.testing.assert_allclose(fit(x, y, missing=True).means[:, :3], expected, atol=1e-9)


def test_a_rank_past_that_of_the_means_loses_nothing():
    x, y = draw()
    counts, means, *_ = summary(x, y)
    model = bj.fit_gaussian(x, y, covariance_type="tied", mean_rank=99)
    assert model.mean_rank == 4
    np.testing.assert_allclose(model.means, means, atol=1e-10)
    on_a_line = np.outer(np.arange(5), [1.0, 2, 0, -1])
    model = bj.fit_gaussian(x - means[y] + on_a_line[y], y, covariance_type="tied", mean_rank=3)
    np.testing.assert_allclose(model.means, on_a_line, atol=1e-10)
    alone = bj.fit_gaussian(x, 0 * y, covariance_type="tied", mean_rank="auto")
    np.testing.assert_allclose(alone.means[0], np.average(means, axis=0, weights=counts))


@pytest.mark.parametrize(
    ("covariance_type", "features", "shrinkage"),
    [
        ("tied", 40, 0.0),
        ("tied", 600, 0.5),
        ("tied", 600, "auto"),
        ("tied_diag", 600, 0.0),
        ("tied_low_rank", 600, 0.0),
    ],
)
@pytest.mark.parametrize("span", [0, 4])
def test_auto_finds_the_rank_of_the_means(covariance_type, features, shrinkage, span):
    x, y = draw(60, features, (5, 9), span, spread=0.5)
    options = {"rank": 2} if covariance_type == "tied_low_rank" else {}
    model = bj.fit_gaussian(
        x, y, covariance_type=covariance_type, shrinkage=shrinkage, mean_rank="auto", **options
    )
    assert model.mean_rank == max(span, 1)


@pytest.mark.parametrize(("c", "g"), [(0.77, 0.023), (10, 0.5), (0.01, 0.001), (3, 0.9)])
def test_the_noise_edge_is_wachters_without_shrinkage(c, g):
    assert noise_edge(c, g, 0.0) == pytest.approx(((1 + (c + g - c * g) ** 0.5) / (1 - g)) ** 2, rel=1e-3)
    assert noise_edge(c, g, 1.0) == pytest.approx((1 + c**0.5) ** 2, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": 1.5}, "pooling must be from 0 to 1"),
        ({"pooling": np.nan}, "pooling must be from 0 to 1"),
        ({"pooling": "auto"}, "pooling must be one number"),
        ({"mean_rank": 0}, "mean_rank must be at least 1"),
        ({"mean_rank": "all"}, "mean_rank must be a positive integer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        bj.fit_gaussian(*draw(), **options)


def test_what_cannot_be_traced_says_so():
    x, y = draw()
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda x: bj.fit_gaussian(x, y, mean_rank="auto"))(x)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.jit(jax.grad(lambda x: bj.fit_gaussian(x, y, mean_rank=1).means.sum()))(x)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_classes_of_all_sizes_are_summed_exactly(covariance_type):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat(np.arange(43), [*rng.integers(3, 8, 40), 2500, 1024, 3073]))
    x = 1e6 + rng.normal(size=(len(y), 64))
    x[:, 7] = 0.1
    weights = rng.uniform(0.5, 2, len(y))
    found = bj.moments(x, y, 44, covariance_type=covariance_type, weights=weights)
    scatter = np.stack(
        [np.cov(x[y == c].T, aweights=weights[y == c], ddof=0) * weights[y == c].sum() for c in range(43)]
    )
    expected = {"full": scatter, "tied": scatter.sum(axis=0)[None], "diag": np.einsum("cii->ci", scatter)}
    np.testing.assert_allclose(found.scatter[:43], expected[covariance_type], atol=1e-6)
    np.testing.assert_allclose(found.counts, np.bincount(y, weights, 44))
    assert not found.scatter[:, 7].any()
    assert (found.means[:43, 7] == 0.1).all()


def test_many_classes_take_memory_in_proportion():
    x, y = draw(3000, 48, (2, 4))

    def chunked():
        first, second = (bj.moments(x[half::2], y[half::2], 3000, covariance_type="tied") for half in (0, 1))
        return bj.gaussian_from_moments(bj.merge_moments(first, second), mean_rank="auto")

    model, peak = peak_bytes(chunked)
    assert peak < 8 * x.nbytes
    whole = bj.fit_gaussian(x, y, covariance_type="tied", mean_rank=model.mean_rank, shrinkage="auto")
    np.testing.assert_allclose(model.means, whole.means, atol=1e-9)


def test_factors_on_the_host_single_out_a_bad_matrix():
    roots = np.random.default_rng(0).normal(size=(5, 110, 220)) * np.logspace(-8, 8, 110)[:, None]
    matrices = roots @ roots.mT
    matrices[3, 0, 0] = -1
    inverses = invert_lower(cholesky(matrices))
    assert np.isnan(inverses[3]).any()
    for c in (0, 1, 2, 4):
        assert not np.triu(inverses[c], 1).any()
        np.testing.assert_allclose(inverses[c] @ matrices[c] @ inverses[c].T, np.eye(110), atol=1e-12)


@pytest.mark.parametrize(
    "fit",
    [
        bj.fit_gaussian,
        bj.fit_predictive,
        lambda x, y: bj.fit_gaussian(x, y, covariance_type="tied", missing=True),
        lambda x, y: bj.fit_gaussian(x, y, covariance_type="low_rank", rank=10**6),
        lambda x, y: bj.moments(x, y, 2),
        lambda x, y: bj.fit_mixture(x, y, num_components=2, key=jax.random.key(0)),
    ],
)
def test_a_fit_too_large_for_the_memory_is_refused_at_once(fit):
    x = sparse.eye_array(8, 3_000_000, format="csr")

    def refused():
        with pytest.raises(ValueError, match=r"3,000,000 features needs about [\d,.]+ TB of memory.*Use "):
            fit(x, np.arange(8) % 2)

    assert peak_bytes(refused)[1] < 2**26


@pytest.mark.parametrize(
    ("entry", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "123000000", "memory.max": "900000000"}),
        ("4:memory:/elsewhere\n3:cpu:/", {"memory/memory.limit_in_bytes": "123000000"}),
    ],
)
def test_a_containers_limit_counts(entry, files, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": entry}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "host_bytes", memory.host_bytes.__wrapped__)
    memory.require_memory(1.2e8, "This", "")
    with pytest.raises(
        ValueError, match=r"This needs about 2.0 GB of memory, and this machine has 123.0 MB. Less."
    ):
        memory.require_memory(2e9, "This", "Less.")
