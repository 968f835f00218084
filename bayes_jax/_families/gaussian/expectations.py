"""The E-step of EM. A row is shared out among its class's components, or among all if it is unlabeled."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import safe_log
from bayes_jax._core.layout import Layout
from bayes_jax._core.points import Points
from bayes_jax._fitting.observed_rows import ObservedRows
from bayes_jax._kernels import Expectations, Forms, LabeledRows, Rows, Scale


def forms_of(
    means: Points,
    covariances: Float[Array, "stack ..."],
    factors: Float[Array, "stack ..."],
    used: Bool[Array, " d"],
    layout: Layout,
    proportions: Float[Array, "classes components"],
) -> Forms:
    """An unused column must be a standard normal about 0."""
    scale = Scale(factors, covariances, used, layout, jnp.zeros(len(used), jnp.int32))
    return Forms(means, scale, log_proportions=safe_log(proportions))


def expect(rows: ObservedRows, forms: Forms, frequencies: Float[Array, " classes"] | None) -> Expectations:
    """If the classes' `frequencies` are given, the class after the last marks an unlabeled row.

    The log-likelihoods then count the frequencies too, and each class gets an equal part of the unlabeled
    rows'.
    """
    observed, forms = _observed(rows, forms)
    classes = jnp.asarray(rows.classes)
    weights = None if rows.weights is None else jnp.asarray(rows.weights)
    found = kernels.component_moments(LabeledRows(observed, classes, weights), forms)
    if frequencies is None:
        return found
    assert forms.log_proportions is not None
    count = len(frequencies)
    log_frequencies = safe_log(frequencies)
    everyone = (forms.log_proportions + log_frequencies[:, None]).reshape(1, -1)
    shared = kernels.component_moments(
        LabeledRows(observed, classes - count, weights), dataclasses.replace(forms, log_proportions=everyone)
    )
    labeled = found.statistics.counts.reshape(count, -1).sum(axis=1)
    return Expectations(
        found.statistics.merge(shared.statistics, forms.scale.layout),
        found.log_likelihoods
        + labeled * jnp.where(labeled > 0, log_frequencies, 0)
        + shared.log_likelihoods / count,
    )


def _observed(rows: ObservedRows, forms: Forms) -> tuple[Rows, Forms]:
    x = jnp.asarray(rows.x)
    plain = Rows(x, None, rows.missing)
    if rows.mixing is not None:
        return kernels.with_sources(plain, forms, jnp.asarray(rows.deviations), jnp.asarray(rows.mixing))
    if rows.deviations is not None:
        return dataclasses.replace(plain, errors=jnp.broadcast_to(rows.deviations, x.shape)), forms
    if rows.covariances is not None:
        return dataclasses.replace(
            plain, errors=jnp.broadcast_to(rows.covariances, (*x.shape, x.shape[1]))
        ), forms
    return plain, forms
