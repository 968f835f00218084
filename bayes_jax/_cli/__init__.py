"""The `bayes-jax` command."""
