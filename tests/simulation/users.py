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
from kvbaton.v1.worker_pb2 import LogprobsParams
from tests.toy_model import VOCABULARY

from .answers import Answer, Wrong

SAMPLING = SamplingParams(), SamplingParams(stop_token_ids=frozenset(range(VOCABULARY // 20)))
# For so long after a fault has ended, a request may still meet what it did: a worker that is listed though dead, say.
AFTERMATH_SECONDS = 20


class Users:
    def __init__(self, cluster, faults, tenants):
        self.counts, self.open = Counter(), {}
        self.last_progress = cluster.world.now
        self.digest = 0  # of when each sequence has ended
        self._cluster, self._world, self._faults = cluster, cluster.world, faults
        rng = self._rng = cluster.world.rng
        self._numbers = count(1)
        self._concurrency, self._fault_rate = rng.choice([6, 16, 40]), rng.choice([0.03, 0.1, 0.3])
        self._lengths = rng.choice([(1, 2, 3, 5), (1, 2, 3, 5), (1, 2, 4, 6, 10, 30), (2, 12, 40)])
        self._tenants = tenants
        self._prompts = [self._text(rng.randint(1, cluster.longest * 5 // 6)) for _ in range(4)]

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

    async def ask_and_leave(self, seconds, node):
        """Either the client hangs up, or its API server dies and it does not resume."""
        stream = node.service.submit(EngineRequest("left", self._text(5), 50, SAMPLING[0]))
        await asyncio.sleep(seconds)
        if not self._cluster.sequences():
            self._world.fail("a request has reached no worker")
        node.downtime = 0.1
        if self._rng.random() < 0.5:
            stream.close()
        else:
            self._cluster.driver.call_soon(node.process.kill)

    def _text(self, length):
        return self._rng.choices(range(VOCABULARY), k=length)

    async def _ask(self, history):
        """One request. Returns the conversation so far."""
        rng, cluster = self._rng, self._cluster
        if len(history) > cluster.longest - 10 or rng.random() < 0.3:
            history = rng.choice([*self._prompts, [], []])
        if rng.random() < 0.1:
            self._prompts[rng.randrange(len(self._prompts))] = history
        prompt = (history + self._text(rng.randint(not history, 12)))[: cluster.longest - 2]
        number, samples = next(self._numbers), 3 if rng.random() < 0.03 else 1
        request = EngineRequest(
            f"r{number}",
            prompt,
            min(rng.choice(self._lengths), cluster.longest - len(prompt)),
            rng.choice(SAMPLING),
            priority=rng.choice([0, 0, 0, 1]),
            tenant=self._tenants[number % len(self._tenants)],
            logprobs=LogprobsParams(first_position=len(prompt)) if rng.random() < 0.1 else None,
            call_id=number if samples > 1 else 0,
        )
        patience = rng.random() ** 2 * 20 * cluster.step_seconds if rng.random() < 0.08 else None
        answers = [
            Answer(replace(request, seed=number + each), cluster.all_weights) for each in range(samples)
        ]
        self.open[request.request_id] = answers
        while not await cluster.on_api_server(partial(self._serve, answers, self._world.now, patience)):
            self.counts["resumed through another API server"] += 1
        del self.open[request.request_id]
        return prompt + answers[0].tokens

    async def _serve(self, answers, began, patience, node):
        """With `patience`, the client goes away after so many seconds."""
        wanted, dispatcher, gone = [each for each in answers if not each.ended], node.service, []
        requests = [each.next_request() for each in wanted]
        together = requests and not any(each.output for each in requests)
        streams = dispatcher.submit_samples(requests) if together else list(map(dispatcher.submit, requests))
        if patience is not None:
            node.process.call_later(patience, lambda: gone.extend(each.close() for each in streams))
        reads = [self._read(*each, began, gone) for each in zip(wanted, streams, strict=True)]
        await (reads[0] if len(reads) == 1 else asyncio.gather(*reads))

    async def _read(self, answer, stream, began, gone):
        tokens, name = [], answer.request.request_id
        try:
            while stream.finish_reason is None:
                tokens += await stream.next()
                answer.take(tokens, stream)
        except Wrong as wrong:
            self._world.fail(f"{name} {wrong}")
        except RequestError as error:
            self._check_error(name, error, began)
        if stream.finish_reason == "abort":
            self.counts["abandoned"] += 1
            if not gone:
                self._world.fail(f"{name} was aborted, and not by its client")
        stream.close()
        answer.ended, self.last_progress = True, self._world.now
        self.counts["tokens"] += len(tokens)
        self.digest = zlib.crc32(repr((name, self._world.now)).encode(), self.digest)

    def _check_error(self, name, error, began):
        faults = self._faults
        met_faults = faults.active or faults.last_ended + AFTERMATH_SECONDS > began
        out_of_attempts = error.code in (StatusCode.UNAVAILABLE, StatusCode.INVALID_ARGUMENT)
        if self._cluster.limits or not (met_faults and out_of_attempts):
            self._world.fail(f"{name} has failed: {error.message}")
        self.counts[f"out of attempts or time, with {error.code.name}"] += 1
