"""The distribution of each feature given the rest of its row, for Gaussians, Student-t and mixtures.

With the precision `Λ` of the visible features and the residuals `r`, feature `i` lies `(Λ r)_i / √Λ_ii`
deviations from what the others predict. Hiding it takes the square of that off the squared distance.
"""

import dataclasses
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32, PRNGKeyArray

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import as_float, cast_floats, safe_divide, with_rank
from bayes_jax._core.linalg import diagonal, semidefinite_root
from bayes_jax._core.logspace import log_gamma_ratio, log_sum_exp
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree
from bayes_jax._covariance.conditioning import Chosen, Conditioned, Conditioner, Seen, Vectors, of_chosen
from bayes_jax._kernels import Forms, Head, Rows, scale_columns
from bayes_jax._models.abilities import TrueRows
from bayes_jax._models.conditionals import Conditionals, Hidden
from bayes_jax._models.outcomes import Curves, NormalCurves, StudentCurves
from bayes_jax._noise.additive import AdditiveNoise

MAX_DEVIATION = 2.0**50
"""In the columns' units, an error bar this wide says nothing, and its square is still in range."""
MAX_IMPUTED_CLASSES = 64
"""The kernel visits every class for a draw, which with more takes longer than factoring the one."""
GATHER_COST = 16
"""Gathering a class's matrix for one row takes about as long as multiplying the row by this many."""


@final
@pytree
class EllipticalConditionals(Conditionals):
    means: Points
    conditioner: Conditioner
    exponents: Int32[Array, " d"]
    """The means and the covariances are in units of 2 to these powers."""
    used: Bool[Array, " d"]
    spreads: Float[Array, " d"]
    """Each column's deviation in its widest class."""
    log_proportions: Float[Array, "classes components"]
    df: Float[Array, " classes"] | None
    forms: Forms | None = None
    """They are given if each class is one Gaussian with a dense covariance, and there is no noise."""

    @staticmethod
    def of(gaussian: Any, log_proportions: Any, df: Any, *, correlated: bool) -> "EllipticalConditionals":
        exponents = jnp.asarray(gaussian.covariance.unit_exponents())
        means = Points(*(scale_columns(part, -exponents) for part in gaussian.centers()))
        covariance = gaussian.covariance.in_units(exponents)
        conditioner = covariance.conditioner(correlated=correlated)
        spreads = lax.stop_gradient(jnp.sqrt(covariance.variances().max(axis=0)))
        shares = jnp.zeros_like(means.high[:, :1]) if log_proportions is None else log_proportions
        return EllipticalConditionals(means, conditioner, exponents, gaussian.used, spreads, shares, df)

    def _seen(self, visible: Bool[Array, "rows d"], noise: Any, *, in_gaps: bool) -> Seen:
        """The noise is kept `in_gaps` too if that is set, wherever it is known."""
        zeros = jnp.zeros_like(visible, self.means.high.dtype)
        if noise is None:
            return Seen(visible, zeros, None)
        noise = cast_floats(noise, zeros.dtype)
        kept = visible
        if in_gaps:
            errors = jnp.asarray(noise.errors())
            kept |= (
                with_rank(jnp.isfinite(diagonal(errors) if noise.rank == 2 else errors), 2) & self.used[None]
            )
        if (sources := noise.sources()) is not None:
            return Seen(visible, zeros, self._source_roots(*sources) * as_float(kept, zeros)[..., None])
        errors = noise.cleaned(kept)[0].errors()
        if noise.rank == 1:
            return Seen(visible, jnp.minimum(scale_columns(errors, -self.exponents), MAX_DEVIATION), None)
        return Seen(
            visible, zeros, scale_columns(semidefinite_root(errors, zeros.dtype).mT, -self.exponents).mT
        )

    def _source_roots(
        self, deviations: Float[Array, "... #sources"], mixing: Float[Array, "sources d"]
    ) -> Float[Array, "#rows d sources"]:
        """The sources stay apart, because in their sum a large error would round the small ones away."""
        mixing = scale_columns(mixing, -self.exponents)
        # An error of this many spreads says as little as an infinite one, and rounds little away.
        widest = float(jnp.finfo(mixing.dtype).eps) ** (-1 / 3)
        limits = widest * safe_divide(self.spreads[None], lax.stop_gradient(abs(mixing))).max(axis=1)
        deviations = with_rank(jnp.where(deviations >= 0, deviations, 0), 2)
        return jnp.minimum(deviations, limits[None])[:, None] * mixing.T[None]

    def _condition(
        self, rows: Rows, noise: AdditiveNoise | None, forms: Chosen, *, in_gaps: bool = False
    ) -> tuple[Conditioned, Vectors, Bool[Array, "rows d"]]:
        """Also gives the residuals, and which features count."""
        clean = rows.cleaned(self.means.high.dtype)
        visible = clean.visible & self.used[None]
        seen = self._seen(visible, noise, in_gaps=in_gaps) if rows.missing or noise is not None else None
        high, low = (of_chosen(part, forms) for part in self.means)
        residuals = (scale_columns(clean.x, -self.exponents)[:, None] - high) - low
        return self.conditioner.given(seen, forms), jnp.where(visible[:, None], residuals, 0), visible

    def draw(
        self,
        gaussian: Any,
        key: PRNGKeyArray,
        x: Float[Array, "rows d"],
        classes: Int[Array, " rows"],
        noise: Any,
    ) -> TrueRows:
        """Draws a row and its noise afresh, and moves the row by what its own observation misses `x` by."""
        component_key, row_key, noise_key, source_key = jax.random.split(key, 4)
        if self.forms is not None and len(self.log_proportions) <= MAX_IMPUTED_CLASSES:
            return self._imputed_draw(gaussian, row_key, x, classes, self.forms)
        count, rows = self.log_proportions.shape[1], jnp.arange(len(x), dtype=jnp.int32)
        forms = classes[:, None] * count + jnp.arange(count, dtype=classes.dtype)[None]
        given, residuals, visible = self._condition(Rows(x, missing=True), noise, forms)
        logs = (
            self.log_proportions[classes]
            + given.log_dets
            - jnp.square(given.whiten(residuals)).sum(axis=-1) / 2
        )
        picked = jax.random.categorical(component_key, logs).astype(jnp.int32)
        chosen = forms[rows, picked]
        seen = self._seen(visible, noise, in_gaps=False)
        errors = seen.deviations * jax.random.normal(noise_key, x.shape, x.dtype)
        is_exact = seen.deviations == 0
        if (roots := seen.noise_roots) is not None:
            errors += (roots * jax.random.normal(source_key, (len(x), 1, roots.shape[2]), x.dtype)).sum(
                axis=2
            )
            is_exact &= (roots == 0).all(axis=2)

        def color(white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
            return scale_columns(gaussian.covariance.color(white, chosen), -self.exponents)

        fresh, transposed = jax.vjp(color, jax.random.normal(row_key, x.shape, x.dtype))
        misses = jnp.where(visible[:, None], residuals - (fresh + errors)[:, None], 0)
        pulls = jnp.where(visible, given.solve(given.whiten(misses))[rows, picked], 0)
        offsets = scale_columns(fresh + color(transposed(pulls)[0]), self.exponents)
        drawn = gaussian.means[chosen] + jnp.where(self.used[None], offsets, 0)
        return TrueRows(jnp.where(is_exact & ~jnp.isnan(x), x, drawn), jax.nn.log_softmax(logs)[rows, picked])

    def _imputed_draw(
        self,
        gaussian: Any,
        key: PRNGKeyArray,
        x: Float[Array, "rows d"],
        classes: Int[Array, " rows"],
        forms: Forms,
    ) -> TrueRows:
        """The same draw from the kernel of `impute`, with all of each row's prior on its class."""
        fresh = gaussian.draw_deviations(key, classes)
        is_class = classes[:, None] == jnp.arange(len(self.log_proportions), dtype=classes.dtype)[None]
        head = Head(jnp.where(is_class, 0, -jnp.inf).astype(x.dtype))
        means = kernels.true_rows(Rows(x - fresh, missing=True), forms, head)["true_mean"]
        drawn = jnp.where(
            self.used[None], scale_columns(means, self.exponents) + fresh, gaussian.means[classes]
        )
        return TrueRows(jnp.where(jnp.isnan(x), drawn, x))

    def hide_each(self, rows: Rows, noise: AdditiveNoise | None, chosen: Chosen) -> Hidden:
        classes, components = self.log_proportions.shape
        forms = None
        if chosen is not None:
            is_shared = not rows.missing and noise is None and self.conditioner.is_costly_to_choose
            if is_shared and classes <= GATHER_COST * chosen.shape[1]:
                return jax.tree.map(
                    lambda leaf: jax.vmap(lambda row, index: row[index])(leaf, chosen),
                    self.hide_each(rows, noise, None),
                )
            within = jnp.arange(components, dtype=chosen.dtype)[None, None]
            forms = (chosen[..., None] * components + within).reshape(-1, chosen.shape[1] * components)
        given, residuals, visible = self._condition(rows, noise, forms)
        hidden = self._of_forms(given, residuals, visible, forms)
        if components > 1:
            hidden = _mixed(hidden, of_chosen(self.log_proportions, chosen))
        return hidden._replace(falls=jnp.where(visible[:, None], hidden.falls, 0))

    def _of_forms(
        self, given: Conditioned, residuals: Vectors, visible: Bool[Array, "rows d"], forms: Chosen
    ) -> Hidden:
        white = given.whiten(residuals)
        roots = given.precision_roots
        scores = jnp.where(visible[:, None], given.solve(white) / roots, 0)
        squared = jnp.square(white).sum(axis=-1, keepdims=True)
        squared_scores = jnp.square(scores)
        # One wild value would cancel the digits of the rest, so it is replaced by what the rest predict.
        is_wildest = jax.nn.one_hot(squared_scores.argmax(axis=-1), squared_scores.shape[-1], dtype=bool)
        tamed = given.whiten(residuals - jnp.where(is_wildest, scores / roots, 0))
        rest = jnp.where(
            is_wildest,
            jnp.square(tamed).sum(axis=-1, keepdims=True),
            jnp.maximum(squared - squared_scores, 0),
        )
        log_dets = given.log_dets[..., None]
        log_roots = jnp.where(visible[:, None], jnp.log(roots), 0)
        if self.df is None:
            return Hidden(
                (log_dets - squared / 2)[..., 0],
                log_dets - log_roots - rest / 2,
                log_roots - squared_scores / 2,
            )
        df = of_chosen(self.df, forms)[..., None]
        count = as_float(visible, squared_scores).sum(axis=1)[:, None, None]
        whole = log_dets + _student_log_density(squared, df, count)
        without = log_dets - log_roots + _student_log_density(rest, df, jnp.maximum(count - 1, 0))
        without = jnp.where(visible[:, None], without, whole)
        return Hidden(whole[..., 0], without, whole - without)

    def _imputed_outcomes(self, x: Float[Array, "rows d"], forms: Forms) -> Curves:
        """The kernel of `impute` serves each class in turn, far faster than a factor for each row."""
        high, low = forms.means
        scale: Any = forms.scale
        zeros = jnp.zeros_like(high[:, 0])

        def of_class(index: Int32[Array, " 1"]) -> Any:
            place = 0 * index if scale.layout.tied else index
            alone = dataclasses.replace(
                scale, factors=scale.factors[place], covariances=scale.covariances[place]
            )
            rows = Rows(x - scale_columns(high[index], self.exponents), missing=True)
            return kernels.true_rows(rows, Forms(Points(0 * high[index], low[index]), alone), Head(zeros[:1]))

        found = lax.map(of_class, jnp.arange(len(high), dtype=jnp.int32)[:, None])
        shifts, variances = (found[name].swapaxes(0, 1) for name in ("true_mean", "true_variance"))
        likeliest = kernels.quadratic_observed(Rows(x, missing=True), forms, Head(zeros, outputs=("action",)))
        centers = (high[None] - high[likeliest["action"]][:, None]) + shifts
        is_open = self.used[None, None] & (variances > 0)
        deviations = jnp.sqrt(jnp.where(is_open, variances, 1))
        return NormalCurves(jnp.zeros_like(shifts[..., :1]), centers, deviations)

    def outcomes(self, rows: Rows, noise: Any) -> Curves:
        if self.forms is not None:
            return self._imputed_outcomes(jnp.asarray(rows.x), self.forms)
        given, residuals, visible = self._condition(
            dataclasses.replace(rows, missing=True), noise, None, in_gaps=True
        )
        white = given.whiten(residuals)
        squared = jnp.square(white).sum(axis=-1)
        shifts, deviations = given.predict(white)
        log_densities = given.log_dets - squared / 2
        # Outcomes are measured from the likeliest mean, where they keep the most digits.
        origins = self.means.high[lax.argmax(log_densities, 1, jnp.int32)]
        centers = self.means.minus(origins).swapaxes(0, 1) + shifts
        joint = log_densities.reshape(len(white), *self.log_proportions.shape) + self.log_proportions[None]
        log_shares = jax.nn.log_softmax(joint, axis=2).reshape(*squared.shape, 1)
        # A class whose distances all overflow has no posterior, and so its shares do not matter.
        log_shares = jnp.where(jnp.isnan(log_shares), 0, log_shares)
        if self.df is None:
            return NormalCurves(log_shares, centers, deviations)
        df = self.df[None] + as_float(visible, white).sum(axis=1, keepdims=True)
        stretch = jnp.sqrt((self.df[None] + squared) / df)
        return StudentCurves(log_shares, centers, deviations * stretch[..., None], df[..., None])


def _student_log_density(squared: Array, df: Array, count: Array) -> Float[Array, "rows chosen _"]:
    """The log-density without the determinant, and the powers of 2π."""
    return log_gamma_ratio(df / 2, count / 2) - (df + count) / 2 * jnp.log1p(squared / df)


def _mixed(forms: Hidden, log_proportions: Float[Array, "#rows chosen components"]) -> Hidden:
    """Sums each class's components."""
    whole, without, falls = (
        form.reshape(len(form), *log_proportions.shape[1:], *form.shape[2:]) for form in forms
    )
    whole = whole + log_proportions
    without = without + log_proportions[..., None]
    # A feature's density is the mean of the components', weighted by their shares given the other features.
    falls = log_sum_exp(jax.nn.log_softmax(without, axis=2) + falls, axis=2)
    return Hidden(log_sum_exp(whole, axis=2), log_sum_exp(without, axis=2), falls)
