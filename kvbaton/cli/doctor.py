"""Check this machine's GPUs, RDMA cards and limits, and measure how KV pages move between two workers."""

import argparse
import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import NoReturn

from kvbaton.config.flags import add_flags
from kvbaton.config.settings import WorkerSettings

from ..errors import StartupError
from .layout import free_gpu_memory
from .service import load_settings

_WORKER_FLAGS = (
    *("host", "advertise_host", "device", "transport", "rdma_device", "log_level"),
    *("mesh_token", "mesh_token_file", "mesh_cert", "mesh_key", "mesh_ca"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--listen", type=int, metavar="PORT", help="wait on --host for one doctor elsewhere to measure")
    add("--peer", metavar="HOST:PORT", help="measure with the doctor that listens there, not on this machine")
    add_flags(parser, WorkerSettings, only=_WORKER_FLAGS)
    parser.set_defaults(model="none", kvstore="none")
    parser.epilog = "Exit status: 0 if all is well, 3 if there are warnings, 1 if something does not work."


def run(args: argparse.Namespace) -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    import uvloop

    from kvbaton.observability.telemetry import start_logging
    from kvbaton.rpc.discovery import check_address

    if args.peer is not None:
        check_address(args.peer, "--peer")
    if not 0 <= (args.listen or 0) <= 65535:
        raise StartupError(f"--listen takes a port, not {args.listen}")
    settings = load_settings(WorkerSettings, args)
    start_logging("doctor", settings.log_level if args.log_level else "warning")
    doctor = entry_points(group="kvbaton.tools")["doctor"].load()
    gpus = len(free_gpu_memory()) if find_spec("torch") else 0

    async def examine() -> NoReturn:
        status = await doctor(settings, args.listen, args.peer, gpus)
        os._exit(status)  # a read that is stuck in UCX would keep the interpreter from ending

    uvloop.run(examine())
