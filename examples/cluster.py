"""Fits and scores rows that are spread over several hosts. Start it once on each:

python cluster.py COORDINATOR_HOST:PORT NUMBER_OF_PROCESSES INDEX_OF_THIS_ONE
"""

import sys

import jax
import numpy as np

import bayes_jax as bj


def read_share(process):
    """Stands for this host's files. Every host must have as many rows; pad with rows of weight 0."""
    rng = np.random.default_rng(process)
    y = rng.integers(3, size=4096, dtype=np.int32)
    return (2 * np.eye(3)[y] + rng.normal(size=(4096, 3))).astype(np.float32), y


def main(coordinator, processes, process):
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )
    by_row = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    x, y = (jax.make_array_from_process_local_data(by_row, part) for part in read_share(process))

    model = bj.gaussian_from_moments(bj.moments(x, y, 3))  # The same on every host.
    actions = bj.decide(model, x, bj.min_risk(reject_cost=0.3))  # No row leaves its device.

    local = np.concatenate([shard.data for shard in actions.addressable_shards])
    print(np.asarray(model.means).tolist())
    print(local.tolist())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
