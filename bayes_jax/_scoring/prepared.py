"""Keeps what scoring works out from a model alone, such as its log-priors, for the model's next call.

The compiled call is then one operation and nothing else. With a native kernel, XLA has no code to generate
for a new batch size, and runs the call on the caller's thread.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.anchors import unpacked
from bayes_jax._core.arrays import cast_floats, float_dtype, is_concrete, safe_log
from bayes_jax._core.pytree import pytree
from bayes_jax._models.abilities import Scorer
from bayes_jax._models.corrections import Corrections
from bayes_jax._models.model import Model
from bayes_jax._scoring.driver import Settings
from bayes_jax._scoring.observation import Observation

MAX_KEPT_BYTES = 2**29
"""A larger model is prepared within each call, so that its parameters are not held twice."""

# Models are immutable, so an entry holds for as long as its model lives.
_kept: weakref.WeakKeyDictionary[Model, dict[Any, Any]] = weakref.WeakKeyDictionary()


@pytree
class Prepared:
    scorer: Scorer
    log_priors: Float[Array, " classes"]
    correction: Any

    def corrections(self) -> Corrections | None:
        return self.correction


def log_priors_of(model: Model) -> Float[Array, " classes"]:
    return safe_log(jnp.asarray(model.priors))


def prepared(model: Model, x: Any, *, whole: bool) -> Prepared | None:
    """The model, ready for rows like `x`, or None if it cannot be kept. It must have one fused block."""
    if isinstance(x, jax.core.Tracer):
        return None
    return kept(
        model, (x.dtype, whole), lambda: _prepare(unpacked(model), float_dtype(x, model.prior_roots), whole)
    )


def as_one_call(
    model: Model, observations: Sequence[Observation], settings: Settings, outputs: Sequence[str]
) -> Prepared | None:
    """All the model's blocks as the parts of one operation, if a GPU could fuse them."""
    is_plain = settings.rule.outlier_level is None and all(noise is None for noise in settings.noises)
    if not (is_plain and len(set(observations)) == 1 and kernels.prefers_native_cuda()):
        return None
    parts = tuple(
        density.operand_in_table(columns, observations[0].missing, outputs)
        for columns, density in model.parts
    )
    if any(part is None for part in parts):
        return None
    return Prepared(Scorer(kernels.blocks, parts), log_priors_of(model), model.corrections())


def kept_unpacked(model: Model) -> Model:
    """The model with plain arrays, unless they would have to be worked out on the host for each call."""
    found = kept(model, ("unpacked",), lambda: unpacked(model))
    return found or (model if is_concrete(model) else unpacked(model))


def kept(model: Model, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
    """What `make` works out from the model, once for each `key`; or None if that cannot be kept."""
    # Under a mesh, the results would be tied to its devices.
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    of_model = _kept.setdefault(model, {})
    key = (*key, jax.enable_x64.value)
    if key not in of_model:
        found = make() if _can_keep(model) else None
        if not is_concrete(found):
            return None
        of_model[key] = found
    return of_model[key]


def _can_keep(model: Model) -> bool:
    """NumPy leaves could be written to, and traced ones have no values."""
    leaves = jax.tree.leaves(model)
    are_fixed = is_concrete(leaves) and all(isinstance(leaf, jax.Array) for leaf in leaves)
    return are_fixed and sum(leaf.nbytes for leaf in leaves) <= MAX_KEPT_BYTES


@functools.partial(jax.jit, static_argnums=(1, 2))
def _prepare(model: Model, dtype: np.dtype, whole: bool) -> Prepared | None:
    model = cast_floats(model, dtype)
    scorer = model.parts[0][1].scorer(whole=whole)
    return None if scorer is None else Prepared(scorer, log_priors_of(model), model.corrections())
