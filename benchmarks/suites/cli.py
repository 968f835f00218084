"""The command line from Parquet to Parquet, start-up included"""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness, peers
from benchmarks.problems import gaussian_problem

PEER = """
import pickle, pandas as pd
model = pickle.load(open("qda.pickle", "rb"))
posterior = model.predict_proba(pd.read_parquet("rows.parquet").to_numpy())
confidence = posterior.max(axis=1)
decision = model.classes_[posterior.argmax(axis=1)]
result = pd.DataFrame({"decision": decision, "confidence": confidence, "risk": 1 - confidence})
result.to_parquet("peer.parquet")
"""
# A child's peak memory starts from its parent's, so each contender runs under a small parent of its own.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run():
    import pyarrow as pa
    import pyarrow.parquet as pq

    problem = gaussian_problem(harness.rows(10**7), 16, 10)
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:

        def python(name, *arguments, env=None):
            command = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
            peaks[name] = int(subprocess.check_output(command, cwd=folder, env=env)) / 1024
            return Path(folder, f"{name}.parquet")

        def command_line(bj, *arguments):
            # Both revisions must be free to save bytecode, or one alone would pay to compile its source.
            env = os.environ | {
                "PYTHONPATH": str(Path(bj.__file__).parent.parent),
                "PYTHONDONTWRITEBYTECODE": "",
            }
            return partial(python, bj.__name__, "-m", bj.__name__, *arguments, env=env)

        def score(bj):
            name = bj.__name__
            bj.save(f"{folder}/{name}.npz", problem.fit(bj))
            return command_line(bj, "score", f"{name}.npz", "rows.parquet", "-o", f"{name}.parquet")

        def scikit_learn():
            Path(folder, "qda.pickle").write_bytes(pickle.dumps(peers.fitted_qda(problem)))
            return partial(python, "peer", "-c", PEER)

        def agree(*paths):
            return harness.same_actions(
                *(pq.read_table(path)["decision"].to_numpy().astype(int) for path in paths)
            )

        pq.write_table(
            pa.table({f"x{j}": np.ascontiguousarray(column) for j, column in enumerate(problem.x.T)}),
            f"{folder}/rows.parquet",
        )
        harness.race(
            problem.title,
            {"bayes-jax score": score},
            {"pandas and scikit-learn": scikit_learn},
            agree,
            rounds=2,
        )
        print("  => peak memory: " + ", ".join(f"{name} {peak:,.0f} MiB" for name, peak in peaks.items()))
        harness.race("--help", {"bayes-jax": lambda bj: command_line(bj, "--help")}, agree=None)
