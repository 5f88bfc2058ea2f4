"""Sessions over a real KV store, on SQLite and on Valkey."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, nullcontext

import grpc
import pytest

from kvbaton.cluster.records_client import Records
from kvbaton.config.settings import KvStoreSettings
from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.rpc.server import Mesh
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.sessions import link as session_link
from kvbaton.tokenizer.sessions import turns
from kvbaton.tokenizer.sessions.keeper import Earlier, Sessions, check_session_options
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest
from testing.served import free_port
from tests.kvstore.test_records import kv_store
from tests.kvstore.valkey_server import valkey_server

Code = grpc.StatusCode


class Watched(Records):
    """Notes the calls, and can send each write twice, as the client does when an answer is lost."""

    def __init__(self, port, patience=20):
        super().__init__(Mesh(KvStoreSettings()), lambda: [f"127.0.0.1:{port}"], patience)
        self.reads, self.writes, self.twice = [], [], False

    async def read(self, request):
        self.reads.append(request)
        return await super().read(request)

    async def write(self, request):
        self.writes.append(request)
        if self.twice:
            await super().write(request)
        return await super().write(request)

    async def fields(self):
        return dict((await super().read(ReadRequest(key=self.writes[-1].key))).fields)

    async def tree(self):
        return json.loads((await self.fields())["tree"])


@pytest.fixture(scope="module", params=["sqlite", "valkey"])
def place(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with valkey_server(folder) if request.param == "valkey" else nullcontext() as server:
        yield server.url if server else str(folder / "records.sqlite")


@asynccontextmanager
async def store(place):
    async with kv_store(place) as port:
        records = Watched(port)
        try:
            await records.read(ReadRequest(key="ready"))
            yield records
        finally:
            await records.close()


@pytest.fixture
async def records(place):
    async with store(place) as records:
        yield records


class Talk:
    """One session, as one tokenizer sees it."""

    def __init__(self, records, session_id="", scope="model"):
        self.sessions, self.id, self.aborted = Sessions(records, scope, 60), session_id, []

    async def open(self, ttl=None):
        self.id, _ = await self.sessions.open(ttl)
        return self

    async def begin(self, prompt="Hi", label=None, **options):
        request = Request(prompt, Options(session_id=self.id, **options))
        turn = await self.sessions.plan(request)
        await turn.begin(lambda: self.aborted.append(label))
        await turn.remove_replaced()
        return turn

    async def say(self, *tokens, **options):
        turn = await self.begin(**options)
        await turn.finish(tokens=list(tokens))
        return turn

    async def history(self, **options):
        turn = await self.begin(**options)
        turn.drop()
        return turn.tokens


@pytest.fixture
async def talk(records):
    return await Talk(records).open()


async def refused(work, code, field, words=""):
    with pytest.raises(RequestError) as caught:
        await work
    assert (caught.value.code, caught.value.field) == (code, field) and words in caught.value.message


@pytest.mark.parametrize("lost_answers", [False, True])
async def test_append_branch_replace_and_close(records, lost_answers):
    records.twice = lost_answers
    talk = await Talk(records).open()
    first, second, third = await talk.say(1), await talk.say(2, 2), await talk.say(3)
    assert (first.tokens, third.tokens, third.messages) == ([], [1, 2, 2], [])
    branch = await talk.say(4, parent_turn=first.id)
    other = await talk.say(5, parent_turn="root")
    new = await talk.say(6, replace_turn=second.id)
    assert (branch.tokens, other.tokens, new.tokens) == ([1], [], [1])
    kept = {first.id, branch.id, other.id, new.id}
    assert set((await records.tree())["turns"]) == kept == set(await records.fields()) - {"tree"}
    assert await talk.history() == [1, 6]
    assert await talk.history(parent_turn=branch.id) == [1, 4]
    await refused(talk.begin(parent_turn=third.id), Code.NOT_FOUND, "parent_turn")
    await refused(talk.begin(replace_turn=second.id), Code.NOT_FOUND, "replace_turn")
    await talk.sessions.close(talk.id)
    await refused(talk.begin(), Code.NOT_FOUND, "session_id")
    await refused(talk.sessions.close(talk.id), Code.NOT_FOUND, "session_id")
    assert not talk.aborted


async def test_a_chat_with_images_outlives_every_process(place):
    parts = [{"type": "image", "image": image} for image in (b"\xff\0", "data:,", b"\x89PNG")]
    call = {"function": {"name": "f", "arguments": {"n": 10**30}}}
    said = [{"role": "user", "content": parts}, {"role": "assistant", "content": "é", "tool_calls": [call]}]
    async with store(place) as records:
        talk = await Talk(records).open()
        for _ in range(2):
            await (await talk.begin(Chat(said[:1]))).finish(messages=said)
    async with store(place) as records:
        again = Talk(records, talk.id)
        await refused(again.begin([1]), Code.INVALID_ARGUMENT, "session_id", "chat messages")
        await refused(Talk(records, talk.id, "other").begin(Chat(said)), Code.NOT_FOUND, "session_id")
        turn = await again.begin(Chat(said[:1]))
        await turn.finish(messages=said)
        assert (turn.messages, turn.tokens) == (said * 2, [])


async def test_a_running_turn_is_no_parent_and_can_be_dropped(talk, records):
    done, running = await talk.say(1), await talk.begin()
    await refused(talk.begin(parent_turn=running.id), Code.FAILED_PRECONDITION, "parent_turn", "running")
    later = await talk.say(2)
    assert later.tokens == [1]
    done.drop()
    running.drop()
    async with asyncio.timeout(5):
        while set((await records.tree())["turns"]) != {done.id, later.id}:
            await asyncio.sleep(0.01)


async def test_samples_are_siblings_and_the_last_to_finish_is_followed(talk):
    await talk.say(1)
    old = await talk.say(2)
    first = await talk.begin(replace_turn=old.id)
    await talk.say(9, parent_turn="root")
    await (second := first.sibling()).begin(lambda: None)
    assert second.tokens == [1]
    await second.finish(tokens=[4])
    await first.finish(tokens=[3])
    assert await talk.history() == [1, 3]
    assert await talk.history(parent_turn=second.id) == [1, 4]


async def test_replacing_and_closing_abort_here_at_once_and_elsewhere_soon(talk, records):
    far, top = Talk(records, talk.id), await talk.say(1)
    below, _ = await talk.begin(label="below"), await talk.begin(label="aside", parent_turn="root")
    far_below, _ = await far.begin(label="below"), await far.begin(label="aside", parent_turn="root")
    await talk.say(2, replace_turn=top.id)
    assert talk.aborted == ["below"]
    assert await wait_for(lambda: far.aborted, 2) and far.aborted == ["below"]
    await refused(below.sibling().begin(lambda: None), Code.FAILED_PRECONDITION, "session_id")
    await far_below.finish(tokens=[3])
    assert await talk.history() == [2]
    await talk.sessions.close(talk.id)
    assert talk.aborted == ["below", "aside"]
    assert await wait_for(lambda: far.aborted == ["below", "aside"], 2)
    await below.finish(tokens=[3])
    assert await records.fields() == {}


async def test_one_poll_serves_a_session_and_only_while_turns_run(talk, records, monkeypatch):
    monkeypatch.setattr(session_link, "POLL_SECONDS", 0.05)
    running = [await talk.begin() for _ in range(8)]
    records.reads.clear()
    began = time.monotonic()
    assert await wait_for(lambda: len(records.reads) >= 5, 5) and time.monotonic() - began > 0.19
    assert records.reads[-1].unless_version
    for turn in running:
        await turn.finish(tokens=[1])
    await asyncio.sleep(0.1)
    records.reads.clear()
    await asyncio.sleep(0.15)
    assert not records.reads


async def test_no_turn_is_lost_when_tokenizers_race(talk, records):
    talks = [Talk(records, talk.id) for _ in range(4)]
    said = await asyncio.gather(*(talks[token % 4].say(token, parent_turn="root") for token in range(16)))
    assert [await talk.history(parent_turn=turn.id) for turn in said] == [[token] for token in range(16)]


async def test_a_session_expires_but_not_under_a_running_turn(records):
    busy, idle = await Talk(records).open(1), await Talk(records).open(1)
    turn = await busy.begin()
    await asyncio.sleep(1.3)
    await turn.finish(tokens=[1])
    assert (await busy.say(2)).tokens == [1] and not busy.aborted
    await refused(idle.begin(), Code.NOT_FOUND, "session_id", "expired")
    assert {write.lifetime_seconds for write in records.writes} == {1}


async def test_a_write_holds_only_its_own_turn(talk, records):
    await talk.say(*range(50000))
    records.writes.clear()
    assert len((await talk.say(1)).tokens) == 50000
    assert max(write.ByteSize() for write in records.writes) < 500


async def test_limits(talk, monkeypatch):
    monkeypatch.setattr(turns, "TURNS", 2)
    monkeypatch.setattr(turns, "SESSION_BYTES", 200)
    first = await talk.say(*[1] * 100)
    await refused(talk.begin([1] * 100), Code.FAILED_PRECONDITION, "session_id", "the limit is 200")
    await refused(talk.begin([1] * 300, replace_turn=first.id), Code.FAILED_PRECONDITION, "session_id")
    second = await talk.say(2)
    assert len(second.tokens) == 100
    await refused(talk.begin(), Code.FAILED_PRECONDITION, "session_id", "2 turns")
    await talk.say(3, replace_turn=second.id)


async def test_the_turn_of_a_dead_tokenizer_is_forgotten(talk, records, monkeypatch):
    await Talk(records, talk.id).begin()
    alive = await talk.begin()
    monkeypatch.setattr(turns, "ORPHAN_SECONDS", 1e-6)
    done = await talk.say(1)
    assert set((await records.tree())["turns"]) == {alive.id, done.id}


async def test_a_begin_that_is_cancelled_leaves_no_turn(talk, records, monkeypatch):
    write, written = records.write, asyncio.Event()

    async def stall(request):
        monkeypatch.undo()
        await write(request)
        written.set()
        await asyncio.sleep(10)

    monkeypatch.setattr(records, "write", stall)
    beginning = asyncio.create_task(talk.begin())
    await written.wait()
    beginning.cancel()
    async with asyncio.timeout(5):
        while (await records.tree())["turns"]:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("twice", [False, True])
async def test_a_turn_that_is_resumed_belongs_to_the_later_call(records, twice):
    talk, turn_id = await Talk(records).open(), "a" * 24
    request, records.twice = Request("Hi", Options(session_id=talk.id)), twice

    async def begin(earlier):
        turn = await Talk(records).sessions.plan(request, turn_id=turn_id, earlier=earlier)
        await turn.begin(lambda: talk.aborted.append(turn))
        return turn

    earlier = Earlier([turn_id], {turn_id})
    dropping, finishing, resumed = await begin(None), await begin(earlier), await begin(earlier)
    await dropping._remove()  # servers that were frozen wake up
    with pytest.raises(RequestError, match="another call has resumed"):
        await finishing.finish(tokens=[1])
    await resumed.finish(tokens=[2])
    assert await talk.history() == [2] and not talk.aborted
    # Its client never got that answer, and gets another.
    again = await begin(earlier)
    await again.finish(tokens=[3])
    assert (again.tokens, await talk.history()) == ([], [3])
    dropping.drop()


async def test_a_newer_format_is_refused(talk, records):
    key = records.writes[-1].key
    assert (await records.tree())["format"] == 1
    version = (await records.read(ReadRequest(key=key))).version
    await records.write(WriteRequest(key=key, version=version, put={"tree": b'{"format": 2, "turns": 0}'}))
    await refused(talk.begin(), Code.FAILED_PRECONDITION, "session_id", "format 2")


async def test_requests_do_not_wait_out_an_outage_one_after_another():
    records = Watched(free_port(), patience=0.1)
    talk = Talk(records, "a" * 32)
    await asyncio.gather(*(refused(talk.begin(), Code.UNAVAILABLE, None, "reached") for _ in range(10)))
    await records.close()
    assert len(records.reads) == 2


async def test_malformed_values_need_no_store():
    talk, turn = Talk(None, "a" * 32), "b" * 24
    for ttl in (0, -1, 61, float("nan")):
        await refused(talk.sessions.open(ttl), Code.INVALID_ARGUMENT, "ttl_seconds", "at most 60")
    await refused(talk.sessions.close(""), Code.INVALID_ARGUMENT, "session_id")
    await refused(Talk(None, "mine").begin(), Code.INVALID_ARGUMENT, "session_id")
    await refused(talk.begin(parent_turn="tree"), Code.INVALID_ARGUMENT, "parent_turn")
    await refused(talk.begin(replace_turn="root"), Code.INVALID_ARGUMENT, "replace_turn")
    await refused(talk.begin(parent_turn=turn, replace_turn=turn), Code.INVALID_ARGUMENT, "replace_turn")
    with pytest.raises(RequestError, match="parent_turn needs session_id"):
        check_session_options(Request("Hi", Options(parent_turn=turn)))
