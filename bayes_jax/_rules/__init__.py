"""From class scores to actions. Knows nothing of densities."""
