"""Classes with a density of the user's own."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import float_dtype, nan_unless
from bayes_jax._core.checks import as_count, require
from bayes_jax._core.linalg import diagonal_matrices
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.dense import Dense
from bayes_jax._inputs.arrays import NamedInput, as_leaf
from bayes_jax._inputs.matching import by_class
from bayes_jax._inputs.names import as_labels, as_names
from bayes_jax._kernels import Head, Rows, Scores, Summary
from bayes_jax._models.abilities import FLAT, Proposal
from bayes_jax._models.density import Density
from bayes_jax._models.model import Model

PROPOSAL_DRAWS = 512
NO_MARGINALS = (
    "{} needs the marginal densities, and a custom model has only its joint log_prob. Build a custom model "
    "of the columns that you have; or, if columns are independent, one for each, joined by independent."
)


@final
@pytree
class Custom(Density):
    """See `custom`."""

    attributes = ("params",)

    params: Any
    log_prob: Callable[..., Any] = static()
    sample: Callable[..., Any] | None = static()
    width: int = static()

    @property
    def num_features(self) -> int:
        return self.width

    @property
    def num_classes(self) -> int:
        return len(jax.tree.leaves(self.params)[0])

    @property
    def dtype(self) -> np.dtype:
        return float_dtype(*jax.tree.leaves(self.params))

    def _log_probs(self, rows: Float[Array, "#classes rows features"]) -> Float[Array, "classes rows"]:
        rows = jnp.broadcast_to(rows, (self.num_classes, *rows.shape[1:]))
        values = jax.vmap(functools.partial(_evaluate, self.log_prob))(self.params, rows)
        return nan_unless(self.is_valid(), values)

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        clean = Rows(x, missing=missing).cleaned(head.dtype)
        log_likelihood = self._log_probs(clean.x[None]).T
        if missing:
            # There is only one feature, and a row without it says nothing.
            nothing = nan_unless(self.is_valid(), jnp.zeros((), head.dtype))
            log_likelihood = jnp.where(clean.visible, log_likelihood, nothing)
        return kernels.reduce(Scores(log_likelihood + clean.nan_if_bad()[:, None]), head)

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        if missing and self.width > 1:
            raise ValueError(NO_MARGINALS.format("missing=True"))
        if outliers:
            raise ValueError(
                "outlier_level needs the tail probabilities of the classes, which log_prob does not give. "
                "Compare log_evidence with a low quantile of its values on sampled rows instead."
            )

    def proposal(self) -> Proposal:
        """Gaussians with the moments of a sample. It only places draws, so its fixed key biases nothing."""
        means = zeros = jnp.zeros((self.num_classes, self.width), self.dtype)
        factors = diagonal_matrices(zeros + FLAT)
        if self.sample is not None:
            count = max(PROPOSAL_DRAWS, 8 * self.width)
            rows = self.draw(jax.random.key(0), jnp.arange(self.num_classes).repeat(count))
            rows = lax.stop_gradient(rows).reshape(self.num_classes, count, self.width)
            deviations = rows - rows.mean(axis=1, keepdims=True)
            fitted = Dense.from_matrices(matmul(deviations.mT, deviations) / count).factors()
            found = jnp.isfinite(fitted).all(axis=(1, 2))[:, None]
            means = jnp.where(found, rows.mean(axis=1), 0)
            factors = jnp.where(found[..., None], fitted, factors)

        def log_density(draws: Array, squared: Array, log_dets: Array, count: Array) -> Array:
            return jnp.where(count[None] > 0, self._log_probs(draws.mT), 0)

        covariance = Dense.from_factors(factors, jnp.ones(self.width, bool), tied=False)
        return Proposal(Points(means, zeros), covariance, log_density)

    def is_valid(self) -> Bool[Array, ""]:
        """Parameters may be infinite, as logits and bounds are."""
        return ~jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(self)]).any()

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        sample = self.sample
        if sample is None:
            raise ValueError("Drawing rows from a custom model needs sample=: pass it to custom.")

        def one(row: tuple[Array, PRNGKeyArray]) -> Float[Array, " features"]:
            return jnp.asarray(
                sample(jax.tree.map(lambda leaf: leaf[row[0]], self.params), row[1]), self.dtype
            )

        # It goes in batches, because each row gathers its class's parameters.
        size = 1 + sum(leaf[0].size for leaf in jax.tree.leaves(self.params))
        return lax.map(one, (classes, jax.random.split(key, len(classes))), batch_size=max(1, 2**22 // size))

    def marginal(self, keep: tuple[int, ...]) -> "Custom":
        if keep != tuple(range(self.width)):
            raise ValueError(NO_MARGINALS.format("marginalize"))
        return self


def _log_prob_of_rows(
    log_prob: Callable[..., Any], params: Any, rows: Float[Array, "rows features"]
) -> Float[Array, " rows"]:
    return jax.vmap(log_prob, (None, 0))(params, rows).astype(rows.dtype)


_evaluate = jax.custom_jvp(_log_prob_of_rows, nondiff_argnums=(0,))


@_evaluate.defjvp
def _evaluate_jvp(log_prob: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Outside a density's support its slope may be NaN, so a row from inside stands in there."""

    def guarded(params: Any, rows: Float[Array, "rows features"]) -> Float[Array, " rows"]:
        values = _log_prob_of_rows(log_prob, *lax.stop_gradient((params, rows)))
        if not rows.size:
            return values
        inside = jnp.isfinite(values)
        rows = jnp.where(inside[:, None], rows, lax.stop_gradient(rows[jnp.argmax(inside)])[None])
        params = jax.tree.map(lambda leaf: jnp.where(inside.any(), leaf, lax.stop_gradient(leaf)), params)
        return jnp.where(inside, _log_prob_of_rows(log_prob, params, rows), values)

    return jax.jvp(guarded, primals, tangents)


def custom(
    log_prob: Callable[..., Any],
    params: Any,
    priors: NamedInput | None = None,
    *,
    num_features: int,
    sample: Callable[..., Any] | None = None,
    labels: Iterable[Any] | None = None,
) -> Model:
    """A model whose classes have any density that JAX can compute.

    Args:
        log_prob: `log_prob(params_of_one_class, row)` is the normalized log-density of a `(d,)` row, as a
            scalar. Minus infinity makes the class impossible; NaN makes the row `INVALID`. Each new
            function object compiles anew, so define it once.
        params: a pytree of arrays, whose first axes all run over the classes.
        priors: as in `gaussian`.
        num_features: `d`.
        sample: `sample(params_of_one_class, key)` draws one row. `sample`, `bayes_error` and other Monte
            Carlo results need it, and it makes Monte Carlo over noise more precise.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.params`.

    >>> def log_prob(rate, row):
    ...     return jax.scipy.stats.poisson.logpmf(row, rate).sum()
    >>> model = bj.custom(log_prob, jnp.array([[2.0], [9.0]]), num_features=1)
    >>> bj.decide(model, [[4], [5], [-1]]).tolist()
    [0, 1, -3]
    """
    if not (callable(log_prob) and (sample is None or callable(sample))):
        raise ValueError(
            "custom takes the function log_prob first, then its params; sample is a function too."
        )
    width = as_count(num_features, "num_features")
    labels = None if labels is None else as_names(labels, None, "labels")
    params = jax.tree.map(lambda leaf: as_leaf(by_class(leaf, "params", labels), "params"), params)
    leaves = jax.tree.leaves(params)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].shape[:1] in ((), (0,)):
        raise ValueError(
            "Each leaf of params must be an array with the classes on its first axis; "
            f"got shapes {[leaf.shape for leaf in leaves]}. A list counts as a pytree, not as an array."
        )
    names = as_labels(labels, len(leaves[0]))
    dtype = float_dtype(*leaves)
    for leaf in leaves:
        require(~jnp.isnan(leaf), lambda c, *_: f"The params of class {names[c]!r} have NaN.")
    one_class = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), params)
    value = jax.eval_shape(log_prob, one_class, jax.ShapeDtypeStruct((width,), dtype))
    if getattr(value, "shape", None) != ():
        raise ValueError(
            f"log_prob must return a scalar for a row of shape ({width},); got {value}. Sum its terms."
        )
    if sample is not None:
        row = jax.eval_shape(lambda params: sample(params, jax.random.key(0)), one_class)
        if getattr(row, "shape", None) != (width,):
            raise ValueError(f"sample must return one row of shape ({width},); got {row}.")
    return Model.of(Custom(params, log_prob, sample, width), priors, names)
