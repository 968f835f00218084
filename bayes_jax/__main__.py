"""`python -m bayes_jax` is the `bayes-jax` command."""

from bayes_jax._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
