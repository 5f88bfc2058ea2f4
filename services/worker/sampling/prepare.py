"""Builds the slow parts of a request's sampling, its grammar and its plug-in, before it is scheduled."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvbaton.errors import RequestError

from ..protocol.controls import Controls
from ..protocol.refusals import invalid
from ..protocol.scheduler_output import Sampling
from . import plugins

PREPARE_SECONDS = 10.0  # for a processor. A grammar has already been compiled within --grammar-timeout.


@dataclass
class _Compilation:
    work: "asyncio.Future[Any]"
    waiting: int = 0


class SamplingPreparer:
    """Compiles grammars and constructs plug-ins on threads of their own, so that neither holds up a step."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._grammar_threads = ThreadPoolExecutor(4, "grammars")
        self._processor_threads = ThreadPoolExecutor(4, "processors")
        self._compiling: dict[tuple[str, tuple[int, ...], tuple[int, ...]], _Compilation] = {}
        plugins.load()

    async def prepare(self, sampling: Sampling) -> Sampling:
        """The same parameters, with their compiled grammar and their plug-in. Raises RequestError."""
        if sampling.grammar_source:
            grammar = await self._grammar(
                sampling.grammar_source, list(sampling.end_token_ids), sampling.grammar_prefix
            )
            sampling = replace(sampling, grammar=grammar)
        if name := sampling.logit_processor:
            if name not in plugins.installed():
                known = ", ".join(sorted(plugins.installed())) or "none"
                raise _invalid("logit_processor", f"{name!r} is not installed; installed: {known}")
            sampling = replace(
                sampling, processor=await self._processor(name, sampling.logit_processor_params)
            )
        return sampling

    async def _grammar(self, text: str, ends: list[int], prefix: tuple[int, ...]) -> Any:
        """Sequences that arrive together wait for one compilation."""
        if (key := (text, tuple(ends), prefix)) not in self._compiling:
            work = self._grammar_threads.submit(self._controls.compile_grammar, text, ends, prefix)
            self._compiling[key] = _Compilation(asyncio.wrap_future(work))
        compilation = self._compiling[key]
        compilation.waiting += 1
        try:
            return await asyncio.shield(compilation.work)
        except RequestError as error:
            raise _invalid("grammar", f"was refused: {error.message}") from None
        finally:
            compilation.waiting -= 1
            if not compilation.waiting:
                self._compiling.pop(key).work.cancel()

    async def _processor(self, name: str, parameters: str) -> Any:
        def make() -> Any:
            loop.call_soon_threadsafe(begin)
            try:
                return self._controls.make_processor(name, json.loads(parameters))
            except RequestError as error:
                raise _invalid(option, f"was refused: {error.message}") from None
            except BaseException as error:  # the operator's code may raise anything
                raise _invalid(option, f"were refused: {error!r:.300}") from None

        def begin() -> None:
            """Time in the queue is the fault of other requests."""
            if not work.done():
                limit.reschedule(loop.time() + PREPARE_SECONDS)

        loop, option = asyncio.get_running_loop(), "logit_processor_params"
        try:
            async with asyncio.timeout(None) as limit:
                work = loop.run_in_executor(self._processor_threads, make)
                return await work
        except TimeoutError:
            raise _invalid(option, f"took more than {PREPARE_SECONDS:g} s to prepare") from None


def _invalid(option: str, problem: str) -> RequestError:
    """The API server puts the option's name before the problem, as the caller spelt it."""
    return invalid(problem, option)
