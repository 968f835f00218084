"""Factor analysis: the fit of covariances that are a diagonal plus a few factors."""
