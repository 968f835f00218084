"""The few most probable classes of each row."""

from jaxtyping import Array, Float, Int32

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import Keys
from bayes_jax._core.checks import as_count
from bayes_jax._core.pytree import exportable, pytree
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.model import Model, check_model
from bayes_jax._noise.base import NoiseInput
from bayes_jax._scoring.inputs import Options, run

TOP_FIELDS = ["top_indices", "top_log_posterior"]


@exportable
@pytree
class TopClasses:
    """What `top_classes` returns."""

    indices: Int32[Array, "*rows top"]
    log_posterior: Float[Array, "*rows top"]


@pytree
class TopClassification:
    """What `stream` yields with `top`: the fields of `classify`, and those of `top_classes`."""

    action: Int32[Array, " rows"]
    risk: Float[Array, " rows"]
    confidence: Float[Array, " rows"]
    log_evidence: Float[Array, " rows"]
    indices: Int32[Array, "rows top"]
    log_posterior: Float[Array, "rows top"]


@row_by_row("rank")
def top_classes(
    model: Model,
    x: ArrayInput,
    k: int,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> TopClasses:
    """Each row's `k` most probable classes, with no array of rows × classes. Arguments are as in `decide`.

    Returns:
        A record with `.indices` and `.log_posterior`, both `(..., k)`, best first. Of equals, the lower index
        comes first. The posteriors are among all classes. A bad row has `INVALID` and NaN.

    >>> model = bj.gaussian([[0.0], [2.0], [5.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.top_classes(model, [[4.0], [0.5]], 2).indices.tolist()
    [[2, 1], [0, 1]]
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget, top=checked_top(model, k, "k"))
    return TopClasses(*run(TOP_FIELDS, model, x, None, options))


def checked_top(model: Model, count: int, name: str) -> int:
    check_model(model)
    top = as_count(count, name)
    if top > model.num_classes:
        raise ValueError(f"{name} must be at most {model.num_classes}, the number of classes; got {top}.")
    return top
