"""Pytrees, checks, precise products, small factorizations, log space and roots."""
