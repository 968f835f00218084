"""The drawing behind `bayes_jax.plot`."""
