"""The families of densities, each in a folder, and their list. It imports none, so that `--help` is quick."""

from typing import Any, NamedTuple


class Listing(NamedTuple):
    family: Any
    """The `Family`, or the name of a module that has it as `FAMILY` and is imported on first use."""
    flag: str | None = None
    """The command line's option for it. A family that has one is also a `family=` of the estimator."""
    title: str = ""
    """What `bayes-jax fit` calls its columns."""
    purpose: str = ""
    """The option's help."""


FAMILIES = {
    "gaussian": Listing(f"{__name__}.gaussian.family"),
    "low_rank": Listing(f"{__name__}.low_rank.fitter"),
    "mixture": Listing(f"{__name__}.mixture.family"),
    "student_t": Listing(f"{__name__}.student_t.fitter"),
    "categorical": Listing(f"{__name__}.discrete.categorical"),
    "binned": Listing(
        f"{__name__}.binned.fitter", "binned", "binned", "cut these into bins, if they are skewed or spiky"
    ),
    "tree": Listing(
        f"{__name__}.tree.fitter",
        "tree",
        "binned, in a tree",
        "cut these into bins, and link them and the categories in a tree",
    ),
    "poisson": Listing(
        f"{__name__}.counts.poisson", "counts", "Poisson", "take these as independent Poisson counts"
    ),
    "multinomial": Listing(
        f"{__name__}.counts.multinomial",
        "multinomial",
        "multinomial",
        "take these as shares of a row's total, as words are",
    ),
    "bernoulli": Listing(
        f"{__name__}.discrete.bernoulli",
        "bernoulli",
        "Bernoulli",
        "take these as independent flags of 0 or 1",
    ),
}
"""A model's blocks, and the candidates of `fit_best`, come in this order."""


def flagged() -> dict[str, str]:
    """The name of the family behind each of the command line's options."""
    return {listing.flag: name for name, listing in FAMILIES.items() if listing.flag}
