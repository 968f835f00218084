"""Bayesian decision theory as compiled, vmappable, differentiable JAX functions.

Rows go through a model (log-likelihoods), its priors (log-posteriors) and a rule (actions).
"""

from bayes_jax._analysis.bayes_error import bayes_error
from bayes_jax._analysis.bounds import (
    bhattacharyya_bound,
    bhattacharyya_distance,
    chernoff_bound,
    chernoff_information,
    chernoff_k,
    error_bounds,
)
from bayes_jax._analysis.d_prime import d_prime, error_from_d_prime
from bayes_jax._analysis.projection import optimize_projection
from bayes_jax._analysis.selection import select_features
from bayes_jax._fitting.discrete import fit_bernoulli, fit_categorical
from bayes_jax._fitting.gaussian import fit_gaussian, gaussian_from_moments
from bayes_jax._fitting.independent import fit_independent
from bayes_jax._fitting.moments import merge_moments, moments
from bayes_jax._fitting.predictive import fit_predictive
from bayes_jax._models.base import Model
from bayes_jax._models.custom import custom
from bayes_jax._models.discrete_factory import bernoulli, categorical
from bayes_jax._models.gaussian_factory import gaussian, gaussian_from_cholesky
from bayes_jax._models.independent import independent
from bayes_jax._models.noise import (
    Noise,
    custom_noise,
    flip_noise,
    gaussian_noise,
    laplace_noise,
    student_t_noise,
    uniform_noise,
)
from bayes_jax._models.noisy_classes import add_noise
from bayes_jax._models.operations import marginalize, project, sample, with_priors
from bayes_jax._models.student_t import student_t
from bayes_jax._rules.base import INVALID, OUTLIER, REJECT, Rule
from bayes_jax._rules.losses import conditional_risk, zero_one_loss
from bayes_jax._rules.min_risk import min_risk
from bayes_jax._rules.naming import to_labels
from bayes_jax._rules.outside_scores import apply_rule
from bayes_jax._scoring.api import (
    classify,
    decide,
    log_discriminant,
    log_evidence,
    log_likelihood,
    log_posterior,
    posterior,
    squared_mahalanobis,
)
from bayes_jax._scoring.approximations import monte_carlo_posterior, probit_posterior

__version__ = "0.1.0"

__all__ = [
    "INVALID",
    "OUTLIER",
    "REJECT",
    "Model",
    "Noise",
    "Rule",
    "add_noise",
    "apply_rule",
    "bayes_error",
    "bernoulli",
    "bhattacharyya_bound",
    "bhattacharyya_distance",
    "categorical",
    "chernoff_bound",
    "chernoff_information",
    "chernoff_k",
    "classify",
    "conditional_risk",
    "custom",
    "custom_noise",
    "d_prime",
    "decide",
    "error_bounds",
    "error_from_d_prime",
    "fit_bernoulli",
    "fit_categorical",
    "fit_gaussian",
    "fit_independent",
    "fit_predictive",
    "flip_noise",
    "gaussian",
    "gaussian_from_cholesky",
    "gaussian_from_moments",
    "gaussian_noise",
    "independent",
    "laplace_noise",
    "log_discriminant",
    "log_evidence",
    "log_likelihood",
    "log_posterior",
    "marginalize",
    "merge_moments",
    "min_risk",
    "moments",
    "monte_carlo_posterior",
    "optimize_projection",
    "posterior",
    "probit_posterior",
    "project",
    "sample",
    "select_features",
    "squared_mahalanobis",
    "student_t",
    "student_t_noise",
    "to_labels",
    "uniform_noise",
    "with_priors",
    "zero_one_loss",
]
