"""Classes with a density of the user's own."""

from collections.abc import Callable, Iterable
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.arrays import PriorsInput, as_array, float_dtype, nan_unless
from bayes_jax._core.checks import as_count, require
from bayes_jax._core.points import Points
from bayes_jax._core.products import matmul
from bayes_jax._core.pytree import pytree, static
from bayes_jax._inputs.schema import Names, as_labels
from bayes_jax._kernels.xla.distances import Tile
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.base import Continuous, Guide, NoiseMethod, OutlierTest, PartialScorer, Scorer, Scores
from bayes_jax._models.noise import CustomNoise, check_for_measurements
from bayes_jax._models.priors import prior_roots
from bayes_jax._models.whitening import DenseWhitening

GUIDE_DRAWS = 512
FLAT = 1e-15
"""The inverse deviation of a guide that knows nothing."""
NO_MARGINALS = (
    "{} needs the marginal densities, and a custom model has only its joint log_prob. Build a custom model "
    "of the columns that you have; or, if columns are independent, one for each, joined by independent."
)


@final
@pytree
class Custom(Continuous):
    """See `custom`."""

    has_distances = False

    params: Any
    prior_roots: Float[Array, " classes"]
    log_prob: Callable[..., Any] = static()
    sample: Callable[..., Any] | None = static()
    width: int = static()
    labels: Names = static()
    feature_names: Names | None = static(default=None)

    @property
    def num_features(self) -> int:
        return self.width

    def _log_probs(
        self, rows: Float[Array, "#classes rows features"], plan: Plan
    ) -> Float[Array, "classes rows"]:
        def evaluate(params: Any, rows: Float[Array, "rows features"]) -> Float[Array, " rows"]:
            return jax.vmap(self.log_prob, (None, 0))(params, rows).astype(rows.dtype)

        def guarded(params: Any, rows: Float[Array, "rows features"]) -> Float[Array, " rows"]:
            """Outside a density's support its slope may be NaN, so a row from inside stands in there."""
            values = evaluate(*lax.stop_gradient((params, rows)))
            inside = jnp.isfinite(values)
            rows = jnp.where(inside[:, None], rows, lax.stop_gradient(rows[jnp.argmax(inside)]))
            params = jax.tree.map(lambda leaf: jnp.where(inside.any(), leaf, lax.stop_gradient(leaf)), params)
            return jnp.where(inside, evaluate(params, rows), values)

        one_class = guarded if plan.differentiable and rows.size else evaluate
        rows = jnp.broadcast_to(rows, (self.num_classes, *rows.shape[1:]))
        return jax.vmap(one_class)(self.params, rows) + nan_unless(self.is_valid(), jnp.zeros((), rows.dtype))

    def scorer(self, plan: Plan) -> Scorer:
        def score(x: Tile) -> Scores:
            flat = self._log_probs(plan.fence(x.reshape(1, -1, self.width)), plan)
            log_likelihood = plan.fence_scores(flat.reshape(self.num_classes, *x.shape[:2]))
            # On a tuned plan, nothing else keeps a density that ignores a NaN from hiding it.
            marks = nan_unless(jnp.isfinite(x).all(axis=-1), jnp.zeros((), x.dtype))
            return Scores.of(log_likelihood).shifted(marks)

        return score

    def rounding(self, plan: Plan) -> None:
        return None

    def row_values(self, plan: Plan) -> int:
        """A guess: a density usually makes a few values from each of its parameters."""
        size = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        return 4 * self.num_classes * self.width + min(size, 256 * self.num_classes * self.width)

    def partial_scorer(self, plan: Plan) -> PartialScorer:
        if self.width > 1:
            raise ValueError(NO_MARGINALS.format("missing=True"))
        whole = self.scorer(plan)

        def score(x: Tile, visible: Bool[Array, "blocks lanes 1"], noise: None) -> Scores:
            unseen = nan_unless(self.is_valid(), jnp.zeros((), x.dtype))
            return Scores.of(jnp.where(visible[..., 0], whole(x).log_likelihood, unseen))

        return score

    def partial_row_values(self, plan: Plan, *, noisy: bool) -> int:
        return self.row_values(plan)

    def noise_method(self, noise: Any, *, prefer_sampling: bool = False) -> NoiseMethod:
        """Custom noise may be for counts or codes, where draws placed by a Gaussian would be wrong."""
        check_for_measurements(noise)
        return "direct" if isinstance(noise, CustomNoise) else "guided"

    def guide(self) -> Guide:
        """From the moments of a sample. It only places draws, so its fixed key biases nothing."""
        shape = (self.num_classes, self.width)
        means = zeros = jnp.zeros(shape, self.dtype)
        factors = DenseWhitening.from_diagonals(zeros + FLAT)
        if self.sample is not None:
            count = max(GUIDE_DRAWS, 8 * self.width)
            rows = self.draw(jax.random.key(0), jnp.arange(self.num_classes).repeat(count))
            rows = lax.stop_gradient(rows).reshape(self.num_classes, count, self.width)
            deviations = rows - rows.mean(axis=1, keepdims=True)
            fitted = DenseWhitening.of(matmul(deviations.mT, deviations) / count).factors
            found = jnp.isfinite(fitted).all(axis=(1, 2))[:, None]
            means = jnp.where(found, rows.mean(axis=1), 0)
            factors = jnp.where(found[..., None], fitted, factors)
        return Guide(Points(means, zeros), DenseWhitening(factors), jnp.ones(self.width, bool))

    def log_density(
        self, rows: Array, squared: Array, log_dets: Array, count: Array, plan: Plan
    ) -> Float[Array, "classes draws"]:
        return jnp.where(count > 0, self._log_probs(rows.mT, plan), 0)

    def outlier_test(self, level: Float[Array, ""], *, partial: bool, noisy: bool) -> OutlierTest:
        raise ValueError(
            "outlier_level needs the tail probabilities of the classes, which log_prob does not give. "
            "Compare log_evidence with a low quantile of its values on sampled rows instead."
        )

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

        # In batches, because each row gathers its class's parameters.
        size = 1 + sum(leaf[0].size for leaf in jax.tree.leaves(self.params))
        return lax.map(one, (classes, jax.random.split(key, len(classes))), batch_size=max(1, 2**22 // size))

    def marginal(self, keep: tuple[int, ...]) -> "Custom":
        if keep != tuple(range(self.width)):
            raise ValueError(NO_MARGINALS.format("marginalize"))
        return self


def custom(
    log_prob: Callable[..., Any],
    params: Any,
    priors: PriorsInput | None = None,
    *,
    num_features: int,
    sample: Callable[..., Any] | None = None,
    labels: Iterable[Any] | None = None,
) -> Custom:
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
    params = jax.tree.map(lambda leaf: jnp.asarray(as_array(leaf, "params")), params)
    leaves = jax.tree.leaves(params)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].shape[:1] in ((), (0,)):
        raise ValueError(
            "Each leaf of params must be an array with the classes on its first axis; "
            f"got shapes {[leaf.shape for leaf in leaves]}. A list counts as a pytree, not as an array."
        )
    names, dtype = as_labels(labels, len(leaves[0])), float_dtype(*leaves)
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
    return Custom(params, prior_roots(priors, names, dtype), log_prob, sample, width, names)
