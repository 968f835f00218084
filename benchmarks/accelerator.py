"""Runs the conformance table and the main benchmarks on JAX's default device, and writes a Markdown report.

It needs only JAX, NumPy and SciPy, and no network. The exit status is 1 if a conformance case or one of our
benchmarks fails, and 2 if the time ran out before every conformance case had run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
BENCHMARKS = ("full", "gaps", "error bars", "gradients", "EM", "stream")
CONFORMANCE_SHARE = 0.55
"""The conformance table may take this share of the time. What it leaves goes to the benchmarks."""


def run_step(step, seconds, small, processes=1):
    """Runs a step in child processes, since only a process can be stopped in the middle of a compilation.

    Returns what the children recorded, and "done", "out of time" or "crashed".
    """
    print(f"\n# {step}, for at most {seconds:.0f} s", flush=True)
    deadline = time.monotonic() + seconds
    # JAX would otherwise take most of the device's memory from PyTorch and from the other children.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{index}.jsonl") for index in range(processes)]
        children = []
        try:
            for index, log in enumerate(logs):
                log.touch()
                job = {"step": step, "log": str(log), "small": small, "index": index, "processes": processes}
                command = [sys.executable, "-m", "benchmarks.accelerator_steps", json.dumps(job)]
                children.append(subprocess.Popen(command, cwd=ROOT, env=env))
            codes = [child.wait(max(deadline - time.monotonic(), 0)) for child in children]
            status = "crashed" if any(codes) else "done"
        except subprocess.TimeoutExpired:
            status = "crashed" if any(child.poll() for child in children) else "out of time"
        finally:
            for child in children:
                child.kill()
                child.wait()
        # A child that was stopped may have left half a line after its last newline.
        return [json.loads(line) for log in logs for line in log.read_text().split("\n")[:-1]], status


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def cell(entry, ours):
    if entry is None or entry["seconds"] is None:
        return entry["note"] if entry else ""
    parts = [f"{entry['seconds'] * 1e3:,.3f} ms"]
    if entry is not ours:
        parts[0] += f" ({entry['seconds'] / ours['seconds']:.1f}×)"
    if entry["temporary_bytes"] is not None:
        parts.append(f"{entry['temporary_bytes'] / 2**20:,.1f} MiB")
    return ", ".join(filter(None, [*parts, entry["note"]]))


def speed_table(entries):
    races = {}
    for entry in entries:
        races.setdefault(entry["race"], {})[entry["name"]] = entry
    names = list(dict.fromkeys(entry["name"] for entry in entries))
    rows = [
        [title, *(cell(race.get(name), race["bayes_jax"]) for name in names)] for title, race in races.items()
    ]
    return table(["benchmark", *names], rows)


def conformance_section(records, status):
    """Returns the section's text and the exit status that it calls for."""
    planned = next((record["cases"] for record in records if "cases" in record), [])
    errors = {record["case"]: record["error"] for record in records if "case" in record}
    failed = [[name, error] for name, error in errors.items() if error]
    left_out = [name for name in planned if name not in errors]
    parts = [f"{len(errors) - len(failed)} of {len(planned)} cases agree with the reference."]
    if failed:
        parts.append(table(["FAILED", "error"], failed))
    if status != "done":
        parts.append(f"Left out ({status}): {', '.join(left_out) if planned else 'every case'}.")
    if failed or status == "crashed":
        return "\n\n".join(parts), 1
    return "\n\n".join(parts), 2 if left_out or not planned else 0


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(os.environ.get("OUT") or ".", "accelerator.md"),
        help="the report; by default accelerator.md in $OUT, or else in the current folder",
    )
    parser.add_argument("--seconds", type=float, default=450, help="the time budget; 450 by default")
    parser.add_argument("--small", action="store_true", help="a few cases and tiny problems, for a CPU")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    # A checkout that pip has not installed has no native kernels yet.
    subprocess.run([sys.executable, ROOT / "bayes_jax/_kernels/native/build.py"], check=False)
    # The table's time goes into compiling, which spare cores can share.
    processes = min(max((os.cpu_count() or 1) // 4, 1), 4)
    records, status = run_step(
        "conformance", CONFORMANCE_SHARE * arguments.seconds, arguments.small, processes
    )
    conformance, exit_status = conformance_section(records, status)
    machine = next((record["machine"] for record in records if "machine" in record), "The device is unknown.")
    entries = []
    notes = ["This was a small run: it samples the table, and its times mean nothing."] * arguments.small
    for index, step in enumerate(BENCHMARKS):
        share = (start + arguments.seconds - time.monotonic()) / (len(BENCHMARKS) - index)
        records, status = run_step(step, share, arguments.small)
        entries += records
        if status != "done":
            finished = len({entry["race"] for entry in records})
            which = f"all but the first {finished}" if finished else "all"
            notes.append(f"Left out ({status}): {which} of the benchmarks of `{step}`.")
        if status == "crashed":
            exit_status = 1
    sections = [
        "# Accelerator check",
        machine,
        "## Conformance",
        conformance,
        "## Speed",
        "Each cell has the best time, its ratio to ours and, for gradients, the compiler's temporary memory.",
        speed_table(entries),
        *notes,
        f"The check took {time.monotonic() - start:.0f} s of the {arguments.seconds:.0f} s allowed.",
    ]
    report = "\n\n".join(sections) + "\n"
    arguments.output.write_text(report, "utf-8")
    print(f"\n{report}\nWritten to {arguments.output}.")
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
