"""What a model is, and what the densities of all families have in common."""
