"""The way from a call to the back end that serves it, under every JAX transformation."""
