"""The command line from Parquet to Parquet, start-up included"""

import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import bayes_jax as bj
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

    problem, peaks = gaussian_problem(10**7, 16, 10), {}
    with tempfile.TemporaryDirectory() as folder:

        def python(name, *arguments):
            command = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
            peaks[name] = int(subprocess.check_output(command, cwd=folder)) / 1024
            return Path(folder, f"{name}.parquet")

        def agree(*paths):
            return harness.same_actions(
                *(pq.read_table(path)["decision"].to_numpy().astype(int) for path in paths)
            )

        pq.write_table(
            pa.table({f"x{j}": np.ascontiguousarray(own) for j, own in enumerate(problem.x.T)}),
            f"{folder}/rows.parquet",
        )
        bj.save(f"{folder}/model.npz", bj.fit_gaussian(problem.x_train, problem.y_train, ddof=0))
        Path(folder, "qda.pickle").write_bytes(pickle.dumps(peers.fitted_qda(problem)))
        score = ["-m", "bayes_jax", "score", "model.npz", "rows.parquet", "-o", "ours.parquet"]
        harness.race(
            problem.title,
            {
                "bayes-jax score": lambda: partial(python, "ours", *score),
                "pandas and scikit-learn": lambda: partial(python, "peer", "-c", PEER),
            },
            agree,
            rounds=2,
        )
        print(f"  => peak memory {peaks['ours']:,.0f} MiB, against {peaks['peer']:,.0f} MiB")
        harness.race("--help", {"bayes-jax": lambda: partial(python, "help", "-m", "bayes_jax", "--help")})
