"""Array handling, linear algebra and row tiling. Knows nothing of models or rules."""
