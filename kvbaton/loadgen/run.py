"""Sends each request of a workload at its time."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import aiohttp
import msgspec

from .answer import Answer, Failure
from .endpoint import ask, base_url, find_model, open_session
from .plan import Plan, plan
from .prompts import make_body
from .report import Report, Run
from .workload import Request, Workload

_CONCURRENCY = 16


async def run_load(workload: Workload, on_done: Callable[[], object] = lambda: None) -> Report:
    """Raises StartupError if the URL, the model list or the trace is unusable. Failed requests are counted."""
    return Report.of(await send(workload, on_done))


def seeded(workload: Workload) -> Workload:
    return (
        replace(workload, seed=random.SystemRandom().getrandbits(63)) if workload.seed is None else workload
    )


async def send(
    workload: Workload,
    on_done: Callable[[], object] = lambda: None,
    on_plan: Callable[[Plan], object] = lambda _: None,
) -> Run:
    """Like `run_load`, but returns every answer."""
    workload = seeded(workload)
    url = base_url(workload.url) + ("/chat/completions" if workload.prompts == "chat" else "/completions")
    answers: list[Answer] = []
    errors: Counter[str] = Counter()
    held: list[float] = []
    last_due = 0.0

    def now() -> float:
        return time.perf_counter() - start

    async def one(index: int, request: Request, previous: asyncio.Task[None] | None) -> None:
        nonlocal last_due
        due = request.at
        if previous and not previous.done():
            await previous
            due = now()
            held.append(due - request.at)
        last_due = max(last_due, due)
        if workload.open_loop:
            await slots.acquire()
        try:
            body = make_body(workload, model, request, index)
            answer = Answer(request, now(), max(0, now() - due) if workload.open_loop else 0)
            await ask(session, url, body, answer)
            answers.append(answer)
        except (Failure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            errors[str(error) or type(error).__name__] += 1
        finally:
            slots.release()
            on_done()

    async with open_session(workload) as session:
        model, context_length = await find_model(session, workload)
        on_plan(planned := plan(workload, context_length))
        requests = planned.requests
        slots = asyncio.Semaphore(
            workload.concurrency or (len(requests) if workload.open_loop else _CONCURRENCY)
        )
        latest: dict[str | None, asyncio.Task[None]] = {}
        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for index, request in enumerate(requests):
                if workload.open_loop:
                    await asyncio.sleep(request.at - now())
                else:
                    await slots.acquire()
                previous = latest.get(request.session) if request.session else None
                latest[request.session] = group.create_task(one(index, request, previous))
        rate = workload.rate
        if workload.trace is not None and last_due:
            rate = (len(requests) - 1) / last_due
        return Run(model, planned, answers, errors, now(), rate, held, workload.open_loop)
