"""Fair timing: contenders take turns, results are waited for, and first calls are reported apart."""

import functools
import os
import platform
import time

import jax
import jax.numpy as jnp
import numpy as np

ROUNDS = 7
SETTLE_SECONDS = 0.15
"""Thread pools spin for a while after their work, which would slow the next contender."""
SHORTEST_TURN_SECONDS = 0.25


def describe_machine():
    device = jax.devices()[0]
    return f"JAX {jax.__version__} on {device.device_kind}; {os.cpu_count()} {platform.machine()} cores"


def timed(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def same_actions(ours, theirs):
    """Float32 rounding may flip a near tie."""
    return np.mean(np.asarray(ours) == np.asarray(theirs).ravel()) >= 0.9995


def close(tolerance):
    return lambda ours, theirs: np.allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def race(title, builders, agree=same_actions, rounds=None):
    """Times each contender and prints it against the first, which is ours. Returns the best times.

    A builder does its set-up and returns the call to time. One that cannot import its library is skipped.
    """
    print(f"\n{title}")
    calls, first_calls, expected = {}, {}, None
    for name, build in builders.items():
        try:
            calls[name] = build()
        except ImportError as error:
            print(f"  {name:<26} skipped: {error.name} is not installed")
            continue
        first_calls[name], result = timed(calls[name])
        if expected is None:
            expected = result
        elif agree is not None and not agree(expected, result):
            raise SystemExit(f"{name} disagrees with bayes_jax on {title}")
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds or ROUNDS):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS)
            deadline = time.perf_counter() + SHORTEST_TURN_SECONDS
            while time.perf_counter() < deadline:
                best[name] = min(best[name], timed(call)[0])
    ours = next(iter(best.values()))
    for name, seconds in best.items():
        print(
            f"  {name:<26}{seconds * 1e3:10.2f} ms {seconds / ours:7.2f} x   "
            f"first call {first_calls[name]:.2f} s"
        )
    return best


def report_lead(best):
    (_, ours), *others = best.items()
    peers = {name: seconds for name, seconds in others if not name.startswith("bayes_jax")}
    if peers:
        fastest = min(peers, key=peers.get)
        print(f"  => {peers[fastest] / ours:.1f} times the fastest peer ({fastest})")


@functools.cache
def hardware_rates():
    """Float32 operations a second in a large matmul, and bytes a second in a large sum."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, stream = jnp.ones((size, size), jnp.float32), jnp.ones((32 * size, 1024), jnp.float32)
    multiply, add = jax.jit(lambda a: jnp.matmul(a, a, precision="highest")), jax.jit(lambda a: a.sum(axis=1))
    operations = 2 * size**3 / min(timed(lambda: multiply(matrix))[0] for _ in range(15))
    bandwidth = stream.nbytes / min(timed(lambda: add(stream))[0] for _ in range(15))
    return operations, bandwidth
