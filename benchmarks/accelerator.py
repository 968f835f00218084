"""Runs the conformance table and the main benchmarks on JAX's default device, and writes a Markdown report.

It needs only JAX, NumPy and SciPy, and no network. The most important figures come first, and the report is
written again whenever one arrives. The exit status is 1 if a conformance case or one of our benchmarks fails,
and 2 if the time ran out before every conformance case had run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
STEPS = {
    "each kernel": 0.2,
    "compilation": 0.1,
    "headline shapes": 0.35,
    "gradients": 0.25,
    "tensor cores": 0.25,
    "wide rows": 0.2,
    "gaps": 0.3,
    "fits": 0.25,
    "transfers": 0.25,
    "tables": 0.3,
    "torch.compile": 0.4,
    "all other cases": 1.0,
}
"""Each step in turn, with the share of the remaining time that it may take."""
CONFORMANCE_STEPS = ("each kernel", "all other cases")
PARALLEL_STEPS = (*CONFORMANCE_STEPS, "compilation")
"""Their time goes into compiling, which all cores share. A timed step has the machine to itself."""
MAX_PROCESSES = 16
"""Each holds about half a gigabyte of the card."""
POLL_SECONDS = 0.5


def run_step(step, seconds, small, processes):
    """Runs a step in child processes, since only a process can be stopped in the middle of a compilation.

    Yields the records so far with "running", and at last with "done", "out of time" or "crashed".
    """
    print(f"\n# {step}, for at most {seconds:.0f} s", flush=True)
    deadline = time.monotonic() + seconds
    # JAX would otherwise take most of the device's memory from PyTorch and from the other children.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{index}.jsonl") for index in range(processes)]
        children = []

        def records():
            # A child may have written half a line after its last newline.
            return [json.loads(line) for log in logs for line in log.read_text().split("\n")[:-1]]

        try:
            for index, log in enumerate(logs):
                log.touch()
                job = {"step": step, "log": str(log), "small": small, "index": index, "processes": processes}
                command = [sys.executable, "-m", "benchmarks.accelerator_steps", json.dumps(job)]
                children.append(subprocess.Popen(command, cwd=ROOT, env=env))
            while None in (codes := [child.poll() for child in children]) and time.monotonic() < deadline:
                yield records(), "running"
                time.sleep(POLL_SECONDS)
        finally:
            for child in children:
                child.kill()
                child.wait()
        yield records(), "crashed" if any(codes) else "out of time" if None in codes else "done"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)


def speed_table(entries):
    """A race's first entry is ours, and the others are measured against it."""
    firsts, lines = {}, []
    for entry in entries:
        seconds, first = entry["seconds"], firsts.setdefault(entry["race"], entry)
        rows, memory = re.search(r"([\d,]+) rows", entry["race"]), entry["temporary_bytes"]
        cells = [
            entry["race"] if entry is first else "",
            entry["name"],
            seconds and f"{seconds * 1e3:,.3f}",
            seconds and rows and f"{int(rows[1].replace(',', '')) / seconds:.3g}",
            seconds and f"{seconds / first['seconds']:.2f}",
            memory and f"{memory / 2**20:,.1f}",
            entry["note"],
        ]
        lines.append([cell or "" for cell in cells])
    return table(
        ["benchmark", "contender", "ms", "rows a second", "over ours", "temporary MiB", "note"], lines
    )


def conformance_section(records, status):
    """Returns the section's text and the exit status that it calls for."""
    planned = next((record["cases"] for record in records if "cases" in record), [])
    errors = {record["case"]: record["error"] for record in records if "case" in record}
    failed = [[name, error] for name, error in errors.items() if error]
    left_out = [name for name in planned if name not in errors]
    parts = [f"{len(errors) - len(failed)} of {len(planned)} cases agree with the reference."]
    if failed:
        parts.append(table(["FAILED", "error"], failed))
    if left_out or not planned:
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
    parser.add_argument("--seconds", type=float, default=540, help="the time budget; 540 by default")
    parser.add_argument("--small", action="store_true", help="a few cases and tiny problems, for a CPU")
    return parser.parse_args()


def report(steps, small):
    """The text and the exit status, from each step's records and status so far."""
    checks = [steps[step] for step in CONFORMANCE_STEPS if step in steps]
    records, statuses = [record for found, _ in checks for record in found], [status for _, status in checks]
    status = next((status for status in ("crashed", "out of time") if status in statuses), "not yet run")
    conformance, exit_status = conformance_section(records, status)
    others = {step: found for step, found in steps.items() if step not in CONFORMANCE_STEPS}
    sections = [
        "# Accelerator check",
        next((record["machine"] for record in records if "machine" in record), "The device is unknown."),
        *["This was a small run: it samples the table, and its times mean nothing."] * small,
        "## Conformance",
        conformance,
        "## Speed",
        speed_table([entry for entries, _ in others.values() for entry in entries]),
        *(
            f"The step `{step}` is not whole: {status}."
            for step, (_, status) in others.items()
            if status != "done"
        ),
    ]
    has_crashed = any(status == "crashed" for _, status in others.values())
    return "\n\n".join(sections) + "\n", 1 if has_crashed else exit_status


def build_unless_usable():
    """A checkout that pip has not installed has no native kernels. Those from another machine often serve."""
    check = "from benchmarks.accelerator_steps import has_libraries; raise SystemExit(not has_libraries())"
    if subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=False).returncode:
        subprocess.run([sys.executable, ROOT / "bayes_jax/_kernels/native/build.py"], check=False)


def main():
    arguments = parse_arguments()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    end, steps, written = time.monotonic() + arguments.seconds, {}, None
    build_unless_usable()
    for step, share in STEPS.items():
        processes = min(os.cpu_count() or 1, MAX_PROCESSES) if step in PARALLEL_STEPS else 1
        for found in run_step(step, share * (end - time.monotonic()), arguments.small, processes):
            steps[step] = found
            text, exit_status = report(steps, arguments.small)
            if text != written:
                arguments.output.write_text(written := text, "utf-8")
    print(f"\n{text}\nWritten to {arguments.output}.")
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
