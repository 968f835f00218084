"""What the operations take and give. Rows run along the first axis."""

from bayes_jax._kernels.operands.head import Calibration, Head, Summary
from bayes_jax._kernels.operands.pairs import FactoredClasses, PairList
from bayes_jax._kernels.operands.parameters import (
    MAX_ROUNDING_ERROR,
    Forms,
    Groups,
    Hyperplanes,
    Scale,
    Table,
    Weights,
)
from bayes_jax._kernels.operands.parts import BinEdges, Part
from bayes_jax._kernels.operands.rows import (
    CleanRows,
    Entries,
    LabeledRows,
    Members,
    NoisyRows,
    Rows,
    Scores,
    SplitRows,
    clean_covariances,
    clean_deviations,
    is_usable,
    is_visible,
)

__all__ = [
    "MAX_ROUNDING_ERROR",
    "BinEdges",
    "Calibration",
    "CleanRows",
    "Entries",
    "FactoredClasses",
    "Forms",
    "Groups",
    "Head",
    "Hyperplanes",
    "LabeledRows",
    "Members",
    "NoisyRows",
    "PairList",
    "Part",
    "Rows",
    "Scale",
    "Scores",
    "SplitRows",
    "Summary",
    "Table",
    "Weights",
    "clean_covariances",
    "clean_deviations",
    "is_usable",
    "is_visible",
]
