"""From labeled rows to models."""
