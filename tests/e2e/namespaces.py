"""Two network namespaces that a veth pair joins, and nothing else. They need no privilege and end with their processes.

Run as a program, this forwards a listening socket of the test's own namespace to a port inside one.
"""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE

IPV4, IPV6 = ("10.99.0.1", "10.99.0.2"), ("fd99::1", "fd99::2")


class Namespaces:
    def __enter__(self):
        self._processes, self._holders = [], []
        self._hold("unshare", "--user", "--map-root-user", "--net")
        self._hold(*self._enter(0), "unshare", "--net")
        self.ip(0, f"link add name wire type veth peer name wire netns {self._holders[1]}")
        for node in (0, 1):
            self.ip(node, f"address add {IPV4[node]}/24 dev wire")
            self.ip(node, f"address add {IPV6[node]}/64 dev wire nodad")
            self.ip(node, "link set lo up")
            self.ip(node, "link set wire up")
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def ip(self, node, arguments):
        self.run(node, "ip", *arguments.split())

    def run(self, node, *command):
        return subprocess.check_output([*self._enter(node), *command], text=True)

    def start(self, node, *command, **options):
        self._processes.append(subprocess.Popen([*self._enter(node), *map(str, command)], **options))
        return self._processes[-1]

    def forward(self, node, port):
        """An address at which the test reaches this port of the node's loopback."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            given = [listener.fileno()]
            self.start(node, sys.executable, "-P", __file__, *given, port, pass_fds=given)
            return f"127.0.0.1:{listener.getsockname()[1]}"

    def bytes_sent(self, node):
        with open(f"/proc/{self._holders[node]}/net/dev") as counters:
            return next(int(line.split()[9]) for line in counters if "wire:" in line)

    def _hold(self, *command):
        script = "mount -t sysfs sysfs /sys && echo && exec cat"  # UCX finds interfaces in /sys
        holder = subprocess.Popen([*command, "--mount", "sh", "-c", script], stdin=PIPE, stdout=PIPE)
        self._processes.append(holder)
        assert holder.stdout.readline(), "this machine allows no user namespaces"
        assert os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        self._holders.append(holder.pid)

    def _enter(self, node):
        kinds = "--user", "--net", "--mount"
        return "nsenter", f"--target={self._holders[node]}", *kinds, "--preserve-credentials"


async def _forward(descriptor, port):
    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        with suppress(OSError):
            their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))
        writer.close()

    await (await asyncio.start_server(serve, sock=socket.socket(fileno=descriptor))).serve_forever()


if __name__ == "__main__":
    asyncio.run(_forward(*map(int, sys.argv[1:])))
