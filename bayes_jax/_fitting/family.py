"""What the registry holds of a family, and what it tells a family that is asked for its fitters."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from bayes_jax._fitting.convergence import warn_unless_converged
from bayes_jax._fitting.driver import run_fitter
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.priors import class_priors
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.density import Density
from bayes_jax._sources.source import InMemory
from bayes_jax._sources.training_set import TrainingSet

MAX_WORK = 2**37
"""A candidate is tried if its fit, or its scoring of all rows, takes up to about this many products."""

EM_STEPS = 50
"""An iterative fit counts as this many passes over the rows."""

MIN_WIDE_FEATURES = 32
"""From here on, a table may gain from factors, or be one of words."""
CANNOT_EXTEND = (
    "add_classes cannot extend Student-t classes, trees, custom classes, or mixtures with a tied covariance. "
    "Fit or build the model again, with all its classes."
)


class Profile(NamedTuple):
    """What decides which models are worth trying on a table's measurements."""

    rows: int
    features: int
    classes: int
    smallest_class: int
    passes: int
    """How often a Gaussian fit reads the rows."""
    is_sparse: bool
    has_noise: bool
    are_counts: bool
    """Sparse values that are not negative are taken for counts, such as words' weights, whole or not."""
    are_flags: bool
    key: PRNGKeyArray
    coded: int
    """The number of categorical columns beside the `features`."""

    @property
    def may_be_measurements(self) -> bool:
        return not (self.is_sparse and self.are_counts)

    def affords(self, products_per_row: float, passes: int = 1) -> bool:
        return self.rows * products_per_row * passes <= MAX_WORK


class NewClasses(NamedTuple):
    """The rows and the options of `add_classes`, for one block."""

    data: TrainingSet
    shrinkage: NamedInput | str | None
    ddof: ArrayInput
    smoothing: ArrayInput
    key: Any
    old_priors: Float[np.ndarray, " old_classes"]
    """The model's own."""
    priors: Float[np.ndarray, " classes"]
    """Those that were given for all classes, old and then new."""

    def run(self, fitter: Fitter) -> Any:
        """The fitter, once it has read the rows. A class with none is refused."""
        fitter = run_fitter(fitter, InMemory(self.data))
        warn_unless_converged(fitter.info)
        class_priors(fitter.summary.counts, None, self.data.labels, traced=False)
        return fitter


class Family(NamedTuple):
    fitter: type[Fitter]
    densities: tuple[type[Density], ...]
    """Those that model files may hold."""
    candidates: Callable[[Profile], Iterable[Fitter]] = lambda _: ()
    """The fitters that `fit_best` should try, with the simpler ones first."""
    extend: Callable[[Any, NewClasses], tuple[Density, Density]] | None = None
    """For `add_classes`: the old densities with room for the new classes, and those of the new classes."""
