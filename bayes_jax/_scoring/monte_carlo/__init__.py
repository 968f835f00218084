"""Scores under noise that has no closed form."""
