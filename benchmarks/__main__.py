"""Times bayes_jax beside its peers, on the same data, and checks that their answers agree."""

import argparse
import importlib

from benchmarks import harness

SUITES = (
    "full",
    "simple",
    "rules",
    "fit",
    "latency",
    "shapes",
    "bounds",
    "design",
    "missing",
    "noise",
    "discrete",
    "predictive",
    "criteria",
    "stream",
    "cli",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS, help="timed runs of each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {sorted(unknown)}")
    harness.ROUNDS = arguments.rounds
    print(harness.describe_machine())
    for name in arguments.suites or SUITES:
        suite = importlib.import_module(f"benchmarks.suites.{name}")
        print(f"\n# {suite.__doc__}")
        suite.run()


if __name__ == "__main__":
    main()
