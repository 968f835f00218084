"""xarray, Dask and several files, beside the same work on plain arrays (needs 5 GB of disk, and Linux)"""

import contextlib
import io
import re
import shutil
import tempfile
from functools import partial, reduce
from pathlib import Path

import numpy as np

import bayes_jax as bj
from benchmarks import harness
from benchmarks.problems import gaussian_problem

FEATURES, CLASSES = 8, 5
NAMES = [f"x{j}" for j in range(FEATURES)]
PART_ROWS, PARTS = 10**6, 100


def labeled_arrays(side):
    import xarray as xr

    problem = gaussian_problem(side**2, FEATURES, CLASSES)
    pixels, classes = problem.x.reshape(side, side, -1), problem.y.reshape(side, side)
    last = xr.DataArray(pixels, {"band": NAMES}, ("y", "x", "band"))
    first = last.transpose("band", ...).copy(data=np.ascontiguousarray(pixels.transpose(2, 0, 1)))
    truth = xr.DataArray(classes, dims=("y", "x"))
    model = bj.fit_gaussian(last, truth)
    forms = {"NumPy": pixels, "bands last": last, "bands first": first, "Dataset": first.to_dataset("band")}
    forms["Dask, bands first"] = first.chunk(y=max(1, side // 4))

    def decide(x, _):
        return lambda: np.asarray(bj.decide(model, x))

    def fit(x, _):
        return lambda: bj.fit_gaussian(x, classes if x is pixels else truth).means

    for build in decide, fit:
        ours = {name: partial(build, x) for name, x in forms.items()}
        harness.race(f"{build.__name__}, {side} x {side} pixels", ours, agree=harness.close(1e-4), rounds=3)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def counted(actions):
    return np.bincount(actions, minlength=CLASSES)


def command(*arguments):
    from bayes_jax._cli.main import main

    with contextlib.redirect_stderr(io.StringIO()):
        assert main(list(map(str, arguments))) == 0


def parquet(folder):
    import dask
    import dask.dataframe as dd
    import pandas as pd
    from dask.distributed import Client, LocalCluster

    problem = gaussian_problem(harness.rows(PART_ROWS), FEATURES, CLASSES)
    parts = [
        folder / f"rows/{number:03}.parquet" for number in range(10 if harness.settings.small else PARTS)
    ]
    parts[0].parent.mkdir()
    pd.DataFrame(problem.x, columns=NAMES).assign(y=problem.y).to_parquet(parts[0], use_dictionary=["y"])
    for part in parts[1:]:
        shutil.copy(parts[0], part)

    def report(name, count, call):
        seconds, result = harness.timed(call)
        print(
            f"  {name:<44}{seconds:7.2f} s {count * len(problem.x) / seconds / 1e6:7.1f} million rows a "
            f"second"
        )
        return result

    print(f"\n{len(parts) * len(problem.x):,} rows x {FEATURES} features of Parquet, in {len(parts)} parts")
    model = report(
        "fit, one process, by open_table", len(parts), lambda: bj.fit_gaussian(bj.open_table(parts), "y")
    )
    bj.save(folder / "model.npz", model)
    score = partial(command, "score", folder / "model.npz", folder / "rows", "-o")
    report("bayes-jax score, to one file", len(parts), partial(score, folder / "one.parquet"))
    report("bayes-jax score, to a folder", len(parts), partial(score, f"{folder}/many/"))

    def moments_of(part):
        table = pd.read_parquet(part)
        return bj.moments(table[NAMES], table["y"], CLASSES)

    def in_one_process():
        return sum(counted(bj.decide(model, pd.read_parquet(part, columns=NAMES))) for part in parts)

    def on_dask(frame):
        return sum(dask.compute(*map(dask.delayed(counted), bj.decide(model, frame).to_delayed())))

    report(
        "fit, one process, by merged moments",
        len(parts),
        lambda: reduce(bj.merge_moments, map(moments_of, parts)),
    )
    counts = report("decide and count, one process", len(parts), in_one_process)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        for count in len(parts) // 10, len(parts):
            frame = dd.read_parquet(list(map(str, parts[:count])))
            fitted = report(f"fit, two workers, {count} parts", count, partial(bj.fit_gaussian, frame, "y"))
            found = report(f"decide and count, two workers, {count} parts", count, partial(on_dask, frame))
            lengths = [dask.delayed(len)(part) for part in frame.to_delayed()]
            report(f"reading alone, two workers, {count} parts", count, partial(dask.compute, *lengths))
            print(f"  => a worker's memory has peaked at {max(client.run(peak_mib).values())} MiB")
    if not (
        np.allclose(fitted.covariances, model.covariances, atol=1e-5) and np.allclose(found, counts, 1e-4)
    ):
        raise SystemExit("Dask and one process disagree.")


def run():
    for side in harness.cases((32, 2000)):
        labeled_arrays(side)
    with tempfile.TemporaryDirectory() as folder:
        parquet(Path(folder))
