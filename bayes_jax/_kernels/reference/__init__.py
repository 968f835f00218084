"""The operations in plain `jax.numpy`. This code defines their answers and their derivatives.

It takes no shortcut that loses digits, and keeps NaN out of the arithmetic, where it would reach a gradient.
"""
