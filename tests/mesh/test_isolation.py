"""A request that is slow or that fails in a worker does so alone."""

import asyncio
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvbaton.errors import InvalidOption, RequestError
from kvbaton.observability import telemetry
from kvbaton.sampling_params import SamplingParams
from kvbaton.tokenizer.dispatch.request_stream import MIGRATIONS
from kvbaton.tokenizer.dispatch.worker_client import WorkerClient
from kvbaton.tokenizer.protocol.engine_request import EngineRequest
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.worker.metrics import LATE_MASKS
from kvbaton.worker.sampling.logprobs import PendingLogprobs
from kvbaton.worker.sampling.sampler import Sampler
from kvbaton.worker.server import responses
from kvbaton.worker.server.task import Task
from kvbaton.worker.structured_output import masks, matcher
from kvbaton.worker.structured_output.grammar import Grammars
from tests.mesh.features import SCHEMA, picture
from tests.mesh.rig import eventually
from tests.mesh.test_requests import GREEDY, refusal

SECRET = "swordfish"
SLOW = {"regex": "(slow|[a-f]{3}-[0-9]){30}", "max_tokens": 30, "seed": 1, "temperature": 1, "logprobs": 0}
ORDINARY = {"json_schema": SCHEMA, "max_tokens": 40, "seed": 2, "temperature": 1}
TRACED = f"00-{'1' * 32}-{'2' * 16}-01"


class Panic(BaseException):
    """As PyO3 raises it."""


@pytest.fixture
def stuck(monkeypatch):
    """While this is clear, SLOW's matchers hang at their sixth token."""
    free, consume = threading.Event(), matcher._consume

    def hanging(batch):
        if any("slow" in each.grammar._text and each._consumed == 5 for each in batch):
            free.wait(60)
        consume(batch)

    monkeypatch.setattr(matcher, "_consume", hanging)
    free.set()
    yield free
    free.set()


def assert_same(answer, calm):
    for one, other in zip((answer, *answer.more_samples), (calm, *calm.more_samples), strict=True):
        assert one.token_ids == other.token_ids
        scores = [[each.token.logprob for each in sample.logprobs] for sample in (one, other)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "speculate_backoff": False}])
async def test_a_grammar_that_hangs_delays_only_itself_and_changes_no_answer(
    real, checkpoints, stuck, options
):
    await real.serve(checkpoints / "text", "p1", "d1", **options)
    requests = [SLOW | {"n": 8}, ORDINARY, GREEDY | {"max_tokens": 40}]
    calm = [await real.client.generate("a b a b", **each) for each in requests]
    stuck.clear()
    slow, *others = (asyncio.ensure_future(real.client.generate("a b a b", **each)) for each in requests)
    await eventually(lambda: any(each.masks.num_late for each in real.workers["d1"].scheduler.admitted))
    later = [real.client.generate("a b a b", **each) for each in requests[1:]]
    answers = await asyncio.wait_for(asyncio.gather(*others, *later), 30)
    assert not slow.done()
    stuck.set()
    for answer, expected in zip((await slow, *answers), calm + calm[1:], strict=True):
        assert_same(answer, expected)
    await eventually(lambda: real.workers["d1"].clean)


async def test_a_busy_machine_fails_no_grammar_and_a_late_mask_spoils_no_migration(
    real, checkpoints, monkeypatch
):
    await real.serve(checkpoints / "text", "p1", "d1", checksums=False)
    prompt, request = list(range(10, 160)), SLOW | {"max_tokens": 100}
    calm, old = await real.client.generate(prompt, **request), real.workers["d1"]
    late, moved, old.model.delay = LATE_MASKS._value.get(), MIGRATIONS._value.get(), 0.1
    answer = asyncio.ensure_future(real.client.generate(prompt, cache_salt="again", **request))
    await eventually(lambda: any(each.num_steps_in_flight for each in old.scheduler.admitted))
    old.model.gate.clear()
    await real.add("d2")
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    draining = asyncio.ensure_future(real.drain("d1"))
    leases = old.leases
    await eventually(lambda: leases)
    (lease,), rewind, kept = leases.values(), old.scheduler.rewind, []

    def watched(rewound):
        """Its pages are free from here on, so the reader must not be told that it got them whole."""
        rewind(rewound)
        asyncio.get_running_loop().call_later(0.05, lambda: kept.append(lease in leases.values()))

    monkeypatch.setattr(old.scheduler, "rewind", watched)
    monkeypatch.setattr(masks, "wait", lambda *_: None)  # as if no helper ever got a core in time
    monkeypatch.setattr(masks, "fill_masks", lambda *_: [])
    old.model.gate.set()
    assert_same(await answer, calm)
    await draining
    assert kept and not any(kept)
    assert LATE_MASKS._value.get() > late and MIGRATIONS._value.get() == moved + 1


async def test_a_request_that_a_worker_cannot_decode_fails_alone(rig):
    class NewerParams(SamplingParams, frozen=True):
        newer_option: bool = False

    await rig.start("p1", "d1", delay=0.002, api_server={"max_attempts": 1})
    bystander = await rig.read(rig.submit(10, 200), 3)
    connections = [set(each.connections.open) for each in rig.workers.values()]
    with pytest.raises(RequestError, match="raised ValidationError"):
        await rig.dispatcher.submit(EngineRequest("new", [1, 2], 5, NewerParams(newer_option=True), 0)).next()
    await rig.read(bystander)
    assert connections == [each.connections.open for each in rig.workers.values()]
    await rig.assert_clean()


async def test_sequences_that_arrive_together_share_one_compilation(real, checkpoints, monkeypatch):
    await real.serve(checkpoints / "text", "u1")
    calls, compile_, go_on = [], Grammars.compile, threading.Event()
    monkeypatch.setattr(Grammars, "compile", lambda *given: calls.append(go_on.wait(30)) or compile_(*given))
    answers = asyncio.gather(*(real.client.generate("a", regex="a{3}", max_tokens=5) for _ in range(10)))
    await eventually(lambda: len(real.workers["u1"].connections.tasks) == 10)
    go_on.set()
    assert ({each.text for each in await answers}, len(calls)) == ({"aaa"}, 1)


async def test_what_a_request_raises_fails_it_alone_and_is_quoted_nowhere(
    real, checkpoints, monkeypatch, caplog
):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "tracer", provider.get_tracer("test"))
    await real.serve(checkpoints / "text", "p1", "d1")

    def poison(owner, name, applies, error=ValueError):
        original = getattr(owner, name)

        def poisoned(*given):
            if applies(*given):
                raise error(SECRET)
            return original(*given)

        monkeypatch.setattr(owner, name, poisoned)

    poison(Task, "_queue", lambda task: task.sequence.request.sampling.seed == 1, Panic)
    poison(Task, "on_logprobs", lambda task, *_: task.sequence.request.sampling.seed == 2)
    poison(Sampler, "add_request", lambda _, new_request: new_request.sampling.seed == 3)
    poison(
        PendingLogprobs,
        "_add",
        lambda scores, owners, *_: any(scores._scheduled[at].wanted.top for at in owners),
    )
    poison(matcher, "_consume", lambda batch: any("panic" in each.grammar._text for each in batch), Panic)
    fine = {"logprobs": 0, "max_tokens": 200, "regex": "[a-z]{999}", "temperature": 0}
    calm = await real.client.generate("a", **fine)
    real.workers["d1"].model.delay = 0.05
    bystander = asyncio.ensure_future(real.client.generate("a", **fine))

    def engine_request(logprobs=None, tokens=(5, 6, 7), seed=0, **options):
        sampling = SamplingParams(end_token_ids=(2,), **options)
        return EngineRequest("bad", list(tokens), 20, sampling, seed, logprobs=logprobs, traceparent=TRACED)

    for bad, error in [
        (engine_request(seed=1), "raised Panic"),
        (engine_request(pb.LogprobsParams(first_position=1), seed=2), "reporting logprobs raised ValueError"),
        (engine_request(seed=3), "adding a request raised ValueError"),
        (engine_request(pb.LogprobsParams(first_position=3, top=1)), "computing logprobs raised ValueError"),
        (engine_request(grammar_source='start: "panic" /[a-z]{99}/'), "the parser raised Panic"),
        (engine_request(grammar_source=f"start: {SECRET}"), SECRET),
        (
            engine_request(logit_processor="no_echo", logit_processor_params=f'{{"window": "{SECRET}"}}'),
            "TypeError",
        ),
        (engine_request(logit_processor="no_echo", logit_processor_params=f'{{"{SECRET}": 1}}'), SECRET),
    ]:
        stream = real.dispatcher.submit(bad)
        with pytest.raises((RequestError, InvalidOption), match=error):
            while not stream.finish_reason:
                await stream.next()
    real.workers["d1"].model.delay = 0
    assert_same(await bystander, calm)
    spans = exporter.get_finished_spans()
    assert "invalid grammar" in {span.status.description for span in spans}
    assert "raised Panic" in caplog.text
    assert SECRET not in caplog.text + "".join(span.to_json() for span in spans)
    for parts in real.workers.values():
        await eventually(lambda parts=parts: parts.clean)


async def test_an_image_that_the_tower_fails_on_leaves_nothing_in_the_cache(real, checkpoints, monkeypatch):
    await real.serve(checkpoints / "vision", "p1", "d1")
    chat = [{"role": "user", "content": [{"type": "image", "image": picture(1)}]}]
    options = GREEDY | {"max_tokens": 5, "logprobs": 0}
    calm = await real.client.generate(chat, cache_salt="calm", **options)
    with monkeypatch.context() as patch:
        patch.setattr("kvbaton.worker.multimodal.idefics3.Idefics3Tower.encode", lambda *_: 1 / 0)
        assert "raised ZeroDivisionError" in (await refusal(real.client.generate(chat, **options))).message
    assert_same(await real.client.generate(chat, **options), calm)


async def test_scores_leave_a_worker_in_small_responses_and_before_their_tokens(rig, monkeypatch):
    await rig.start("p1", "d1", chunk=512)
    sizes, on_response = [], WorkerClient.on_response
    monkeypatch.setattr(responses, "RESPONSE_BYTES", 1000)
    monkeypatch.setattr(
        WorkerClient, "on_response", lambda link, got: sizes.append(got.ByteSize()) or on_response(link, got)
    )
    stream = await rig.read(rig.submit(500, 1, logprobs=pb.LogprobsParams(first_position=1)))
    assert (len(stream.logprobs.prompt), list(stream.logprobs.output)) == (499, [500])
    assert max(sizes) < 1000


async def test_on_a_cpu_a_long_prompt_takes_smaller_chunks_beside_a_stream(real, checkpoints):
    await real.serve(checkpoints / "text", "u1", chunk_tokens=0)
    worker, options = real.workers["u1"].model, GREEDY | {"max_tokens": 1}
    await real.client.generate([5] * 600, **options)
    assert max(len(step.tokens) for step in worker.steps) == 512
    async for _ in (stream := real.client.stream([6], **GREEDY, max_tokens=1900)):
        break
    worker.steps.clear()
    await real.client.generate([7] * 600, **options)
    assert max(len(step.tokens) for step in worker.steps) == 1 + 128
    await stream.aclose()
