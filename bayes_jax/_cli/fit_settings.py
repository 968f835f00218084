"""How `fit` models a table. The model file keeps this, so that `report` can repeat the fit on folds."""

import dataclasses
import math
from argparse import Namespace
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from bayes_jax._cli.arguments import DEFAULTS
from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._covariance.types import covariance_type_of
from bayes_jax._families import FAMILIES, flagged
from bayes_jax._families.binned.fitter import checked_num_bins
from bayes_jax._families.blocks.fitter import joint_fitter
from bayes_jax._families.low_rank.fitter import MAX_DEFAULT_RANK
from bayes_jax._families.mixture import search as mixture_search
from bayes_jax._families.registry import fitter_for, name_of
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._inputs.names import Names

GAUSSIAN_OPTIONS = "covariance_type", "components", "rank", "pooling", "mean_rank", "shrinkage"
MAX_PARAMETERS = 2**26

LIBRARY_NAMES = {"components": "num_components", "bins": "num_bins"}
"""The options that the fitters call otherwise."""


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
    tree: dict[str, Any] | None = None
    """The options of a tree that `--auto` chose."""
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
            field.name: getattr(arguments, field.name, None)
            for field in dataclasses.fields(cls)
            if field.name != "tree"
        }
        given = {name: value for name, value in given.items() if value is not DEFAULTS.get(name)}
        if arguments.auto and (chosen := [name for name in GAUSSIAN_OPTIONS if name in given]):
            raise ValueError(f"--auto chooses --{chosen[0].replace('_', '-')}. Leave one of them out.")
        is_plain = given.get("components", 1) == 1 and given.get("mean_rank") != "auto"
        defaults: dict[str, Any] = {"shrinkage": 0.0 if is_plain else "auto"}
        settings = cls(**defaults | given)
        if settings.is_mixture and len(options := settings.gaussian_options()) > 1:
            raise ValueError(f"--components does not go with {options[1]}. Leave one of them out.")
        if settings.rank is not None and settings.covariance_type not in LowRank.names:
            raise ValueError(
                "--rank needs --covariance-type low_rank or tied_low_rank. For means, pass --mean-rank."
            )
        if not 0 <= settings.pooling <= 1:
            raise ValueError(f"--pooling must be from 0 to 1; got {settings.pooling:g}.")
        if "bins" in given and not (arguments.binned or arguments.tree):
            raise ValueError("--bins needs --binned or --tree, which names the columns.")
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

    @property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        """The places of each family's features among all, in the order of a model's blocks."""
        return {
            entry: tuple(k for k, family in enumerate(self.families) if family == entry)
            for name, listing in FAMILIES.items()
            if (entry := listing.flag or name) in self.families or (name == "tree" and self.tree)
        }

    def fitter(self, names: Names, sizes: tuple[int, ...], padded_size: int = 0) -> Fitter:
        """`sizes` has the number of values of each categorical column."""
        options = {LIBRARY_NAMES.get(name, name): value for name, value in vars(self).items()}
        options |= {"key": self.key, "padded_size": padded_size} | (self.tree or {})
        blocks = (
            (
                columns,
                fitter_for(
                    flagged().get(entry, entry),
                    **options,
                    num_categories=sizes if entry == "categorical" else None,
                ),
            )
            for entry, columns in self.blocks.items()
        )
        return joint_fitter(blocks, names)

    def with_candidate(self, candidate: Fitter) -> tuple[str, "FitSettings"]:
        """The settings with that model for its measurements, after the options that would ask for it."""
        options = candidate.options
        flags = []
        changes = {
            name: options[LIBRARY_NAMES.get(name, name)]
            for name in (*GAUSSIAN_OPTIONS, "smoothing", "bins")
            if LIBRARY_NAMES.get(name, name) in options
        }
        if "smoothing" in changes:
            changes["smoothing"] *= self.smoothing
        if flag := FAMILIES[name_of(candidate)].flag:
            flags.append(f"--{flag} all")
        flags += [
            f"--{name.replace('_', '-')} {value}"
            for name, value in changes.items()
            if name == "covariance_type" or value != getattr(self, name)
        ]
        if flag == "tree":
            changes["tree"] = {
                name: options[name] for name in ("link_smoothing", "num_states", "has_hub", "is_second")
            }
            flags += [f"({options['num_states']} states)"] * bool(options["num_states"])
            flags += ["(with a hub)"] * options["has_hub"]
            flags += ["(second tree)"] * options["is_second"]
        families = tuple(flag if flag and entry == "gaussian" else entry for entry in self.families)
        return " ".join(flags), dataclasses.replace(self, **changes, families=families)

    def check_size(self, classes: int, measurements: int, categories: int) -> None:
        forms = classes * (
            mixture_search.CANDIDATES[-1] if self.components == "auto" else int(self.components)
        )
        if self.covariance_type in LowRank.names:
            covariances = 1 if self.covariance_type == LowRank.names[True] else forms
            size = covariances * measurements * (1 + min(self.rank or MAX_DEFAULT_RANK, measurements))
        else:
            size = math.prod(covariance_type_of(self.covariance_type).shape(forms, measurements))
        size += classes * categories
        if size > MAX_PARAMETERS:
            raise ValueError(
                f"This model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}. "
                f"Pass --covariance-type diag, tied or tied_low_rank, "
                f"or {'fewer --components, or ' * (forms > classes)}"
                "--drop some columns."
            )
