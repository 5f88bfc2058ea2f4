"""The connections of API servers: which start commands become tasks, and how tasks are ended from outside."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from kvbaton.rpc.lifecycle import Signal, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_PAUSED, WORKER_STATE_READY, WORKER_STATE_UPDATING

from .. import metrics
from ..batching.data_parallel import choose_dp_rank
from ..batching.scheduler import Scheduler
from ..protocol.failures import log_failure
from .convert import SharedInputs
from .heartbeat import Heartbeat
from .recent_outputs import RecentOutputs
from .responses import TaskOutput
from .task import Task

SWEEP_SECONDS = 0.5
NewTask = Callable[[pb.Start, SharedInputs, TaskOutput], Task]


class Connection:
    """The tasks of one API server."""

    def __init__(
        self,
        new_task: NewTask,
        accept: Callable[[Task], pb.Finish | None],
        on_task_end: Callable[[], object],
        outputs: RecentOutputs,
    ) -> None:
        """`accept` returns the finish of a task that may not run."""
        self.outbox = Outbox(pb.WorkResponse)
        self.tasks: dict[int, tuple[Task, asyncio.Task[None]]] = {}  # by the API server's number for each
        self.shared_inputs = SharedInputs()
        self._new_task, self._accept, self._on_task_end = new_task, accept, on_task_end
        self._outputs = outputs

    def handle(self, request: pb.WorkRequest) -> None:
        for piece in request.media:
            self.shared_inputs.add_media(piece)
        for part in request.parts:
            self.shared_inputs.add(part)
        for command in request.commands:
            if command.HasField("start"):
                self._start(command.task, command.start)
            elif command.task in self.tasks:  # if not, its finish is on the way
                task, running = self.tasks[command.task]
                if command.abort:
                    running.cancel()
                else:
                    task.migrate(command.migrate)
        for key in request.forget:
            self.shared_inputs.forget(key)
        for digest in request.forget_media:
            del self.shared_inputs.media[digest]

    def give_back(self, reason: Callable[[Task], pb.Finish | None]) -> None:
        """End each task for which `reason` has a finish. What it has computed stays in the prefix cache."""
        for number, (task, running) in self.tasks.items():
            if not running.cancelling() and (finish := reason(task)) and running.cancel():
                TaskOutput(self.outbox, number).finish(finish)

    def _start(self, number: int, start: pb.Start) -> None:
        output = TaskOutput(self.outbox, number)
        try:
            finish = self._accept(task := self._new_task(start, self.shared_inputs, output))
        except Exception as error:  # one bad command must not end the stream that all other requests share
            problem = log_failure(f"starting request {start.request_id!r}", error)
            finish = pb.Finish(outcome=pb.OUTCOME_FAILED, detail=problem)
            metrics.TASKS.labels("failed").inc()
        if finish:
            output.finish(finish)
            return
        running = spawn(task.run())
        self.tasks[number] = (task, running)
        self._outputs.on_start(task)
        running.add_done_callback(lambda _: self._forget(number))

    def _forget(self, number: int) -> None:
        task, _ = self.tasks.pop(number)
        self._outputs.on_end(task)
        self._on_task_end()


class Connections:
    """All of a worker's tasks, and the rules for accepting one more."""

    def __init__(self, schedulers: list[Scheduler], heartbeat: Heartbeat, new_task: NewTask) -> None:
        self.open: set[Connection] = set()
        self.schedulers = schedulers
        self.outputs = RecentOutputs()
        self.changed = Signal()  # a task has ended, or the engine loop has run
        self._heartbeat, self._worker_id, self._new_task = heartbeat, heartbeat.member.peer.id, new_task

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """When the connection ends, its tasks are aborted."""
        self.open.add(connection := Connection(self._new_task, self._accept, self.changed.set, self.outputs))
        try:
            yield connection
        finally:
            for _, running in connection.tasks.values():
                running.cancel()
            self.open.discard(connection)

    @property
    def tasks(self) -> list[Task]:
        return [task for connection in self.open for task, _ in connection.tasks.values()]

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.schedulers) and not any(each.tasks for each in self.open)

    def lora_slots_in_use(self) -> set[int]:
        admitted = (each for scheduler in self.schedulers for each in scheduler.admitted)
        return {each.request.extras.adapter for each in (*(task.sequence for task in self.tasks), *admitted)}

    def interrupt(self) -> None:
        """Give every task back to its API server."""
        for connection in self.open:
            connection.give_back(
                lambda _: pb.Finish(outcome=pb.OUTCOME_PAUSED, detail="generation is paused")
            )

    async def sweep(self) -> NoReturn:
        """Give back the tasks that a quarantine could block for ever, and with them the queue behind them.

        Old outputs expire here too.
        """
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self.outputs.trim()
            for connection in self.open:
                connection.give_back(self._blocked)

    def _accept(self, task: Task) -> pb.Finish | None:
        refusal = self._refusal(task) or self._bad_media(task)
        return refusal or self._place(task) or self._blocked(task) or self._needs_prefill(task)

    def _refusal(self, task: Task) -> pb.Finish | None:
        member, start, sequence, outcome = (
            self._heartbeat.member,
            task.start,
            task.sequence,
            pb.OUTCOME_REFUSED,
        )
        if start.incarnation != member.peer.incarnation:
            reason = "has restarted"
        elif member.state in (WORKER_STATE_PAUSED, WORKER_STATE_UPDATING):
            outcome, reason = pb.OUTCOME_PAUSED, "is paused"
        elif member.state != WORKER_STATE_READY:
            reason = "is not taking requests"
        elif start.fingerprint not in ("", self._heartbeat.group):
            outcome, reason = pb.OUTCOME_PAUSED, "has new weights"
        elif self._breaks_isolation(task):
            reason = "cannot run an isolated request beside another"
        elif start.adapter and not sequence.request.extras.adapter:
            reason = "lacks the adapter"
        elif not 0 < len(sequence.tokens) < sequence.end <= member.max_length:
            reason = f"holds sequences of up to {member.max_length} tokens, not {sequence.end}"
        else:
            return None
        return pb.Finish(outcome=outcome, detail=f"{self._worker_id} {reason}")

    def _bad_media(self, task: Task) -> pb.Finish | None:
        """An API server reads no weights, and may have other settings, so it cannot know these."""
        tower = self.schedulers[0].tower
        inputs = [each for each in task.sequence.request.extras.mm_inputs if each.needs_tower]
        if not inputs:
            return None
        what, kind = ("an image", "vision") if inputs[0].kind == "pixels" else ("audio", "audio")
        if not tower:
            problem = f"have {what}, and {self._worker_id} has no {kind} tower, so it takes only text"
        elif (tokens := max(each.length for each in inputs)) > (most := tower.spec.most_tokens):
            problem = f"have {what} of {tokens} tokens; the limit of {self._worker_id} is {most}"
        else:
            return None
        return pb.Finish(outcome=pb.OUTCOME_INVALID, detail=problem, field="prompt")

    def _breaks_isolation(self, task: Task) -> bool:
        """The scheduler service keeps an isolated task alone, but each replica of it knows only its own placements."""
        others = (
            other for each in self.open for other, running in each.tasks.values() if not running.cancelling()
        )
        first = next(others, None)  # an isolated one would be the only one
        return first is not None and (task.start.isolated or first.start.isolated)

    def _place(self, task: Task) -> pb.Finish | None:
        """A named DP rank binds the worker that begins the answer. Other workers use it if they have such a rank."""
        schedulers, start, sequence = self.schedulers, task.start, task.sequence
        if start.HasField("dp_rank") and start.dp_rank < len(schedulers):
            sequence.dp_rank = start.dp_rank
        elif start.dp_rank and not sequence.transfer.sending and not sequence.num_output_tokens:
            problem = f"must be below {len(schedulers)}, the dp size of {self._worker_id}"
            return pb.Finish(outcome=pb.OUTCOME_INVALID, detail=problem, field="data_parallel_rank")
        elif len(schedulers) > 1:
            sequence.dp_rank = choose_dp_rank(sequence, schedulers, [each.sequence for each in self.tasks])
        return None

    def _blocked(self, task: Task) -> pb.Finish | None:
        reservations = self.schedulers[task.sequence.dp_rank].kv.reservations
        if not (reservations.quarantined and reservations.blocked_by_quarantine(task.sequence)):
            return None
        return pb.Finish(
            outcome=pb.OUTCOME_REFUSED, detail=f"{self._worker_id} has too many pages in quarantine"
        )

    def _needs_prefill(self, task: Task) -> pb.Finish | None:
        sequence, most = task.sequence, task.start.max_uncached_tokens
        kv = self.schedulers[sequence.dp_rank].kv
        if most and len(sequence.tokens) - kv.find_hit(sequence).reach > most:
            return pb.Finish(outcome=pb.OUTCOME_NEEDS_PREFILL)
        return None
