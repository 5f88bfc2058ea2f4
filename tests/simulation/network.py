"""Connections between processes, as TCP and gRPC's keepalive make them behave.

A connection keeps its order. A lost packet delays all behind it, and a partition holds them until it heals, so data is
lost only with its whole connection.
"""

import asyncio
from collections import Counter
from typing import NamedTuple

RETRANSMIT_SECONDS = 0.2


class Network:
    """Faults apply to the names of processes, so they outlast a restart."""

    def __init__(self, world, latency):
        self.world, self.latency = world, latency
        self.narrow = world.rng.random() < 0.3  # flow control lets a call have one message on its way
        self.servers = {}  # by address
        self.names = {}  # of the process that belongs at each address
        self.ends = {}  # an ordered set of the open ones
        self.cut_until = {}  # by (source, target)
        self.lossy = Counter()  # the share of packets that a name loses
        self.vanished = set()  # names whose machines answer nothing, not even with a refusal

    def arrival(self, source, target):
        """When something that is sent now arrives."""
        world = self.world
        when = max(world.now, self.cut_until.get((source, target), 0)) + world.delay(self.latency)
        if self.lossy:
            while world.rng.random() < min(0.6, self.lossy[source] + self.lossy[target]):
                when += RETRANSMIT_SECONDS
        return when

    def cut(self, source, target, until):
        self.cut_until[source, target] = max(until, self.cut_until.get((source, target), 0))


class Timeouts(NamedTuple):
    """In seconds, from the options that the product gives gRPC."""

    silence: float  # before a ping
    ping: float
    connect: float
    backoff: float

    @classmethod
    def of(cls, options):
        names = ("keepalive_time", "keepalive_timeout", "min_reconnect_backoff", "max_reconnect_backoff")
        return cls(*(dict(options)[f"grpc.{name}_ms"] / 1000 for name in names))


class End:
    """One end of a connection. What it sends is a function, which the other end's process calls."""

    def __init__(self, network, process, timeouts):
        self.process, self.peer, self.server = process, None, None
        self.open = True
        self.deaf = False  # what is on its way here has been lost
        self.calls = {}  # an ordered set
        self.established = False
        self._network, self._timeouts = network, timeouts
        self._unsent = []
        self._last_arrival = self._heard = 0.0
        network.ends[self] = process.on_exit[self._on_exit] = None

    def connect(self, address):
        network, process = self._network, self.process
        name = network.names[address]

        def knock():
            if server := network.servers.get(address):
                server.process.call_soon(accept, server)
            elif name not in network.vanished:
                process.call_at(network.arrival(name, process.name), self.close, "connection refused")

        def accept(server):
            if self.open and network.servers.get(address) is server:
                self.peer = other = End(network, server.process, server.timeouts)
                other.peer, other.server = self, server
                other._establish()
                other.send(self._establish)

        process.call_at(network.arrival(process.name, name), knock)
        process.call_later(
            self._timeouts.connect, lambda: self.established or self.close("connect timed out")
        )

    def send(self, function, *args):
        if not self.established:
            self._unsent.append((function, args))
        elif self.open:
            self._transmit(self.peer._receive, function, args)

    def written(self):
        """What a writer waits for."""
        return asyncio.sleep(self._last_arrival - self._network.world.now if self._network.narrow else 0)

    def close(self, reason):
        if self.open:
            self._shut()
            for call in list(self.calls):
                call.lose(reason)

    def reset(self):
        """As when a firewall forgets the connection. Each end hears of it in its own time."""
        for end in filter(None, (self, self.peer)):
            end.deaf = True
            end.process.call_later(self._network.world.rng.random() ** 4, end.close, "connection reset")

    def _shut(self, *, silently=False):
        self.open = False
        del self._network.ends[self], self.process.on_exit[self._on_exit]
        if self.peer and not silently:
            self._transmit(self.peer.close, "socket closed")

    def _on_exit(self):
        if self.peer and self._network.world.rng.random() < 0.3:
            self.peer.deaf = True
        self._shut(silently=self.process.name in self._network.vanished)

    def _transmit(self, function, *args):
        target = self.peer.process
        self._last_arrival = max(self._last_arrival, self._network.arrival(self.process.name, target.name))
        target.call_at(self._last_arrival, function, *args)

    def _receive(self, function, args):
        if self.open and not self.deaf:
            self._heard = self._network.world.now
            function(*args)

    def _establish(self):
        self.established, self._heard = True, self._network.world.now
        for function, args in self._unsent:
            self.send(function, *args)
        self._unsent.clear()
        self._keep_alive()

    def _keep_alive(self, pinged=0.0):
        now, timeouts = self._network.world.now, self._timeouts
        if self._heard < pinged:
            self.close("ping timeout")
        elif self.open and self.calls and now - self._heard >= timeouts.silence:
            self.send(self.peer.send, lambda: None)
            self.process.call_later(timeouts.ping, self._keep_alive, now)
        elif self.open:
            self.process.call_later(timeouts.silence / 2, self._keep_alive)
