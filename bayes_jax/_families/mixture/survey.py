"""The passes over the rows before EM: a sample for the seeds, the fences, and each column's moments."""

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_jax._core.arrays import AnyArray, namespace, narrow, widen
from bayes_jax._families.gaussian.column_moments import BY_CELL, ColumnMoments, column_moments
from bayes_jax._families.mixture.sample import Sample, Sampler
from bayes_jax._fitting.copies import copied_weights, find_copies
from bayes_jax._fitting.fences import Fences, fences_of
from bayes_jax._fitting.frame import Frame
from bayes_jax._fitting.observed_rows import Pieces, allowing, working_dtype
from bayes_jax._sources.source import Source

SAMPLE_ROWS, MAX_CLASS_SAMPLE, MIN_ROWS_PER_SEED = 2**16, 4096, 32
"""The seeds come from a sample of about this many rows in all, within these limits for each class."""


def survey(
    source: Source, components: int, key: PRNGKeyArray, *, is_eager: bool, tames: bool
) -> tuple[Sample, Fences | None, ColumnMoments]:
    """All are in the rows' units, and in float64 where that can be had. No frame is known before them.

    If it `tames` wild values, the sample and the moments have their stand-ins.
    """
    schema = source.schema
    classes = len(schema.labels) + schema.has_unlabeled
    dtype = working_dtype(source, is_eager=is_eager)
    with allowing(dtype):
        pieces = Pieces(source, dtype, is_eager=is_eager, numbered=True)
        size = max(min(SAMPLE_ROWS // len(schema.labels), MAX_CLASS_SAMPLE), MIN_ROWS_PER_SEED * components)
        size = size if pieces.only is None else min(size, len(pieces.only.x))
        sample = pieces.sum(Sampler(classes, size + 1), key, BY_CELL).trimmed()
        fences = fences_of(sample.x, sample.adjusted_weights()) if tames else None
        columns = jax.tree.map(widen, column_moments(pieces.with_fences(fences), classes))
    if fences is not None:
        owners = np.arange(classes)[:, None]
        sample = sample._replace(x=fences.tamed(sample.x, owners, sample.noise))
    return sample, fences, columns


def copies_per_row(sample: Sample) -> float:
    """How often the average row of a known sample occurs, counting only copies that chance cannot explain."""
    classes, places = np.nonzero(sample.priorities)
    weights = np.asarray(sample.weights, np.float64)[classes, places]
    firsts = find_copies(np.asarray(sample.x)[classes, places], classes, weights)
    return (
        1.0 if firsts is None else float(np.average(copied_weights(firsts, weights).clip(1), weights=weights))
    )


def survey_in_frame(
    sample: Sample, fences: Fences | None, frame: Frame, dtype: np.dtype
) -> tuple[Sample, Fences | None]:
    def moved(values: Float[AnyArray, "... d"]) -> Float[Array, "... d"]:
        return narrow(frame.rows(values.reshape(-1, values.shape[-1])).reshape(values.shape), dtype)

    scales = namespace(sample).asarray(frame.scales, sample.noise.dtype)[None, None]
    priorities, weights, noise = (
        narrow(part, dtype) for part in (sample.priorities, sample.weights, sample.noise * scales * scales)
    )
    return Sample(priorities, weights, moved(sample.x), noise), fences and Fences(*map(moved, fences))
