"""The public names, which the package loads on first use."""

from bayes_jax._bounds.bayes_error import bayes_error
from bayes_jax._bounds.bounds import (
    bhattacharyya_bound,
    bhattacharyya_distance,
    chernoff_bound,
    chernoff_information,
    chernoff_k,
)
from bayes_jax._bounds.d_prime import d_prime, error_from_d_prime
from bayes_jax._bounds.risk_bounds import error_bounds
from bayes_jax._core.actions import INVALID, OUTLIER, REJECT
from bayes_jax._criteria.constrained import constrained_risk
from bayes_jax._criteria.minimax import minimax
from bayes_jax._criteria.neyman_pearson import neyman_pearson, roc
from bayes_jax._design.projection import optimize_projection
from bayes_jax._design.selection import select_features
from bayes_jax._evaluation.curves import empirical_roc, neyman_pearson_threshold, reject_curve
from bayes_jax._evaluation.evaluation import evaluate
from bayes_jax._evaluation.expectation import expected_performance
from bayes_jax._families.blocks.density import independent
from bayes_jax._families.blocks.fitter import fit_independent
from bayes_jax._families.counts.multinomial import fit_multinomial, multinomial
from bayes_jax._families.counts.poisson import fit_poisson, poisson
from bayes_jax._families.custom import custom
from bayes_jax._families.discrete.bernoulli import bernoulli, fit_bernoulli
from bayes_jax._families.discrete.categorical import categorical, fit_categorical
from bayes_jax._families.gaussian.chunks import merge_moments, moments
from bayes_jax._families.gaussian.constructors import gaussian, gaussian_from_cholesky
from bayes_jax._families.gaussian.fit import fit_gaussian, gaussian_from_moments
from bayes_jax._families.gaussian.operations import project
from bayes_jax._families.low_rank.constructor import low_rank_gaussian
from bayes_jax._families.mixture.density import gaussian_mixture
from bayes_jax._families.mixture.fit import fit_mixture
from bayes_jax._families.more_classes import add_classes
from bayes_jax._families.student_t.density import student_t
from bayes_jax._families.student_t.fitter import fit_predictive
from bayes_jax._families.tree.fit import fit_tree
from bayes_jax._files.model_files import load, load_rule, save
from bayes_jax._geometry.ellipsoids import ellipsoid_volume, principal_axes, whitening
from bayes_jax._geometry.quadrics import decision_boundary, discriminant_coefficients
from bayes_jax._geometry.regions import decision_regions_1d
from bayes_jax._kernels import kernels, register_early
from bayes_jax._kernels.dispatch.info import kernel_info
from bayes_jax._models.class_sets import select_classes
from bayes_jax._models.model import Model
from bayes_jax._models.noisy_classes import add_noise
from bayes_jax._models.operations import marginalize, sample, with_priors
from bayes_jax._noise.additive import gaussian_noise, laplace_noise, student_t_noise, uniform_noise
from bayes_jax._noise.base import Noise
from bayes_jax._noise.custom import custom_noise
from bayes_jax._noise.flip import flip_noise
from bayes_jax._reasons.evidence import weight_of_evidence
from bayes_jax._reasons.information import value_of_information
from bayes_jax._rules.base import Rule
from bayes_jax._rules.losses import conditional_risk, zero_one_loss
from bayes_jax._rules.min_risk import min_risk
from bayes_jax._rules.naming import to_labels
from bayes_jax._rules.two_classes import likelihood_ratio_threshold, reject_interval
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
from bayes_jax._scoring.imputation import impute
from bayes_jax._scoring.outside_scores import apply_rule
from bayes_jax._scoring.stream import stream
from bayes_jax._scoring.top import top_classes
from bayes_jax._scoring.true_features import marginal_log_posterior, sample_features
from bayes_jax._tables.table_file import open_table
from bayes_jax._validation.calibrate import calibrate
from bayes_jax._validation.calibration import fit_calibration
from bayes_jax._validation.cross_validation import cross_validate
from bayes_jax._validation.fine_tuning import fine_tune
from bayes_jax._validation.prediction_sets import fit_prediction_sets
from bayes_jax._validation.prior_shift import estimate_priors
from bayes_jax._validation.quality import evaluate_posterior
from bayes_jax._validation.review import tune_reject
from bayes_jax._validation.selection import fit_best

__all__ = [
    "INVALID",
    "OUTLIER",
    "REJECT",
    "Model",
    "Noise",
    "Rule",
    "add_classes",
    "add_noise",
    "apply_rule",
    "bayes_error",
    "bernoulli",
    "bhattacharyya_bound",
    "bhattacharyya_distance",
    "calibrate",
    "categorical",
    "chernoff_bound",
    "chernoff_information",
    "chernoff_k",
    "classify",
    "conditional_risk",
    "constrained_risk",
    "cross_validate",
    "custom",
    "custom_noise",
    "d_prime",
    "decide",
    "decision_boundary",
    "decision_regions_1d",
    "discriminant_coefficients",
    "ellipsoid_volume",
    "empirical_roc",
    "error_bounds",
    "error_from_d_prime",
    "estimate_priors",
    "evaluate",
    "evaluate_posterior",
    "expected_performance",
    "fine_tune",
    "fit_bernoulli",
    "fit_best",
    "fit_calibration",
    "fit_categorical",
    "fit_gaussian",
    "fit_independent",
    "fit_mixture",
    "fit_multinomial",
    "fit_poisson",
    "fit_prediction_sets",
    "fit_predictive",
    "fit_tree",
    "flip_noise",
    "gaussian",
    "gaussian_from_cholesky",
    "gaussian_from_moments",
    "gaussian_mixture",
    "gaussian_noise",
    "impute",
    "independent",
    "kernel_info",
    "kernels",
    "laplace_noise",
    "likelihood_ratio_threshold",
    "load",
    "load_rule",
    "log_discriminant",
    "log_evidence",
    "log_likelihood",
    "log_posterior",
    "low_rank_gaussian",
    "marginal_log_posterior",
    "marginalize",
    "merge_moments",
    "min_risk",
    "minimax",
    "moments",
    "monte_carlo_posterior",
    "multinomial",
    "neyman_pearson",
    "neyman_pearson_threshold",
    "open_table",
    "optimize_projection",
    "poisson",
    "posterior",
    "principal_axes",
    "probit_posterior",
    "project",
    "reject_curve",
    "reject_interval",
    "roc",
    "sample",
    "sample_features",
    "save",
    "select_classes",
    "select_features",
    "squared_mahalanobis",
    "stream",
    "student_t",
    "student_t_noise",
    "to_labels",
    "top_classes",
    "tune_reject",
    "uniform_noise",
    "value_of_information",
    "weight_of_evidence",
    "whitening",
    "with_priors",
    "zero_one_loss",
]

register_early()
