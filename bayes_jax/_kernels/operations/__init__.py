"""What the kernel layer can compute. Back ends keep tables of these objects, and never test their names."""

from bayes_jax._kernels.operations.base import Backward, Call, Operation, ResultTypes
from bayes_jax._kernels.operations.blocks import BLOCKS
from bayes_jax._kernels.operations.pairs import PAIR_BEST_BETAS, PAIR_EXPONENTS, PAIR_UNION
from bayes_jax._kernels.operations.scoring import (
    LINEAR,
    LOOKUP,
    QUADRATIC,
    QUADRATIC_OBSERVED,
    QUADRATIC_SAMPLED,
    REDUCE,
    TRUE_ROWS,
)
from bayes_jax._kernels.operations.sums import COMPONENT_MOMENTS, MOMENTS, SPARSE_SUMS

__all__ = [
    "BLOCKS",
    "COMPONENT_MOMENTS",
    "LINEAR",
    "LOOKUP",
    "MOMENTS",
    "PAIR_BEST_BETAS",
    "PAIR_EXPONENTS",
    "PAIR_UNION",
    "QUADRATIC",
    "QUADRATIC_OBSERVED",
    "QUADRATIC_SAMPLED",
    "REDUCE",
    "SPARSE_SUMS",
    "TRUE_ROWS",
    "Backward",
    "Call",
    "Operation",
    "ResultTypes",
]
