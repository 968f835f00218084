"""A tree's reasons and its Chernoff bounds. Both are exact."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import Scalar, safe_log
from bayes_jax._core.chernoff import Pair
from bayes_jax._core.logspace import log_sum_exp
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.conditioning import Chosen
from bayes_jax._families.tree.links import Links
from bayes_jax._kernels import Rows
from bayes_jax._models.chernoff import Classes, PairIndex
from bayes_jax._models.conditionals import Conditionals, Hidden
from bayes_jax._models.outcomes import Listed


@final
@pytree
class TreeConditionals(Conditionals):
    tree: Any
    predicts: bool = static()

    def hide_each(self, rows: Rows, noise: Any, chosen: Chosen) -> Hidden:
        clean, _ = self.tree.read(rows, noise)
        evidence = self.tree.evidence(self.tree.value_weights(clean)[0])
        nodes = np.array(self.tree.nodes)
        links = self.tree.links()
        others = links.given_others(evidence)
        if links.log_tables.shape[2] > 1:
            # The hub's evidence rules out whole groups, so it cannot be divided out again.
            hub = jnp.asarray(self.tree.structure["hub"][0]).astype(jnp.int32)
            others = others.at[hub].set(links.given_others(evidence.at[hub].set(0))[hub])
        others = others[nodes]
        wholes, without = (log_sum_exp(terms, -1).T for terms in (others + evidence[nodes], others))
        falls = jnp.where(clean.visible[:, None], wholes - without, 0)
        if chosen is not None:
            wholes, without, falls = (
                jnp.take_along_axis(part, chosen[..., None], axis=1) for part in (wholes, without, falls)
            )
        return Hidden(wholes[..., 0], without, falls)

    def outcomes(self, rows: Rows, noise: Any) -> Listed:
        evidence = self.tree.evidence(self.tree.value_weights(self.tree.read(rows, None)[0])[0])
        states = jax.nn.softmax(self.tree.links().given_others(evidence)).transpose(2, 1, 0, 3)
        by_value = lax.collapse(states, 2)[..., self.tree.slots()]
        return Listed(jnp.nan_to_num(by_value) * self.tree.shares()[None], self.tree.values.bin_counts)


@final
@pytree
class TreePair(Pair):
    """Both classes have one tree, so `p0^β p1^(1-β)` is a product along it too."""

    tree: Any

    def tilted(self, beta: Scalar) -> tuple[Links, Float[Array, "1 1 values"]]:
        def blend(logs: Float[Array, "2 ..."]) -> Float[Array, "..."]:
            is_common = (logs != -jnp.inf).all(axis=0)
            first, second = jnp.where(is_common[None], logs, 0)
            return jnp.where(is_common, beta * first + (1 - beta) * second, -jnp.inf)

        links = self.tree.links()
        weights = jnp.exp(blend(safe_log(self.tree.shares())))
        return links.with_tables(blend(links.log_tables.swapaxes(0, 1))[:, None]), weights[None, None]

    def k(self, beta: Scalar) -> Scalar:
        links, weights = self.tilted(beta)
        return -links.log_total(self.tree.evidence(weights))[0, 0]

    def quick_k(self) -> tuple[Callable[[Scalar], Scalar], int]:
        return self.k, self.tree.num_features


@final
@dataclasses.dataclass
class TreeClasses(Classes):
    tree: Any
    log_priors: Float[Array, " classes"]

    @property
    def pair_values(self) -> int:
        return self.tree.link_roots[0].size + self.tree.values.roots.shape[1]

    def pair(self, index: PairIndex) -> TreePair:
        return TreePair(self.tree.map_classes(lambda array: array[index]))

    def tilt(self, index: PairIndex, beta: Scalar, white: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        # One level picks a state. Its later digits, which that choice hardly reads, pick the value within it.
        levels = jax.scipy.special.ndtr(white)
        classes = jnp.zeros(len(white), jnp.int32)
        codes = self.tree.draw_codes(*self.pair(index).tilted(beta), classes, levels, levels * 4096 % 1)
        return self.tree.values.bins.values(codes, 0.5)
