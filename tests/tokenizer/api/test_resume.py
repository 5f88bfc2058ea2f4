"""HTTP streams that are cut off, and resumed on another API server by Last-Event-ID."""

import asyncio
import base64
import json
import random
from contextlib import asynccontextmanager

import anthropic
import httpx2
import msgspec
import openai
import pytest

from kvbaton.tokenizer.model_info import load_model
from tests.tokenizer.api.responses.kit import CITY, TEMPLATE, WEATHER, agent_model, call, thought
from tests.tokenizer.scripted import CHAT, END, MODEL, checkpoint, ids, serving, settings_with, until

CHATS, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
AGENT = thought("Where 🌍?") + "So STOX 世界." + call("weather", city="Köln") + call("weather", city="Oslo")
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
USAGE = {"stream_options": {"include_usage": True}}
TOOL = {"name": "weather", "input_schema": CITY}
THINKS = {"messages": CHAT, "max_tokens": 200, "tools": [TOOL], "thinking": {"type": "adaptive"}}
CASES = {
    "chat": (CHATS, {"messages": CHAT, "tools": [FUNCTION], "stop": "STOP", **USAGE}, AGENT),
    "chat samples": (
        CHATS,
        {"messages": CHAT, "n": 2, "logprobs": True, "top_logprobs": 1, **USAGE},
        "Hi 世界",
    ),
    "completions": (
        COMPLETIONS,
        {"prompt": ["a b", "c"], "echo": True, "logprobs": 1, "stop": "o no yes", **USAGE},
        " so no no 世 no yes never",
    ),
    "messages": (MESSAGES, THINKS, AGENT),
    "hidden thought": (MESSAGES, THINKS | {"thinking": {"type": "adaptive", "display": "omitted"}}, AGENT),
    "responses": (RESPONSES, {"input": "Hi", "tools": [WEATHER], "reasoning": {"summary": "auto"}}, AGENT),
    "responses with logprobs": (RESPONSES, {"input": "Hi", "top_logprobs": 1}, thought("Hm") + "Hi 世界"),
}


@asynccontextmanager
async def replicas(model=None, **settings):
    """Two API servers over the same workers and the same metadata store."""
    model = model or agent_model()
    async with serving(model, **settings) as first, serving(model, **settings) as second:
        second.engine.streams = second.engine.recalled = first.engine.streams
        second.engine.records.read, second.engine.records.write = (
            first.engine.records.read,
            first.engine.records.write,
        )
        yield first, second


@pytest.fixture
async def pair():
    async with replicas() as pair:
        yield pair


def say(pair, text):
    for server in pair:
        server.engine.script = [*ids(text), END]


def id_of(event):
    line = event.partition(b"\n")[0].decode()
    assert line.startswith("id: ")
    return line.removeprefix("id: ")


async def post(server, path, body, after=None, **headers):
    """The status, and the events or the error."""
    headers |= {"Last-Event-ID": after if isinstance(after, str) else id_of(after)} if after else {}
    async with server.http.post(path, json={"model": MODEL, "stream": True} | body, headers=headers) as reply:
        if reply.status != 200:
            return reply.status, (await reply.json())["error"]
        return 200, [event + b"\n\n" for event in (await reply.read()).split(b"\n\n")[:-1]]


async def one_at_a_time(pair, path, body, first):
    """Keep one event of each connection, and take turns between the servers."""
    events = [first]
    while (result := await post(pair[len(events) % 2], path, body, events[-1])) != (200, []):
        assert result[0] == 200, result
        events.append(result[1][0])
    return events


def read_with_sdk(path, events):
    """What the vendor's SDK makes of these events."""
    response = httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=b"".join(events))
    client = httpx2.Client(transport=httpx2.MockTransport(lambda _: response))
    options = {"base_url": "http://127.0.0.1:1", "api_key": "unused", "http_client": client}
    if path == MESSAGES:
        with anthropic.Anthropic(**options).messages.stream(model="", messages=[], max_tokens=1) as stream:
            return [
                each.type for each in stream if "block_st" in each.type
            ], stream.get_final_message().to_dict()
    sdk = openai.OpenAI(**options)
    if path == CHATS:
        with sdk.chat.completions.stream(model="", messages=[]) as stream:
            return stream.get_final_completion().to_dict()
    if path == RESPONSES:
        with sdk.responses.stream(model="", input="") as stream:
            seen = list(stream)
            assert [each.sequence_number for each in seen] == list(range(len(seen)))
            deltas = "".join(getattr(each, "delta", "") for each in seen)
            others = [each.type for each in seen if not each.type.endswith(".delta")]
            return deltas, others, stream.get_final_response().to_dict() | {"completed_at": None}
    *chunks, last = sdk.completions.create(model="", prompt="", stream=True)
    choices = {}
    for chunk in chunks:
        (choice,) = chunk.choices
        text, logprobs, ends = choices.setdefault((chunk.id, chunk.created, choice.index), ([], [], []))
        text += choice.text
        logprobs += zip(*choice.logprobs.to_dict().values(), strict=True)
        ends += [(choice.finish_reason, choice.seed)] if choice.finish_reason else []
    return choices, last.to_dict()


@pytest.mark.parametrize("case", CASES)
async def test_a_stream_that_is_cut_after_every_event_is_the_same(pair, case):
    path, body, text = CASES[case]
    say(pair, text)
    _, whole = await post(pair[0], path, body)
    pieces = await one_at_a_time(pair, path, body, whole[0])
    assert len(pieces) >= 5 and read_with_sdk(path, pieces) == read_with_sdk(path, whole)
    assert len(pair[0].engine.streams[-1].request.output) >= 4  # it did not generate them again


async def test_thoughts_between_texts_keep_their_blocks_however_tokens_arrive():
    settings = settings_with(chat_template=TEMPLATE, reasoning_parser="gemma4")
    turn = "<|channel>thought\nHm<channel|>Well"
    async with replicas(load_model(settings, checkpoint())) as pair:
        body = {"messages": CHAT, "max_tokens": 200, "thinking": {"type": "adaptive"}}
        pair[0].engine.script = []
        streaming = asyncio.create_task(post(pair[0], MESSAGES, body))
        (await pair[0].engine.stream()).feed([*ids(turn * 3), END])
        _, whole = await streaming
        say(pair, turn * 3)
        read = read_with_sdk(MESSAGES, await one_at_a_time(pair, MESSAGES, body, whole[0]))
    assert [block["type"] for block in read[1]["content"]] == ["thinking", "text"] * 3
    assert read == read_with_sdk(MESSAGES, whole)


async def test_usage_and_an_abort_that_the_client_has_seen_are_kept(pair):
    body = {"messages": CHAT, **USAGE}
    pair[0].engine.script = ids("one")
    streaming = asyncio.create_task(post(pair[0], CHATS, body, **{"X-Request-Id": "mine"}))
    stream = await pair[0].engine.stream()
    stream.cached_tokens, stream.retractions = 8, 2
    await until(lambda: not stream.unread and stream.token_ids)
    assert await pair[0].grpc.abort("mine")
    _, (*_, aborted, usage, done) = await streaming
    assert b'"abort"' in aborted and b'"cached_tokens":8' in usage and b'"retractions":2' in usage
    assert await post(pair[1], CHATS, body, aborted, **{"X-Request-Id": "mine"}) == (200, [usage, done])


async def test_tokens_that_no_worker_has_are_generated_again_and_must_be_the_same(pair):
    body = {"prompt": "Hi", "logprobs": 0, **USAGE}
    say(pair, "one two three four")
    _, whole = await post(pair[0], COMPLETIONS, body)
    pair[1].engine.recalled = []
    _, rest = await post(pair[1], COMPLETIONS, body, whole[1])
    assert read_with_sdk(COMPLETIONS, whole[:2] + rest) == read_with_sdk(COMPLETIONS, whole)
    assert (
        not pair[1].engine.request.output
        and pair[1].engine.request.seed == pair[0].engine.streams[0].request.seed
    )
    say(pair, "ten two three four")
    status, error = await post(pair[1], COMPLETIONS, body, whole[1])
    assert (status, error["code"]) == (409, "cannot_resume") and "gave others" in error["message"]
    # Of two attempts that workers have, the one that the client saw is found.
    pair[1].engine.recalled = pair[0].engine.streams[::-1]
    _, rest = await post(pair[1], COMPLETIONS, body, whole[1])
    assert read_with_sdk(COMPLETIONS, whole[:2] + rest) == read_with_sdk(COMPLETIONS, whole)


async def test_a_server_with_another_template_or_parser_refuses(pair):
    body = {"messages": CHAT}
    say(pair, thought("Hm") + "one two three")
    _, whole = await post(pair[0], CHATS, body)
    for settings, cause in (({}, "its prompt"), ({"chat_template": TEMPLATE}, "another text")):
        model = load_model(settings_with(reasoning_parser="none", **settings), checkpoint())
        async with serving(model) as other:
            other.engine.recalled, other.engine.script = pair[0].engine.streams, pair[0].engine.script
            status, error = await post(other, CHATS, body, whole[-3])
            assert status == 409 and cause in error["message"]


async def test_an_id_is_of_no_use_with_another_body_path_or_key(pair):
    body, mine = {"prompt": "Hi", "messages": CHAT}, {"Authorization": "Bearer mine"}
    say(pair, "a secret")
    _, (first, *_) = await post(pair[0], COMPLETIONS, body, **mine)
    for path, other, headers in (
        (COMPLETIONS, body | {"max_tokens": 9}, mine),
        (CHATS, body, mine),
        (COMPLETIONS, body, {"Authorization": "Bearer theirs"}),
    ):
        status, error = await post(pair[1], path, other, first, **headers)
        assert (status, error["code"]) == (409, "cannot_resume")
    assert len(pair[0].engine.streams) == 1
    assert (await post(pair[1], COMPLETIONS, body, first, **mine))[0] == 200


async def test_a_forged_id_gets_an_error_or_a_stream_and_leaves_nothing_behind(pair):
    body, chance = {"messages": CHAT, "n": 2, "max_tokens": 9}, random.Random(0)
    say(pair, "one two three")
    _, whole = await post(pair[0], CHATS, body)
    for text in ("7", "é", "A" * 4000, "resp_" + "0" * 40, base64.b64encode(b"\x91" * 2000).decode()):
        for path, given in ((CHATS, body), (RESPONSES, {"input": "Hi"})):
            status, error = await post(pair[1], path, given, text)
            assert (status, error["param"]) == (400, "Last-Event-ID")
    statuses = set()
    for _ in range(150):
        cursor = msgspec.msgpack.decode(base64.b64decode(id_of(chance.choice(whole))))
        part = chance.choice([cursor, *cursor[4]])
        part[chance.randrange(len(part))] = chance.choice([0, 1, 3, -1, 2**31 - 1, 2**63, None, True, "", []])
        statuses.add(
            (await post(pair[1], CHATS, body, base64.b64encode(msgspec.msgpack.encode(cursor)).decode()))[0]
        )
    assert statuses == {200, 400, 409}
    await until(lambda: all(each.closed for each in pair[0].engine.streams))
    await until(lambda: not pair[1].server._frontend.budget.used)


async def test_a_response_is_stored_once_and_as_its_client_saw_it(pair):
    say(pair, "one two three")
    _, whole = await post(pair[0], RESPONSES, {"input": "Hi"})
    say(pair, "one ten nine")
    first_text = next(event for event in whole if b'"delta":"one"' in event)
    _, rest = await post(pair[1], RESPONSES, {"input": "Hi"}, first_text)
    last = json.loads(rest[-1].partition(b"data: ")[2])["response"]
    assert (await pair[0].openai.responses.retrieve(last["id"])).output_text == "one ten nine"


async def test_resuming_does_not_bring_a_deleted_response_back(pair):
    say(pair, "one two three")
    _, whole = await post(pair[0], RESPONSES, {"input": "Hi"})
    response_id = json.loads(whole[-1].partition(b"data: ")[2])["response"]["id"]
    await pair[0].openai.responses.delete(response_id)
    for after in (whole[3], whole[-1]):
        assert (await post(pair[1], RESPONSES, {"input": "Hi"}, after))[0] == 200
        with pytest.raises(openai.NotFoundError):
            await pair[0].openai.responses.retrieve(response_id)


async def test_the_same_key_resumes_however_its_header_is_written(pair):
    say(pair, "one two three")
    _, whole = await post(pair[0], COMPLETIONS, {"prompt": "Hi"}, Authorization="Bearer key")
    for header, status in (("bearer  key", 200), ("Bearer KEY", 409)):
        assert (await post(pair[1], COMPLETIONS, {"prompt": "Hi"}, whole[0], Authorization=header))[
            0
        ] == status


async def test_a_large_call_has_no_ids_and_workers_keep_nothing_of_it_or_of_a_plain_one(pair):
    say(pair, "one")
    for body in ({"n": 33}, {"stream": False}):
        _, events = await post(pair[0], COMPLETIONS, {"prompt": "Hi"} | body)
        assert b"id: " not in b"".join(events) and not pair[0].engine.request.recall_key
