"""The tasks of each tokenizer: which orders become tasks, and ending tasks from outside."""

import asyncio
from typing import NoReturn

from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_PAUSED, WORKER_STATE_READY, WORKER_STATE_UPDATING

from ..batching.dp_balance import choose_replica
from ..kvcache.hybrid import find_hit
from .convert import SharedInputs
from .heartbeat import Heartbeat
from .request_handler import Task, Workshop

SWEEP_SECONDS = 0.5


class Caller:
    """The tasks of one tokenizer."""

    def __init__(self, shop: Workshop, report: Heartbeat, callers: "Callers") -> None:
        self._callers = callers
        self.outbox = Outbox(pb.WorkResponse)
        self.tasks: dict[int, tuple[Task, asyncio.Task[None]]] = {}
        self.parts = SharedInputs()
        self._shop = shop
        self._report = report

    def obey(self, request: pb.WorkRequest) -> None:
        for part in request.parts:
            self.parts.add(part)
        for command in request.commands:
            if command.HasField("start"):
                self._start(command.task, command.start)
            elif command.task in self.tasks:  # if not, its ending is on the way
                task, running = self.tasks[command.task]
                if command.abort:
                    running.cancel()
                else:
                    task.migrate(command.migrate)
        for key in request.forget:
            self.parts.forget(key)

    def abort_all(self) -> None:
        for _, running in self.tasks.values():
            running.cancel()

    def interrupt(self) -> None:
        """Give every task back. What it has computed stays in the prefix cache."""
        for number, (_, running) in self.tasks.items():
            if not running.cancelling() and running.cancel():
                self.outbox.draft.finishes.add(
                    task=number, outcome=pb.OUTCOME_PAUSED, detail="generation is paused"
                )

    def turn_away_the_stuck(self) -> None:
        """Give back tasks that could wait here for ever, and with them the queue behind them."""
        for number, (task, running) in self.tasks.items():
            if not running.cancelling() and (finish := self._obstructed(task)):
                running.cancel()
                finish.task = number
                self.outbox.draft.finishes.append(finish)

    def _start(self, number: int, start: pb.Start) -> None:
        task = Task(number, start, self._shop, self.outbox, self.parts)
        finish = self._refusal(task, start) or self._place(task, start)
        if finish := finish or self._obstructed(task) or self._too_cold(task, start):
            finish.task = number
            self.outbox.draft.finishes.append(finish)
            return
        running = spawn(task.run())
        self.tasks[number] = (task, running)
        running.add_done_callback(lambda _: self.tasks.pop(number))

    def _refusal(self, task: Task, start: pb.Start) -> pb.Finish | None:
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
        return pb.Finish(outcome=outcome, detail=f"{member.peer.id} {reason}")

    def _place(self, task: Task, start: pb.Start) -> pb.Finish | None:
        """A named rank binds the worker that begins the answer. Others follow it if they have such a rank."""
        schedulers, sequence = self._shop.engine.schedulers, task.sequence
        if start.HasField("replica") and start.replica < len(schedulers):
            sequence.replica = start.replica
        elif start.replica and not sequence.lent and len(sequence.tokens) == sequence.prompt_length:
            problem = f"must be below {len(schedulers)}, the dp size of {self._shop.worker_id}"
            return pb.Finish(outcome=pb.OUTCOME_INVALID, detail=problem, field="data_parallel_rank")
        elif len(schedulers) > 1:
            sequence.replica = choose_replica(
                sequence, schedulers, [each.sequence for each in self._callers.tasks]
            )
        return None

    def _obstructed(self, task: Task) -> pb.Finish | None:
        scheduler = self._shop.engine.scheduler_of(task.sequence)
        if not (scheduler.quarantined and scheduler.blocked_by_quarantine(task.sequence)):
            return None
        detail = f"{self._shop.worker_id} has too many pages in quarantine"
        return pb.Finish(outcome=pb.OUTCOME_REFUSED, detail=detail)

    def _too_cold(self, task: Task, start: pb.Start) -> pb.Finish | None:
        if not start.max_uncached_tokens:
            return None
        sequence, cache = task.sequence, self._shop.engine.scheduler_of(task.sequence).cache
        if len(sequence.tokens) - find_hit(sequence, cache).tokens > start.max_uncached_tokens:
            return pb.Finish(outcome=pb.OUTCOME_NEEDS_PREFILL)
        return None


class Callers:
    def __init__(self, shop: Workshop) -> None:
        self.open: set[Caller] = set()
        self.schedulers = shop.engine.schedulers

    @property
    def tasks(self) -> list[Task]:
        return [task for caller in self.open for task, _ in caller.tasks.values()]

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.schedulers) and not any(caller.tasks for caller in self.open)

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
            *(each for scheduler in self.schedulers for each in scheduler.admitted),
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
