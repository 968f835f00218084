"""The distribution of each feature given the rest of its row, for features that are not Gaussian.

Rows come as floats. A bad row may get any answer, because the callers find those by scoring them.
"""

import abc
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import safe_divide, safe_log, with_rank
from bayes_jax._core.poisson import log_poisson
from bayes_jax._core.pytree import pytree, static
from bayes_jax._core.sums import sum_of_others
from bayes_jax._covariance.conditioning import Chosen, of_chosen
from bayes_jax._kernels import Head, Rows, as_codes
from bayes_jax._models.outcomes import Curves, Listed, PoissonCurves
from bayes_jax._noise.flip import flipped


class Hidden(NamedTuple):
    """What hiding each feature does to the log-likelihoods. Terms that the classes share may be left out."""

    whole: Float[Array, "rows chosen"]
    without: Float[Array, "rows chosen features"]
    falls: Float[Array, "rows chosen features"]
    """`ln p(feature | rest)`: the first less the second, without their rounding. It is 0 for a gap."""


class Conditionals(abc.ABC):
    """A pytree that holds what all rows share. `noise` is None, or has a closed form."""

    predicts = True
    """Whether it has `outcomes`."""

    @abc.abstractmethod
    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden: ...

    def outcomes(self, rows: Rows, noise: Any) -> Listed | Curves:
        """What each gap would show, through the noise if that is known there."""
        raise NotImplementedError


def independent_terms(terms: Float[Array, "rows chosen features"], visible: Array) -> Hidden:
    terms = jnp.where(visible[:, None], terms, 0)
    return Hidden(terms.sum(axis=-1), sum_of_others(terms), terms)


@final
@pytree
class TableConditionals(Conditionals):
    table: Float[Array, "classes values"]
    bins: Any
    """The bins that turn measurements into codes, or None if the rows hold codes."""
    sizes: segments.Sizes = static()
    missing_code: int | None = static()

    def _flips(self, noise: Any) -> Float[Array, "#rows 1 features"]:
        flips = with_rank(noise.flip_probability(), 2).astype(self.table.dtype)
        return jnp.broadcast_to(jnp.nan_to_num(flips), (len(flips), len(self.sizes)))[:, None]

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        clean = rows.cleaned(self.table.dtype, self.missing_code)
        codes = as_codes(clean.x, self.sizes)[0] if self.bins is None else self.bins.codes(clean.x)
        classes = jnp.arange(len(self.table), dtype=jnp.int32)[None] if chosen is None else chosen
        chances = self.table[classes[..., None], (codes + segments.starts(self.sizes)[None])[:, None]]
        if noise is not None:
            chances = flipped(chances, self._flips(noise), np.array(self.sizes, chances.dtype))
        return independent_terms(safe_log(chances), clean.visible)

    def outcomes(self, rows: Rows, noise: Any) -> Listed:
        table = self.table[None]
        if noise is not None:
            sizes = np.repeat(self.sizes, self.sizes).astype(table.dtype)
            table = flipped(table, segments.repeat(self._flips(noise), self.sizes), sizes)
        return Listed(table, self.sizes)


@final
@pytree
class PoissonConditionals(Conditionals):
    rates: Float[Array, "classes features"]

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        clean = rows.cleaned(self.rates.dtype)
        terms = log_poisson(*jnp.broadcast_arrays(clean.x[:, None], of_chosen(self.rates, chosen)))
        return independent_terms(terms, clean.visible)

    def outcomes(self, rows: Rows, noise: Any) -> Curves:
        return PoissonCurves(jnp.zeros_like(self.rates[None, :, :1]), self.rates[None])


@final
@pytree
class MultinomialConditionals(Conditionals):
    """A count is binomial, given the visible total. A hidden one cannot be predicted without a total."""

    predicts = False

    probabilities: Float[Array, "classes features"]

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        clean = rows.cleaned(self.probabilities.dtype)
        seen = jnp.where(clean.visible[:, None], of_chosen(self.probabilities, chosen), 0)
        shares = safe_divide(seen, seen.sum(axis=-1, keepdims=True))
        counts = clean.x[:, None]
        other_counts = sum_of_others(clean.x)[:, None]
        rest = sum_of_others(shares)
        terms = jnp.where(counts > 0, counts * safe_log(jnp.where(counts > 0, shares, 1)), 0)
        # A class with no other mass is ruled out by any other count, whatever this gives.
        log_rest = jnp.where(
            shares < 0.5, jnp.log1p(-jnp.minimum(shares, 0.5)), jnp.log(jnp.where(rest > 0, rest, 1))
        )
        rescaling = other_counts * log_rest
        return Hidden(terms.sum(axis=-1), sum_of_others(terms) - rescaling, terms + rescaling)


@final
@pytree
class LoneConditionals(Conditionals):
    """Any family of one feature, which has nothing else to depend on."""

    predicts = False

    density: Any

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        head = Head(jnp.zeros(self.density.num_classes, rows.x.dtype), outputs=("relative",))
        terms = self.density.score(rows.x, head, rows.missing, None)["relative"]
        terms = terms if chosen is None else jnp.take_along_axis(terms, chosen, axis=1)
        return independent_terms(terms[..., None], ~jnp.isnan(rows.x))
