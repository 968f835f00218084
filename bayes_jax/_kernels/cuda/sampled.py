"""The program of `quadratic_sampled`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._core.linalg import diagonal_matrices
from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.program import THREADS, Program
from bayes_jax._kernels.cuda.scoring import MAX_FACTORED_FEATURES
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.units import forms_in_units, log_volume, scale_columns
from bayes_jax._kernels.operands import NoisyRows, Summary
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.sampling import importance
from bayes_jax._kernels.sampling.posterior_fit import NEWTON_STEPS
from bayes_jax._kernels.sampling.shapes import StudentTShape, noise_shape

FAMILIES = ("gaussian", "laplace", "uniform", "student_t")
"""They are in the order of `Family` in `noise.cuh`."""
MAX_SHARED_VALUES = 47 * 256


def supports(call: Call) -> bool:
    """The kernel repeats JAX's own draws, which it knows for the default generator alone."""
    rows: NoisyRows = call.rows
    classes, features = call.parameters.means.high.shape
    for_each_class = features * (features + 1) // 2 + 4 * features + 2 * THREADS + classes + 20
    return (
        rows.key_implementation == "threefry2x32"
        and jax.threefry_partitionable.value
        and features <= MAX_FACTORED_FEATURES
        and classes * for_each_class <= MAX_SHARED_VALUES
        and max(call.num_rows, 2 * rows.num_samples) < 2**31
    )


def program(call: Call) -> Program:
    rows: NoisyRows = call.rows
    # The kernel reads the precisions, which would overflow in some units.
    forms = forms_in_units(call.parameters)
    classes, features = forms.means.high.shape
    used, exponents = forms.scale.used, forms.scale.unit_exponents
    assert exponents is not None
    chunks, size = importance.chunk_draws(classes, features, rows.num_samples)
    shape, fitted_df = noise_shape(rows.family, rows.df), importance.fitted_df(features)
    fitted_peak = StudentTShape(jnp.full(1, fitted_df, call.dtype)).log_density(jnp.zeros(1, call.dtype))
    records = packing.sampled_forms(forms)
    constants = {
        "kFeatures": features,
        "kClasses": classes,
        "kStudent": forms.df is not None,
        "kFamily": FAMILIES.index(rows.family),
        "kRefinements": shape.refinements,
        "kNewtonSteps": NEWTON_STEPS,
        "kFittedDf": fitted_df,
        "kChunks": chunks,
        "kChunkPairs": size,
        "kRecordLength": records.shape[1],
    }
    inputs = {
        "x": scale_columns(rows.x, -exponents),
        "scales": scale_columns(rows.scales, -exponents),
        "df": rows.df,
        "keys": rows.keys,
        # XLA would take a minute to fold a sum over plain zeros.
        "noise_peaks": jnp.where(used[None], shape.log_density(0 * rows.x), 0).sum(axis=1),
        "fitted_peak": fitted_peak,
        "records": records,
        "log_peaks": RadialDensity(forms, partial=False).log_peaks
        - log_volume(exponents.sum(dtype=jnp.int32), call.dtype),
        "used": packing.feature_set(used),
    }
    by_class = jax.ShapeDtypeStruct((call.num_rows, classes), call.dtype)
    by_pair = jax.ShapeDtypeStruct((call.num_rows, classes, classes), call.dtype)
    outputs = {
        "scale": by_class,
        "total": by_class,
        "squares": by_class if "ess" in call.head.outputs else None,
        "products": by_pair if "error_covariance" in call.head.outputs else None,
    }
    return Program("sampled.cuh", constants, inputs, outputs, call.num_rows, blocks=call.num_rows)


def finish(call: Call, found: dict[str, Any]) -> Summary:
    classes, features = call.parameters.means.high.shape
    pairs = int(np.prod(importance.chunk_draws(classes, features, call.rows.num_samples)))
    # Sums that no output needs get stand-ins, which XLA drops.
    stand_ins = {"squares": found["total"], "products": diagonal_matrices(found["total"])}
    estimates = jax.vmap(functools.partial(importance.Sums.estimate, pairs=pairs))(
        importance.Sums(**stand_ins | found)
    )
    return importance.as_summary(*estimates, call.head.outputs)
