"""Which features drove a decision: how far the log-odds of two classes fall when each is hidden."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import AnyArray, cast_floats, float_dtype, namespace, nan_unless
from bayes_jax._core.checks import host_value, require
from bayes_jax._core.columns import join_columns, take_columns
from bayes_jax._core.rowwise import check_row_axes
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.matching import class_indices
from bayes_jax._inputs.names import Names
from bayes_jax._inputs.sharding import RowLayout, row_layout
from bayes_jax._kernels import Calibration, Rows, bent_gaps
from bayes_jax._models.conditionals import Hidden
from bayes_jax._models.model import Model, check_model
from bayes_jax._noise.base import NoiseInput
from bayes_jax._reasons.inputs import checked_question, conditionals_by_block
from bayes_jax._scoring.driver import RowPriors, Settings, over_rows
from bayes_jax._scoring.inputs import MAXIMUM_A_POSTERIORI

PairInput = ArrayInput | tuple[Hashable, Hashable] | list[Any]


@row_by_row("feature")
def weight_of_evidence(
    model: Model,
    x: ArrayInput,
    *,
    pair: PairInput | None = None,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    memory_budget: int | None = None,
) -> Float[Array, "... features"]:
    """How far the log-odds of one class against another fall if each feature alone is hidden, in nats.

    A positive weight speaks for the first class. The weights sum to the log-likelihood ratio only if the
    features are independent: two that say the same thing each weigh little. For a calibrated model, the
    log-odds are the calibrated ones. It has a closed form, and can be traced and differentiated.

    Args:
        model: any but a `custom` one of several features.
        pair: two labels or two class indices, or `(..., 2)` of either for each row. By default, each row's
            best class and its second best, as `top_classes` gives them. A row whose indices have a negative
            code, such as `REJECT`, gets NaN.
        priors: they choose the default pair, and change no weight.
        noise: `gaussian_noise` on Gaussian classes or mixtures, or `flip_noise`.

    The other arguments are those of `decide`.

    Returns:
        `(..., d)`, in the order of the model's features. A gap weighs 0, a value that rules one of the two
        classes out weighs infinity, and a bad row is all NaN.

    >>> model = bj.gaussian([[0.0, 0.0], [2.0, 1.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.weight_of_evidence(model, [3.0, -1.0]).tolist()
    [4.0, -1.5]
    """
    check_model(model)
    if model.num_classes < 2:
        raise ValueError("weight_of_evidence compares two classes, and the model has one. Add another.")
    question = checked_question("weight_of_evidence", model, x, priors, missing, noise, memory_budget)
    chosen = None if pair is None else checked_pairs(pair, model.labels, question.rows.shape[:-1])
    (best,) = question.score(["top_indices"], MAXIMUM_A_POSTERIORI, top=2)
    model, noises = question.with_noise_folded()
    settings = Settings(MAXIMUM_A_POSTERIORI, RowPriors(), noises, None)
    options = question.options
    layout = row_layout(question.rows, settings)
    return _weigh(
        layout, options.memory_budget, options.missing, model, question.rows, best, chosen, settings
    )


def checked_pairs(pair: PairInput, labels: Names, row_shape: tuple[Any, ...]) -> Int[AnyArray, "... 2"]:
    """Class indices, which are negative for a row that has no pair."""
    index = class_indices(pair, labels, "pair")
    if index.shape[-1:] != (2,) or index.dtype.kind not in "iu":
        raise ValueError(
            "pair must be two labels or two class indices, or have shape (..., 2) for each row; got "
            f"{index.dtype} of shape {index.shape}."
        )
    check_row_axes(index.shape, 1, row_shape, "pair")
    is_known = index < len(labels)
    if index.ndim == 1:
        is_known &= (index >= 0) & (index[0] != index[1])
    require(
        is_known,
        lambda *at: (
            f"pair must be two different labels, or class indices from 0 to {len(labels) - 1}; "
            f"got {host_value(index)[at[:-1]].tolist()}."
        ),
    )
    return namespace(index).where(is_known, index.astype(np.int32), -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _weigh(
    layout: RowLayout | None,
    budget: int | None,
    missing: bool,
    model: Model,
    x: Shaped[Array, "*rows features"],
    best: Int[Array, "*rows 2"],
    chosen: Int[Array, "... 2"] | None,
    settings: Settings,
) -> Float[Array, "*rows features"]:
    model = cast_floats(model, float_dtype(x, model.prior_roots))
    blocks = conditionals_by_block(model, settings.noises)
    corrections = model.corrections()
    if None in blocks:
        raise ValueError(
            "weight_of_evidence needs each feature's density given the others, which this model lacks. If "
            "its columns are independent, build a custom model for each, and join them with independent."
        )
    # The best classes of a bad row are negative.
    pairs = best if chosen is None else jnp.where(best < 0, best, jnp.broadcast_to(chosen, best.shape))
    columns = tuple(columns for columns, _ in model.parts)
    function = functools.partial(_weigh_rows, columns, model.dtype, missing)
    parameters = blocks, None if corrections is None else corrections.calibration
    return over_rows(function, parameters, (x, pairs), settings, layout, budget, is_fused=False)[0]


def _weigh_rows(
    columns: tuple[tuple[int, ...], ...],
    dtype: np.dtype,
    missing: bool,
    parameters: Any,
    rows: tuple[Array, Array],
    settings: Settings,
    _: Array,
) -> list[Array]:
    (blocks, calibration), (x, given) = parameters, rows
    pairs = jnp.maximum(given, 0)
    # Calibration measures each class from the best, so it needs them all.
    chosen = pairs if calibration is None else None
    parts: list[Hidden] = [
        block.hide_each(Rows(take_columns(x, column).astype(dtype), missing=missing), noise, chosen)
        for block, column, noise in zip(blocks, columns, settings.noises, strict=True)
    ]
    if calibration is None:
        weights = [part.falls[:, 0] - part.falls[:, 1] for part in parts]
    else:
        weights = [_calibrated_weights(parts, place, pairs, calibration) for place in range(len(parts))]
    return [nan_unless((given >= 0).all(axis=1, keepdims=True), join_columns(weights, columns))]


def _calibrated_weights(
    parts: list[Hidden], place: int, pairs: Int[Array, "rows 2"], calibration: Calibration
) -> Float[Array, "rows features"]:
    """Those of the block at `place`. The biases and the present priors cancel."""
    others = [part.whole for index, part in enumerate(parts) if index != place]
    rest = sum(others, calibration.log_priors[None])[..., None]
    whole, without, falls = parts[place]

    def bent(scores: Float[Array, "rows classes _"]) -> Float[Array, "rows 2 _"]:
        joint = scores + rest
        of_pair = jnp.take_along_axis(joint, pairs[..., None], axis=1)
        return bent_gaps(joint.max(axis=1, keepdims=True) - of_pair, calibration.curve)

    before = bent(whole[..., None])
    after = bent(without)
    # A class that stays ruled out has no change, and neither has a gap.
    changes = jnp.where((before == after) | (falls == 0).all(axis=1, keepdims=True), 0, after - before)
    return changes[:, 0] - changes[:, 1]
