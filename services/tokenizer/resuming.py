"""Makes a call's engine requests follow from its identity, and finds the tokens with which resumed ones begin."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from zlib import crc32

from kvbaton.v1.worker_pb2 import LogprobsParams

from .dispatch.engine_client import EngineClient
from .outputs.delta import SequenceState
from .parsing.message import CALL_ID_BYTES, CallIds
from .protocol.engine_request import EngineRequest
from .protocol.request import Request, check_token_ids
from .protocol.resume import CallIdentity, Place, ResumePoint, cannot_resume, token_checksum
from .sessions.keeper import TURN_ID_BYTES, Earlier


class CallPlan:
    """The ids, seeds and resume points of one call."""

    def __init__(self, identity: CallIdentity, requests: Sequence[Request]) -> None:
        self.identity = identity
        self.points = dict(identity.points or {})
        self._requests = requests
        self._checksums: list[int] = []
        self._turns: frozenset[str] = frozenset()
        for index, sample in self.points:
            if index >= len(requests) or sample >= requests[index].options.n:
                raise cannot_resume(f"it had sample {sample} of request {index}, and this call has not")

    def request_id(self, index: int) -> str:
        return self._requests[index].request_id or self.identity.derive(16, "request", index).hex()

    def turn_id(self, index: int, sample: int) -> str:
        return self.identity.derive(TURN_ID_BYTES, "turn", index, sample).hex()

    def earlier_turns(self, index: int) -> Earlier | None:
        if not self.identity.resumed:
            return None
        everyone = range(len(self._requests))
        self._turns = self._turns or frozenset(turn for each in everyone for turn in self._turns_of(each))
        return Earlier(self._turns_of(index), self._turns)

    def call_ids(self, sequence: SequenceState) -> CallIds:
        identity, place = self.identity, (sequence.index, sequence.sample)
        return lambda number: identity.derive(CALL_ID_BYTES, "tool call", place, number)

    def prompt_checksum(self, index: int) -> int:
        return self._checksums[index]

    def add(self, built: EngineRequest, vocab_size: int) -> None:
        """Call it with each request's engine request, in order."""
        index = len(self._checksums)
        request, inputs = self._requests[index], self.identity.derive(8, "prompt", index)
        inputs += built.adapter.encode() + b"".join(each.digest for each in built.mm_inputs)
        self._checksums.append(token_checksum(built.prompt, crc32(inputs)))
        for sample in range(request.options.n):
            if point := self.points.get((index, sample)):
                self._check(point, request, built, vocab_size)

    async def recall(self, engine: EngineClient) -> None:
        """Ask the workers for the tokens that the client has not sent. Those that none has are generated again."""
        missing = {
            self._recall_key(place): place
            for place, point in self.points.items()
            if point.token_ids is None and point.mark.tokens
        }
        if not missing:
            return
        async with aclosing(engine.recall(list(missing))) as outputs:
            async for output in outputs:
                if place := missing.get(output.key):
                    point = self.points[place]
                    token_ids = output.token_ids[: point.mark.tokens]
                    if self._matches(point, token_ids):  # if not, they are of an attempt that was given up
                        self.points[place] = point._replace(
                            token_ids=token_ids, fingerprint=output.fingerprint
                        )
                        del missing[output.key]
                if not missing:
                    break

    def sample_of(self, shared: EngineRequest, sequence: SequenceState) -> EngineRequest:
        """With the sequence's own seed, and the tokens that it has had."""
        place, seed = (sequence.index, sequence.sample), shared.seed
        if sequence.request.options.seed is None:
            seed = int.from_bytes(self.identity.derive(8, "seed", sequence.index))
        recall_key = self._recall_key(place) if self.identity.recallable else b""
        own = replace(shared, seed=(seed + sequence.sample) % 2**64, recall_key=recall_key)
        if not (point := self.points.get(place)):
            return own
        output, logprobs = point.token_ids or (), own.logprobs
        if logprobs and output and not point.with_logprobs:
            logprobs = LogprobsParams.FromString(logprobs.SerializeToString())
            logprobs.first_position = len(own.prompt) + len(output)
        return replace(own, output=output, fingerprint=point.fingerprint, logprobs=logprobs, patient=True)

    def _check(self, point: ResumePoint, request: Request, built: EngineRequest, vocab_size: int) -> None:
        """No worker gets tokens that it could not have generated for their number and range."""
        if point.mark.tokens > built.max_tokens:
            raise cannot_resume(f"it had {point.mark.tokens} tokens, and may now have {built.max_tokens}")
        if point.token_ids:
            check_token_ids(point.token_ids, vocab_size, request.name("resume"))
            if not built.sampling.stop_token_ids.isdisjoint(point.token_ids[:-1]):
                raise cannot_resume("its tokens go on after a stop token")
        if point.token_ids is not None and not self._matches(point, point.token_ids):
            raise cannot_resume(
                "its prompt or its tokens are not what they were. The request, its session, the chat template or "
                "the adapter has changed, or the call has another key"
            )

    def _matches(self, point: ResumePoint, token_ids: Sequence[int]) -> bool:
        mark = point.mark
        checksum = token_checksum(token_ids, self._checksums[mark.index])
        return (len(token_ids), checksum) == (mark.tokens, mark.token_checksum)

    def _recall_key(self, place: Place) -> bytes:
        return self.identity.derive(16, "recall", place)

    def _turns_of(self, index: int) -> list[str]:
        return [self.turn_id(index, sample) for sample in range(self._requests[index].options.n)]
