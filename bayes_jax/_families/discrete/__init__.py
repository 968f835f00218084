"""Bernoulli and categorical classes."""
