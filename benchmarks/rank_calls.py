"""Times a call from a worker's leader to all its ranks and back, as each step makes one, on one node and on two.

Both nodes are on loopback, so a network's own round trip comes on top. `--mesh-cert` and the like are read from their
variables.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.shapes import write_model
from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.flags import load, to_environment
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.executor.nodes.leader import Followers
from kvbaton.worker.executor.processes import RankProcesses
from kvbaton.worker.executor.rank_worker import RankWorker
from testing.served import KVBATON, free_port

CALLS, STEP_BYTES = 1000, 4096


def measure(settings: WorkerSettings) -> str:
    checkpoint, seconds, followers = open_checkpoint(settings, weights=False), [], None
    if settings.nnodes > 1:
        followers = Followers(settings, checkpoint)
        subprocess.Popen(
            [*KVBATON, "worker"], env=os.environ | to_environment(replace(settings, node_rank=1))
        )
        followers.gather()
    ranks = RankProcesses(settings, checkpoint, followers.rank_sockets if followers else ())
    for _ in range(CALLS):
        began = time.perf_counter()
        ranks.collective_rpc(RankWorker.drop, "x" * STEP_BYTES)
        seconds.append(time.perf_counter() - began)
    ranks.close()
    if followers:
        followers.close(None)
    cuts = statistics.quantiles(seconds, n=10)
    return f"median {cuts[4] * 1e3:.2f} ms, p90 {cuts[8] * 1e3:.2f} ms"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "tiny")
        flags = argparse.Namespace(model=folder, kvstore="unused:1", random_weights=True, log_level="error")
        usual = replace(load(WorkerSettings, flags, os.environ), mesh_token="secret", master_addr="127.0.0.1")
        for ranks, nodes in ((2, 1), (2, 2), (16, 1), (16, 2)):
            settings = replace(usual, tp=ranks, nnodes=nodes, master_port=free_port())
            print(f"{ranks} ranks, --nnodes {nodes}: {measure(settings)}", flush=True)


if __name__ == "__main__":
    main()
