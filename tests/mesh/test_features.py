"""Every feature of a request, crossed with everything that can happen to a request on its way."""

import asyncio
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from kvbaton.client import AsyncClient, request
from kvbaton.tokenizer.dispatch.request_stream import FAILOVERS, MIGRATIONS
from kvbaton.tokenizer.metrics import RESUMES
from kvbaton.worker.metrics import ACCEPTED_TOKENS
from tests.mesh.features import SCHEMA, TOOLS, picture
from tests.mesh.rig import eventually

LENGTH = 100
PROMPT = "Once upon a time there was a very small model, and it"
CHAT = [{"role": "user", "content": PROMPT}]
EMBEDDINGS = [[random.Random(64 * at + i).gauss(0, 0.1) for i in range(64)] for at in range(40)]
IMAGES = [
    {"type": "image", "image": picture(1)},
    {"type": "text", "text": PROMPT},
    {"type": "image", "image": picture(2)},
]
ENDLESS = {"ignore_eos": True}
TAG = {"structures": [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}], "triggers": ["<a>"]}
FEATURES = {
    "text": {
        "logprobs": (PROMPT, ENDLESS | {"logprobs": 2, "prompt_logprobs_from": 35, "logprob_token_ids": [9]}),
        "hidden states": (PROMPT, ENDLESS | {"hidden_states_from": 35}),
        "samples": (PROMPT, ENDLESS | {"n": 2, "logprobs": 0, "prompt_logprobs_from": 35}),
        "penalties": (PROMPT, {"min_tokens": LENGTH, "repetition_penalty": 1.5, "frequency_penalty": 0.5}),
        "logit bias": (PROMPT, ENDLESS | {"logit_bias": {70: 4, 71: 3}}),
        "allowed tokens and bad words": (
            PROMPT,
            {"allowed_token_ids": list(range(67, 71)), "bad_words": ["ab", "cc", "dab", "dd"]},
        ),
        "processor": (
            PROMPT,
            ENDLESS | {"logit_processor": "no_echo", "logit_processor_params": {"window": 50}},
        ),
        "prompt embeddings": (EMBEDDINGS, ENDLESS),
        "json schema": (PROMPT, {"json_schema": SCHEMA}),
        "regex": (PROMPT, {"regex": "([a-f]{3}-[0-9]){30}"}),
        "ebnf": (PROMPT, {"ebnf": 'root ::= ("(" [a-z] [0-9] ")"){30}'}),
        "structural tag": (PROMPT, {"structural_tag": TAG, "logit_bias": {2: -100}}),
        "tool call": (CHAT, {"tools": TOOLS, "tool_choice": "required"}),
        "adapter a": (PROMPT, ENDLESS | {"model": "a"}),
        "adapter b": (PROMPT, ENDLESS | {"model": "b"}),
        "session": ("and then", ENDLESS | {"session_id": ...}),
    },
    "vision": {"images": ([{"role": "user", "content": IMAGES}], ENDLESS | {"logprobs": 0})},
}


class Run:
    """All features of a model, streaming at once. `answers` is by feature and sample."""

    def __init__(self, real, kind, session, salt):
        self.answers = defaultdict(lambda: SimpleNamespace(exact=[], close=[], text="", last=None))
        self.sequences = sum(options.get("n", 1) for _, options in FEATURES[kind].values())
        self._reading = asyncio.gather(
            *(
                self._read(real, name, prompt, options, session, salt)
                for name, (prompt, options) in FEATURES[kind].items()
            ),
            *([self._embed(real, salt)] if kind == "text" else []),
        )

    async def _read(self, real, name, prompt, options, session, salt):
        options = options | (session if "session_id" in options else {})
        async for chunk in real.client.stream(
            prompt, max_tokens=LENGTH, temperature=1, seed=7, priority=-1, cache_salt=salt + name, **options
        ):
            answer = self.answers[name, chunk.sample]
            answer.exact += chunk.token_ids
            answer.text += chunk.text + "".join(call.name + call.arguments for call in chunk.tool_calls)
            for entry in (*chunk.prompt_logprobs, *chunk.logprobs):
                answer.close += [each.logprob for each in (entry.token, *entry.top, *entry.chosen)]
            answer.close += [value for state in chunk.hidden_states for value in state.values] * (
                name == "hidden states"
            )
            answer.last = chunk

    async def _embed(self, real, salt):
        self.embedding = list((await real.client.embed(PROMPT * 9, cache_salt=salt)).embeddings[0].values)

    async def under_way(self):
        await eventually(
            lambda: sum(len(each.exact) >= 3 for each in self.answers.values()) == self.sequences, 60
        )

    async def end(self):
        await asyncio.wait_for(self._reading, 120)
        return self

    def assert_equals(self, calm):
        for key, answer in calm.answers.items():
            assert (key, self.answers[key].exact, self.answers[key].text) == (key, answer.exact, answer.text)
            assert self.answers[key].close == pytest.approx(answer.close, abs=1e-3), key
        assert getattr(self, "embedding", []) == pytest.approx(getattr(calm, "embedding", []), abs=1e-4)


async def prefix_hit(real, start):
    run = await start(salt="").end()
    assert {key for key, answer in run.answers.items() if answer.last.cached_tokens < 32} == set()
    return run


async def preemption(real, start):
    real.workers["d1"].model.delay = 0.1
    await (run := start()).under_way()
    hogs = [request([token] * 20, max_tokens=90, ignore_eos=True) for token in range(64)]
    crowding = asyncio.ensure_future(real.client.generate_batch(hogs))
    await eventually(lambda: real.workers["d1"].report().load.running >= 64)
    real.workers["d1"].model.delay = 0
    await crowding
    assert {key for key, answer in (await run.end()).answers.items() if not answer.last.retractions} == set()
    return run


async def preemption_without_swap(real, start):
    return await preemption(real, start)


async def migration(real, start):
    real.workers["d1"].model.delay, before = 0.1, MIGRATIONS._value.get()
    await (run := start()).under_way()
    real.workers["d1"].model.gate.clear()
    await real.add("d2")
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    real.workers["d1"].model.gate.set()
    await real.drain("d1")
    await run.end()
    await eventually(lambda: MIGRATIONS._value.get() - before == run.sequences)
    return run


async def decode_dies(real, start):
    real.workers["d1"].model.delay, before = 0.1, FAILOVERS._value.get()
    await (run := start()).under_way()
    real.workers["d1"].model.gate.clear()
    await real.add("d2")
    await real.kill("d1")
    await run.end()
    assert FAILOVERS._value.get() - before == run.sequences
    return run


async def prefill_dies(real, start):
    prefill, before = real.workers["p1"], FAILOVERS._value.get()
    prefill.model.delay, prefill.model.computed_tokens = 0.3, 0
    run = start()
    await eventually(lambda: prefill.model.computed_tokens >= 64 and prefill.scheduler.admitted)
    await real.kill("p1")
    await run.end()
    assert FAILOVERS._value.get() > before
    return run


async def api_server_dies(real, start):
    real.workers["d1"].model.delay, before = 0.1, RESUMES._value.get()
    async with AsyncClient([real.address, (await real.add_api_server()).address]) as real.client:
        await (run := start()).under_way()
        await real.kill_api_server(real.api_server)
        real.workers["d1"].model.delay = 0
        await run.end()
    assert RESUMES._value.get() - before >= len({name for name, _ in run.answers})
    return run


EVENTS = [
    prefix_hit,
    preemption,
    preemption_without_swap,
    migration,
    decode_dies,
    prefill_dies,
    api_server_dies,
]


@pytest.mark.parametrize(
    ("kind", "event", "faster"),
    [
        *(("text", event, {}) for event in EVENTS if event is not migration),
        pytest.param("text", migration, {}, marks=pytest.mark.slow),  # the quick case has drafts
        *(("vision", event, {}) for event in (prefix_hit, migration)),
        *(pytest.param("vision", event, {}, marks=pytest.mark.slow) for event in EVENTS[1:3] + EVENTS[4:]),
        ("text", migration, {"speculate": "ngram"}),
        pytest.param("text", preemption, {"speculate": "ngram"}, marks=pytest.mark.slow),
    ],
)
async def test_features_survive(real, checkpoints, kind, event, faster):
    options = {"reserve_tokens": 0, "swap_gib": 0 if event is preemption_without_swap else 0.1}
    if kind == "text":
        options |= {"max_adapters": 2, "load_roots": str(checkpoints), "pooling": "mean"}
    await real.serve(checkpoints / kind, "p1", "d1", api_server={"hidden_states": True}, **options)
    session = {"session_id": await real.client.open_session()}
    session["parent_turn"] = (await real.client.generate(PROMPT, max_tokens=5, **session)).turn_id
    for name in "ab" if kind == "text" else "":
        await real.client.load_adapter(name, checkpoints / name)

    def start(salt="again"):
        return Run(real, kind, session, salt)

    calm = await start(salt="").end()
    assert {len(answer.exact) for answer in calm.answers.values()} == {LENGTH}
    assert len({tuple(answer.exact) for answer in calm.answers.values()}) >= calm.sequences - 3
    assert real.workers["d1"].report().load.pages_received
    if faster:
        real._options |= faster | {"speculate_backoff": False}
        await real.kill("d1")
        await real.add("d1")
        await eventually(lambda: real.dispatcher.fleet.workers == 2)
    (await event(real, start)).assert_equals(calm)
    assert ACCEPTED_TOKENS._value.get() > 20 or not faster
    for parts in real.workers.values():
        await eventually(lambda parts=parts: parts.clean)


@pytest.mark.parametrize("kind", FEATURES)
async def test_layerwise_prefill_lets_a_stream_in_between_and_changes_no_feature(real, checkpoints, kind):
    options = {"max_adapters": 2, "load_roots": str(checkpoints), "pooling": "mean"} if kind == "text" else {}
    await real.serve(checkpoints / kind, "u1", api_server={"hidden_states": True}, **options)
    session = {"session_id": await real.client.open_session()}
    session["parent_turn"] = (await real.client.generate(PROMPT, max_tokens=5, **session)).turn_id
    for name in "ab" if kind == "text" else "":
        await real.client.load_adapter(name, checkpoints / name)
    calm = await Run(real, kind, session, "").end()
    await real.kill("u1")
    worker = await real.add("u2", layerwise_tokens=2)
    async for _ in (stream := real.client.stream(PROMPT, max_tokens=1900, **ENDLESS)):
        break
    (await Run(real, kind, session, "").end()).assert_equals(calm)
    await stream.aclose()
    turns = "".join(str(step.layers.start) if step.layers else "d" for step in worker.model.steps)
    assert "0d1d" in turns and "01" not in turns
