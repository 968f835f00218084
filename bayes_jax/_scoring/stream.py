"""Scores a source of any length in bounded memory.

JAX's dispatch is asynchronous, so the next batch is read and sent while the devices work on the last one.
That needs no thread of our own, and the source is read on the caller's thread.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import Keys, is_concrete
from bayes_jax._core.checks import as_count
from bayes_jax._core.forks import refuse_if_forked
from bayes_jax._core.rowwise import map_row_fields, per_row_bytes
from bayes_jax._inputs.arrays import NamedInput, as_operand, is_sparse
from bayes_jax._inputs.rows import SparseRows, is_whole
from bayes_jax._models.model import Model, check_model
from bayes_jax._noise.base import NoiseInput
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.api import Classification, classification_fields
from bayes_jax._scoring.batches import Batch, Packer
from bayes_jax._scoring.centering import narrowed
from bayes_jax._scoring.chunks import Chunk, checked_settings, chunks_of, priors_for
from bayes_jax._scoring.inputs import Options, observe, run
from bayes_jax._scoring.keys import as_row_keys
from bayes_jax._scoring.sparse import batch_rows, sparse_scorers
from bayes_jax._scoring.top import TOP_FIELDS, TopClassification, checked_top
from bayes_jax._scoring.windows import IN_FLIGHT

WORK_PER_BYTE = 8
"""This bounds a batch's intermediate values, so that the padding of the last batch never takes long."""


def stream(
    model: Model,
    source: Any,
    rule: Rule | None = None,
    *,
    chunk_rows: int | None = None,
    progress: Callable[[int], Any] | None = None,
    posterior: bool = False,
    top: int | None = None,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Iterator[Any]:
    """`classify` for more rows than fit in memory, on all local devices. It compiles once for each dtype.

    Args:
        source: a `(..., d)` array, memory map, table or xarray; or any iterable of such chunks, of any
            shapes. A chunk may be a dict with `x`, and `priors`, `noise` or `rule` for its own rows.
        chunk_rows: the rows sent to the devices at a time. By default, about 32 MiB of them on a CPU.
        progress: called with the number of rows done so far, before each result.
        top: adds the `.indices` and `.log_posterior` of `top_classes`, for this many classes.

    The other arguments are those of `classify`. Values for each row run on across the chunks, and so does the
    count that a single `key` is folded with.

    Returns:
        An iterator of `classify` records, in order, whose fields are NumPy arrays: one for each chunk, or
        for each `chunk_rows` of a longer one. A chunk with several axes of rows, such as an image, gives one
        record of its shape, and an xarray one of xarrays; such a source is cut along its first axis. If the
        source raises an error, the rows before it come first.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> chunks = [np.array([[0.0], [3.0]]), np.array([[5.0]])]
    >>> [result.action.tolist() for result in bj.stream(model, chunks, chunk_rows=64)]
    [[0, 1], [1]]
    """
    check_model(model)
    refuse_if_forked()
    if not is_concrete(model, rule, priors, noise, key) or isinstance(source, jax.core.Tracer):
        raise ValueError("stream is a Python loop, and cannot be traced. Use classify under jit.")
    if isinstance(source, str | bytes) or not (is_whole(source) or isinstance(source, Iterable)):
        raise ValueError(
            f"source must be an array or an iterable of chunks; got {source!r}. "
            "For a file, pass np.load(path, mmap_mode='r')."
        )
    if not (progress is None or callable(progress)):
        raise ValueError("progress must be a function of the number of rows done.")
    chunk_rows = None if chunk_rows is None else as_count(chunk_rows, "chunk_rows")
    chunks = chunks_of(
        model,
        source,
        checked_settings(
            model,
            rule,
            priors_for(model, source, priors),
            noise,
            None if key is None else as_row_keys(key, ""),
        ),
        chunk_rows or max(1, kernels.batch_bytes() // (model.num_features * model.dtype.itemsize)),
    )
    if posterior and top is not None:
        raise ValueError(
            "Pass posterior=True for all classes' log-posteriors, or top for the best; not both."
        )
    top = None if top is None else checked_top(model, top, "top")
    options = Options(None, missing, None, None, num_samples, memory_budget, top=top)
    fields = classification_fields(posterior) + (TOP_FIELDS if top else [])
    results = _results(model, chunks, chunk_rows, fields, options)
    return results if progress is None else _with_progress(results, progress)


def _with_progress(results: Iterator[Any], progress: Callable[[int], Any]) -> Iterator[Any]:
    done = 0
    for result in results:
        done += result.action.size
        progress(done)
        yield result


def _results(
    model: Model, chunks: Iterator[Chunk], chunk_rows: int | None, fields: list[str], options: Options
) -> Iterator[Any]:
    first = next(chunks, None)
    if first is None:
        return
    devices = jax.local_devices()
    longest = chunk_rows or _default_rows(model, first, fields, options) * len(devices)
    if chunk_rows is None and not first.is_borrowed:
        longest = min(longest, 1 << max(6, (first.x.shape[0] - 1).bit_length()))
    lengths: collections.deque[tuple[int, Any]] = collections.deque()
    packer = Packer(model, -(-longest // len(devices)) * len(devices), longest, lengths)
    scorer = _Scorer(model, devices, fields, options)
    batches = (batch for chunk in itertools.chain([first], chunks) for batch in packer.pack(chunk))
    failure = None

    def until_a_failure() -> Iterator[Batch]:
        nonlocal failure
        try:
            yield from batches
        except Exception as error:
            failure = error
        yield from packer.flush()

    # After a failure, the rows before it are still handed back.
    for batch in until_a_failure():
        try:
            scorer.send(batch)
        except ValueError as error:
            failure = error
            break
        scorer.receive(leave=IN_FLIGHT)
        yield from scorer.finished(lengths)
    scorer.receive(leave=0)
    yield from scorer.finished(lengths)
    if failure is not None:
        raise failure


def _default_rows(model: Model, first: Chunk, fields: list[str], options: Options) -> int:
    """Chooses how many rows of a batch each device gets."""
    _, observations, noises = observe(model, first.settings.noises, options)
    if is_sparse(first.x) and any(scorers := sparse_scorers(model, first.x.dtype, noises)):
        return batch_rows(model, SparseRows(first.x), scorers)
    work = 0
    for (columns, _), seen in zip(model.parts, observations, strict=True):
        # Each class visits each value, again for each draw, or for each column of a solve.
        visits = seen.num_samples or (len(columns) if seen.missing or seen.noisy else 0)
        work += model.num_classes * len(columns) * (3 + visits)
    values = model.num_features + len(fields) + model.num_classes * ("log_posterior" in fields)
    values += 2 * (options.top or 0)
    row_bytes = values * model.dtype.itemsize + per_row_bytes(first.settings)
    return max(64, kernels.batch_bytes() // max(row_bytes, work // WORK_PER_BYTE) // 64 * 64)


class _Scorer:
    """Sends batches to the devices, and hands their results back in pieces of any length."""

    def __init__(self, model: Model, devices: list[Any], fields: list[str], options: Options) -> None:
        mesh: Any = Mesh(np.array(devices), ("rows",))
        self.sharding: Any = NamedSharding(mesh, PartitionSpec("rows")) if len(devices) > 1 else None
        self.model = jax.device_put(jax.device_get(model))
        self.fields = fields
        self.options = options
        self.sent = 0
        self.running: collections.deque[tuple[list[jax.Array], int]] = collections.deque()
        widths = {"log_posterior": (model.num_classes,)} | dict.fromkeys(TOP_FIELDS, (options.top or 0,))
        dtypes: Any = {"action": np.int32, "top_indices": np.int32}
        nothing = [np.zeros((0, *widths.get(name, ())), dtypes.get(name, model.dtype)) for name in fields]
        self.ready = collections.deque([nothing])

    def send(self, batch: Batch) -> None:
        # Sparse rows go to one device.
        sharding = None if isinstance(batch.x, SparseRows) else self.sharding
        with jax.set_mesh(sharding.mesh) if sharding else contextlib.nullcontext():
            self._send(batch, sharding)

    def _send(self, batch: Batch, sharding: Any) -> None:
        model, x = self.model, batch.x
        if not isinstance(x, SparseRows):
            model, x = narrowed(model, x, batch.settings.noises)
            # A CPU reads the rows where they lie.
            x = jax.device_put(x, sharding) if sharding or kernels.needs_transfers() else x
        settings = map_row_fields(
            lambda value, _: jax.device_put(as_operand(value, "A value for each row"), sharding),
            batch.settings,
        )
        options = self.options.for_rows(settings, self.sent)
        outputs = run(self.fields, model, x, settings.rule, options)
        for output in outputs:
            output.copy_to_host_async()
        self.sent += batch.filled
        self.running.append((outputs, batch.filled))

    def receive(self, leave: int) -> None:
        while len(self.running) > leave:
            outputs, count = self.running.popleft()
            self.ready.append([np.array(output)[:count] for output in outputs])

    def finished(self, lengths: collections.deque[tuple[int, Any]]) -> Iterator[Any]:
        while lengths and lengths[0][0] <= sum(len(outputs[0]) for outputs in self.ready):
            yield self._take(*lengths.popleft())

    def _take(self, count: int, restore: Any) -> Classification | TopClassification:
        while len(self.ready) > 1 and len(self.ready[0][0]) < max(count, 1):
            first, second = self.ready.popleft(), self.ready.popleft()
            self.ready.appendleft(
                list(map(np.concatenate, zip(first, second, strict=True))) if len(first[0]) else second
            )
        outputs: Any = self.ready[0]
        self.ready[0] = [output[count:] for output in outputs]
        record = TopClassification if self.options.top else Classification
        taken = (output[:count] for output in outputs)
        return record(*(taken if restore is None else map(restore, self.fields, taken)))
