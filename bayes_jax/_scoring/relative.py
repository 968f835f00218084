"""The outlier test on a row's distance to a class, less its distance to one Gaussian of all the classes.

What the classes share, such as the length of a text, then cancels (Ren and others, 2021).
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import cast_floats, float_dtype, namespace, widen
from bayes_jax._core.layout import DENSE
from bayes_jax._core.products import einsum, matmul
from bayes_jax._covariance.checks import Naming
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families.gaussian.density import Gaussian, assemble
from bayes_jax._families.gaussian.reduced_rank import ReducedRankGaussian
from bayes_jax._kernels import Head, Rows, Summary
from bayes_jax._models.abilities import Scorer
from bayes_jax._models.model import Model
from bayes_jax._noise.base import Noise
from bayes_jax._scoring.observation import Observation
from bayes_jax._scoring.prepared import Prepared, kept, log_priors_of


def check_relative(model: Model, seen: Observation, noise: Noise | None) -> None:
    (_, density), *others = model.parts
    if others or not isinstance(density, Gaussian | ReducedRankGaussian):
        raise ValueError("outlier_score='relative' needs one Gaussian for each class, over all the columns.")
    if not seen.is_fused(density, True, noise):
        raise ValueError("outlier_score='relative' takes only gaussian_noise, with no mixing.")


def prepared_for_relative(model: Model, x: Any, *, whole: bool) -> Prepared:
    def make() -> Prepared:
        plain = unpacked(model)
        return _prepare(plain, unpacked(_background(plain)), float_dtype(x, model.prior_roots), whole)

    return kept(model, ("relative", x.dtype, whole), make) or make()


def _background(model: Model) -> Gaussian:
    """The Gaussian with the mean and covariance of all classes, in the shares of the calibration."""
    wide = model.parts[0][1].ellipsoids().widened()  # type: ignore[union-attr]
    log_shares = widen(model.corrections().calibration.log_priors)  # type: ignore[union-attr]
    shares = namespace(log_shares, wide).exp(log_shares)
    means = wide.precise_means()
    center = matmul(shares, means - means[:1])[None] + means[:1]
    offsets = means - center
    covariance = wide.covariance.triangular()
    within = covariance.layout.to_dense(covariance.matrices())
    within = within if len(within) == 1 else einsum("c,cij->ij", shares, within)[None]
    total = DENSE.isolate(within + matmul(offsets.T, shares[:, None] * offsets)[None], wide.used, 0.0)
    naming = Naming(("all",), model.feature_names, model.dtype)
    return assemble(center, total, covariance_type_of("full"), naming, given_dtype=total.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _prepare(model: Model, background: Gaussian, dtype: np.dtype, whole: bool) -> Prepared:
    model, background = cast_floats((model, background), dtype)
    scorers = model.parts[0][1].scorer(whole=whole), background.scorer(whole=whole)
    return Prepared(Scorer(_score, scorers), log_priors_of(model), model.corrections())


def _score(rows: Rows, scorers: Any, head: Head) -> Summary:
    classes, background = scorers
    assert head.log_outlier_level is not None
    outputs = {*kernels.outputs_of_block(head, has_distances=True), "squared_mahalanobis"} - {"outlying"}
    found = classes.operation(rows, classes.operands, head.for_scores(*sorted(outputs)))
    alone = Head(jnp.zeros(1, head.dtype), outputs=("squared_mahalanobis",))
    relative = (
        found["squared_mahalanobis"]
        - background.operation(rows, background.operands, alone)["squared_mahalanobis"]
    )
    # A calibration's table holds negative levels, and this maps the distances to those, falling.
    levels = -jnp.exp(jnp.arcsinh(relative / rows.x.shape[1] ** 0.5))
    scores = kernels.scores_of_block(found, has_distances=True)
    return kernels.reduce(dataclasses.replace(scores, outlying=~(levels >= head.log_outlier_level)), head)
