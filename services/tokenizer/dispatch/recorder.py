"""Dumps requests for `kvbaton replay`. It lives here because a worker that crashes cannot write anything."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kvbaton.errors import StartupError
from kvbaton.observability import request_dump as dump

from ..protocol.engine_request import EngineRequest, MultimodalInput
from ..protocol.request import Options

log = logging.getLogger(__name__)
RECENT = 256  # requests in a crash dump, beside those still running
_DEFAULTS = Options()


class Recorder:
    """Writes every request to a journal, or the recent and running ones after a crash."""

    def __init__(self, folder: str, *, always: bool) -> None:
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot make --record-dir {folder}: {error.strerror}") from None
        if not os.access(self._folder, os.W_OK):
            raise StartupError(f"cannot write to --record-dir {folder}")
        self._journal = self._new_path("requests") if always else None
        self._recent: deque[tuple[float, EngineRequest]] = deque(maxlen=RECENT)
        self._writer = ThreadPoolExecutor(1, "recorder")  # a slow disk must not hold up streams

    def note(self, arrival: float, request: EngineRequest) -> None:
        if request.mm_inputs:  # their content is not dumped, and is too large to keep
            request = replace(request, mm_inputs=[MultimodalInput(0, 0, b"", b"")])
        self._recent.append((arrival, request))
        if self._journal:
            self._writer.submit(_append, self._journal, [(arrival, request)])

    def dump(self, running: Iterable[tuple[float, EngineRequest]]) -> None:
        requests = {
            (request.request_id, request.seed, arrival): (arrival, request)
            for arrival, request in (*self._recent, *running)
        }
        path = self._new_path("crash")
        log.warning("dumping %d requests to %s", len(requests), path)
        self._writer.submit(_append, path, sorted(requests.values(), key=lambda pair: pair[0]))

    def close(self) -> None:
        self._writer.shutdown()

    def _new_path(self, kind: str) -> Path:
        return self._folder / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.jsonl"


def _append(path: Path, requests: list[tuple[float, EngineRequest]]) -> None:
    try:
        # Prompts are private, so only our own user may read them.
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():
                file.write(dump.line(dump.Header(dump.FORMAT, dump.VERSION)))
            file.writelines(dump.line(_entry(*pair)) for pair in requests)
    except OSError as error:
        log.error("cannot write %s: %s", path, error.strerror)


def _entry(arrival: float, request: EngineRequest) -> dump.Entry:
    fields = {name: getattr(request.sampling, name) for name in dump.RESOLVED}
    fields |= {"seed": request.seed, "stop_token_ids": sorted(request.sampling.stop_token_ids)}
    if (options := request.options) is None:
        fields["left_out"] = "pooling" if request.logprobs else ""
    else:
        fields["options"] = {
            name: value
            for name in dump.OPTIONS
            if (value := getattr(options, name)) != getattr(_DEFAULTS, name)
        }
        if request.adapter:
            fields["options"]["model"] = options.model
        if request.mm_inputs:
            fields["left_out"] = "images or embeddings"
        elif request.framed or request.sampling.thinking_budget:
            fields["left_out"] = "the grammar of its tools or its thought, or its thinking budget"
    return dump.Entry(
        time=arrival,
        request_id=request.request_id,
        token_ids=request.prompt,
        max_tokens=request.max_tokens,
        priority=request.priority,
        cache_salt=request.cache_salt,
        **fields,
    )
