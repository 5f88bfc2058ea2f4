"""Two API servers over real workers: what one began, the other resumes or aborts."""

import asyncio
import json
import time
import zlib

import aiohttp
import grpc
import msgspec
import pytest

from kvbaton.client import AsyncClient, request
from kvbaton.tokenizer.protocol.resume import token_checksum
from kvbaton.tokenizer.protocol.tenant import EVERYONE
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from kvbaton.worker.server import recent_outputs
from tests.mesh.rig import eventually

PROMPT = "Once upon a time there was a very small model, and it"
LONG = {"max_tokens": 1500, "ignore_eos": True}


@pytest.fixture
async def two(real, checkpoints):
    """`both` is a client that starts on the first server."""
    await real.serve(checkpoints / "text", "p1", "d1", load_roots=str(checkpoints))
    real.other = await real.add_api_server()
    async with AsyncClient([real.address, real.other.address]) as real.both:
        yield real


async def all_clean(real):
    for parts in real.workers.values():
        await eventually(lambda parts=parts: parts.clean)


async def events(url, body, after="", most=None):
    """Each event's id and choice. It hangs up after `most` of them."""
    found = []
    async with (
        aiohttp.ClientSession(headers={"Accept": "text/event-stream"}) as http,
        http.post(f"{url}/v1/completions", json=body, headers={"Last-Event-ID": after}) as reply,
    ):
        assert reply.status == 200, await reply.text()
        while len(found) != most and b"[DONE]" not in (event := await reply.content.readuntil(b"\n\n")):
            id_line, data = event.decode().split("\n")[:2]
            found.append(
                (id_line.removeprefix("id: "), json.loads(data.removeprefix("data: "))["choices"][0])
            )
    return found


def joined(found, index):
    choices = [choice for _, choice in found if choice["index"] == index]
    logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), logprobs


async def test_http_streams_go_on_from_the_tokens_that_workers_have_kept(two, monkeypatch):
    body = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, "n": 2, "temperature": 1, "stream": True}
    body |= {"echo": True, "logprobs": 1, "stop": "never", "repetition_penalty": 1.3}
    two.workers["d1"].model.delay = 0.02
    head = await events(two.url, body, most=12)
    await two.kill_api_server(two.api_server)
    await all_clean(two)
    two.workers["d1"].model.delay, submitted, submit = 0, [], two.other.dispatcher.submit
    monkeypatch.setattr(
        two.other.dispatcher, "submit", lambda each, group: submitted.append(each) or submit(each, group)
    )
    resumed = head + await events(two.other.url, body, head[-1][0])
    assert sum(len(each.output) for each in submitted) >= 12
    seed = next(choice["seed"] for _, choice in resumed if choice["finish_reason"] and choice["index"] == 0)
    whole = await events(two.other.url, body | {"seed": seed})
    # From the end of one sample, whose last logprob needs one more step; and with nothing kept.
    again = resumed[:-1] + await events(two.other.url, body, resumed[-2][0])
    monkeypatch.setattr(recent_outputs, "KEEP_BYTES", 0)
    for parts in two.workers.values():
        parts.connections.outputs.trim()
    regenerated = head + await events(two.other.url, body, head[-1][0])
    assert not submitted[-1].output
    for index in (0, 1):
        text, logprobs = joined(whole, index)
        for found in (resumed, again, regenerated):
            assert joined(found, index) == (text, pytest.approx(logprobs, abs=1e-3))
    await all_clean(two)


async def test_abort_works_through_any_replica_and_between_two(two):
    two.workers["d1"].model.delay = 0.01
    await anext(chunks := two.client.stream(PROMPT, request_id="one", **LONG))
    assert not await two.other.client.abort("none") and await two.other.client.abort("one")
    assert [chunk.finish_reason async for chunk in chunks][-1] == "abort"
    # The id is free again, and that abort does not end a later request when it is resumed.
    later, lost = (two.both.stream(PROMPT, request_id=name, **LONG) for name in ("one", "two"))
    await asyncio.gather(anext(later), anext(lost))
    await two.kill_api_server(two.api_server)
    await all_clean(two)
    assert not await two.other.client.abort("two")  # its client has yet to notice, so no server has it
    assert [chunk.finish_reason async for chunk in lost][-1] == "abort"
    await eventually(lambda: not two.other.dispatcher._request_streams)
    async for chunk in later:
        assert not chunk.finish_reason
        if two.other.dispatcher._request_streams:
            break
    await later.aclose()
    await all_clean(two)


async def test_an_api_server_that_starts_after_an_abort_knows_of_it(two):
    before = time.time()
    await two.client.abort("gone")
    aborts = (await two.add_api_server()).dispatcher.recent_aborts
    assert aborts.since("gone", before) and not aborts.since("gone", time.time())
    assert not aborts.since("other", before)


async def test_a_turn_that_replaces_another_is_resumed_after_it_was_dropped(two):
    session = {"session_id": await two.client.open_session(), "ignore_eos": True}
    first = await two.client.generate(PROMPT, max_tokens=3, **session)
    replaced = await two.client.generate("no", max_tokens=3, **session)
    body = {"prompt": "and", "max_tokens": 30, "stream": True, "replace_turn": replaced.turn_id, **session}
    two.workers["d1"].model.delay = 0.05
    ((cut, _),) = await events(two.url, body, most=1)
    link = two.dispatcher.sessions._session(session["session_id"], EVERYONE)
    while list((await link.change(lambda _: None)).turns) != [first.turn_id]:
        await asyncio.sleep(0.02)
    two.workers["d1"].model.delay = 0
    assert (await events(two.other.url, body, cut))[-1][1]["finish_reason"] == "length"
    tree = await link.change(lambda _: None)
    assert [node.parent for node in tree.turns.values() if node.finished] == ["root", first.turn_id]


async def test_a_turn_that_was_replaced_is_not_brought_back(two):
    session = {"session_id": await two.client.open_session(), "ignore_eos": True}
    body = {"prompt": PROMPT, "max_tokens": 5, "stream": True, "parent_turn": "root", **session}
    (cut, _), *_ = await events(two.url, body)
    link = two.dispatcher.sessions._session(session["session_id"], EVERYONE)
    (old,) = (await link.change(lambda _: None)).turns
    new = await two.client.generate("no", max_tokens=3, replace_turn=old, **session)
    with pytest.raises(AssertionError, match="its turn has been replaced"):
        await events(two.other.url, body, cut)
    assert list((await link.change(lambda _: None)).turns) == [new.turn_id]


async def test_a_resumed_turn_is_stored_once_and_where_it_began(two):
    session = {"session_id": await two.client.open_session(), "ignore_eos": True}
    first = await two.client.generate(PROMPT, max_tokens=3, **session)
    replaced = await two.client.generate("no", max_tokens=3, **session)
    two.workers["d1"].model.delay = 0.05
    chunks = two.both.stream("and", max_tokens=30, replace_turn=replaced.turn_id, **session)
    head = await anext(chunks)
    two.workers["d1"].model.gate.clear()
    whole = asyncio.create_task(two.both.generate("or", max_tokens=30, n=2, **session))
    await eventually(lambda: len(two.dispatcher._request_streams) == 3)
    await two.other.client.generate("meanwhile", max_tokens=1, **session)
    await two.kill_api_server(two.api_server)
    two.workers["d1"].model.delay = 0
    two.workers["d1"].model.gate.set()
    *_, last = [chunk async for chunk in chunks]
    assert last.turn_id == head.turn_id
    (sibling,) = (whole := await whole).more_samples
    before = first.prompt_tokens + first.completion_tokens
    for answer, prompt in ((last, "and"), (whole, "or"), (sibling, "or")):
        assert answer.prompt_tokens == before + len(await two.both.tokenize(prompt, add_special_tokens=False))
        following = await two.both.generate([5], max_tokens=0, parent_turn=answer.turn_id, **session)
        assert following.prompt_tokens == answer.prompt_tokens + 30 + 1
    link = two.other.dispatcher.sessions._session(session["session_id"], EVERYONE)
    tree = await link.change(lambda _: None)
    assert len(tree.turns) == 8 and all(node.finished for node in tree.turns.values())


async def test_a_stream_goes_on_with_weights_that_were_updated_meanwhile_and_says_so(two, checkpoints):
    two.workers["d1"].model.delay = 0.01
    head = await anext(chunks := two.both.stream(PROMPT, **LONG))
    await two.kill_api_server(two.api_server)
    await two.other.client.load_weights(checkpoints / "retrained", version="next")
    count = head.completion_tokens
    async for chunk in chunks:
        assert chunk.completion_tokens == (count := count + len(chunk.token_ids))
        if chunk.weight_version != head.weight_version:
            break
    await chunks.aclose()
    assert chunk.weight_version == "next"


async def test_forged_tokens_that_break_the_grammar_fail_only_their_own_request(two):
    key, message = [("kvbaton-stream-key", "k" * 32)], request(PROMPT, regex="a{900}", max_tokens=900)
    async with grpc.aio.insecure_channel(two.address) as channel:
        stream = InferenceStub(channel).GenerateStream
        chunk = await (call := stream(message, metadata=key)).read()
        call.cancel()
        version, mark, fingerprint = msgspec.msgpack.decode(chunk.resume_token)
        (wrong,) = await two.client.tokenize("b", add_special_tokens=False)
        # Its checksums are right, as they would be if the model had written this token.
        mark[2:5] = mark[2] + 1, token_checksum([wrong], mark[3]), zlib.crc32(f"{chunk.text}b".encode()) ^ 3
        token = msgspec.msgpack.encode([version, mark, fingerprint])
        message.resume.samples.add(token_ids=[*chunk.token_ids, wrong], resume_token=token)
        call = stream(message, metadata=key)
        assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT and "regex" in await call.details()
    assert (await two.client.generate(PROMPT, regex="a{3}")).text == "aaa"
    await all_clean(two)
