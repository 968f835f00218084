"""All speed."""
