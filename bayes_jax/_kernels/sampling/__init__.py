"""Importance sampling of the true row behind noise that has no closed form."""
