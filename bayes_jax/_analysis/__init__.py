"""Bounds, exact errors and design: what a model says before any row is scored."""
