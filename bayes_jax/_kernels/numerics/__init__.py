"""Formulas that the operations and several back ends share."""
