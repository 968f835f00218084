"""What Gaussian and Student-t classes share: their densities depend on the Mahalanobis distances alone."""

import abc
import dataclasses
from typing import Any

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._covariance.base import Covariance
from bayes_jax._families.gaussian.conditionals import EllipticalConditionals
from bayes_jax._kernels import ClassIndex, Forms, Head, RadialDensity, Summary
from bayes_jax._models.abilities import Proposal, Scorer, TrueRows
from bayes_jax._models.density import Density
from bayes_jax._noise.base import Noise


class Elliptical(Density):
    @abc.abstractmethod
    def forms(self, *, with_covariances: bool = False) -> Forms:
        """The classes as the kernels take them."""

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        return self.scorer(whole=not missing and noise is None).score(x, head, missing, noise)

    def scorer(self, *, whole: bool) -> Scorer:
        if whole:
            return Scorer(kernels.quadratic, kernels.with_hyperplanes(self.forms()))
        return Scorer(kernels.quadratic_observed, self.forms(with_covariances=True))

    def is_fused(self, outliers: bool, noise: Noise | None) -> bool:
        return noise is None or noise.sources() is None

    def proposal(self) -> Proposal:
        gaussian = self.ellipsoids()
        covariance = gaussian.covariance.triangular()
        return _proposal(
            dataclasses.replace(covariance.forms(gaussian.centers()), df=self.forms().df), covariance
        )

    def draw_given(
        self, key: PRNGKeyArray, x: Float[Array, "rows features"], classes: Int[Array, " rows"], noise: Any
    ) -> TrueRows:
        conditionals: Any = self.conditionals(noise)
        if conditionals.df is not None:
            return super().draw_given(key, x, classes, noise)
        return conditionals.draw(self.ellipsoids(), key, x, classes, noise)

    def conditionals(self, noise: Noise | None) -> EllipticalConditionals:
        correlated = noise is not None and noise.additive().rank == 2
        gaussian, proportions, df = self.ellipsoids(), self.log_proportions(), self.forms().df
        found = EllipticalConditionals.of(gaussian, proportions, df, correlated=correlated)
        if (
            noise is None
            and proportions is None
            and df is None
            and gaussian.covariance_type in ("full", "tied")
        ):
            return dataclasses.replace(found, forms=gaussian.forms(with_covariances=True))
        return found

    def rounding_error(self) -> Float[Array, ""] | float:
        return kernels.forms_rounding_error(self.forms())

    def normalizers(self) -> Any:
        return self.ellipsoids().covariance.log_dets()


def _proposal(forms: Forms, covariance: Covariance) -> Proposal:
    def log_density(_: Array, *rest: Array) -> Float[Array, "classes draws"]:
        return density.log_density(*rest)

    def outlying(
        squared: Float[Array, "rows classes"], count: Int[Array, " rows"], log_level: Array
    ) -> Bool[Array, "rows classes"]:
        tails: Any = RadialDensity(forms, log_level, partial=True).outlying(squared.T, count)
        return tails.T

    def of_classes(index: ClassIndex) -> Proposal:
        return _proposal(forms.of_classes(index), covariance.of_classes(index))

    density = RadialDensity(forms, partial=True)
    return Proposal(forms.means, covariance, log_density, outlying, forms, of_classes)
