"""Send the heaviest requests that the limits allow, each beside a stream that must not notice."""

import argparse
import asyncio
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil

from testing.served import Served

from .cases import CASES, MIB, Case
from .models import TEXT, VISION, write_shrunk
from .probe import Probe
from .sender import OK, Sender

SILENCE_SECONDS = 0.5
CAP_MIB = 1024
_REFUSALS = {"400", "413", "429", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
_ALLOWED = {"served": {OK}, "refused": _REFUSALS, "any": {OK, "hung up", *_REFUSALS}}


class MemoryCap(threading.Thread):
    """Kills the API server if it and its children pass the cap, as a container's limit would."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.peak_mib = 0
        self._process = psutil.Process(pid)

    def run(self) -> None:
        while self._process.is_running():
            with suppress(psutil.Error):
                family = [self._process, *self._process.children()]
                for _ in range(50):
                    self.peak_mib = max(self.peak_mib, sum(each.memory_info().rss for each in family) // MIB)
                    if self.peak_mib > CAP_MIB:
                        return self._process.kill()
                    time.sleep(0.01)


async def send(case: Case, mesh: Served) -> tuple[Counter[str], Sender]:
    sender = Sender(mesh.url, mesh.address)
    try:
        statuses = await case.send(sender)
    except Exception as error:
        statuses = type(error).__name__
    await sender.close()
    return Counter([statuses] if isinstance(statuses, str) else statuses), sender


def measure(case: Case, mesh: Served, probe: Probe, cap: MemoryCap) -> list[str]:
    """Prints its row, and returns what went wrong."""
    pids, cap.peak_mib, began = mesh.pids(), 0, time.monotonic()
    probe.read()
    statuses, sender = asyncio.run(send(case, mesh))
    seconds = time.monotonic() - began
    time.sleep(0.5)  # cleaning up counts too
    reading = probe.read()
    outcome = ", ".join(status if count == 1 else f"{count} x {status}" for status, count in statuses.items())
    figures = f"{seconds:.1f} | {reading.silence:.2f} | {reading.small_request:.2f} | {cap.peak_mib}"
    print(f"| {case.name} | {outcome} | {sender.answer_bytes // MIB} | {figures} |", flush=True)
    faults = [f"a bystander failed: {error}" for error in reading.errors[:1]]
    if not statuses.keys() <= _ALLOWED[case.expected]:
        faults.append(f"it should be {case.expected}: {outcome} {sender.last_error}")
    if reading.silence >= SILENCE_SECONDS:
        faults.append(f"the stream was silent for {reading.silence:.2f} s")
    faults += [f"{name} died" for name, pid in pids.items() if not psutil.pid_exists(pid)]
    return [f"{case.name}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `kvbaton serve`.")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="send the cases whose names hold any of these"
    )
    parser.add_argument("--logs", type=Path, help="folder for the log of each mesh")
    args, flags = parser.parse_known_args()
    print(
        "| Sent | Status | Answer, MiB | Took, s | Longest silence, s | Small request, s | API server, MiB |"
    )
    print("|---|---|---|---|---|---|---|")
    faults = []
    for model, own in ((TEXT, ["--hidden-states", "--pooling", "mean"]), (VISION, [])):
        cases = [
            case for case in CASES if case.model == model and any(word in case.name for word in args.only)
        ]
        if not cases:
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_shrunk(model, Path(folder))
            log_path = args.logs and args.logs / f"{model.rpartition('/')[2]}.log"
            with (
                Served(folder, "--random-weights", *own, *flags, log_path=log_path) as mesh,
                closing(Probe(mesh.url, mesh.address)) as probe,
            ):
                probe.read()
                time.sleep(1)
                watched, cap = 0, None
                for case in cases:
                    if cap is None or watched != mesh.pids()["tokenizer"]:
                        (cap := MemoryCap(watched := mesh.pids()["tokenizer"])).start()
                    faults += measure(case, mesh, probe, cap)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
