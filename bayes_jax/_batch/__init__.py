"""More rows than fit in memory, and files."""
