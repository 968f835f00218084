"""A model of a table that mixes measurements with categories."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias, final

import numpy as np

from bayes_jax._fitting.accumulator import (
    MAX_STEPS,
    TOLERANCE,
    Accumulator,
    check_mergeable,
    fit_and_report,
    merge_info,
)
from bayes_jax._fitting.binned import BinAccumulator, checked_num_bins
from bayes_jax._fitting.counts import CountAccumulator
from bayes_jax._fitting.em import FitInfo
from bayes_jax._fitting.gaussian import gaussian_accumulator
from bayes_jax._fitting.training_set import TrainingSet, training_set
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import column_indices
from bayes_jax._inputs.names import Names, describe_column, first_few, pick
from bayes_jax._inputs.schema import stray_words
from bayes_jax._models.categorical import Categorical
from bayes_jax._models.independent import Independent, join

Blocks: TypeAlias = Sequence[tuple[tuple[int, ...], Accumulator[Any]]]
"""Each pair has the positions of a block's columns in a row, and its accumulator."""


def fit_independent(
    x: ArrayInput,
    y: ArrayInput,
    *,
    categorical: Sequence[Any] | ArrayInput | None = None,
    binned: Sequence[Any] | ArrayInput | bool | None = None,
    num_bins: int | str = "auto",
    covariance_type: str = "full",
    shrinkage: NamedInput | str = 0.0,
    pooling: ArrayInput = 0.0,
    rank: int | None = None,
    mean_rank: int | str | None = None,
    ddof: ArrayInput = 1,
    smoothing: ArrayInput = 1.0,
    num_categories: int | NamedInput | None = None,
    priors: NamedInput | None = None,
    weights: ArrayInput | None = None,
    num_classes: int | None = None,
    labels: Iterable[Any] | None = None,
    missing: bool = False,
    noise: Any = None,
    max_steps: int = MAX_STEPS,
    tolerance: ArrayInput = TOLERANCE,
    return_info: bool = False,
) -> Any:
    """Fits one Gaussian block to the measurements, and one categorical block to the other columns.

    Measurements that are `binned` form a third block. It can be traced and differentiated as `fit_gaussian`
    and `fit_categorical` can, except that bins need known rows, labels and weights.

    Args:
        categorical: the columns of numbers that hold codes, by position, name or mask. Columns of text,
            Booleans or pandas' `category` are categorical in any case.
        binned: the measurements to cut into bins of about equal weight, by position, name or mask; or True
            for all. This suits skewed or spiky columns. Each is independent of the others within a class,
            and adds the log-probability of its bin to `log_likelihood`. The end bins have no outer limit.
        num_bins: the most that a column gets. `"auto"` takes the power of 2, up to 256, with which the
            binned columns best predict each training row when it is left out.
        rank, pooling, mean_rank: as in `fit_gaussian`, for the Gaussian block alone.
        num_categories: one number, or one for each categorical column: first those of `categorical`, in
            its order, and then any others. A dict or Series is matched by column name.
        noise: `gaussian_noise` in the Gaussian columns.

    The other arguments are those of `fit_gaussian` and `fit_categorical`.

    Returns:
        An `independent` model. Its blocks are the Gaussian, the categorical and the binned one, leaving out
        any that has no columns. The last has `.edges` and `.probabilities`, with an array for each column.

    >>> rows = [[1.0, "red"], [2.0, "red"], [1.5, "blue"], [4.0, "blue"]]
    >>> model = bj.fit_independent(rows, ["a", "a", "b", "b"])
    >>> [columns for columns, _ in model.blocks], bj.decide(model, [[3.0, "red"]]).tolist()
    ([(0,), (1,)], [1])
    >>> model = bj.fit_independent([[0.0], [0.0], [1.0], [9.0]], [0, 0, 1, 1], binned=True, num_bins=2)
    >>> model.blocks[0].model.edges
    (array([0.5]),)
    """
    data = training_set(x, y, weights, num_classes, labels, encode_text=True, missing=missing)
    measured, coded = split_columns(data, categorical)
    measured, cut = split_binned(data, measured, binned)
    checked_num_bins(num_bins)
    gaussian = gaussian_accumulator(
        covariance_type,
        shrinkage,
        ddof,
        max_steps,
        tolerance,
        rank=rank,
        pooling=pooling,
        mean_rank=mean_rank,
    )
    counts = CountAccumulator(Categorical, num_categories, smoothing)
    noise = gaussian_block_noise(noise)
    if noise is not None and not measured:
        raise ValueError("noise is for Gaussian columns, and there is none.")

    parts = (measured, gaussian), (coded, counts), (cut, BinAccumulator(num_bins, smoothing))
    blocks = tuple((columns, part) for columns, part in parts if columns)
    accumulator = IndependentAccumulator(blocks, data.feature_names)
    return fit_and_report(accumulator, data._replace(noise=noise), priors, return_info)


def gaussian_block_noise(noise: Any) -> Any:
    """A fit also takes the list that scoring does, which has None for the other blocks."""
    is_list = isinstance(noise, list | tuple) and noise and all(own is None for own in noise[1:])
    return noise[0] if is_list else noise


@final
@dataclasses.dataclass(frozen=True, eq=False)
class IndependentAccumulator(Accumulator[Independent]):
    """Hands each block of columns to an accumulator of its own."""

    blocks: Blocks
    feature_names: Names | None = None

    @property
    def info(self) -> FitInfo | None:
        return functools.reduce(merge_info, (part.info for _, part in self.blocks))

    def update(self, data: TrainingSet) -> Self:
        blocks = tuple((columns, part.update(data.select(columns))) for columns, part in self.blocks)
        return dataclasses.replace(self, blocks=blocks)

    def merge(self, other: "IndependentAccumulator") -> Self:
        check_mergeable("blocks", list(dict(self.blocks)), list(dict(other.blocks)))
        theirs = dict(other.blocks)
        blocks = tuple((columns, part.merge(theirs[columns])) for columns, part in self.blocks)
        return dataclasses.replace(self, blocks=blocks)

    def finish(self, priors: NamedInput | None = None) -> Independent:
        models = [
            (columns, part.finish(priors).with_feature_names(pick(self.feature_names, columns)))
            for columns, part in self.blocks
        ]
        return join(models, models[0][1].prior_roots, self.feature_names)


def joint_accumulator(blocks: Blocks, feature_names: Names | None) -> Accumulator[Any]:
    """One block gives its family's own model. Bins stay a block, where users find their edges."""
    (columns, first), *others = blocks
    if others or list(columns) != sorted(columns) or isinstance(first, BinAccumulator):
        return IndependentAccumulator(tuple(blocks), feature_names)
    return first


def split_columns(
    data: TrainingSet,
    categorical: Any,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the measurements, and of the columns that are `categorical` or have categories.

    Numerals with a stray word among them are refused.
    """
    count = data.x.shape[1]
    named = (
        ()
        if categorical is None
        else column_indices(categorical, count, data.feature_names, "categorical", minimum=0)
    )
    coded = dict.fromkeys([*named, *(j for j, values in enumerate(data.categories or ()) if values)])
    for j, values in enumerate(data.categories or ()):
        if values and j not in named and (words := stray_words(values)):
            raise ValueError(
                f"The {describe_column(j, data.feature_names)} holds numbers, but also {first_few(words)}. "
                "Convert it to numbers, with NaN for a gap; or, for categories, list it in categorical."
            )
    return tuple(j for j in range(count) if j not in coded), tuple(coded)


def split_binned(
    data: TrainingSet, measured: tuple[int, ...], binned: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the `measured` columns that stay Gaussian, and of those that are `binned`."""
    if binned is None or isinstance(binned, bool | np.bool_):
        return ((), measured) if binned else (measured, ())
    chosen = set(column_indices(binned, data.x.shape[1], data.feature_names, "binned", minimum=0))
    if coded := chosen.difference(measured):
        raise ValueError(
            f"The {describe_column(min(coded), data.feature_names)} is categorical, so it cannot be binned. "
            "Leave it out of binned."
        )
    return tuple(j for j in measured if j not in chosen), tuple(sorted(chosen))
