"""Virtual time, and processes that run on it. Each process is an event loop of its own, and all share one thread."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextvars import copy_context
from heapq import heappop, heappush
from itertools import count

HICCUP_SECONDS = 0.1  # less than any timeout that fails a request


class World:
    """Lets the processes take turns, one loop iteration each. When none has work, time jumps to the next timer."""

    def __init__(self, rng):
        self.rng, self.now = rng, 1000.0
        self.turns = 0
        self.violation = None  # the first one, which ends the run
        self.runnable = deque()
        self._turn_seconds, self._hiccups = rng.choice([1e-6, 1e-5, 5e-5]), rng.choice([0, 0.003, 0.03])
        self._timers, self._order = [], count()

    def fail(self, problem):
        self.violation = self.violation or f"at {self.now:.6f}: {problem}"

    def delay(self, most):
        """Up to so many seconds, and now and then far more, so that whatever can overtake something does."""
        random = self.rng.random
        return random() * (most + HICCUP_SECONDS if random() < self._hiccups else most)

    def at(self, when, process, callback):
        heappush(self._timers, (when, next(self._order), process, callback))

    def run(self, task):
        timers, runnable = self._timers, self.runnable
        while not (task.done() or self.violation):
            if runnable:
                runnable.popleft().take_turn()
                self.turns += 1
                self.now += self._turn_seconds
            else:
                self.now = max(self.now, timers[0][0])
            while timers and timers[0][0] <= self.now:
                _, _, process, callback = heappop(timers)
                if callback.function:
                    process.post(callback)


class Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args, self.context = function, args, context

    def cancel(self):
        self.function = self.args = self.context = None


class Process(asyncio.AbstractEventLoop):
    """A killed process is one that never runs again, so none of its `finally` blocks do."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.alive = True
        self.on_exit = {}  # an ordered set of callbacks
        self.on_sigterm = None
        # The longest that a job on a thread takes, by the first word of the thread's name.
        self.job_seconds = {"step": 0.005, "disk": 0.002, "records": 0.002, "": 0.001}
        self._ready, self._queued, self._frozen = deque(), False, 0
        self._context = copy_context()
        self._free_at = {}  # by executor

    def freeze(self):
        self._frozen += 1

    def thaw(self):
        self._frozen -= 1
        self.call_soon(lambda: None)

    def kill(self):
        if self.alive:
            self.alive = False
            self.freeze()
            for callback in list(self.on_exit):
                callback()

    def terminate(self):
        if self.on_sigterm:
            self.call_soon(self.on_sigterm)
        else:
            self.kill()

    def post(self, callback):
        self._ready.append(callback)
        if not self._queued:
            self._queued = True
            self.world.runnable.append(self)

    def take_turn(self):
        self._queued = False
        if self._frozen:
            return
        asyncio._set_running_loop(self)
        ready = self._ready
        for _ in range(len(ready)):
            callback = ready.popleft()
            if callback.function:
                callback.context.run(callback.function, *callback.args)

    # Threads. A job happens all at once, at the end of the time that it takes.

    def submit(self, executor, function, *args):
        future = Future()

        def run():
            if future.running() or future.set_running_or_notify_cancel():
                _settle(future, function, args)

        if self._free_at.get(executor, 0) <= self.world.now:
            future.set_running_or_notify_cancel()
        future.ends = self._schedule_job(executor, run, args)
        return future

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        self._schedule_job(executor, lambda: _settle(future, function, args), args)
        return future

    def _schedule_job(self, executor, run, args):
        """A job that is given another's future waits for that one."""
        earlier = [each.ends for each in args if isinstance(each, Future)]
        kind = executor._thread_name_prefix.partition("-")[0] if executor else ""
        ends = max(self.world.now, self._free_at.get(executor, 0), *earlier)
        ends += self.world.delay(self.job_seconds.get(kind, self.job_seconds[""]))
        if executor and executor._max_workers == 1:
            self._free_at[executor] = ends
        self.call_at(ends, run)
        return ends

    # What asyncio needs of a loop

    def time(self):
        return self.world.now

    def call_soon(self, function, *args, context=None):
        self.post(callback := Callback(function, args, self._context if context is None else context))
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *args, context=None):
        self.world.at(when, self, callback := Callback(function, args, self._context))
        return callback

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self.world.now + delay, function, *args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def add_signal_handler(self, _, callback):
        self.on_sigterm = callback

    def call_exception_handler(self, context):
        self.world.fail(f"{self.name}: {context['message']}: {context.get('exception')!r}")

    def get_debug(self):
        return False

    def is_closed(self):
        return False


def _settle(future, function, args):
    try:
        result = function(*args)
    except Exception as error:
        if not future.cancelled():
            future.set_exception(error)
    else:
        if not future.cancelled():
            future.set_result(result)
