"""Runs a model and a rule over rows."""
