"""The fit of a table that mixes measurements with categories."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, final

import numpy as np

from bayes_jax._collections.fitting import fits_collections
from bayes_jax._families.binned.fitter import BinnedFitter
from bayes_jax._families.blocks.density import join
from bayes_jax._families.discrete.categorical import CategoricalFitter
from bayes_jax._families.gaussian.fit import gaussian_fitter
from bayes_jax._fitting.convergence import MAX_STEPS, TOLERANCE, merge_info
from bayes_jax._fitting.fitter import Fitter
from bayes_jax._fitting.running import fit_model
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import column_indices
from bayes_jax._inputs.names import Names, describe_column, first_few
from bayes_jax._inputs.schema import stray_words
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model
from bayes_jax._sources.source import Dataset, Source, read_source
from bayes_jax._sources.training_set import Schema, TrainingSet


@fits_collections(in_tasks=True)
def fit_independent(
    x: ArrayInput | Dataset,
    y: ArrayInput | str,
    *,
    categorical: Sequence[Any] | ArrayInput | None = None,
    binned: Sequence[Any] | ArrayInput | bool | None = None,
    num_bins: int | str = "auto",
    covariance_type: str = "full",
    shrinkage: NamedInput | str | None = None,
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
) -> Model:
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
    noise = gaussian_block_noise(noise)
    source = read_source(x, y, weights, num_classes, labels, encode_text=True, missing=missing, noise=noise)
    measured, coded = split_columns(source.schema, categorical)
    measured, cut = split_binned(source.schema, measured, binned)
    if noise is not None and not measured:
        raise ValueError("noise is for Gaussian columns, and there is none.")
    gaussian = gaussian_fitter(
        covariance_type, shrinkage, ddof, rank, pooling, mean_rank, max_steps, tolerance
    )
    blocks = (
        (measured, gaussian),
        (coded, CategoricalFitter(smoothing, num_categories)),
        (cut, BinnedFitter(smoothing, num_bins=num_bins)),
    )
    fitter = BlocksFitter(tuple(block for block in blocks if block[0]), source.schema.feature_names)
    return fit_model(fitter, source, priors, return_info)


def gaussian_block_noise(noise: Any) -> Any:
    """A fit also takes the list that scoring does, which has None for the other blocks."""
    is_list = isinstance(noise, list | tuple) and noise and all(of_block is None for of_block in noise[1:])
    return noise[0] if is_list else noise


@final
@dataclasses.dataclass(frozen=True, eq=False)
class BlocksFitter(Fitter):
    """Hands each block of columns to its fitter. Those that only sum share one pass over the rows."""

    blocks: tuple[tuple[tuple[int, ...], Fitter], ...]
    feature_names: Names | None = None

    @property
    def parts(self) -> tuple[tuple[tuple[int, ...], Fitter], ...]:
        return self.blocks

    def with_parts(self, parts: Sequence[Fitter]) -> "BlocksFitter":
        return BlocksFitter(
            tuple(zip(dict(self.blocks), parts, strict=True)),
            self.feature_names,
            info=functools.reduce(merge_info, (part.info for part in parts)),
            goes_on=any(part.goes_on for part in parts),
        )

    def start(self, source: Source) -> "BlocksFitter":
        return self.with_parts([part.start(source.select(columns)) for columns, part in self.blocks])

    def settled(self, source: Source) -> "BlocksFitter":
        return self.with_parts([part.settled(source.select(columns)) for columns, part in self.blocks])

    def statistics(self, batch: TrainingSet) -> list[Any]:
        return [
            part.statistics(batch.select(columns)) if part.goes_on else None for columns, part in self.blocks
        ]

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        each = zip(self.blocks, first, second, strict=True)
        return [part.merge(*pair) if part.goes_on else None for (_, part), *pair in each]

    def update(self, total: list[Any]) -> "BlocksFitter":
        each = zip(self.blocks, total, strict=True)
        return self.with_parts([part.update(sums) if part.goes_on else part for (_, part), sums in each])

    def finish(self) -> Density:
        return self.model().density

    def model(self, priors: NamedInput | None = None) -> Model:
        joined = join([(columns, part.model(priors)) for columns, part in self.blocks])
        return dataclasses.replace(joined, feature_names=self.feature_names)


def joint_fitter(blocks: Iterable[tuple[tuple[int, ...], Fitter]], feature_names: Names | None) -> Fitter:
    """One block gives its family's plain model. Bins stay a block, where users find their edges."""
    (columns, first), *others = filled = with_categories_absorbed(list(blocks))
    if others or list(columns) != sorted(columns) or isinstance(first, BinnedFitter):
        return BlocksFitter(filled, feature_names)
    return first


def with_categories_absorbed(
    blocks: Sequence[tuple[tuple[int, ...], Fitter]],
) -> tuple[tuple[tuple[int, ...], Fitter], ...]:
    """A family that links measurements with categories takes the categorical block's columns too.

    Blocks that are left with no columns are dropped.
    """
    for (coded, categorical), (columns, fitter) in itertools.permutations(blocks, 2):
        joined = tuple(sorted(coded + columns))
        if (
            coded
            and isinstance(categorical, CategoricalFitter)
            and (wider := fitter.absorbing(tuple(map(joined.index, coded)), categorical))
        ):
            blocks = [
                (joined, wider) if block[1] is fitter else block
                for block in blocks
                if block[1] is not categorical
            ]
            break
    return tuple(block for block in blocks if block[0])


def split_columns(schema: Schema, categorical: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the measurements, and of the columns that are `categorical` or have categories.

    Numerals with a stray word among them are refused.
    """
    count = schema.num_features
    named = (
        ()
        if categorical is None
        else column_indices(categorical, count, schema.feature_names, "categorical", minimum=0)
    )
    coded = dict.fromkeys([*named, *(j for j, values in enumerate(schema.categories or ()) if values)])
    for j, values in enumerate(schema.categories or ()):
        if values and j not in named and (words := stray_words(values)):
            raise ValueError(
                f"The {describe_column(j, schema.feature_names)} holds numbers, but also {first_few(words)}. "
                "Convert it to numbers, with NaN for a gap; or, for categories, list it in categorical."
            )
    return tuple(j for j in range(count) if j not in coded), tuple(coded)


def split_binned(
    schema: Schema, measured: tuple[int, ...], binned: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the `measured` columns that stay Gaussian, and of those that are `binned`."""
    if binned is None or isinstance(binned, bool | np.bool_):
        return ((), measured) if binned else (measured, ())
    chosen = set(column_indices(binned, schema.num_features, schema.feature_names, "binned", minimum=0))
    if coded := chosen.difference(measured):
        raise ValueError(
            f"The {describe_column(min(coded), schema.feature_names)} is categorical, so it cannot be "
            "binned. Leave it out of binned."
        )
    return tuple(j for j in measured if j not in chosen), tuple(sorted(chosen))
