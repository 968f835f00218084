"""The part of the conformance table that holds backward passes against the reference's derivatives."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from bayes_jax import _kernels as kernels
from tests import conformance as table
from tests.conformance import GAPS_AND_BARS, Case

POSTERIORS = ("log_posterior", "posterior")
DENSITIES = ("log_discriminant", "log_evidence", "log_posterior")
DISTANCES = ("log_likelihood", "squared_mahalanobis")
RISKS = ("risk", "confidence", "log_evidence")


def _case(outputs, *arguments, plans=(), **options):
    return Case(*arguments, plans=plans, differentiated=outputs, **options)


def _given_scores(case, rng):
    """Blocks hand `reduce` their relative scores, log-likelihoods and distances apart."""
    scores = np.float32(rng.normal(size=(3, table.ROWS, case.classes)) * 3)
    scores[:2, 0, 0], scores[:2, 1, -1], scores[:2, 2] = np.nan, -np.inf, -np.inf
    head = kernels.Head(np.float32(-rng.random(case.classes)), outputs=case.differentiated)
    yield table._trial_of(case, "bad scores", kernels.reduce, kernels.Scores(*scores), head)


def _like(name, outputs):
    return dataclasses.replace((table.CASES | table.CPU_CASES)[name], plans=(), differentiated=outputs)


CASES = {
    f"gradient, {name}": case
    for name, case in {
        "full": _case(POSTERIORS + DENSITIES[:2], table._elliptical, 3, 7, plans=("cpu",)),
        "full, priors by row": _case(
            DENSITIES, table._elliptical, 3, 2, rule="costs by row", dtype=np.float64
        ),
        "full, risks": _case(RISKS, table._elliptical, 3, 4, rule="costs"),
        "calibrated": _like("calibrated", POSTERIORS),
        "diagonal": _case(DENSITIES, table._elliptical, 9, 5, "diag", rows_dtype=jnp.bfloat16),
        "tied": _case(POSTERIORS, table._elliptical, 3, 4, "tied"),
        "tied diagonal, distances": _case(DISTANCES, table._elliptical, 3, 4, "tied_diag"),
        "reduced rank": _like("tied, reduced rank", DENSITIES),
        "Student-t": _case(DENSITIES + DISTANCES, table._student_t, 3, 4),
        "Student-t, tied, gaps": _case(DENSITIES, table._student_t, 3, 3, "tied", observed="gaps"),
        "gaps": _case(DENSITIES, table._elliptical, 3, 7, observed="gaps"),
        "error bars": _case(DENSITIES, table._elliptical, 3, 5, observed=GAPS_AND_BARS),
        "error bars, diagonal": _case(DENSITIES, table._elliptical, 3, 4, "diag", observed=GAPS_AND_BARS),
        "error covariances": _like("error covariances", POSTERIORS),
        "mixtures": _case(DENSITIES, table._mixtures, 3, 4),
        "mixtures, tied, error bars": _case(DENSITIES, table._mixtures, 3, 4, "tied", observed="error bars"),
        "binary": _case(DENSITIES, table._discrete, 3, 5, "binary"),
        "binary, gaps": _like("binary, gaps", POSTERIORS),
        "counts, gaps": _like("counts, gaps", DENSITIES),
        "categorical, gaps": _like("categorical, gaps", DENSITIES),
        "given scores": _case(DENSITIES + DISTANCES, _given_scores, 3, 0, plans=("cpu",)),
        "moments": _like("moments", ("means", "covariances")),
        "moments, tied diagonal": _like("moments, float64", ("means", "covariances")),
        "sparse": _like("sparse, few outputs", ("sums",)),
        "true rows": _like("true rows", ("mean",)),
        "moments of components": _like("moments of components", ("means", "scatter", "log_likelihoods")),
    }.items()
}
_OF_THE_REFERENCE = ("given scores", "sparse", "true rows", "moments of components", "error covariances")
GPU_CASES = {
    name: case
    for name, case in CASES.items()
    if case.dtype is np.float32 and not name.endswith(_OF_THE_REFERENCE)
} | {
    "gradient, the widest": _case(DENSITIES, table._elliptical, 2, 63),
    "gradient, many terms": _case(POSTERIORS, table._discrete, 37, 49, "binary"),
}
"""The GPU kernels serve these."""
