"""Fits a mixture of Gaussians to each class: seeds from a sample of the rows, and then EM on all of them."""
