"""What Bernoulli and categorical classes share: independent features that each take one of a few values."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    as_float,
    cast_floats,
    namespace,
    nan_unless,
    safe_log,
    widen,
)
from bayes_jax._core.checks import as_count, require
from bayes_jax._core.products import einsum
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.names import pick
from bayes_jax._kernels import Head, Rows, Scores, Summary
from bayes_jax._models.abilities import Polynomials, Record, Scorer, Stored, TrueRows, checked_logs
from bayes_jax._models.chernoff import ClassesMaker, DiscreteClasses
from bayes_jax._models.conditionals import TableConditionals
from bayes_jax._models.density import Density, is_finite
from bayes_jax._models.priors import probability_roots
from bayes_jax._noise.base import Noise
from bayes_jax._noise.flip import flipped

EXPONENTS = np.geomspace(0.02, 20, 16)
"""The outlier test tries Chernoff's bound on the tail of a row's surprisal at each of these."""


class Discrete(Density):
    attributes = ("probabilities",)
    fixed_size: ClassVar[int | None] = None
    """The number of values that every feature has, if the family sets it."""

    roots: Float[Array, "classes values"]
    """Square roots of all features' probabilities, side by side. See `probability_roots`."""
    sizes: segments.Sizes

    @property
    def num_features(self) -> int:
        return len(self.sizes)

    @property
    def num_categories(self) -> segments.Sizes:
        return self.sizes

    def table(self) -> Float[AnyArray, "... classes values"]:
        weights = self.roots**2
        return weights / segments.repeat(segments.total(weights, self.sizes), self.sizes)

    def log_table(self) -> Float[Array, "classes values"]:
        totals = segments.total(self.roots**2, self.sizes)
        return 2 * safe_log(abs(self.roots)) - segments.repeat(jnp.log(totals), self.sizes)

    @abc.abstractmethod
    def scorer(self, *, whole: bool) -> Scorer:
        """The operation for rows that have no noise, with no test for outliers."""

    def is_fused(self, outliers: bool, noise: Noise | None) -> bool:
        return noise is None and not outliers

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        if noise is not None:
            return kernels.reduce(Scores(self._flipped_log_likelihood(Rows(x, missing=missing), noise)), head)
        if head.log_outlier_level is None:
            return self.scorer(whole=not missing).score(x, head, missing, None)
        return kernels.reduce(self.tested_scores(x, head, missing, head.log_outlier_level), head)

    def tested_scores(
        self, x: Shaped[Array, "rows features"], head: Head, missing: bool, log_level: Float[Array, ""]
    ) -> Scores:
        """The log-likelihoods, and the classes for which each row is an outlier."""
        rows = Rows(x, missing=missing)
        scorer = self.scorer(whole=not missing)
        log_likelihood = scorer.score(x, head.for_scores("relative"), missing, None)["relative"]
        visible = (
            rows.cleaned(self.dtype, self.missing_code).visible if missing else jnp.ones_like(x[:1], bool)
        )
        cumulants = einsum("tcf,nf->nct", self.surprisal_cumulants(), as_float(visible, self.roots))
        return Scores(log_likelihood, outlying=is_surprising(log_likelihood, cumulants, EXPONENTS, log_level))

    def _flipped_log_likelihood(self, rows: Rows, noise: Noise) -> Float[Array, "rows classes"]:
        clean = rows.cleaned(self.dtype, self.missing_code)
        table = jnp.asarray(self.table())
        noise, noise_is_good = cast_floats(noise, self.dtype).cleaned(clean.visible)
        codes, known = kernels.as_codes(clean.x, self.sizes)
        true = table[:, codes + segments.starts(self.sizes)[None]]
        observed = flipped(true, noise.flip_probability(), np.array(self.sizes, self.dtype))
        nan_if_bad = nan_unless((known & noise_is_good).all(axis=1), clean.nan_if_bad()) + 0 * table.sum()
        return safe_log(jnp.where(clean.visible[None], observed, 1)).sum(axis=-1).T + nan_if_bad[:, None]

    def surprisal_cumulants(self) -> Float[Array, "exponents classes features"]:
        """`ln Σ p^(1-t)` over each feature's values, for each of the `EXPONENTS`."""
        logs = lax.stop_gradient(self.log_table())[None]
        exponents = EXPONENTS.astype(self.dtype)[:, None, None]
        return segments.log_total(jnp.where(logs == -jnp.inf, logs, (1 - exponents) * logs), self.sizes)

    def check_scoring(self, *, missing: bool, noisy: bool, outliers: bool) -> None:
        if noisy and outliers:
            raise ValueError(
                "outlier_level on discrete features needs flip_noise that all rows share, or no noise."
            )

    def has_closed_form(self, noise: Noise) -> bool:
        if noise.additive() is not None:
            raise ValueError(
                "Noise cannot be added to binary or categorical codes. Pass flip_noise or custom_noise."
            )
        return noise.flip_probability() is not None

    def with_noise(self, noise: Noise, naming: Naming) -> "Discrete":
        flip = widen(noise.flip_probability())
        valid = require((flip >= 0) & (flip <= 1), "The noise has NaN or infinity.")
        table = jax.tree.map(widen, self).table()
        flips = segments.repeat(namespace(flip).broadcast_to(flip, (self.num_features,)), self.sizes)
        observed = flipped(table, flips, np.repeat(self.sizes, self.sizes).astype(table.dtype))
        roots = probability_roots(nan_unless(valid, observed), self.dtype)
        return dataclasses.replace(self, roots=roots)  # type: ignore[type-var]

    def conditionals(self, noise: Noise | None) -> TableConditionals:
        return TableConditionals(jnp.asarray(self.table()), None, self.sizes, self.missing_code)

    def chernoff_classes(self) -> ClassesMaker:
        return lambda index, log_priors, valid: DiscreteClasses(
            nan_unless(valid, self.log_table()[index]), log_priors, self.sizes
        )

    def one_hot_polynomials(self, needed: Int[AnyArray, " needed"] | None, naming: Naming) -> Polynomials:
        table = self.table()
        logs = checked_logs(table, self.sizes, needed, naming)
        return Polynomials(None, logs, namespace(logs).zeros(len(table), table.dtype), table)

    def record(self) -> Record:
        return Record({"sizes": self.sizes}, {"roots": self.roots})

    @classmethod
    def from_record(cls, stored: Stored) -> "Discrete":
        sizes = tuple(as_count(size, "sizes") for size in stored.options["sizes"])
        if len(sizes) != stored.num_features or any(size != (cls.fixed_size or size) for size in sizes):
            raise ValueError(f"the sizes {sizes} do not fit its columns")
        return cls(stored.array("roots", (stored.num_classes, sum(sizes))), sizes)  # type: ignore[call-arg]

    def normalizers(self) -> Any:
        return self.table()

    def is_valid(self) -> Bool[Array, ""]:
        return is_finite(self.table())

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        levels = jax.random.uniform(key, (len(classes), self.num_features), self.dtype)
        codes = segments.quantiles(lax.stop_gradient(jnp.asarray(self.table())), self.sizes, classes, levels)
        return codes.astype(self.dtype)

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        is_seen = kernels.is_visible(x, self.missing_code)
        if noise is None:
            return TrueRows(jnp.where(is_seen, x, self.draw(key, classes)))
        values = np.concatenate([np.arange(size, dtype=x.dtype) for size in self.sizes])[None]
        flips = segments.repeat(jnp.broadcast_to(noise.flip_probability(), x.shape), self.sizes)
        is_same = as_float(segments.repeat(x, self.sizes) == values, x)
        chances = flipped(is_same, flips, np.repeat(self.sizes, self.sizes).astype(x.dtype))
        weights = jnp.asarray(self.table())[classes] * jnp.where(
            segments.repeat(is_seen, self.sizes), chances, 1
        )
        levels, rows = jax.random.uniform(key, x.shape, x.dtype), jnp.arange(len(x), dtype=jnp.int32)
        return TrueRows(
            segments.quantiles(lax.stop_gradient(weights), self.sizes, rows, levels).astype(x.dtype)
        )

    def marginal(self, keep: tuple[int, ...]) -> "Discrete":
        places = segments.split(np.arange(sum(self.sizes)), self.sizes)
        roots = nan_unless(self.is_valid(), self.roots[:, np.concatenate([places[j] for j in keep])])
        return dataclasses.replace(self, roots=roots, sizes=pick(self.sizes, keep))  # type: ignore[type-var]


def is_surprising(
    log_likelihood: Float[Array, "rows classes"],
    cumulants: Float[Array, "#rows classes exponents"],
    exponents: Float[np.ndarray, " exponents"],
    log_level: Any,
) -> Bool[Array, "rows classes"]:
    """By Chernoff's bound, the rows that are so improbable in a class have a mass of the level at most."""
    limits = (cumulants - as_float(log_level, cumulants)) / exponents.astype(cumulants.dtype)[None, None]
    return -log_likelihood > limits.min(axis=-1)
