"""How `fit` models a table. The model file keeps this, so that `report` can repeat the fit on folds."""

import dataclasses
from argparse import Namespace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from bayes_jax._cli.arguments import DEFAULTS, FAMILIES
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._fitting.accumulator import Accumulator
from bayes_jax._fitting.binned import checked_num_bins
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._models.categorical import Categorical
from bayes_jax._validation.candidates import Candidate

GAUSSIAN_OPTIONS = "covariance_type", "components", "rank", "pooling", "mean_rank", "shrinkage"
LIBRARY_NAMES = {"components": "num_components", "bins": "num_bins", "counts": "poisson"}
"""The options that `Candidate` calls otherwise."""
FLAG_OF_FAMILY = {LIBRARY_NAMES.get(flag, flag): flag for flag in FAMILIES}


@dataclasses.dataclass(frozen=True)
class FitSettings:
    """The fields are the command's options, and the keys of a model file's entry `fit`."""

    covariance_type: str = "full"
    components: int | str = 1
    rank: int | None = None
    pooling: float = 0.0
    mean_rank: int | str | None = None
    shrinkage: float | str = 0.0
    bins: int | str = "auto"
    smoothing: float = 1.0
    seed: int = 0
    priors: str | None = None
    calibrate: bool = False
    folds: int = 5
    groups: str | None = None
    has_error_bars: bool = False
    before_auto: dict[str, Any] | None = None
    """The settings that `--auto` started from, if it chose these."""
    families: tuple[str, ...] = ()
    """For each feature, "gaussian", "categorical", or the option that took it."""

    @classmethod
    def from_options(cls, arguments: Namespace) -> Self:
        """Refuses options that do not go together. The families are not known before the table is read."""
        given: dict[str, Any] = {
            field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(cls)
        }
        given = {name: value for name, value in given.items() if value is not DEFAULTS.get(name)}
        if arguments.auto and (chosen := [name for name in GAUSSIAN_OPTIONS if name in given]):
            raise ValueError(f"--auto chooses --{chosen[0].replace('_', '-')}. Leave one of them out.")
        defaults: dict[str, Any] = {"shrinkage": 0.0 if given.get("components", 1) == 1 else "auto"}
        settings = cls(**defaults | given)
        if settings.is_mixture and len(options := settings.gaussian_options()) > 1:
            raise ValueError(f"--components does not go with {options[1]}. Leave one of them out.")
        if settings.rank is not None and settings.covariance_type not in LowRank.names:
            raise ValueError(
                "--rank needs --covariance-type low_rank or tied_low_rank. For means, pass --mean-rank."
            )
        if not 0 <= settings.pooling <= 1:
            raise ValueError(f"--pooling must be from 0 to 1; got {settings.pooling:g}.")
        if "bins" in given and not arguments.binned:
            raise ValueError("--bins needs --binned, which names the columns.")
        if "folds" in given and not (arguments.auto or settings.calibrate):
            raise ValueError("--folds is for --auto and --calibrate. To test a model, pass it to report.")
        if settings.groups is not None and not (arguments.auto or settings.calibrate):
            raise ValueError("--groups is for --auto and --calibrate. To leave the column out, pass --drop.")
        checked_num_bins(settings.bins)
        return settings

    @property
    def key(self) -> PRNGKeyArray:
        return jax.random.key(np.uint32(self.seed))

    @property
    def is_mixture(self) -> bool:
        return self.components != 1

    def gaussian_options(self) -> list[str]:
        """Those of the options in force which mean nothing without measurements."""
        given = {
            "--components": self.is_mixture,
            f"--covariance-type {self.covariance_type}": self.covariance_type in LowRank.names,
            "--rank": self.rank,
            "--pooling": self.pooling,
            "--mean-rank": self.mean_rank,
        }
        return [option for option, is_given in given.items() if is_given]

    def accumulator(self, family: str, sizes: tuple[int, ...], padded_size: int = 0) -> Accumulator[Any]:
        """An empty one for an entry of `families`. `sizes` are those of the categorical columns."""
        if family == "categorical":
            return CountAccumulator(Categorical, sizes, self.smoothing)
        options = {
            LIBRARY_NAMES.get(own, own): getattr(self, own)
            for own in (*GAUSSIAN_OPTIONS, "bins", "smoothing")
        }
        return Candidate(LIBRARY_NAMES.get(family, family), **options, padded_size=padded_size).accumulator(
            self.key
        )

    def with_candidate(self, candidate: Candidate) -> tuple[str, "FitSettings"]:
        """The settings with that model for its measurements, after the options that would ask for it."""
        if candidate.family == "gaussian":
            changes = {own: getattr(candidate, LIBRARY_NAMES.get(own, own)) for own in GAUSSIAN_OPTIONS}
            flags = []
        else:
            flag = FLAG_OF_FAMILY[candidate.family]
            changes = {"families": tuple(flag if own == "gaussian" else own for own in self.families)}
            changes["smoothing"] = candidate.smoothing * self.smoothing
            changes["bins"] = candidate.num_bins if flag == "binned" else self.bins
            flags = [f"--{flag} all"]
        flags += [
            f"--{name.replace('_', '-')} {value}"
            for name, value in changes.items()
            if name == "covariance_type" or (name != "families" and value != getattr(self, name))
        ]
        return " ".join(flags), dataclasses.replace(self, **changes)
