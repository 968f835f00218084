"""Checks the arguments that the reasons share with the scoring calls."""

from typing import Any, NamedTuple

from bayes_jax._core.checks import as_count
from bayes_jax._inputs.arrays import ArrayInput, NamedInput
from bayes_jax._inputs.rows import SparseRows
from bayes_jax._models.conditionals import Conditionals
from bayes_jax._models.model import Model, as_rows
from bayes_jax._models.noisy_classes import noise_by_block
from bayes_jax._noise.base import Noise, NoiseInput
from bayes_jax._rules.base import Rule
from bayes_jax._scoring.centering import narrowed
from bayes_jax._scoring.inputs import Options, observe, run_checked


class Question(NamedTuple):
    """Checked rows, with the model and the noise that go with them."""

    model: Model
    rows: Any
    noises: tuple[Noise | None, ...]
    options: Options

    def score(self, outputs: list[str], rule: Rule, top: int | None = None) -> list[Any]:
        """Scoring also finds the bad rows, so that the reasons agree with it on which those are."""
        return run_checked(outputs, self.model, self.rows, rule, self.noises, self.options._replace(top=top))

    def with_noise_folded(self) -> tuple[Model, tuple[Noise | None, ...]]:
        """The model with the noise that it can hold, and the noise that is left."""
        model, observations, noises = observe(self.model, self.noises, self.options)
        return model, tuple(
            noise if seen.noisy else None for seen, noise in zip(observations, noises, strict=True)
        )


def checked_question(
    purpose: str,
    model: Model,
    x: ArrayInput,
    priors: NamedInput | None,
    missing: bool,
    noise: NoiseInput,
    memory_budget: int | None,
) -> Question:
    rows = as_rows(model, x)
    noises = noise_by_block(model, noise, x)
    for (_, density), of_block in zip(model.parts, noises, strict=True):
        if of_block is not None and not density.has_closed_form(of_block):
            raise ValueError(
                f"{purpose} needs noise that has a closed form: gaussian_noise on Gaussian classes or "
                "mixtures, or flip_noise. Use one of those, or fit the model to rows that are as noisy."
            )
    budget = None if memory_budget is None else as_count(memory_budget, "memory_budget")
    # The results are dense in any case.
    model, rows = narrowed(model, rows[:] if isinstance(rows, SparseRows) else rows, noises)
    return Question(model, rows, noises, Options(priors, bool(missing), noises, None, 0, budget))


def conditionals_by_block(model: Model, noises: tuple[Noise | None, ...]) -> tuple[Conditionals | None, ...]:
    return tuple(density.conditionals(noise) for (_, density), noise in zip(model.parts, noises, strict=True))
