"""The example for several hosts. `on_four_devices.py` has the tests of several devices in one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayes_jax as bj
from examples.cluster import read_share

ROOT = Path(__file__).parent.parent


def on_cpus(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "PYTHONPATH": str(ROOT)}


@pytest.mark.docs
def test_two_processes_over_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "examples/cluster.py", address, "2"]
    hosts = [
        subprocess.Popen([*command, index], cwd=ROOT, env=on_cpus(2), stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    shares = [read_share(index) for index in range(2)]
    model = bj.fit_gaussian(*map(np.concatenate, zip(*shares, strict=True)))
    for output, (x, _) in zip(outputs, shares, strict=True):
        means, actions = (
            json.loads(line) for line in output.splitlines() if line.startswith("[") and line.endswith("]")
        )
        assert_allclose(means, model.means, atol=1e-5)
        assert (actions != np.asarray(bj.decide(model, x, bj.min_risk(reject_cost=0.3)))).sum() <= 1
