"""The program of `quadratic` on tensor cores, which whitens rows by three products of float16 halves.

Before a row is split, it is moved into a frame: a center is subtracted, and each column is scaled by its
largest weight. One frame serves all forms if it costs few digits. Otherwise each form has its own, about its
mean, and the kernel splits the rows again for each.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float16, Int32

from bayes_jax._core.arrays import safe_divide
from bayes_jax._core.linalg import diagonal
from bayes_jax._kernels.cuda import packing
from bayes_jax._kernels.cuda.program import THREADS, Block, Kernel, Program, one_program
from bayes_jax._kernels.cuda.scoring import density_tables, has_small_head, is_light, scoring_program
from bayes_jax._kernels.memory.tiling import even_part
from bayes_jax._kernels.numerics import halves
from bayes_jax._kernels.numerics.centers import common_center
from bayes_jax._kernels.numerics.units import powers_of_two
from bayes_jax._kernels.operands import Forms
from bayes_jax._kernels.operations import Call

MIN_FEATURES = 16
"""Narrower rows leave most of a tile empty. `make accelerator` times both kernels, on either side of this."""
MAX_FEATURES = 256
"""The halves of a stack of such rows take half of a warp's registers."""
TILE = 16
TILE_BYTES = 4 * TILE**2
MAX_CHUNK_TILES = 16
MAX_CACHED_TILES = 3
"""A form with no more tiles is not worth a barrier."""
MAX_CENTER_DISTANCE = 3
"""A shared center may lie this many times as far from a class's mean as the class's rows do."""
MAX_SCALE_BITS = 8
"""Under shared scales, the weights of a column may differ between the classes by this power of two."""


def _supports(call: Call) -> bool:
    layout = call.parameters.scale.layout
    return has_small_head(call) and layout.dense and not layout.tied and call.rows.x.shape[1] <= MAX_FEATURES


def _program(call: Call) -> Program:
    forms: Forms = call.parameters
    bands = -(-call.rows.x.shape[1] // TILE)
    tiles = bands * (bands + 1) // 2
    chunk = 0 if tiles <= MAX_CACHED_TILES else even_part(tiles, MAX_CHUNK_TILES)
    tables, constants = density_tables(call, partial=False)
    operands = _operands(forms, tiles + -tiles % max(chunk, 1))
    # Each fragment of W that a warp loads serves all its stacks of rows.
    stacks = 4 if bands <= 2 and is_light(call.head) else 2 if bands <= 8 else 1
    constants |= {
        "kRowsPerThread": max(stacks // 2, 1),
        "kThreadsPerRow": max(2 // stacks, 1),
        "kMinBlocks": 4 if bands == 1 else 1,
        "kFormTiles": operands["tiles"].shape[1],
        "kChunkTiles": chunk,
        "kHalfExponent": halves.HALF_EXPONENT,
    }
    # A block reads all of W, so it should have 128 rows at least.
    block = Block(THREADS * constants["kThreadsPerRow"], 2 * chunk * TILE_BYTES)
    return scoring_program(call, "tensor.cuh", operands | tables, constants, block)


def _operands(forms: Forms, tiles: int) -> packing.Operands:
    factors = forms.scale.used_factors()
    means = forms.means
    used = forms.scale.used
    count, features = means.high.shape
    exponents = halves.largest_exponents(factors, axis=1)
    shared = common_center(factors, means)
    is_shared = _can_share_frame(factors, exponents, shared.distances)
    exponents = jnp.where(is_shared, exponents.max(axis=0, keepdims=True), exponents)
    centers = jnp.where(is_shared, shared.point[None], means.high)
    scales = jnp.where(used[None], powers_of_two(exponents[:, 0], factors.dtype), 0)
    steps = (factors * ((centers - means.high) - means.low)[:, None]).sum(axis=-1)
    padding = (0, 0), (0, -features % TILE)
    # A lane has two neighboring outputs from each half of a band.
    steps = jnp.pad(steps, padding).reshape(count, -1, 2, 4, 2).swapaxes(2, 3).reshape(count, -1)
    return {
        "records": packing.sections(packing.form_fields(forms), steps),
        "frames": jnp.hstack([jnp.pad(centers, padding), jnp.pad(scales, padding)]),
        "tiles": _tiles(factors * powers_of_two(-exponents, factors.dtype), tiles),
        "shares_frame": is_shared,
    }


def _can_share_frame(
    factors: Float[Array, "forms d d"],
    exponents: Int32[Array, "forms 1 d"],
    distances: Float[Array, " forms"],
) -> Bool[Array, ""]:
    # The terms that a class's own rows give are at least this large.
    spreads = jnp.sqrt(
        jnp.square(safe_divide(abs(factors), abs(diagonal(factors))[:, None])).sum(axis=(1, 2))
    )
    have_like_scales = (exponents.max(axis=0) - exponents.min(axis=0) <= MAX_SCALE_BITS).all()
    return have_like_scales & (distances <= MAX_CENTER_DISTANCE * spreads).all()


def _tiles(factors: Float[Array, "forms d d"], count: int) -> Float16[Array, "forms tiles 64 8"]:
    """The `Fragment`s of the lower triangle's tiles, and then zeros up to `count` tiles."""
    squares = packing.lower_squares(factors, TILE)
    quads = jnp.pad(
        squares.reshape(*squares.shape[:2], -1, 4), ((0, 0), (0, count - squares.shape[1]), (0, 0), (0, 0))
    )
    return jnp.concatenate(halves.split(quads), axis=-1)


QUADRATIC = Kernel(_supports, one_program(_program), needs_tensor_cores=True)
