"""Tuned XLA code."""
