"""Sends what the sequences of a call share to each worker only once: the prompt and the sampling parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, block_hashes
from kvbaton.v1 import worker_pb2 as pb

from ..protocol.engine_request import EngineRequest
from .worker_client import WorkerClient

_keys = count(1)


@dataclass(eq=False)
class _Part:
    key: int = field(default_factory=lambda: next(_keys))
    users: int = 0
    holders: set[WorkerClient] = field(default_factory=set)
    # Worked out once, for all users.
    blocks: list[int] | None = None
    encoded: bytes | None = None


Parts = dict[int, _Part]  # by the identity of a request's prompt or sampling parameters


class SharedInputs:
    """The large fields of an engine request. Requests that hold the same object share it on the workers too."""

    def __init__(self, request: EngineRequest, parts: Parts) -> None:
        self._request, self._parts = request, parts
        self._prompt, self._sampling = (
            parts.setdefault(id(each), _Part()) for each in (request.prompt, request.sampling)
        )
        self._tokens: pb.Start | None = None
        self._prompt.users += 1
        self._sampling.users += 1

    def blocks(self, output: Sequence[int]) -> list[int]:
        """The hashes of the prompt and this output, from which the scheduler estimates who has them cached."""
        request, part = self._request, self._prompt
        salt = request.adapter + request.cache_salt
        media = [(each.start, each.digest) for each in request.mm_inputs]
        if part.blocks is None:
            part.blocks = block_hashes(salt, request.prompt, media=media)
        if not output:
            return part.blocks
        return block_hashes(
            salt, request.prompt[len(part.blocks) * BLOCK_TOKENS :] + list(output), part.blocks, media
        )

    def add_to(self, start: pb.Start, output: Sequence[int], worker: WorkerClient) -> pb.Start:
        """A copy of `start` with the tokens and options, or with the keys under which the worker has them."""
        request, command = self._request, pb.Start()
        if worker in self._prompt.holders or self._prompt.users > 1:
            command.prompt_key = self._prompt.key
            if worker not in self._prompt.holders:
                self._prompt.holders.add(worker)
                mm_inputs = worker.media.send(request.mm_inputs)
                worker.outbox.draft.parts.add(
                    key=command.prompt_key, token_ids=request.prompt, mm_inputs=mm_inputs
                )
        else:
            # The second worker's command copies the same message, which is quicker than converting the list again.
            self._tokens = self._tokens or pb.Start(token_ids=request.prompt)
            command.CopyFrom(self._tokens)
            if request.mm_inputs:
                command.mm_inputs.extend(worker.media.send(request.mm_inputs))
        command.MergeFrom(start)
        command.token_ids.extend(output)
        params = self._sampling.encoded = self._sampling.encoded or request.sampling.encode()
        if worker in self._sampling.holders or self._sampling.users > 1:
            command.sampling_key = self._sampling.key
            if worker not in self._sampling.holders:
                self._sampling.holders.add(worker)
                worker.outbox.draft.parts.add(key=command.sampling_key, sampling_params=params)
        else:
            command.sampling_params = params
        command.seed = request.seed
        return command

    def close(self) -> None:
        for value in (self._request.prompt, self._request.sampling):
            part = self._parts[id(value)]
            part.users -= 1
            if not part.users:
                del self._parts[id(value)]
                for worker in part.holders:
                    worker.outbox.draft.forget.append(part.key)
