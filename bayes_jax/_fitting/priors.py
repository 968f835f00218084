"""The priors of a fitted model."""

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, float_dtype
from bayes_jax._core.checks import require
from bayes_jax._inputs.arrays import NamedInput
from bayes_jax._inputs.names import Names
from bayes_jax._models.priors import checked_priors


def class_priors(
    counts: Float[AnyArray, " classes"], priors: NamedInput | None, labels: Names, *, traced: bool
) -> Float[AnyArray, " classes"]:
    """Returns the given priors, or the class frequencies. Under tracing, a class with no rows gets 0."""
    given = None if priors is None else checked_priors(priors, labels)
    require(
        (counts != 0) | traced | (given is not None and given == 0),
        lambda c: (
            f"Class {labels[c]!r} has no rows with its label. Leave it out, or pass priors that give it 0."
        ),
    )
    shares = counts if given is None else given * (counts != 0).astype(float_dtype(given))
    return shares / shares.sum()
