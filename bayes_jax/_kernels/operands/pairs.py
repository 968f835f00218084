"""What the operations on pairs of classes take. A pair stands in the place of a row."""

from jaxtyping import Array, Float, Int32

from bayes_jax._core.pytree import pytree


@pytree
class FactoredClasses:
    """Gaussians that each have a dense covariance."""

    means: Float[Array, "classes d"]
    factors: Float[Array, "classes d d"]
    """The inverse Cholesky factors. Only their lower triangles are read."""
    log_priors: Float[Array, " classes"] | None = None
    """Only a sum of bounds has them."""


@pytree
class PairList:
    index: Int32[Array, "pairs 2"]
    """The first class's density takes the exponent β. Both classes must exist."""
    beta: Float[Array, " pairs"] | None = None
    log_odds: Float[Array, " pairs"] | None = None
    """The first class's log-prior less the second's. They come in place of `beta` if that is sought."""
