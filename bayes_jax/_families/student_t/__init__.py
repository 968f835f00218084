"""Student-t classes, which the fully Bayesian Gaussian fit gives."""
