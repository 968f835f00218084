"""`bayes-jax info`: the versions in use, and which kernels this machine can run."""

from argparse import Namespace

import bayes_jax as bj


def run(arguments: Namespace) -> None:
    print(bj.kernel_info())
