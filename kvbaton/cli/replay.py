"""Send the requests of a dump again, and print each result as a line of JSON."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import RequestError, StartupError
from .connect import add_connection_flags, connect

if TYPE_CHECKING:
    from kvbaton.observability.request_dump import Entry

    from ..client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="FILE", type=Path, help="a file from --record-dir")
    parser.add_argument("--paced", action="store_true", help="keep the recorded gaps between arrivals")
    parser.add_argument("--concurrency", type=int, default=256, metavar="N", help="default: %(default)s")
    add_connection_flags(parser)


def run(args: argparse.Namespace) -> int:
    from kvbaton.observability.request_dump import read_dump

    if args.concurrency < 1:
        raise StartupError("--concurrency must be at least 1")
    entries = list(read_dump(args.dump))
    failed = 0
    with ThreadPoolExecutor(args.concurrency) as threads, connect(args) as client:
        client.model_info(timeout=15)  # one error for a wrong address or key, not one for each request
        began = time.monotonic()

        def send(entry: "Entry") -> dict[str, Any]:
            if args.paced:
                time.sleep(max(0.0, entry.time - entries[0].time - (time.monotonic() - began)))
            return {"request_id": entry.request_id} | _send(client, entry)

        for result in threads.map(send, entries):
            failed += "error" in result
            print(json.dumps(result), flush=True)
    return 1 if failed else 0


def _send(client: "Client", entry: "Entry") -> dict[str, Any]:
    from msgspec.structs import asdict

    if entry.left_out:
        return {"error": f"it cannot be sent again: a dump does not hold {entry.left_out}"}
    skipped = ("time", "request_id", "token_ids", "options", "left_out")
    options = {name: value for name, value in asdict(entry).items() if name not in skipped} | entry.options
    # The entry's stop tokens include the model's end tokens, unless the request ignored them. A grammar needs them.
    options["ignore_eos"] = not entry.options.keys() & {"json_schema", "regex", "ebnf", "structural_tag"}
    try:
        response = client.generate(entry.token_ids, **options)
    except RequestError as error:
        return {"error": error.message}
    return {
        "finish_reason": response.finish_reason,
        "text": response.text,
        "token_ids": list(response.token_ids),
    }
