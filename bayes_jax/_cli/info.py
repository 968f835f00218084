"""`bayes-jax info`: the versions in use, and which kernels this machine can run."""

from argparse import Namespace

from bayes_jax._kernels.dispatch.info import kernel_info


def run(arguments: Namespace) -> None:
    print(kernel_info())
