"""The public fit of mixtures."""

from collections.abc import Iterable
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._core.checks import key_data, refuse_derivatives
from bayes_jax._families.mixture.fitter import MixtureFitter
from bayes_jax._fitting.convergence import MAX_STEPS
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.model import Model
from bayes_jax._noise.base import Noise
from bayes_jax._sources.source import Dataset, read_source

NO_DERIVATIVE = (
    "fit_mixture has no derivative: its seeds jump with the rows. Train the fitted model's leaves instead."
)


@fits_collections(in_tasks=True)
def fit_mixture(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    num_components: int | NamedInput | str,
    key: PRNGKeyArray,
    *,
    covariance_type: str = "full",
    shrinkage: NamedInput | str = "auto",
    num_starts: int = 1,
    init: Model | None = None,
    unlabeled: ArrayInput | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: Noise | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: ArrayInput | None = None,
    return_info: bool = False,
) -> Any:
    """Fits a mixture of Gaussians to each class, by EM from k-means++ seeds.

    With `num_classes` and a fixed `num_components` it works under `jit` and `vmap`. It has no derivative.

    Args:
        num_components: one number, one for each class, or `"auto"`, which picks up to 32 for each class by
            the likelihood of a fifth of its rows. A class with fewer distinct rows gets fewer.
        key: it draws the seeds.
        covariance_type: as in `gaussian_mixture`.
        shrinkage: the share that a prior has in a component of average size. The prior's variances are those
            within the first clusters. `"auto"` is worth a few rows, and adds the variance of each column's
            rounding, which integer features need. 0 is maximum likelihood.
        num_starts: how often to start afresh. Each class keeps its best result.
        init: a mixture to go on from, instead of the seeds. Its padding stays empty, and its labels are the
            default.
        tolerance: a class is done when a step moves its parameters by less, in standard deviations. By
            default 0.01, or with one component that of `fit_gaussian`.
        return_info: returns `(model, info)`. `info` has `.converged`, `.steps`, `.log_likelihood`, which is
            the model's mean `ln p(x | y)`, and `.history`: that less the penalties, before each step and
            after the last. With unlabeled rows, both count `ln p(x, y)` for a labeled row and `ln p(x)` for
            the others. Under tracing, NaN pads the history to `max_steps + 1`.

    The other arguments are those of `fit_gaussian`.

    Returns:
        A model as from `gaussian_mixture`.

    >>> x, y = [[0.0], [0.2], [9.0], [9.2], [4.0], [4.4]], ["out", "out", "out", "out", "in", "in"]
    >>> model = bj.fit_mixture(x, y, {"out": 2, "in": 1}, jax.random.key(0))
    >>> bj.to_labels(model, bj.decide(model, [[0.5], [4.5], [8.5]])).tolist()
    ['out', 'in', 'out']
    """
    if key_data(key).ndim != 1:
        raise ValueError(f"fit_mixture takes one key; got shape {key.shape}.")
    if labels is None and isinstance(init, Model):
        labels = init.labels
    source = read_source(
        x, y, weights, num_classes, labels, missing=missing, noise=noise, unlabeled=unlabeled
    )
    options: Any = shrinkage, num_starts, init, max_steps, tolerance
    refuse_derivatives(NO_DERIVATIVE, _tracers((source.whole, noise, options)))
    fitter = MixtureFitter(num_components, key, covariance_type, *options, reports_likelihood=return_info)
    return fit_model(fitter, source, priors, return_info)


def _tracers(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
