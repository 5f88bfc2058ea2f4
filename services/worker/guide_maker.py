"""Makes grammars and logit processors, on threads of their own and within a time limit."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc

from kvbaton.errors import RequestError
from kvbaton.v1 import worker_pb2 as pb

from . import processors
from .batching.sequence import Sequence
from .controls import Controls

PREPARE_SECONDS = 10.0


class GuideMaker:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._threads = ThreadPoolExecutor(4, "guides")
        processors.load()

    async def add(self, sequence: Sequence, choice: pb.TokenChoice) -> None:
        if choice.grammar:
            grammar = await self._make(
                "grammar", self._controls.compile_grammar, choice.grammar, list(choice.end_token_ids)
            )
            sequence.sampling = replace(sequence.sampling, grammar=grammar)
        if name := choice.logit_processor:
            if name not in processors.installed():
                known = ", ".join(sorted(processors.installed())) or "none"
                raise _invalid("logit_processor", f"{name!r} is not installed; installed: {known}")
            parameters = json.loads(choice.logit_processor_params or "{}")
            processor = await self._make(
                "logit_processor_params", self._controls.make_processor, name, parameters
            )
            sequence.sampling = replace(sequence.sampling, processor=processor)

    async def _make(self, option: str, make: Callable[..., Any], *arguments: Any) -> Any:
        def timed() -> Any:
            loop.call_soon_threadsafe(begin)
            return make(*arguments)

        def begin() -> None:
            """Time in the queue is the fault of other requests."""
            if not work.done():
                limit.reschedule(loop.time() + PREPARE_SECONDS)

        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:
                work = loop.run_in_executor(self._threads, timed)
                return await work
        except TimeoutError:
            raise _invalid(option, f"took more than {PREPARE_SECONDS:g} s to prepare") from None
        except RequestError as error:
            raise _invalid(option, f"was refused: {error.message}") from None
        except Exception as error:  # the operator's code
            raise _invalid(option, f"were refused: {error!r:.300}") from None


def _invalid(option: str, problem: str) -> RequestError:
    """The front door puts the option's name before the problem, as the caller spelt it."""
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, problem, field=option)
