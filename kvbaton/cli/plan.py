"""Simulate a load, and say which layout meets the latency targets on the fewest GPUs."""

import argparse
import os
from importlib.metadata import entry_points
from pathlib import Path

from kvbaton.config.flags import add_flags, load
from kvbaton.config.settings import WorkerSettings

from ..errors import StartupError
from .connect import add_connection_flags, connect
from .load_flags import add_length_flags, add_target_flags, check_load_flags, check_writable, positive

_WORKER_FLAGS = (
    *("model", "revision", "config_override", "context_length", "weight_dtype", "kv_dtype", "kv_tokens"),
    *("chunk_tokens", "max_running", "host_cache_gib", "side_by_side"),
)
_MOST_GPUS, _MOST_RATE = 100_000, 1e7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, WorkerSettings, only=_WORKER_FLAGS)
    add = parser.add_argument_group("the load").add_argument
    add_length_flags(add)
    add_target_flags(add)
    add("--rate", type=positive(float), metavar="X", help="requests a second to carry, on the fewest GPUs")
    add("--gpus", type=positive(int), metavar="N", help="instead of --rate: carry the most on this many GPUs")
    add(
        "--seed", type=int, default=0, metavar="N", help="of lengths and arrivals, as in `bench` (default: 0)"
    )
    add("--requests", type=positive(int), metavar="N", help="in each trial; of a trace, its first ones")
    add(
        "--trial-seconds",
        type=positive(float),
        metavar="SECONDS",
        help="of arrivals in each trial (default: 30, more for long requests and less for very many)",
    )
    add = parser.add_argument_group("the hardware").add_argument
    add("--gpu", metavar="PROFILE", help="h100, or a profile's file (default: h100)")
    add(
        "--tp", type=int, choices=(1, 2, 4, 8), help="GPUs in a worker (default: the two fewest that hold it)"
    )
    add(
        "--link-gb-per-s",
        type=positive(float),
        metavar="X",
        help="speed of KV transfers between workers (default: the profile's, or 0.4 as over TCP)",
    )
    add(
        "--from-server",
        action="store_true",
        help="instead of --gpu: what the server at --address has measured",
    )
    add_connection_flags(parser)
    add = parser.add_argument_group("the results").add_argument
    add("--save-profile", type=Path, metavar="FILE", help="write the GPU profile; needs no load")
    add("--values", type=Path, metavar="FILE", help="write Helm values for the best layout")
    add(
        "--plot", type=Path, metavar="FILE", help="draw the goodput for each GPU to a .png, .svg or .pdf file"
    )
    add("--json", action="store_true", help="print the layouts and their trials as JSON")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    settings = load(WorkerSettings, argparse.Namespace(**vars(args), kvstore="none"), {})
    _check(args)
    workers = None
    if args.from_server:
        with connect(args) as client:
            workers = client.status().workers
    # The planner imports the services' policy, which shared code may not.
    return int(entry_points(group="kvbaton.tools")["plan"].load()(args, settings, workers))


def _check(args: argparse.Namespace) -> None:
    check_load_flags(args)
    for flag, path in (("--values", args.values), ("--save-profile", args.save_profile)):
        if path:
            check_writable(flag, path)
    if args.gpu and args.from_server:
        raise StartupError("give --gpu or --from-server, and not both")
    if args.save_profile and not (args.rate or args.gpus or args.values or args.plot):
        return
    if bool(args.rate) == bool(args.gpus):
        raise StartupError("give either --rate, the requests a second to carry, or --gpus")
    if (args.gpus or 0) > _MOST_GPUS or (args.rate or 0) > _MOST_RATE:
        raise StartupError(f"--gpus must be at most {_MOST_GPUS:,}, and --rate at most {_MOST_RATE:,.0f}")
    if (args.link_gb_per_s or 1) < 0.001:
        raise StartupError("--link-gb-per-s must be at least 0.001")
    if not (args.ttft_ms or args.tpot_ms):
        raise StartupError("a plan needs a target: --ttft-ms or --tpot-ms")
    if args.gpus and (args.tp or 1) > args.gpus:
        raise StartupError(f"--tp {args.tp} needs more than --gpus {args.gpus}")
