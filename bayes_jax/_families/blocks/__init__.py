"""Blocks of columns that each have a family."""
