"""Drives fitters as the front ends do."""

import functools

from bayes_jax._fitting.driver import run_fitter
from bayes_jax._sources.source import InMemory, read_source


def batch(x, y, weights=None, num_classes=3, labels=None, **options):
    return read_source(x, y, weights, num_classes, labels, **options).whole


def in_turn(fitter, *batches):
    """The fitter, once it has been run on each batch as a source of its own."""
    return functools.reduce(run_fitter, map(InMemory, batches), fitter)


def in_passes(fitter, *batches):
    """The fitter, once it has been run on one source of all the batches."""
    return run_fitter(fitter, InMemory(*batches))
