"""Keeps the processes of `kvbaton serve` running, and leaves none behind."""

import asyncio
import dataclasses
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from kvbaton.config.flags import to_environment
from kvbaton.config.settings import TokenizerSettings

from ..errors import StartupError
from .layout import Member
from .service import LIFELINE_VARIABLE

log = logging.getLogger(__name__)
STEADY_SECONDS = 30.0  # a process that ends sooner waits longer each time before its restart


class Supervisor:
    """Starts the processes, and restarts those that end."""

    def __init__(self, members: list[Member]) -> None:
        self.serving = False  # during start-up, a process that ends stops all the others
        self.members = members
        self._processes: dict[str, asyncio.subprocess.Process] = {}
        self._retired: set[str] = set()

    async def run(self) -> None:
        """Returns once every process is retired. Cancelling it kills them."""
        keepers = [asyncio.create_task(self._keep(member)) for member in self.members]
        try:
            await asyncio.gather(*keepers)
        finally:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)

    async def drain(self, name: str = "tokenizer") -> None:
        """Stop one process, which lets its open streams finish first."""
        self._retired.add(name)
        if process := self._processes.get(name):
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def _keep(self, member: Member) -> None:
        delay = 0.0
        while member.name not in self._retired:
            began = time.monotonic()
            code, error = await self._run_once(member)
            if member.name in self._retired:
                return
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            if not self.serving:
                raise StartupError(error or f"{member.name} {how} during start-up")
            delay = (
                0.0 if time.monotonic() - began > STEADY_SECONDS or code <= 0 else min(2 * delay + 0.5, 30.0)
            )
            log.warning("%s %s%s; restarting it", member.name, how, error and f": {error}")
            if isinstance(member.settings, TokenizerSettings):
                member = member._replace(settings=dataclasses.replace(member.settings, min_workers=1))
            await asyncio.sleep(delay)

    async def _run_once(self, member: Member) -> tuple[int, str]:
        """Returns the exit status, and the start-up error if there was one."""
        ours, theirs = socket.socketpair()
        environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ, **to_environment(member.settings)}
        environment |= {LIFELINE_VARIABLE: str(theirs.fileno()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        with ours:
            with theirs:
                # -P keeps the working directory off the path. Its own session keeps the terminal's signals away.
                process = self._processes[member.name] = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "kvbaton", member.service),
                    env=environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            log.info("started %s as process %d", member.name, process.pid)
            try:
                code = await process.wait()
            except asyncio.CancelledError:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
                await process.wait()
                raise
            try:
                return code, ours.recv(65536, socket.MSG_DONTWAIT).decode(errors="replace")
            except OSError:
                return code, ""
