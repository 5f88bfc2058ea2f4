"""Runs the doctor: the machine's findings, and then a measurement with a second doctor."""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec

from kvbaton.config.addresses import WILDCARDS, is_loopback, join_address
from kvbaton.config.flags import to_environment
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import Mesh

from ..kv_transfer.transport import TransportError
from .findings import EXIT_STATUS, Finding, Level
from .machine import examine

_WAITING = "waiting for: kvbaton doctor --peer "


async def run(settings: WorkerSettings, listen: int | None, peer: str | None, gpus: int) -> int:
    """Returns the exit status. `gpus` is the number that torch will see."""
    mesh, levels = Mesh(settings), [Level.OK]
    if listen is not None:
        mesh.server()  # beyond loopback it needs a token
        if settings.host in WILDCARDS and not settings.advertise_host:
            raise StartupError(
                "--listen needs the address at which it is reached, as --host or --advertise-host"
            )

    def report(finding: Finding) -> None:
        levels.append(finding.level)
        print(finding, flush=True)

    for finding in examine(settings.rdma_device):
        report(finding)
    if not find_spec("torch"):
        report(Finding(Level.FAIL, "link", "torch is not installed", "Run this where workers run."))
    elif listen is not None:
        await _lend(settings, listen)
    elif peer:
        async for finding in _measure(_facing(settings, peer), peer):
            report(finding)
    else:
        token = secrets.token_urlsafe()
        local = replace(
            settings, host="127.0.0.1", advertise_host=None, mesh_token=token, mesh_token_file=None
        )
        two_gpus = gpus > 1 and settings.device in ("auto", "cuda")
        with _local_lender(replace(local, device="cuda:1") if two_gpus else local) as output:
            async for finding in _measure(local, output):
                report(finding)
    return EXIT_STATUS[max(levels)]


async def _lend(settings: WorkerSettings, port: int) -> None:
    from .link import End

    host = settings.advertise_host or settings.host
    await End(settings).lend(port, lambda port: print(_WAITING + join_address(host, port), flush=True))


@contextmanager
def _local_lender(settings: WorkerSettings) -> Iterator[Iterator[str]]:
    """Yields the lines that it prints."""
    command = [sys.executable, "-P", "-m", "kvbaton", "doctor", "--listen", "0"]
    environment = os.environ | to_environment(settings)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield iter(process.stdout or ())
        finally:
            process.kill()


def _facing(settings: WorkerSettings, peer: str) -> WorkerSettings:
    """UCX must use the interface that leads to the peer."""
    if settings.advertise_host or not (is_loopback(settings.host) or settings.host in WILDCARDS):
        return settings
    host, _, port = peer.rpartition(":")
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(address)  # which sends nothing
            return replace(settings, advertise_host=route.getsockname()[0])
    except OSError as error:
        raise StartupError(f"cannot reach --peer {peer}: {error.strerror}") from None


async def _measure(settings: WorkerSettings, lender: str | Iterator[str]) -> AsyncIterator[Finding]:
    """`lender` is a peer's address, or the output of a local one, which starts while torch loads here."""
    from .link import End

    end, local = End(settings), not isinstance(lender, str)
    if not isinstance(lender, str):
        lender = next(
            (each.removeprefix(_WAITING).strip() for each in lender if each.startswith(_WAITING)), ""
        )
        if not lender:
            raise StartupError("the second process, whose pages were to be read, did not start")
    memory = "GPU" if end.pool.device.type == "cuda" else "host"
    subject, where = "link", "a process on this machine" if local else lender
    try:
        async for path, speed in end.measure(lender):
            fact = f"{path}, {speed / 1e9:.2f} GB/s from {where} into {memory} memory"
            level, remedy = judge(path, settings, local=local) if subject == "link" else (Level.OK, "")
            yield Finding(level, subject, fact, remedy)
            subject = "fallback"
    except TransportError as error:
        remedy = (
            "Run it again with --log-level debug, which shows UCX's log."
            if local
            else "Run `kvbaton doctor --listen PORT` there, with the same mesh token and authority. "
            "Let all TCP ports through between the two, because UCX picks its own."
        )
        yield Finding(Level.FAIL, subject, f"cannot read pages from {where}: {error}", remedy)


def judge(path: str, settings: WorkerSettings, *, local: bool) -> tuple[Level, str]:
    """What to make of the path that workers would take."""
    if path == "grpc" and settings.transport == "grpc":
        return Level.NOTE, "That is what --transport grpc asks for. UCX may be faster."
    if path == "grpc" and settings.mesh_cert and not local:
        return Level.NOTE, "Only gRPC encrypts pages. --transport ucx may be faster, and does not."
    if path == "grpc":
        return Level.WARN, "UCX did not load at one end, or did not reach the other; the log says which."
    if path not in ("tcp", "emulated"):
        return Level.OK, ""
    if local:
        return Level.WARN, (
            "Leave UCX_TLS unset, or name cuda_ipc and cma in it. Two GPUs need peer access to each other, "
            "and cma needs a seccomp profile that allows process_vm_readv."
        )
    if path == "emulated":
        return Level.WARN, "The owner's CPU copies each page. See to GPUDirect and memlock at both ends."
    return Level.WARN, (
        "Both ends need a usable RDMA card, on one fabric. Without that, use the chart's `layout: pair` or `unified`."
    )
