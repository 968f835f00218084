"""The parts of the scikit-learn estimator, which `bayes_jax.sklearn` puts together."""
