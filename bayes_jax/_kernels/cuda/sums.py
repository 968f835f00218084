"""The programs that take weighted sums over rows. Each block has totals of its own, which XLA adds up."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from bayes_jax._core.products import matmul
from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.observed import MAX_FACTORED_FEATURES, MAX_SCALED_FEATURES
from bayes_jax._kernels.cuda.program import LANES, THREADS, Launch, Program
from bayes_jax._kernels.cuda.scoring import MAX_FEATURES
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics import form_sums
from bayes_jax._kernels.numerics.form_sums import Sums
from bayes_jax._kernels.numerics.radial import RadialDensity
from bayes_jax._kernels.numerics.statistics import Expectations
from bayes_jax._kernels.operands import Forms, Rows
from bayes_jax._kernels.operations import Call
from bayes_jax._kernels.reference.component_moments import sorted_tiles

BLOCKS = 1024
"""This many fill the largest card."""
MAX_BLOCK_ROWS = 2**15
"""Longer float32 sums would lose digits."""
MAX_BLOCK_TOTALS = 2**18
"""With more, the totals of enough blocks would not fit beside the rows."""
SCALARS = ("counts", "df", "log_likelihoods")
"""The totals of a form start with these."""
TERM_GROUPS = THREADS // LANES
"""`TermSums` has this many copies of its totals."""
MAX_CLASS_QUADS, MAX_TERM_QUADS = 8, 16
"""A block of `term_sums.cuh` has a thread for each pair of them."""


def _block_rows(rows: int, row_values: int, totals: int) -> int:
    """A block reads more values than it writes."""
    wanted = min(MAX_BLOCK_ROWS, max(1, rows // BLOCKS, totals // row_values))
    return -(-wanted // THREADS) * THREADS


@dataclasses.dataclass(frozen=True)
class FormSummer:
    """The kernel of `form_sums.cuh` for these rows and forms."""

    rows: Rows
    forms: Forms

    @property
    def is_observed(self) -> bool:
        return self.forms.scale.covariances is not None

    @property
    def is_dense(self) -> bool:
        return self.forms.scale.layout.dense or self.rows.has_correlated_errors

    def is_supported(self, block_forms: int) -> bool:
        most = (
            (MAX_FACTORED_FEATURES if self.is_dense else MAX_SCALED_FEATURES)
            if self.is_observed
            else MAX_FEATURES
        )
        is_plain = self.rows.sources is None and not self.forms.scale.is_low_rank
        is_narrow = self.rows.x.shape[1] <= most and len(self.rows.x) < 2**31
        return is_plain and is_narrow and block_forms * math.prod(self.totals_shape()) <= MAX_BLOCK_TOTALS

    def totals_shape(self) -> tuple[int, int]:
        """How many copies of its totals a form has in a block, and their length."""
        features = self.rows.x.shape[1]
        if self.is_dense and not self.is_observed:
            return 1, 16 * _packed(-(-features // 4) + 1, 0)
        return TERM_GROUPS, len(SCALARS) + features + (_packed(features, 0) if self.is_dense else features)

    def block_rows(self, block_forms: int) -> int:
        rows, features = self.rows.x.shape
        return _block_rows(rows, features, block_forms * math.prod(self.totals_shape()))

    def program(self, inputs: dict[str, Any], outputs: dict[str, tuple[int, ...]], blocks: int) -> Program:
        """The inputs are EM's sorted tiles and weights, or else the cotangents of a backward pass."""
        forms = self.forms
        rows, features = self.rows.x.shape
        errors = self.rows.errors
        density = RadialDensity(forms, partial=self.is_observed)
        components = 1 if forms.log_proportions is None else forms.log_proportions.shape[1]
        records = packing.summed_forms(forms, is_dense=self.is_dense, has_errors=errors is not None)
        constants: dict[str, Any] = {
            "RowValue": self.rows.x.dtype,
            "kFeatures": features,
            "kClasses": len(records) // components,
            "kComponents": components,
            "kRowsPerThread": 1,
            "kThreadsPerRow": 1,
            "kRecordLength": records.shape[1],
            "kTotals": math.prod(self.totals_shape()),
            "kDense": self.is_dense,
            "kStudent": forms.df is not None,
            "kCounts": density.log_peaks.shape[1],
            "kWhitened": "order" not in inputs,
        }
        given: dict[str, Any] = {"x": self.rows.x, "records": records, "log_peaks": density.log_peaks}
        if self.is_observed:
            constants |= packing.error_constants(self.rows) | {"kMissing": self.rows.missing}
            used = packing.feature_set(forms.scale.used)
            given |= {"errors": errors, "used": used, "unit_exponents": forms.scale.unit_exponents}
        else:
            given |= {"used": forms.scale.used, "num_used": forms.scale.used.sum(dtype=jnp.int32)}
        optional = "order", "owners", "starts", "ends", "weights", "of_scores", "of_squared", "peak_slopes"
        types = {
            name: jax.ShapeDtypeStruct(outputs[name], np.float32) if name in outputs else None
            for name in ("totals", "of_x", "of_errors")
        }
        file = "observed_sums.cuh" if self.is_observed else "whole_sums.cuh"
        return Program(file, constants, given | dict.fromkeys(optional) | inputs, types, rows, blocks)

    def named(self, totals: Float[Array, "forms length"], coloring: Array, *, whitened: bool) -> Sums:
        """The sums of `form_sums.py`. The kernel's products have the same deviations on both sides."""
        layout = self.forms.scale.layout
        features = np.arange(self.rows.x.shape[1])
        scalars = np.arange(len(SCALARS))
        j, i = np.sort(np.meshgrid(features, features), axis=0)
        if not self.is_dense:
            first = len(SCALARS) + 2 * features
            second = len(SCALARS) + 2 * features + 1
        elif self.is_observed:
            first = len(SCALARS) + features
            second = len(SCALARS) + len(features) + _packed(i, j)
        else:
            scalars = in_squares(scalars, 0)
            first = in_squares(features + 4, 0)
            second = in_squares(i + 4, j + 4)
        sums = dict(zip(SCALARS, totals[:, scalars].T, strict=True))
        deviations = totals[:, first]
        products = layout.pool(totals[:, second])
        if self.is_observed:
            return sums | {"deviations": deviations, "explained": -products}
        if whitened:
            products = matmul(products, coloring.mT) if layout.dense else products * coloring
        return sums | {"deviations": deviations, "products": products}


def _packed(i: Any, j: Any) -> Any:
    return i * (i + 1) // 2 + j


def in_squares(i: Any, j: Any) -> Any:
    """The place of an entry of a lower triangle that is stored in squares of 4 × 4."""
    return 16 * _packed(i // 4, j // 4) + 4 * (i % 4) + j % 4


def sum_by_owner(values: Float[Array, "tiles ..."], owners: Int[Array, " tiles"], count: int) -> Array:
    """Sums the tiles of each of `count` sorted owners, pairwise. A scatter would add them in any order."""
    places = jnp.arange(len(owners), dtype=jnp.int32)

    def only(flags: Array, terms: Array) -> Array:
        return jnp.where(flags.reshape(-1, *[1] * (terms.ndim - 1)), terms, 0)

    def add_later(level: Array, sums: Array) -> Array:
        later = places + (1 << level).astype(jnp.int32)
        return sums + only((later < len(owners)) & (owners[later] == owners), sums[later])

    sums = lax.fori_loop(0, (len(owners) - 1).bit_length(), add_later, values)
    wanted = jnp.arange(count, dtype=owners.dtype)
    firsts = jnp.searchsorted(owners, wanted)
    return only(owners[firsts] == wanted, sums[firsts])


def supports_components(call: Call) -> bool:
    return FormSummer(call.rows.rows, call.parameters).is_supported(call.parameters.log_proportions.shape[1])


def component_moments(call: Call, launch: Launch) -> Expectations:
    forms: Forms = call.parameters
    classes, components = call.parameters.log_proportions.shape
    weights = call.rows.weights
    summer = FormSummer(call.rows.rows, forms)
    size = summer.block_rows(components)
    order, owners, starts, ends = sorted_tiles(call.rows, classes, size)
    inputs: dict[str, Any] = {
        "order": order,
        "owners": owners,
        "starts": starts,
        "ends": jnp.minimum(ends, starts + size),
    }
    inputs["weights"] = None if weights is None else weights.astype(call.dtype)
    shape = (len(owners), components, *summer.totals_shape())
    totals = launch(summer.program(inputs, {"totals": shape}, len(owners)))["totals"].sum(axis=2)
    totals = sum_by_owner(totals, owners, classes).reshape(classes * components, -1)
    coloring = form_sums.colorings(forms.scale)
    sums = summer.named(totals, coloring, whitened=False)
    sums["log_likelihoods"] = sums["log_likelihoods"][::components]
    return form_sums.expectations(sums, forms, coloring if summer.is_observed else None)


def term_sums(
    launch: Launch,
    x: Array,
    of_scores: Float[Array, "rows classes"],
    columns: Int[np.ndarray, " terms"],
    offsets: Float[Array, " terms"],
    value_terms: int,
) -> tuple[Float[Array, "classes terms"], Float[Array, " classes"]]:
    """The sums of the cotangents times each term of `term_sums.cuh`, and alone."""
    rows, classes = of_scores.shape
    terms = len(columns) + 1
    class_quads = even_part(-(-classes // 4), MAX_CLASS_QUADS)
    term_quads = even_part(-(-terms // 4), MAX_TERM_QUADS)
    tiles = -(-classes // (4 * class_quads)) * -(-terms // (4 * term_quads))
    groups = THREADS // (class_quads * term_quads)
    parts = -(-rows // _block_rows(rows * tiles, x.shape[1] + classes, groups * classes * terms))
    constants: dict[str, Any] = {
        "RowValue": x.dtype,
        "kFeatures": x.shape[1],
        "kClasses": classes,
        "kTerms": terms,
        "kValueTerms": value_terms,
        "kClassQuads": class_quads,
        "kTermQuads": term_quads,
    }
    inputs = {"x": x, "of_scores": of_scores, "columns": columns.astype(np.int32), "offsets": offsets}
    outputs = {"totals": jax.ShapeDtypeStruct((parts * groups, classes, terms), np.float32)}
    totals = launch(Program("term_sums.cuh", constants, inputs, outputs, rows, parts * tiles))["totals"].sum(
        axis=0
    )
    return totals[:, :-1], totals[:, -1]
