"""Finds a family by its name or its density, and builds its fitter from a front end's options."""

import importlib
import numbers
from typing import Any

from bayes_jax._covariance.low_rank import LowRank
from bayes_jax._families import FAMILIES
from bayes_jax._fitting.family import Family
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._models.density import Density


def family_named(name: str) -> Family:
    listed = FAMILIES[name].family
    return importlib.import_module(listed).FAMILY if isinstance(listed, str) else listed


def family_of(density: Density) -> Family | None:
    return next((family for family in map(family_named, FAMILIES) if type(density) in family.densities), None)


def name_of(fitter: Fitter) -> str:
    return next(name for name in FAMILIES if family_named(name).fitter is type(fitter))


def densities_by_file_name() -> dict[str | None, type[Density]]:
    return {kind.file_name: kind for name in FAMILIES for kind in family_named(name).densities}


def is_mixture(num_components: object) -> bool:
    return not (isinstance(num_components, numbers.Integral) and num_components == 1)


def fitter_for(family: str, **options: Any) -> Fitter:
    """The family's fitter, with those of the `options` that it has. They may ask for a kind of Gaussians."""
    if family == "gaussian" and is_mixture(options.get("num_components", 1)):
        family = "mixture"
    elif family == "gaussian" and options.get("covariance_type") in LowRank.names:
        family = "low_rank"
    return family_named(family).fitter.from_options(options)
