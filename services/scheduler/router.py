"""All of the scheduler's policy in one object, for the service and for simulations. No I/O and no clock."""

import random
from collections.abc import Iterator
from typing import Generic

from kvbaton.config.settings import QueueSettings, TargetSettings
from kvbaton.v1.mesh_pb2 import Role

from .queueing.queue import Queue
from .queueing.ticket import T, Ticket
from .routing.fleet import Fleet, WorkerView
from .routing.placement import Choice, Miss, Placer

TICK_SECONDS = 0.1


class Router(Generic[T]):
    """Report heartbeats to `fleet`, call `tick` every TICK_SECONDS, and call `serve` after any change."""

    def __init__(self, settings: QueueSettings, targets: TargetSettings, rng: random.Random) -> None:
        self.fleet = Fleet()
        self.queue = Queue[T](self.fleet, Placer(settings.local_prefill_tokens, rng), settings.max_queue)

    def add(self, ticket: Ticket[T]) -> None:
        self.queue.add(ticket)

    def serve(self, now: float, *, rooms: bool = True) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        """The tickets that are placed or refused now. `rooms` is False while no handoff is possible."""
        return self.queue.serve(rooms=rooms)

    def end_prefill(self, choice: Choice, now: float) -> None:
        """The prompt is computed, and handed off if it was split."""
        choice.end_prefill(now)

    def end(self, ticket: Ticket[T], choice: Choice, now: float, generated: int = 0) -> None:
        """The sequence has ended, after so many new tokens."""
        self.queue.end(ticket, choice, now)

    def tick(self, now: float) -> list[tuple[WorkerView, Role]]:
        """The workers that should change their roles. Each shows its new role in its next heartbeat."""
        return []
