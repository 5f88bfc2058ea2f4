"""A TCP load balancer on loopback, whose connections a test can cut or freeze."""

import asyncio
from contextlib import suppress


class Relay:
    """New connections go to `target`, as `host:port`."""

    def __init__(self, target):
        self.target = target
        self._writers, self._frozen, self._tasks = [], set(), []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        """Both sides see their connection reset."""
        for writer in self._writers:
            writer.transport.abort()

    def freeze(self):
        """The connections so far stay open, and all that is sent on them is lost."""
        self._frozen.update(self._writers)

    async def _serve(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        host, port = self.target.split(":")
        with suppress(OSError):
            their_reader, their_writer = await asyncio.open_connection(host, port)
            self._writers += [writer, their_writer]
            await asyncio.gather(self._copy(reader, their_writer), self._copy(their_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                if writer not in self._frozen:
                    writer.write(data)
        if writer not in self._frozen:
            writer.close()
