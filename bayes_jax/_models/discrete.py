"""Classes whose features are independent and each take one of a few values."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32, PRNGKeyArray

from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, namespace, nan_unless, safe_log
from bayes_jax._core.products import einsum
from bayes_jax._core.pytree import pytree, static
from bayes_jax._inputs.schema import Categories, Names, pick
from bayes_jax._kernels.xla.distances import ClassScores, Tile, inner_products
from bayes_jax._kernels.xla.lookup import table_row_values, table_sums
from bayes_jax._kernels.xla.plans import Plan
from bayes_jax._models.base import Family, NoiseMethod, OutlierTest, PartialScorer, Scorer, Scores, is_finite
from bayes_jax._models.noise import AdditiveNoise, FlipNoise

EXPONENTS = np.geomspace(0.02, 20, 16)
"""Where the outlier test tries Chernoff's bound on the tail of a row's surprisal."""


class Discrete(Family):
    has_distances = False

    roots: Float[Array, "classes values"]
    """Square roots of all features' probabilities, side by side. See `probability_roots`."""
    sizes: segments.Sizes

    @property
    def num_features(self) -> int:
        return len(self.sizes)

    def table(self) -> Float[AnyArray, "... classes values"]:
        weights = self.roots**2
        return weights / segments.repeat(segments.total(weights, self.sizes), self.sizes)

    def log_table(self) -> Float[Array, "classes values"]:
        totals = segments.total(self.roots**2, self.sizes)
        return 2 * safe_log(abs(self.roots)) - segments.repeat(jnp.log(totals), self.sizes)

    @abc.abstractmethod
    def visible_sums(self, plan: Plan) -> Callable[[Tile, Array], ClassScores]:
        """The log-likelihood of rows with gaps, given which features are visible. NaN for a bad code."""

    def partial_scorer(self, plan: Plan) -> PartialScorer:
        sums, table = self.visible_sums(plan), self.table()

        def score(x: Tile, visible: Bool[Array, "blocks lanes features"], noise: FlipNoise | None) -> Scores:
            if noise is None:
                return Scores.of(sums(x, visible))
            codes, known = as_codes(x, self.sizes)
            true = table[:, codes + segments.starts(self.sizes)]
            seen = flipped(true, noise.probability, np.array(self.sizes, x.dtype))
            log_likelihood = plan.fence_scores(safe_log(jnp.where(visible, seen, 1)).sum(axis=-1))
            return Scores.of(log_likelihood).shifted(_marks(known, x) + 0 * table.sum())

        return score

    def partial_row_values(self, plan: Plan, *, noisy: bool) -> int:
        return (2 * self.num_classes + 2) * self.num_features if noisy else 2 * self.row_values(plan)

    def noise_method(self, noise: Any, *, prefer_sampling: bool = False) -> NoiseMethod:
        if isinstance(noise, AdditiveNoise):
            raise ValueError(
                "Noise cannot be added to binary or categorical codes. Pass flip_noise or custom_noise."
            )
        return "exact" if isinstance(noise, FlipNoise) else "direct"

    def outlier_test(self, level: Float[Array, ""], *, partial: bool, noisy: bool) -> OutlierTest:
        """Outlying if, by Chernoff's bound, rows so improbable have a mass of `level` at most."""
        if noisy:
            raise ValueError(
                "outlier_level on discrete features needs flip_noise that all rows share, or no noise."
            )
        logs, exponents = lax.stop_gradient(self.log_table()), EXPONENTS.astype(self.dtype)[:, None, None]
        cumulants = segments.log_total(jnp.where(logs == -jnp.inf, logs, (1 - exponents) * logs), self.sizes)

        def test(scores: Scores, visible: Array | None) -> Bool[Array, "classes blocks lanes"]:
            seen = jnp.ones((1, 1, self.num_features)) if visible is None else visible
            sums = einsum("tcf,blf->tcbl", cumulants, seen.astype(self.dtype))
            return -scores.log_likelihood > ((sums - jnp.log(level)) / exponents[..., None]).min(axis=0)

        return test

    def is_valid(self) -> Bool[Array, ""]:
        return is_finite((self.table(), self.prior_roots))

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        levels = jax.random.uniform(key, (len(classes), self.num_features), self.dtype)
        codes = segments.quantiles(lax.stop_gradient(self.table()), self.sizes, classes, levels)
        return codes.astype(self.dtype)

    def marginal(self, keep: tuple[int, ...]) -> "Discrete":
        places = segments.split(np.arange(sum(self.sizes)), self.sizes)
        return dataclasses.replace(  # type: ignore[type-var]
            self,
            roots=nan_unless(self.is_valid(), self.roots[:, np.concatenate([places[j] for j in keep])]),
            sizes=pick(self.sizes, keep),
            feature_names=pick(self.feature_names, keep),
            value_names=pick(self.value_names, keep),
        )


@final
@pytree
class Bernoulli(Discrete):
    """See `bernoulli`."""

    roots: Float[Array, "classes values"]
    prior_roots: Float[Array, " classes"]
    sizes: segments.Sizes = static()
    labels: Names = static()
    feature_names: Names | None = static()
    value_names: Categories | None = static()

    @property
    def probabilities(self) -> Float[Array, "... classes features"]:
        return self.table()[..., 1::2]

    def _weights(self) -> Float[Array, "outputs features 2"]:
        """Finite log-probabilities; and below them 1 for each impossible value, as `0 * -inf` is NaN."""
        logs = self.log_table().reshape(self.num_classes, -1, 2)
        impossible = logs == -jnp.inf
        return jnp.concatenate([jnp.where(impossible, 0, logs), impossible])

    def scorer(self, plan: Plan) -> Scorer:
        if plan.differentiable:
            sums = self.visible_sums(plan)
            return lambda x: Scores.of(sums(x, jnp.ones(x.shape, bool)))
        weights = self._weights()
        products = inner_products(weights[..., 1] - weights[..., 0], plan)
        all_zeros = weights[..., 0].sum(axis=1)[:, None, None]

        def score(x: Tile) -> Scores:
            return Scores.of(_unless_impossible(products(nan_unless(_is_binary(x), x)) + all_zeros, plan))

        return score

    def visible_sums(self, plan: Plan) -> Callable[[Tile, Array], ClassScores]:
        products = inner_products(self._weights().mT.reshape(2 * self.num_classes, -1), plan)

        def sums(x: Tile, visible: Bool[Array, "blocks lanes features"]) -> ClassScores:
            known = _is_binary(x)
            x = jnp.where(known, x, 0)
            return _unless_impossible(products(jnp.concatenate([visible - x, x], axis=-1)), plan) + _marks(
                known, x
            )

        return sums

    def rounding(self, plan: Plan) -> Float[Array, ""]:
        """The tuned sum starts from the row of zeros, which loses digits if that row is very improbable."""
        return -self._weights()[: self.num_classes, :, 0].sum(axis=1).min() * jnp.finfo(self.dtype).eps

    def row_values(self, plan: Plan) -> int:
        return (3 if plan.differentiable else 1) * self.num_features + 4 * self.num_classes


@final
@pytree
class Categorical(Discrete):
    """See `categorical`."""

    missing_code = -1

    roots: Float[Array, "classes values"]
    prior_roots: Float[Array, " classes"]
    sizes: segments.Sizes = static()
    labels: Names = static()
    feature_names: Names | None = static()
    value_names: Categories | None = static()

    @property
    def probabilities(self) -> tuple[Float[Array, "... classes _"], ...]:
        return tuple(segments.split(self.table(), self.sizes))

    def scorer(self, plan: Plan) -> Scorer:
        sums = table_sums(self.log_table(), self.sizes, plan)

        def score(x: Tile) -> Scores:
            codes, known = as_codes(x, self.sizes)
            return Scores.of(sums(codes) + plan.fence(_marks(known, x)))

        return score

    def visible_sums(self, plan: Plan) -> Callable[[Tile, Array], ClassScores]:
        # Each feature gets one more value, of probability 1, which stands for a gap.
        sizes = tuple(size + 1 for size in self.sizes)
        places = np.arange(sum(self.sizes)) + segments.owners(self.sizes)
        gaps = jnp.broadcast_to(0 * self.table().sum(), (self.num_classes, sum(sizes)))  # NaN if invalid.
        add_up = table_sums(gaps.at[:, places].set(self.log_table()), sizes, plan)

        def sums(x: Tile, visible: Bool[Array, "blocks lanes features"]) -> ClassScores:
            codes, known = as_codes(x, self.sizes)
            return add_up(jnp.where(visible, codes, np.array(self.sizes, np.int32))) + plan.fence(
                _marks(known, x)
            )

        return sums

    def rounding(self, plan: Plan) -> None:
        return None

    def row_values(self, plan: Plan) -> int:
        return table_row_values(self.num_classes, self.sizes, plan)


def as_codes(
    x: Float[AnyArray, "*rows features"], sizes: segments.Sizes
) -> tuple[Int32[AnyArray, "*rows features"], Bool[AnyArray, "*rows features"]]:
    """The codes, and which are in their tables. The others become 0, so that no index is clamped."""
    xp = namespace(x)
    known = (x >= 0) & (x < np.array(sizes, x.dtype)) & (x == xp.floor(x))
    return xp.where(known, x, 0).astype(np.int32), known


def flipped(
    true: Float[AnyArray, "..."], flip: Float[AnyArray, "..."], size: Float[AnyArray, "..."]
) -> Float[AnyArray, "..."]:
    """The probability of seeing a value, given that of its being true. A lone value cannot change."""
    flip = flip * (size > 1)
    return true * (1 - flip) + (1 - true) * flip / np.maximum(size - 1, 1)


def _is_binary(x: Tile) -> Bool[Array, "blocks lanes features"]:
    return (x == 0) | (x == 1)


def _marks(known: Bool[Array, "blocks lanes features"], x: Tile) -> Float[Array, "blocks lanes"]:
    """0 for a row of known codes, else NaN."""
    return nan_unless(known, jnp.zeros((), x.dtype)).sum(axis=-1)


def _unless_impossible(sums: Float[Array, "outputs blocks lanes"], plan: Plan) -> ClassScores:
    log_likelihood, violations = jnp.split(sums, 2)
    return plan.fence_scores(log_likelihood - jnp.where(violations > 0.5, jnp.inf, 0))
