"""All speed: a few operations on arrays, each with a plain reference, its back ends, and one dispatcher.

The rest of the package uses only the names below, and knows nothing of tiles or platforms.
"""

from bayes_jax._kernels.accuracy import forms_rounding_error, weights_rounding_error
from bayes_jax._kernels.calls import (
    blocks,
    component_moments,
    linear,
    lookup,
    moments,
    quadratic,
    quadratic_observed,
    quadratic_sampled,
    reduce,
    sparse_sums,
    true_rows,
)
from bayes_jax._kernels.dispatch.choice import current_choice, kernels, prefers_native_cuda, using
from bayes_jax._kernels.host.rows import flat_rows, joined, without_copy
from bayes_jax._kernels.memory.devices import (
    batch_bytes,
    has_float64,
    in_float64,
    is_on_accelerator,
    is_on_host,
    needs_transfers,
)
from bayes_jax._kernels.memory.tiling import fold_rows, map_rows
from bayes_jax._kernels.native.library import register_early
from bayes_jax._kernels.numerics.calibration import bent_gaps
from bayes_jax._kernels.numerics.codes import MISSING_CODE, as_codes, bin_codes, coded_rows
from bayes_jax._kernels.numerics.components import mix_components
from bayes_jax._kernels.numerics.joint import (
    NEED_LOG_LIKELIHOOD,
    combined,
    joint_scores,
    outputs_of_block,
    scores_of_block,
)
from bayes_jax._kernels.numerics.outputs import TIE_ULPS
from bayes_jax._kernels.numerics.radial import LOG_SQRT_2PI, RadialDensity
from bayes_jax._kernels.numerics.sources import with_sources
from bayes_jax._kernels.numerics.statistics import Expectations, Statistics, center_by_class
from bayes_jax._kernels.numerics.tied import with_hyperplanes, with_subspace
from bayes_jax._kernels.numerics.units import (
    column_exponents,
    exponents_of,
    forms_in_units,
    powers_of_two,
    scale_columns,
    scale_covariances,
    unit_exponents,
)
from bayes_jax._kernels.operands import (
    BinEdges,
    Calibration,
    CleanRows,
    Entries,
    FactoredClasses,
    Forms,
    Head,
    LabeledRows,
    Members,
    NoisyRows,
    Part,
    Rows,
    Scale,
    Scores,
    SplitRows,
    Summary,
    Table,
    Weights,
    clean_covariances,
    clean_deviations,
    is_visible,
)
from bayes_jax._kernels.pair_calls import UNION_GRADIENT, pair_best_betas, pair_exponents, pair_log_union
from bayes_jax._kernels.reference.pairs import FactoredPair
from bayes_jax._kernels.sampling.channel import Channel, additive_channel
from bayes_jax._kernels.sampling.groups import ClassIndex, group_size, integrate, map_classes
from bayes_jax._kernels.sampling.importance import (
    ChunkWeigher,
    Sampling,
    average,
    chunk_draws,
    chunk_weigher,
    error_outputs,
)
from bayes_jax._kernels.sampling.shapes import NoiseShape, NormalShape, noise_shape

__all__ = [
    "LOG_SQRT_2PI",
    "MISSING_CODE",
    "NEED_LOG_LIKELIHOOD",
    "TIE_ULPS",
    "UNION_GRADIENT",
    "BinEdges",
    "Calibration",
    "Channel",
    "ChunkWeigher",
    "ClassIndex",
    "CleanRows",
    "Entries",
    "Expectations",
    "FactoredClasses",
    "FactoredPair",
    "Forms",
    "Head",
    "LabeledRows",
    "Members",
    "NoiseShape",
    "NoisyRows",
    "NormalShape",
    "Part",
    "RadialDensity",
    "Rows",
    "Sampling",
    "Scale",
    "Scores",
    "SplitRows",
    "Statistics",
    "Summary",
    "Table",
    "Weights",
    "additive_channel",
    "as_codes",
    "average",
    "batch_bytes",
    "bent_gaps",
    "bin_codes",
    "blocks",
    "center_by_class",
    "chunk_draws",
    "chunk_weigher",
    "clean_covariances",
    "clean_deviations",
    "coded_rows",
    "column_exponents",
    "combined",
    "component_moments",
    "current_choice",
    "error_outputs",
    "exponents_of",
    "flat_rows",
    "fold_rows",
    "forms_in_units",
    "forms_rounding_error",
    "group_size",
    "has_float64",
    "in_float64",
    "integrate",
    "is_on_accelerator",
    "is_on_host",
    "is_visible",
    "joined",
    "joint_scores",
    "kernels",
    "linear",
    "lookup",
    "map_classes",
    "map_rows",
    "mix_components",
    "moments",
    "needs_transfers",
    "noise_shape",
    "outputs_of_block",
    "pair_best_betas",
    "pair_exponents",
    "pair_log_union",
    "powers_of_two",
    "prefers_native_cuda",
    "quadratic",
    "quadratic_observed",
    "quadratic_sampled",
    "reduce",
    "register_early",
    "scale_columns",
    "scale_covariances",
    "scores_of_block",
    "sparse_sums",
    "true_rows",
    "unit_exponents",
    "using",
    "weights_rounding_error",
    "with_hyperplanes",
    "with_sources",
    "with_subspace",
    "without_copy",
]
