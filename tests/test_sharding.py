"""Several devices, and several processes. Each needs an interpreter of its own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import bayes_jax as bj
from examples.cluster import read_share

ROOT = Path(__file__).parent.parent


def on_cpus(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "PYTHONPATH": str(ROOT)}


def test_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_four_devices.py"]
    result = subprocess.run(command, cwd=ROOT, env=on_cpus(4), capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout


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
        assert (np.array(actions) != bj.decide(model, x, bj.min_risk(reject_cost=0.3))).sum() <= 1
