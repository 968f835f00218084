"""The public scoring functions."""

from jaxtyping import Array, Float, Int32

from bayes_jax._collections.scoring import row_by_row
from bayes_jax._core.arrays import Keys
from bayes_jax._core.pytree import exportable, pytree
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._models.model import Model
from bayes_jax._noise.base import NoiseInput
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.inputs import Options, run


@exportable
@pytree
class Classification:
    """What `classify` returns."""

    action: Int32[Array, " *rows"]
    risk: Float[Array, " *rows"]
    """The action's expected cost. For a reject that has no cost, and an outlier, that of the best choice."""
    confidence: Float[Array, " *rows"]
    """The largest posterior."""
    log_evidence: Float[Array, " *rows"]
    log_posterior: Float[Array, "*rows classes"] | None = None


def classification_fields(posterior: bool) -> list[str]:
    return ["action", "risk", "confidence", "log_evidence"] + (["log_posterior"] if posterior else [])


@row_by_row()
def decide(
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Int32[Array, "..."]:
    """The action for each row: an index from 0, or `REJECT`, `OUTLIER` or `INVALID`.

    Args:
        model: the class densities and priors.
        x: `(..., d)`, of any real dtype. A DataFrame is matched by column name if the model has names.
        rule: from `min_risk`, or from a solver such as `minimax`. Without one, the most probable class.
        priors: instead of the model's: `(C,)`, or `(..., C)` with one set for each row.
        missing: reads NaN, and a categorical code of -1, as not observed, and integrates that feature
            out. Otherwise such a row is `INVALID`.
        noise: measurement noise in `x`, from `gaussian_noise` or a sibling. For an `independent`
            model, a list with one noise or None for each block.
        key: for a randomized rule, or noise with no closed form: one key for the batch, or one for each row.
        num_samples: Monte Carlo draws for each row and class.
        memory_budget: about how many bytes of working memory to use, beyond inputs and outputs.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.decide(model, [[0.5], [1.5], [float("nan")]]).tolist()
    [0, 1, -3]
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return run(["action"], model, x, rule, options)[0]


@row_by_row("label")
def classify(
    model: Model,
    x: ArrayInput,
    rule: Rule | None = None,
    *,
    posterior: bool = False,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Classification:
    """`decide`, with what lay behind each decision, in one pass over the rows.

    Returns:
        A record with `.action`; `.risk`, the action's expected cost; `.confidence`, the largest
        posterior; `.log_evidence`; and, if `posterior` is set, `.log_posterior`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> result = bj.classify(model, [1.0], bj.min_risk(reject_cost=0.25))
    >>> int(result.action), float(result.risk), float(result.confidence)
    (-1, 0.25, 0.5)
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return Classification(*run(classification_fields(posterior), model, x, rule, options))


@row_by_row("label")
def log_likelihood(
    model: Model,
    x: ArrayInput,
    *,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "... classes"]:
    """`ln p(x | class)`; NaN for a bad row. Arguments are as in `decide`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> np.asarray(bj.log_likelihood(model, [0.0])).round(3)
    array([-0.919, -2.919], dtype=float32)
    """
    options = Options(None, missing, noise, key, num_samples, memory_budget)
    return run(["log_likelihood"], model, x, None, options)[0]


@row_by_row("label")
def log_discriminant(
    model: Model,
    x: ArrayInput,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "... classes"]:
    """`ln p(x | class) + ln P(class)`; NaN for a bad row. Arguments are as in `decide`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> np.asarray(bj.log_discriminant(model, [0.0])).round(3)
    array([-1.612, -3.612], dtype=float32)
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return run(["log_discriminant"], model, x, None, options)[0]


@row_by_row("label")
def log_posterior(
    model: Model,
    x: ArrayInput,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "... classes"]:
    """`ln P(class | x)`, never clipped; NaN for a bad row. Arguments are as in `decide`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.log_posterior(model, [1001.0]).tolist()
    [-2000.0, 0.0]
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return run(["log_posterior"], model, x, None, options)[0]


@row_by_row("label")
def posterior(
    model: Model,
    x: ArrayInput,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "... classes"]:
    """`P(class | x)`; NaN for a bad row. Arguments are as in `decide`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> np.asarray(bj.posterior(model, [1.0], priors=[0.9, 0.1])).round(3)
    array([0.9, 0.1], dtype=float32)
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return run(["posterior"], model, x, None, options)[0]


@row_by_row()
def log_evidence(
    model: Model,
    x: ArrayInput,
    *,
    priors: NamedInput | None = None,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "..."]:
    """`ln p(x)`, the density of the mixture of all classes; NaN for a bad row. Arguments are as in `decide`.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> np.asarray(bj.log_evidence(model, [1.0])).round(3)
    np.float32(-1.419)
    """
    options = Options(priors, missing, noise, key, num_samples, memory_budget)
    return run(["log_evidence"], model, x, None, options)[0]


@row_by_row("label")
def squared_mahalanobis(
    model: Model,
    x: ArrayInput,
    *,
    missing: bool = False,
    noise: NoiseInput = None,
    key: Keys | None = None,
    num_samples: int = 1024,
    memory_budget: int | None = None,
) -> Float[Array, "... classes"]:
    """`(x - μ)' Σ⁻¹ (x - μ)` for each class; NaN for a bad row. Arguments are as in `decide`.

    For Student-t classes `Σ` is the scale matrix. The blocks of an `independent` model that have a distance
    add theirs.

    >>> model = bj.gaussian([[0.0], [2.0]], 1.0, covariance_type="tied_spherical")
    >>> bj.squared_mahalanobis(model, [3.0]).tolist()
    [9.0, 1.0]
    """
    options = Options(None, missing, noise, key, num_samples, memory_budget)
    return run(["squared_mahalanobis"], model, x, None, options)[0]
