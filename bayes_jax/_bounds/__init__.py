"""The error of the best classifier, and bounds on it."""
