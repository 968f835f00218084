"""Rows that lie in NumPy arrays."""
