"""Labeled rows for a fit, wherever they lie: in one array, in chunks, or in a temporary file."""
