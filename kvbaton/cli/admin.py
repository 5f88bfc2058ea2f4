"""The commands that operate a running mesh."""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from .connect import add_connection_flags, connect

CALL_SECONDS = 15.0
COLUMNS = {
    "id": "ID",
    "state": "STATE",
    "pid": "PID",
    "transport": "TRANSPORT",
    "running": "RUNNING",
    "waiting": "WAITING",
    "pages": "PAGES",
    "pages_held": "HELD",
    "pages_cached": "CACHED",
    "pages_received": "RECEIVED",
    "retractions": "RETRACTIONS",
    "weight_version": "WEIGHTS",
    "role": "ROLE",
    "prefilling": "PREFILLING",
    "decoding": "DECODING",
}
TIER_COLUMNS = ["TIER", "PAGES", "USED", "HIT TOKENS", "READ GIB", "WRITTEN GIB", "READ SECONDS", "FAILURES"]


def add_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    parsers = [
        command(run.__name__.replace("_", "-"), run.__doc__, run)
        for run in (status, drain, role, flush_cache)
    ]
    for parser in parsers:
        add_connection_flags(parser)
    parsers[0].add_argument("--json", action="store_true", help="print every field, as JSON")
    for parser in parsers[1:3]:
        parser.add_argument("worker", metavar="WORKER", help="its id, as `status` shows it")
    parsers[2].add_argument(
        "role",
        choices=("prefill", "decode", "unified", "auto"),
        help="auto gives back the role that it was started with, and lets --adaptive-roles change it",
    )


def status(args: argparse.Namespace) -> int:
    """List the workers."""
    with connect(args) as client:
        response = client.status(timeout=CALL_SECONDS)
    workers: list[dict[str, Any]] = [
        # Not protobuf's own JSON, which writes 64-bit numbers as strings.
        _fields(worker)
        | {
            name: dict(sorted(getattr(worker, name).items()))
            for name in ("fingerprint", "requested", "effective")
        }
        | {"adapters": list(worker.adapters), "released": list(worker.released)}
        | {"tiers": list(map(_fields, worker.tiers))}
        for worker in response.workers
    ]
    if args.json:
        print(
            json.dumps({"workers": workers, "queued": response.queued, "warnings": list(response.warnings)})
        )
        return 0
    _print_table([list(COLUMNS.values()), *([str(worker[name]) for name in COLUMNS] for worker in workers)])
    choices = (
        ", ".join(
            f"{name}: {value} (asked: {each['requested'][name]})" for name, value in each["effective"].items()
        )
        for each in workers
    )
    for line, count in Counter(choices).items():
        print(f"{count} with {line}")
    if tiers := _tier_rows(workers):
        _print_table([TIER_COLUMNS, *tiers])
    if response.queued:
        print(f"{response.queued} requests wait in the scheduler")
    for warning in response.warnings:
        print(f"warning: {warning}")
    return 0


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _tier_rows(workers: list[dict[str, Any]]) -> list[list[str]]:
    """Each tier, summed over the workers. All of them see the same shared store, which reports no size."""
    totals: dict[str, Counter[str]] = {}
    for tier in (tier for worker in workers for tier in worker["tiers"]):
        totals.setdefault(tier["name"], Counter()).update({key: tier[key] for key in tier.keys() - {"name"}})
    return [
        [
            name,
            *(str(total[key]) if total["pages"] else "-" for key in ("pages", "pages_used")),
            str(total["hit_tokens"]),
            *(f"{total[key] / (1 << 30):.2f}" for key in ("bytes_read", "bytes_written")),
            f"{total['read_seconds']:.2f}",
            str(total["failures"]),
        ]
        for name, total in totals.items()
    ]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def drain(args: argparse.Namespace) -> int:
    """Tell a worker to hand its requests to peers and exit."""
    with connect(args) as client:
        client.drain(args.worker, timeout=CALL_SECONDS)
    print(f"{args.worker} is draining")
    return 0


def role(args: argparse.Namespace) -> int:
    """Give a worker another role, until it restarts."""
    with connect(args) as client:
        client.set_role(args.worker, args.role, timeout=CALL_SECONDS)
    print(f"{args.worker} has the role {'that it was started with' if args.role == 'auto' else args.role}")
    return 0


def flush_cache(args: argparse.Namespace) -> int:
    """Empty every worker's prefix cache, in all tiers."""
    with connect(args) as client:
        print(f"freed {client.flush_cache(timeout=CALL_SECONDS).pages} pages")
    return 0
