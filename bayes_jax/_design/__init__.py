"""Projections and choices of features that keep the classes apart."""
