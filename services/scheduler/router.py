"""All of the scheduler's policy in one object, for the service and for simulations. No I/O and no clock."""

import math
import random
from collections.abc import Iterator
from typing import Generic

from kvbaton.config.settings import QueueSettings, TargetSettings
from kvbaton.v1.mesh_pb2 import Role

from .queueing.admission import Admission
from .queueing.queue import Queue
from .queueing.ticket import T, Ticket
from .roles.steering import Roles
from .routing.demand import Demands
from .routing.fleet import Fleet, WorkerView
from .routing.forecast import Forecast
from .routing.placement import Choice, Miss, Placer

TICK_SECONDS = 0.1


class Router(Generic[T]):
    """Report heartbeats to `fleet`, call `tick` every TICK_SECONDS, and call `serve` after that and any change."""

    def __init__(self, settings: QueueSettings, targets: TargetSettings, rng: random.Random) -> None:
        forecast = Forecast((targets.ttft_ms or math.inf) / 1000, (targets.tpot_ms or math.inf) / 1000)
        always = settings.handoff == "always"
        self.fleet = Fleet()
        self.has_targets = forecast.has_targets  # without any, `tick` does nothing
        self._demands = Demands(self.fleet, forecast, always_hand_off=always)
        self._admission = Admission(self.fleet, forecast, self._demands)
        self.placer = Placer(settings.local_prefill_tokens, rng, forecast, always_hand_off=always)
        self.queue = Queue[T](self.fleet, self.placer, settings.max_queue, self._admission)
        self._roles = (
            Roles(self.fleet, forecast, self._demands) if settings.adaptive_roles and not always else None
        )
        self._ticked = False

    def add(self, ticket: Ticket[T]) -> None:
        self.queue.add(ticket)

    def serve(self, now: float, *, rooms: bool = True) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        """The tickets that are placed or refused now. `rooms` is False while no handoff is possible."""
        if self._ticked:
            self._ticked = False
            yield from self.queue.expire(now)
        yield from self.queue.serve(now, rooms=rooms)

    def end_prefill(self, choice: Choice, now: float) -> None:
        """The prompt is computed, and handed off if it was split."""
        choice.end_prefill(now)

    def end(self, ticket: Ticket[T], choice: Choice, now: float, generated: int = 0) -> None:
        """`generated` are the new tokens of a sequence that has ended here as it should."""
        self.queue.end(ticket, choice, now, generated)
        if generated and self.has_targets:
            self._demands.of(choice.group).add_answer(ticket.need, generated)

    def tick(self, now: float) -> list[tuple[WorkerView, Role]]:
        """The workers that should change their roles. Each shows its new role in its next heartbeat."""
        self._ticked = self.has_targets
        if not self.has_targets or not self._demands.survey(now):
            return []
        self._admission.forget(now)
        return self._roles.changes(now) if self._roles else []
