"""Class densities and priors. Knows nothing of losses."""
