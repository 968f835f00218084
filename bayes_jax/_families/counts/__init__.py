"""Poisson and multinomial classes."""
