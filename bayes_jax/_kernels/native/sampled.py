"""What the CPU and GPU kernels of `quadratic_sampled` share. They give the `Sums` of each row's weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.operands import NoisyRows, Summary
from bayes_jax._kernels.operations import Call, ResultTypes
from bayes_jax._kernels.sampling import importance
from bayes_jax._kernels.sampling.posterior_fit import NEWTON_STEPS
from bayes_jax._kernels.sampling.shapes import StudentTShape, noise_shape


def has_known_draws(call: Call) -> bool:
    """The kernels repeat JAX's own draws, which they know for the default generator alone."""
    rows: NoisyRows = call.rows
    is_default = rows.key_implementation == "threefry2x32" and jax.threefry_partitionable.value
    return is_default and 2 * rows.num_samples < 2**31


def counts(call: Call) -> dict[str, int]:
    """The whole numbers that the method depends on."""
    classes, features = call.parameters.means.high.shape
    chunks, chunk_pairs = importance.chunk_draws(classes, features, call.rows.num_samples)
    return {
        "refinements": noise_shape(call.rows.family, call.rows.df).refinements,
        "newton_steps": NEWTON_STEPS,
        "fitted_df": importance.fitted_df(features),
        "chunks": chunks,
        "chunk_pairs": chunk_pairs,
    }


def operands(call: Call) -> dict[str, Any]:
    """The rows, and the highest log-densities of the noise, of a fit's feature, and of the classes."""
    rows: NoisyRows = call.rows
    heavy_tailed = StudentTShape(jnp.full(1, counts(call)["fitted_df"], call.dtype))
    return {
        "x": rows.x,
        "scales": rows.scales,
        "df": rows.df,
        "visible": rows.visible,
        "keys": rows.keys,
        # XLA would take long to fold a large array of plain zeros.
        "noise_peaks": noise_shape(rows.family, rows.df).log_density(0 * rows.x),
        "fitted_peak": heavy_tailed.log_density(jnp.zeros(1, call.dtype))[0],
        "log_peaks": RadialDensity(call.parameters, partial=True).log_peaks,
    }


def sum_types(call: Call) -> ResultTypes:
    """The sums that the call's outputs need."""
    wanted = call.result_types()
    by_class = jax.ShapeDtypeStruct((call.num_rows, len(call.parameters.means.high)), call.dtype)
    sums = {"squares": "ess", "products": "error_covariance", "batches": "error_deviations"}
    return {"scale": by_class, "total": by_class} | {
        name: wanted[output] for name, output in sums.items() if output in wanted
    }


def finish(call: Call, found: dict[str, Any]) -> Summary:
    pairs = counts(call)["chunks"] * counts(call)["chunk_pairs"]
    # Squares that no output needs get a stand-in, which XLA drops.
    sums = importance.Sums(**{"squares": found["total"]} | found)
    estimates = jax.vmap(functools.partial(importance.Sums.estimate, pairs=pairs))(sums)
    return importance.as_summary(*estimates, call.head.outputs)
