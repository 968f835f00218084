"""Times bayes_jax beside its peers, on the same data, and checks that their answers agree."""

import argparse
import contextlib
import dataclasses
import importlib
import json
from pathlib import Path

from benchmarks import baseline, harness

TIMED_SUITES = (
    "full",
    "simple",
    "rules",
    "fit",
    "latency",
    "shapes",
    "bounds",
    "missing",
    "noise",
    "discrete",
    "mixtures",
    "criteria",
    "gradients",
    "stream",
    "cli",
)
SUITES = (
    *TIMED_SUITES,
    "calls",
    "pipelines",
    "embeddings",
    "counts",
    "many_classes",
    "held_out",
    "design",
    "predictive",
    "accuracy",
)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument(
        "--rounds", type=int, default=harness.settings.rounds, help="timed turns of each contender"
    )
    parser.add_argument("--against", metavar="REV", help="also time this git revision, and compare the two")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--small", action="store_true", help="use tiny problems, to show that the suites run")
    parser.add_argument(
        "--save", metavar="FILE", type=Path, help="write each contender's times there, as JSON"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {sorted(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    entries = []
    with baseline.imported(arguments.against) if arguments.against else contextlib.nullcontext() as package:
        peers = () if arguments.no_peers else None
        harness.settings = harness.Settings(arguments.rounds, arguments.small, peers, package, entries.append)
        print(harness.describe_machine())
        for name in arguments.suites or (TIMED_SUITES if package else SUITES):
            suite = importlib.import_module(f"benchmarks.suites.{name}")
            print(f"\n# {suite.__doc__}")
            suite.run()
    if arguments.save:
        results = {"machine": harness.describe_machine(), "entries": list(map(dataclasses.asdict, entries))}
        arguments.save.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    if arguments.against:
        print(f"\n# Against {arguments.against}\n\n{baseline.comparison(entries)}")
    if wrong := [f"{entry.name} on {entry.race}" for entry in entries if entry.note == harness.DISAGREES]:
        raise SystemExit(f"These disagree with bayes_jax: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
