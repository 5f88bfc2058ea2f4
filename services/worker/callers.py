"""The tasks of each tokenizer: which orders become tasks, and ending tasks from outside."""

import asyncio
from typing import NoReturn

from kvbaton.lifecycle import spawn
from kvbaton.outbox import Outbox
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_PAUSED, WORKER_STATE_READY, WORKER_STATE_UPDATING

from .batching.replicas import choose_replica
from .batching.tails import find_hit
from .orders import Parts
from .report import Report
from .task import Task, Workshop

SWEEP_SECONDS = 0.5


class Caller:
    """The tasks of one tokenizer."""

    def __init__(self, shop: Workshop, report: Report, callers: "Callers") -> None:
        self._callers = callers
        self.outbox = Outbox(pb.WorkResponse)
        self.tasks: dict[int, tuple[Task, asyncio.Task[None]]] = {}
        self.parts = Parts()
        self._shop = shop
        self._report = report

    def obey(self, request: pb.WorkRequest) -> None:
        for part in request.parts:
            self.parts.add(part)
        for order in request.orders:
            if order.HasField("start"):
                self._start(order.task, order.start)
            elif order.task in self.tasks:  # if not, its ending is on the way
                task, running = self.tasks[order.task]
                if order.abort:
                    running.cancel()
                else:
                    task.migrate(order.migrate)
        for key in request.forget:
            self.parts.forget(key)

    def abort_all(self) -> None:
        for _, running in self.tasks.values():
            running.cancel()

    def interrupt(self) -> None:
        """Give every task back. What it has computed stays in the prefix cache."""
        for number, (_, running) in self.tasks.items():
            if not running.cancelling() and running.cancel():
                self.outbox.draft.endings.add(
                    task=number, outcome=pb.OUTCOME_PAUSED, detail="generation is paused"
                )

    def turn_away_the_stuck(self) -> None:
        """Give back tasks that could wait here for ever, and with them the queue behind them."""
        for number, (task, running) in self.tasks.items():
            if not running.cancelling() and (ending := self._obstructed(task)):
                running.cancel()
                ending.task = number
                self.outbox.draft.endings.append(ending)

    def _start(self, number: int, start: pb.Start) -> None:
        task = Task(number, start, self._shop, self.outbox, self.parts)
        ending = self._refusal(task, start) or self._place(task, start)
        if ending := ending or self._obstructed(task) or self._too_cold(task, start):
            ending.task = number
            self.outbox.draft.endings.append(ending)
            return
        running = spawn(task.run())
        self.tasks[number] = (task, running)
        running.add_done_callback(lambda _: self.tasks.pop(number))

    def _refusal(self, task: Task, start: pb.Start) -> pb.Ending | None:
        member, sequence, outcome = self._report.member, task.sequence, pb.OUTCOME_REFUSED
        if start.incarnation != member.peer.incarnation:
            reason = "has restarted"
        elif member.state in (WORKER_STATE_PAUSED, WORKER_STATE_UPDATING):
            outcome, reason = pb.OUTCOME_PAUSED, "is paused"
        elif member.state != WORKER_STATE_READY:
            reason = "is not taking requests"
        elif start.fingerprint not in ("", self._report.group):
            outcome, reason = pb.OUTCOME_PAUSED, "has new weights"
        elif self._callers.clashes_with(task):
            reason = "cannot run an isolated request beside another"
        elif start.adapter and not sequence.extras.adapter:
            reason = "lacks the adapter"
        elif not 0 < len(sequence.tokens) < sequence.end <= member.max_length:
            reason = f"holds sequences of up to {member.max_length} tokens, not {sequence.end}"
        else:
            return None
        return pb.Ending(outcome=outcome, detail=f"{member.peer.id} {reason}")

    def _place(self, task: Task, start: pb.Start) -> pb.Ending | None:
        """A named rank binds the worker that begins the answer. Others follow it if they have such a rank."""
        planners, sequence = self._shop.engine.planners, task.sequence
        if start.HasField("replica") and start.replica < len(planners):
            sequence.replica = start.replica
        elif start.replica and not sequence.lent and len(sequence.tokens) == sequence.prompt_length:
            problem = f"must be below {len(planners)}, the dp size of {self._shop.worker_id}"
            return pb.Ending(outcome=pb.OUTCOME_INVALID, detail=problem, field="data_parallel_rank")
        elif len(planners) > 1:
            sequence.replica = choose_replica(
                sequence, planners, [each.sequence for each in self._callers.tasks]
            )
        return None

    def _obstructed(self, task: Task) -> pb.Ending | None:
        planner = self._shop.engine.planner_of(task.sequence)
        if not (planner.quarantined and planner.blocked_by_quarantine(task.sequence)):
            return None
        detail = f"{self._shop.worker_id} has too many pages in quarantine"
        return pb.Ending(outcome=pb.OUTCOME_REFUSED, detail=detail)

    def _too_cold(self, task: Task, start: pb.Start) -> pb.Ending | None:
        if not start.max_uncached_tokens:
            return None
        sequence, cache = task.sequence, self._shop.engine.planner_of(task.sequence).cache
        if len(sequence.tokens) - find_hit(sequence, cache).tokens > start.max_uncached_tokens:
            return pb.Ending(outcome=pb.OUTCOME_NEEDS_PREFILL)
        return None


class Callers:
    def __init__(self, shop: Workshop) -> None:
        self.open: set[Caller] = set()
        self.planners = shop.engine.planners

    @property
    def tasks(self) -> list[Task]:
        return [task for caller in self.open for task, _ in caller.tasks.values()]

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.planners) and not any(caller.tasks for caller in self.open)

    def clashes_with(self, task: Task) -> bool:
        """A scheduler keeps an isolated task alone, but knows only its own replica's placements."""
        others = (
            other
            for caller in self.open
            for other, running in caller.tasks.values()
            if not running.cancelling()
        )
        first = next(others, None)  # an isolated one would be the only one
        return first is not None and (task.isolated or first.isolated)

    def adapter_places(self) -> set[int]:
        sequences = [
            *(task.sequence for task in self.tasks),
            *(each for planner in self.planners for each in planner.admitted),
        ]
        return {sequence.extras.adapter for sequence in sequences}

    def interrupt(self) -> None:
        for caller in self.open:
            caller.interrupt()

    async def sweep(self) -> NoReturn:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for caller in self.open:
                caller.turn_away_the_stuck()
