"""Storage that is full or broken: callers hear at once, and learn nothing of where it is."""

import asyncio
import resource
import subprocess
import time

import aiohttp
import pytest
from valkey import Valkey

from kvbaton.errors import RequestError
from kvbaton.kvstore.records.sqlite import SqliteRecords
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest
from testing.served import free_port
from tests.kvstore.test_records import KVSTORE
from tests.kvstore.valkey_server import valkey_server
from tests.tokenizer.sessions.test_sessions import Watched, store

LARGE = {"a": bytes(2**20)}


async def refusal(call):
    began = time.monotonic()
    with pytest.raises(RequestError) as caught:
        await call
    assert time.monotonic() - began < 5 and caught.value.code.name == "UNAVAILABLE"
    return caught.value.message


async def test_a_file_that_cannot_grow_fails_writes_at_once_until_it_can(tmp_path):
    port = free_port()
    records = Watched(port)
    with subprocess.Popen([*KVSTORE, "--port", str(port), "--records", tmp_path / "db"]) as child:
        try:
            await records.write(WriteRequest(key="kept", put={"a": b"1"}))
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY))
            assert str(tmp_path) not in await refusal(records.write(WriteRequest(key="k", put=LARGE)))
            assert (await records.read(ReadRequest(key="kept"))).fields == {"a": b"1"}
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            assert (await records.write(WriteRequest(key="k", put=LARGE))).written
        finally:
            await records.close()
            child.kill()


async def test_a_full_valkey_fails_writes_at_once(tmp_path):
    with valkey_server(tmp_path) as server, Valkey.from_url(server.url) as client:
        async with store(server.url) as records:
            client.config_set("maxmemory", 1)
            message = await refusal(records.write(WriteRequest(key="k", put=LARGE)))
            assert message == "the KV store cannot write a record: its storage is full"


async def test_an_outage_names_no_address():
    records = Watched(port := free_port(), patience=0)
    assert str(port) not in await refusal(records.read(ReadRequest(key="k")))
    await records.close()


async def test_on_a_full_disk_session_calls_fail_at_once_and_others_go_on(
    real, checkpoints, tmp_path, monkeypatch, caplog
):
    opened, open_ = [], SqliteRecords.open
    monkeypatch.setattr(SqliteRecords, "open", lambda self: opened.append(self) or open_(self))
    await real.serve(checkpoints / "text", "p1", "d1", store={"records": str(tmp_path / "db")})
    session = await real.client.open_session()
    # SQLite's own limit gives the error of a full disk.
    await opened[0]._run(lambda: opened[0]._db.execute("PRAGMA max_page_count = 1"))
    chat = [{"role": "user", "content": "Hi", "name": "n" * 10_000}]
    calls = [real.client.generate(chat, session_id=session, max_tokens=2) for _ in range(4)]
    assert any("its storage is full" in message for message in await asyncio.gather(*map(refusal, calls)))
    async with aiohttp.ClientSession(real.url) as http:
        body = {"model": "tiny", "messages": chat, "session_id": session, "max_tokens": 2}
        async with http.post("/v1/chat/completions", json=body) as response:
            assert response.status == 503 and str(tmp_path) not in await response.text()
    assert (await real.client.generate(chat, max_tokens=2)).token_ids
    assert f"{tmp_path}/db: database or disk is full" in caplog.text
