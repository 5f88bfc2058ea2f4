"""Users who hold conversations, and check every token as it comes."""

import asyncio
import zlib
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.sampling_params import SamplingParams
from kvbaton.tokenizer.protocol.engine_request import EngineRequest
from kvbaton.v1.worker_pb2 import LogprobsParams, PositionLogprobs
from tests.toy_model import VOCABULARY, kv_of, logprob, reference

STOP = frozenset(range(VOCABULARY // 20))
SAMPLING = SamplingParams(), SamplingParams(stop_token_ids=STOP)
# For so long after a fault has ended, a request may still meet what it did: a worker that is listed though dead, say.
AFTERMATH_SECONDS = 20


class Answer:
    """What a client has of one sequence, over all the API servers that it has tried."""

    def __init__(self, request, patience):
        self.request, self.tokens, self.ended = request, [], False
        self.patience = patience  # the seconds after which its client goes away, if any
        stop = request.sampling.stop_token_ids
        self.expected = reference(request.prompt, request.max_tokens, request.seed, stop)
        self.reason = "stop" if self.expected[-1] in stop else "length"

    def resumed(self, fingerprint):
        request, logprobs = self.request, self.request.logprobs
        if logprobs:
            logprobs = LogprobsParams(first_position=len(request.prompt) + len(self.tokens))
        return replace(request, output=tuple(self.tokens), fingerprint=fingerprint, logprobs=logprobs)


class Users:
    def __init__(self, cluster, faults):
        self.counts, self.open = Counter(), {}
        self.last_progress = cluster.world.now
        self.digest = 0  # of when each sequence has ended
        self._cluster, self._world, self._faults, self._rng = (
            cluster,
            cluster.world,
            faults,
            cluster.world.rng,
        )
        self._numbers, self._fingerprint = count(1), ""
        self._concurrency, self._fault_rate = (
            self._rng.choice([6, 16, 40]),
            self._rng.choice([0.03, 0.1, 0.3]),
        )
        self._lengths = self._rng.choice([(1, 2, 3, 5), (1, 2, 3, 5), (1, 2, 4, 6, 10, 30), (2, 12, 40)])
        self._prompts = [self._text(self._rng.randint(1, cluster.longest * 5 // 6)) for _ in range(4)]

    async def send(self, requests, *, faults):
        left = iter(range(requests))

        async def user():
            history = []
            for _ in left:
                if faults and self._rng.random() < self._fault_rate:
                    self._faults.start_one()
                history = await self._ask(history)
                self.counts["requests" if faults else "calm requests"] += 1

        await asyncio.gather(*(user() for _ in range(self._concurrency)))

    def _text(self, length):
        return self._rng.choices(range(VOCABULARY), k=length)

    async def _ask(self, history):
        """One request. Returns the conversation so far."""
        rng, longest = self._rng, self._cluster.longest
        if len(history) > longest - 10 or rng.random() < 0.3:
            history = rng.choice([*self._prompts, [], []])
        if rng.random() < 0.1:
            self._prompts[rng.randrange(len(self._prompts))] = history
        prompt = (history + self._text(rng.randint(not history, 12)))[: longest - 2]
        max_tokens = min(rng.choice(self._lengths), longest - len(prompt))
        number, samples = next(self._numbers), 3 if rng.random() < 0.03 else 1
        request = EngineRequest(
            f"r{number}",
            prompt,
            max_tokens,
            rng.choice(SAMPLING),
            priority=rng.choice([0, 0, 0, 1]),
            logprobs=LogprobsParams(first_position=len(prompt)) if rng.random() < 0.1 else None,
            call_id=number if samples > 1 else 0,
        )
        patience = rng.random() ** 2 * 20 * self._cluster.step_seconds if rng.random() < 0.08 else None
        answers = [Answer(replace(request, seed=number + sample), patience) for sample in range(samples)]
        self.open[request.request_id] = answers
        while not await self._cluster.on_api_server(partial(self._serve, answers, self._world.now)):
            self.counts["resumed through another API server"] += 1
        del self.open[request.request_id]
        return prompt + answers[0].tokens

    async def _serve(self, answers, began, node):
        wanted = [each for each in answers if not each.ended]
        requests = [each.resumed(self._fingerprint) if each.tokens else each.request for each in wanted]
        together = requests and not any(each.output for each in requests)
        streams = (
            node.service.submit_samples(requests) if together else list(map(node.service.submit, requests))
        )
        if len(streams) == 1:
            await self._read(wanted[0], streams[0], began)
        else:
            await asyncio.gather(*(self._read(*each, began) for each in zip(wanted, streams, strict=True)))

    async def _read(self, answer, stream, began):
        if answer.patience is not None:
            asyncio.get_running_loop().call_later(answer.patience, stream.close)
        tokens, name = [], answer.request.request_id
        try:
            while stream.finish_reason is None:
                tokens += await stream.next()
                self._fingerprint = stream.fingerprint or self._fingerprint
                if tokens != answer.expected[: len(tokens)]:
                    self._world.fail(f"{name} has changed: {tokens} in place of {answer.expected}")
                elif answer.request.logprobs:
                    self._check_logprobs(answer, stream, tokens)
                answer.tokens = max(answer.tokens, tokens[:], key=len)
        except RequestError as error:
            self._check_error(name, error, began)
        if stream.finish_reason == "abort" and answer.patience is not None:
            self.counts["abandoned"] += 1
        elif stream.finish_reason and (tokens, stream.finish_reason) != (answer.expected, answer.reason):
            self._world.fail(f"{name} has ended early, with {stream.finish_reason}")
        stream.close()
        answer.ended, self.last_progress = True, self._world.now
        self.counts["tokens"] += len(tokens)
        self.digest = zlib.crc32(repr((name, self._world.now)).encode(), self.digest)

    def _check_logprobs(self, answer, stream, tokens):
        everything = answer.request.prompt + tokens
        kv, first = kv_of(everything), len(answer.request.prompt) + len(answer.tokens)
        expected = [logprob(kv[:at], everything[at]) for at in range(first, len(everything))]
        found = [
            PositionLogprobs.FromString(each).logprob for each in stream.logprobs.take(first, len(expected))
        ]
        if found != expected:
            self._world.fail(f"{answer.request.request_id} has the logprobs {found} in place of {expected}")

    def _check_error(self, name, error, began):
        faults = self._faults
        met_faults = faults.active or faults.last_ended + AFTERMATH_SECONDS > began
        out_of_attempts = error.code in (StatusCode.UNAVAILABLE, StatusCode.INVALID_ARGUMENT)
        if self._cluster.limits or not (met_faults and out_of_attempts):
            self._world.fail(f"{name} has failed: {error.message}")
        self.counts[f"out of attempts or time, with {error.code.name}"] += 1
