"""The fixed facts that a worker registers with the KV store."""

import os
import secrets
import socket

from kvbaton.cluster.fingerprint import FIRST_WEIGHTS, PROTOCOL
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import join_address
from kvbaton.v1 import mesh_pb2 as pb

from ..engine.loaded_model import ModelInfo


def describe_member(settings: WorkerSettings, model: ModelInfo, port: int, metrics_port: int) -> pb.Member:
    """A new incarnation of this worker. Raises StartupError if its pool is too small for any request."""
    host, sizes, spec = settings.advertise_host or settings.host, ParallelSizes.of(settings), model.kv_spec
    # An embedding ends with a token that nobody reads, and that needs no position.
    longest = model.context_length + (not model.generates)
    max_length = spec.longest(model.pages, min(longest, model.pages * settings.page_size))
    if max_length < 2:
        raise StartupError(
            f"a pool of {model.pages} pages cannot hold one request's state; raise --kv-tokens"
        )
    checksums = {"checksums": str(settings.checksums).lower()}
    return pb.Member(
        peer=pb.Peer(
            id=settings.id or f"{settings.role}-{socket.gethostname()}-{port}",
            incarnation=secrets.token_hex(8),
            address=join_address(host, port),
            tp=sizes.tp,
            pp=sizes.pp,
        ),
        role=f"ROLE_{settings.role.upper()}",
        state=pb.WORKER_STATE_STARTING,
        fingerprint=model.identity | model.fingerprint | FIRST_WEIGHTS | PROTOCOL | checksums,
        max_length=max_length,
        pages=model.pages * sizes.dp,
        page_size=settings.page_size,
        max_running=settings.max_running * sizes.dp,
        reserve_tokens=settings.reserve_tokens,
        prefix_cache=settings.prefix_cache and not model.encoder,
        requested={name: each.requested for name, each in model.backends.items()},
        effective={name: each.effective for name, each in model.backends.items()},
        hybrid=pb.HybridSpec(
            only=not spec.full,
            window=spec.window,
            window_groups=spec.window_groups,
            state_pages=spec.state_pages,
        ),
        step_costs=model.step_costs.encode() if model.step_costs else b"",
        pid=os.getpid(),
        metrics_address=join_address(host, metrics_port),
    )
