"""Streams: order, settings for each row, compilation, and stopping."""

import threading

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayes_jax as bj
from bayes_jax._scoring import engine, stream
from bayes_jax._scoring.api import classification_fields
from bayes_jax._scoring.inputs import Options, run
from bayes_jax._scoring.keys import as_row_keys, block_keys
from tests.oracles import random_truth, with_gaps

pytestmark = pytest.mark.usefixtures("auto")

KEY = jax.random.key(0)
LINE = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
EDGES = [0, 0, 3, 70, 70, 71, 300, 364, 500]


def joined(results):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def ragged(values):
    return np.split(values, EDGES[1:-1])


@pytest.mark.quick
def test_a_memory_map_with_gaps_noise_and_priors_for_each_row(tmp_path, rng):
    truth = random_truth(rng)
    x = with_gaps(rng, truth.rows(rng, 500)[0])
    bars = rng.uniform(size=(500, 1))
    priors = rng.dirichlet(np.ones(3), 500)
    np.save(tmp_path / "x.npy", x)
    expected = truth._replace(priors=priors).partial_posterior(x, bars[..., None] ** 2 * np.eye(4))
    options = {"missing": True, "posterior": True, "chunk_rows": 64}
    chunks = [
        {"x": x, "priors": p, "noise": bj.gaussian_noise(s)}
        for x, p, s in zip(*map(ragged, (x, priors, bars)), strict=True)
    ]
    by_row = {"priors": priors, "noise": bj.gaussian_noise(bars)}
    for source, settings in (
        (np.load(tmp_path / "x.npy", mmap_mode="r"), by_row),
        (ragged(x), by_row),
        (chunks, {}),
    ):
        result = joined(bj.stream(truth.model(), source, **options, **settings))
        assert_allclose(np.exp(result.log_posterior), expected, atol=1e-5)


def test_ragged_chunks_compile_once_keep_their_type_and_report_progress(monkeypatch, rng):
    traces, done, x = [], [], rng.integers(0, 3, (500, 1), np.uint8)

    def spy(request, model, x, *rest, original=engine._score_rows):
        traces.append((x.shape, x.dtype))
        return original(request, model, x, *rest)

    monkeypatch.setattr(engine, "_score_rows", spy)
    results = list(bj.stream(LINE, iter(ragged(x)), chunk_rows=123, progress=done.append))
    assert traces == [((123, 1), np.uint8)]
    assert done == [0, 3, 70, 70, 71, 194, 300, 364, 487, 500]
    assert_array_equal(joined(results).action, x[:, 0] > 1)
    assert list(bj.stream(LINE, [])) == []
    assert joined(bj.stream(LINE, [[], x[:0]], posterior=True)).log_posterior.shape == (0, 2)


def test_chunks_bring_their_own_rules_and_may_reuse_their_arrays():
    def source():
        x, priors = np.empty((2, 1)), np.empty(2)
        for value, prior, cost in ((0.9, 0.5, 0.1), (1.1, 0.5, 0.9), (1.1, 0.99, 0.9), (7, 0.99, 0.9)):
            x[:], priors[:] = value, (prior, 1 - prior)
            yield {"x": x, "priors": priors, "rule": bj.min_risk(reject_cost=cost)}

    for rows in (2, 64):
        assert [result.action[1] for result in bj.stream(LINE, source(), chunk_rows=rows)] == [
            bj.REJECT,
            1,
            0,
            1,
        ]


def test_bfloat16_from_a_file_needs_its_dtype_back(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[0.5], [1.5]], jax.numpy.bfloat16))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    with pytest.raises(ValueError, match=r"view\(jnp.bfloat16\)"):
        next(bj.stream(LINE, x))
    assert next(bj.stream(LINE, x.view(jax.numpy.bfloat16))).action.tolist() == [0, 1]


def test_data_frames_with_words():
    frame = pd.DataFrame({"size": [1.0, 2.0, 1.5, 4.0] * 5, "skin": ["red", "red", "blue", "blue"] * 5})
    model = bj.fit_independent(frame, [0, 0, 1, 1] * 5)
    for source in (frame.iloc[:, ::-1], [frame[:7], frame[7:].to_numpy().tolist()]):
        assert_allclose(
            joined(bj.stream(model, source, chunk_rows=8)).risk, bj.classify(model, frame).risk, atol=1e-6
        )


def test_a_key_counts_rows_across_chunks_and_past_32_bits(rng):
    x, noise = rng.normal(size=(500, 1)), bj.laplace_noise(1.0)
    options = {"noise": noise, "key": KEY, "num_samples": 8}
    streamed = joined(bj.stream(LINE, ragged(x), chunk_rows=64, **options))
    assert_allclose(streamed.confidence, bj.classify(LINE, x, **options).confidence, atol=1e-5)

    def draws(first_row):
        """It asks for what the stream did, so that nothing more is compiled."""
        fields = classification_fields(False)
        outputs = run(
            fields, LINE, np.ones((64, 1)), None, Options(None, False, noise, KEY, 8, None, False, first_row)
        )
        return np.asarray(outputs[fields.index("confidence")])[:4]

    for edge in (2**31, 2**32, 2**33):
        assert_array_equal(draws(edge - 2)[2:], draws(edge)[:2])
    assert len(np.unique([draws(first) for first in (0, 2**31, 2**32, 2**33)])) == 16


def test_keys_and_coins_do_not_depend_on_the_shape_of_the_index():
    def draw(shape):
        keys, index = as_row_keys(KEY, "", 5), jax.numpy.arange(6).reshape(shape)
        words = jax.random.key_data(block_keys(keys.for_rows(index), 2))
        return words.reshape(6, -1), keys.coins(index, np.dtype(np.float32)).ravel()

    def by_hand(row):
        key = jax.random.fold_in(KEY, 5 + row)
        coin = jax.random.uniform(jax.random.fold_in(key, 2**16))
        return jax.random.key_data(jax.random.fold_in(key, 2**16 + 2)), coin

    expected, *results = jax.jit(lambda: [jax.vmap(by_hand)(np.arange(6)), draw((6,)), draw((2, 1, 3))])()
    for result in results:
        jax.tree.map(assert_array_equal, result, expected)


def test_reading_runs_ahead_by_a_bounded_amount_and_leaves_no_thread():
    read = []

    def endless():
        while True:
            read.append(threading.current_thread())
            yield np.zeros((64, 1))

    before = set(threading.enumerate())
    results = bj.stream(LINE, endless(), chunk_rows=64)
    next(results)
    assert read == [threading.current_thread()] * (stream.IN_FLIGHT + 1)
    results.close()
    assert set(threading.enumerate()) == before


def test_the_rows_before_an_error_are_not_lost():
    def source():
        yield from ragged(np.zeros((500, 1)))
        raise OSError("the disk went away")

    seen = []
    with pytest.raises(OSError, match="disk"):
        seen.extend(bj.stream(LINE, source(), chunk_rows=64))
    assert len(joined(seen).action) == 500


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("rows.npy", {}, "mmap_mode"),
        (np.zeros((4, 2)), {}, "features last"),
        ([(np.zeros((4, 1)), np.zeros(4))], {}, "loader of pairs"),
        ([{"rows": np.zeros((4, 1))}], {}, "keys must be x"),
        (np.zeros((4, 1)), {"priors": np.full((3, 2), 0.5)}, "given for 3 rows"),
        ([np.zeros((4, 1))], {"priors": np.full((5, 2), 0.5), "chunk_rows": 64}, "do not match"),
        ([{"x": np.zeros((4, 1)), "priors": np.full((5, 2), 0.5)}], {}, "do not match"),
    ],
)
def test_bad_sources_are_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        list(bj.stream(LINE, source, **options))


def test_arrow_tables_and_batches_are_matched_by_name(rng):
    frame = pd.DataFrame(
        {"u": rng.normal(size=60), "kind": rng.choice(["a", "b"], 60), "v": rng.normal(size=60)}
    )
    y, table = np.arange(60) % 2, pa.Table.from_pandas(frame)
    model, expected = bj.fit_independent(table, y), bj.log_posterior(bj.fit_independent(frame, y), frame)
    swapped = table.select(["v", "kind", "u"])
    assert_allclose(bj.log_posterior(model, swapped), expected, atol=1e-6)
    for source in (swapped, swapped.to_batches(25)):
        results = bj.stream(model, source, chunk_rows=32, posterior=True)
        assert_allclose(np.concatenate([result.log_posterior for result in results]), expected, atol=1e-6)
    with pytest.raises(ValueError, match="in the order"):
        bj.decide(model, swapped, noise=[bj.gaussian_noise([1, 2]), None])


def test_arrow_columns_that_the_model_lacks_are_never_converted():
    model = bj.fit_gaussian(pd.DataFrame({"u": [0.0, 1, 8, 9]}), [0, 0, 1, 1])
    beyond_pandas = pa.array([10**7, 10**7], pa.date32())
    table = pa.table({"expires": beyond_pandas, "u": [1.0, 8.0]})
    assert bj.decide(model, table).tolist() == [0, 1]
    with pytest.raises(ValueError, match="lacks the model's columns"):
        bj.decide(model, pa.table({"v": [1.0]}))


def test_arrow_columns_may_be_named_by_numbers():
    frame = pd.DataFrame({450: [0.0, 1, 8, 9], 700: [1.0, 0, 0, 1]})
    model = bj.fit_gaussian(frame[[450]], [0, 0, 1, 1])
    assert bj.decide(model, pa.Table.from_pandas(frame)).tolist() == [0, 0, 1, 1]
