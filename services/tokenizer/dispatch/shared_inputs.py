"""What the sequences of a call have in common goes to each worker once: the prompt, and the sampling options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, block_hashes
from kvbaton.v1 import worker_pb2 as pb

from ..protocol.engine_request import EngineRequest
from .worker_client import WorkerClient

_keys = count(1)
_INLINE_BYTES = 2**16  # larger images and embeddings travel in messages of their own


@dataclass(eq=False)
class _Part:
    key: int = field(default_factory=lambda: next(_keys))
    users: int = 0
    holders: set[WorkerClient] = field(default_factory=set)
    # Worked out once, for all users.
    blocks: list[int] | None = None
    encoded: bytes | None = None


Parts = dict[int, _Part]  # by the identity of a job's prompt or sampling parameters


class Payload:
    """The large fields of a job. Jobs that hold the same object for one of them share it on the workers too."""

    def __init__(self, job: EngineRequest, parts: Parts) -> None:
        self._job, self._parts = job, parts
        self._prompt, self._sampling = (
            parts.setdefault(id(each), _Part()) for each in (job.prompt, job.sampling)
        )
        self._tokens: pb.Start | None = None
        self._prompt.users += 1
        self._sampling.users += 1
        self.stop_tokens = job.sampling.stop_token_ids

    def blocks(self, output: Sequence[int]) -> list[int]:
        """The hashes of the prompt and this output, from which the scheduler estimates who has them cached."""
        job, part = self._job, self._prompt
        salt = job.adapter + job.cache_salt + "".join(mm_input.digest.hex() for mm_input in job.mm_inputs[:1])
        if part.blocks is None:
            part.blocks = block_hashes(salt, job.prompt)
        if not output:
            return part.blocks
        return block_hashes(salt, job.prompt[len(part.blocks) * BLOCK_TOKENS :] + list(output), part.blocks)

    def complete(self, start: pb.Start, output: Sequence[int], link: WorkerClient) -> pb.Start:
        """A copy of `start` with the tokens and options, or with the keys under which the worker has them."""
        job, whole = self._job, pb.Start()
        whole.CopyFrom(start)
        sizes = accumulate(mm_input.ByteSize() for mm_input in job.mm_inputs)
        if (
            link in self._prompt.holders
            or self._prompt.users > 1
            or any(size > _INLINE_BYTES for size in sizes)
        ):
            whole.prompt_key = self._prompt.key
            if link not in self._prompt.holders:
                self._prompt.holders.add(link)
                link.outbox.draft.parts.add(key=whole.prompt_key, token_ids=job.prompt)
                if job.mm_inputs:
                    parts = (
                        pb.Part(key=self._prompt.key, mm_inputs=[mm_input]) for mm_input in job.mm_inputs
                    )
                    link.outbox.send_lazily(pb.WorkRequest(parts=[part]) for part in parts)
        else:
            # The second worker's order merges the same message, which is quicker than converting the list again.
            self._tokens = self._tokens or pb.Start(token_ids=job.prompt)
            whole.MergeFrom(self._tokens)
            whole.mm_inputs.extend(job.mm_inputs)
        whole.token_ids.extend(output)
        params = self._sampling.encoded = self._sampling.encoded or job.sampling.encode()
        if link in self._sampling.holders or self._sampling.users > 1:
            whole.sampling_key = self._sampling.key
            if link not in self._sampling.holders:
                self._sampling.holders.add(link)
                link.outbox.draft.parts.add(key=whole.sampling_key, sampling_params=params)
        else:
            whole.sampling_params = params
        whole.seed = job.seed
        return whole

    def close(self) -> None:
        for value in (self._job.prompt, self._job.sampling):
            part = self._parts[id(value)]
            part.users -= 1
            if not part.users:
                del self._parts[id(value)]
                for link in part.holders:
                    link.outbox.draft.forget.append(part.key)
