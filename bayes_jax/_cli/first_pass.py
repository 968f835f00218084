"""What `score` must learn from the whole table before it decides a row: its priors, or a limit on risk."""

import sys
import warnings
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from bayes_jax._cli.deciding import Decider
from bayes_jax._cli.outputs import shortened
from bayes_jax._core.disk import temporary_files
from bayes_jax._evaluation.performance import aligned
from bayes_jax._inputs.names import first_few
from bayes_jax._models.model import Model
from bayes_jax._models.operations import with_priors
from bayes_jax._rules.min_risk import min_risk
from bayes_jax._sources.sampling import MAX_CELLS, RowSample
from bayes_jax._validation.prior_shift import estimate_priors


def with_estimated_priors(decider: Decider) -> Model:
    """The model with the class shares of the table's rows. It prints them."""
    model = decider.model
    sample = RowSample(MAX_CELLS // model.num_classes, decider.seed)
    for result, _ in decider.results(min_risk(), posterior=True):
        sample.add(result.log_posterior[result.action >= 0])
    if not sample.seen:
        raise ValueError(f"{decider.reader.path} has no valid row to estimate the priors from.")
    found = estimate_priors(sample.result()[0], model.priors)
    before, after, errors = (np.asarray(shares) for shares in (model.priors, found.priors, found.stderr))
    lines = shortened(list(zip(model.labels, before, after, errors, strict=True)), after, "classes")
    print(aligned([["class", "prior", "estimate", "stderr"], *lines]), end="\n\n", file=sys.stderr)
    if model.corrections() is None:
        warnings.warn(
            "--estimate-priors needs true posteriors. Fit the model with --calibrate.", stacklevel=1
        )
    if vague := [model.labels[c] for c in np.flatnonzero(~np.asarray(found.identified) & (before > 0))]:
        warnings.warn(f"The rows say too little about the shares of {first_few(vague)}.", stacklevel=1)
    if not found.converged:
        warnings.warn("The estimate of the priors did not converge.", stacklevel=1)
    return with_priors(model, after)


def review_threshold(risks: Iterable[Float[np.ndarray, " rows"]], rate: float) -> float:
    """The least risk that at most `rate` of the rows exceed. A NaN counts as a row, and exceeds nothing."""
    with temporary_files() as open_file:
        file = open_file()
        for batch in risks:
            file.write(np.where(np.isnan(batch), -np.inf, batch.astype(float)).tobytes())
        file.flush()
        rows = file.tell() // np.dtype(float).itemsize
        place = rows - 1 - int(np.floor(rate * rows * (1 + 1e-12)))
        if place < 0:
            return -np.inf
        values = np.memmap(file, float, "r+")
        values.partition(place)
        return float(values[place])
