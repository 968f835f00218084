"""What the estimator refuses when its family is not the Gaussian one."""

from collections.abc import Sequence
from typing import Any

from bayes_jax._families import flagged
from bayes_jax._families.registry import family_named, is_mixture
from bayes_jax._inputs.rows import Rows, SparseRows


def is_for_counts(family: object) -> bool:
    return family in flagged().values() and family_named(str(family)).fitter.value_range is not None


def check_options(estimator: Any, *, has_counts: bool) -> None:
    """`has_counts` is False if the bins have left the family no column."""
    family = f"family={estimator.family!r}"
    is_given = {
        "rank": estimator.rank is not None,
        "pooling": estimator.pooling != 0,
        "mean_rank": estimator.mean_rank is not None,
        "num_components": is_mixture(estimator.num_components),
    }
    for name in filter(is_given.get, is_given):
        raise ValueError(f"{name} is for family='gaussian', and not for {family}. Leave one of them out.")
    if estimator.family == "best" and not (estimator.binned is None or estimator.binned is False):
        raise ValueError("family='best' decides which columns to bin. Leave binned out.")
    if not has_counts:
        raise ValueError(
            f"binned takes every column of numbers, so {family} has none. Leave one of them out, or list in "
            "binned only the columns that are not counts."
        )


def check_not_negative(estimator: Any, x: Rows, columns: Sequence[int]) -> None:
    cells: Any = x.canonical().matrix if isinstance(x, SparseRows) else x
    cells = cells if len(columns) == x.shape[1] else cells[:, list(columns)]
    if is_for_counts(estimator.family) and ((cells.data if isinstance(x, SparseRows) else cells) < 0).any():
        raise ValueError(
            f"Negative values in data passed to {type(estimator).__name__}. "
            f"With family={estimator.family!r}, X must hold counts. For measurements, use family='gaussian'."
        )
