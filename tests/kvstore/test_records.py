"""Records through a KV store's gRPC port, on SQLite and on a real Valkey."""

import asyncio
import logging
import signal
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import grpc
import pytest
from valkey import Valkey

from kvbaton.config.settings import KvStoreSettings
from kvbaton.errors import StartupError
from kvbaton.kvstore import main
from kvbaton.kvstore.records import sqlite
from kvbaton.kvstore.records import valkey as valkey_records
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.v1.kvstore_pb2 import WatchRequest
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest
from kvbaton.v1.records_pb2_grpc import RecordsStub
from testing.served import free_port
from tests.kvstore.valkey_server import PASSWORD, valkey_server

KVSTORE = [Path(sys.executable).with_name("kvbaton"), "kvstore"]


class Store:
    def __init__(self, channel):
        self.channel, self._stub = channel, RecordsStub(channel)

    async def read(self, key="k", **request):
        response = await self._stub.Read(ReadRequest(key=key, **request), timeout=30)
        return response.version, dict(response.fields)

    async def write(self, key="k", **request):
        return await self._stub.Write(WriteRequest(key=key, **request), timeout=30)


@asynccontextmanager
async def connected(port):
    options = [("grpc.initial_reconnect_backoff_ms", 50), ("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        await asyncio.wait_for(channel.channel_ready(), 60)
        yield Store(channel)


@asynccontextmanager
async def kv_store(place):
    """Runs one in this event loop, and yields its port."""
    port = free_port()
    running = asyncio.create_task(main.run(KvStoreSettings(port=port, records=place)))
    try:
        yield port
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running  # a store that could not start says why


@asynccontextmanager
async def serving(place):
    async with kv_store(place) as port, connected(port) as store:
        yield store


@asynccontextmanager
async def process(place):
    port = free_port()
    child = subprocess.Popen([*KVSTORE, "--port", str(port), "--records", place])
    try:
        async with connected(port) as store:
            yield store
    finally:
        child.kill()
        child.wait()


async def refusal(place):
    with pytest.raises(StartupError) as caught:
        await asyncio.wait_for(main.run(KvStoreSettings(records=place)), 10)
    return str(caught.value)


@pytest.fixture
def valkey(tmp_path):
    with valkey_server(tmp_path) as server:
        yield server


@pytest.fixture(params=["sqlite", "valkey"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "records.sqlite")
    return request.getfixturevalue("valkey").url


@pytest.fixture
async def store(place):
    async with serving(place) as store:
        yield store


async def test_fields_are_put_replaced_removed_and_chosen(store):
    assert await store.read() == (0, {})
    fields = {"version": b"mine", "": b"", "é\0.": bytes(range(256)), "gone": b"x"}
    first = await store.write(put=fields)
    assert first.written and await store.read() == (first.version, fields)
    second = await store.write(version=first.version, put={"version": b"2"}, remove=["gone", "never"])
    del fields["gone"]
    assert await store.read() == (second.version, fields | {"version": b"2"})
    assert await store.read(names=["version", "gone", ""]) == (second.version, {"version": b"2", "": b""})
    assert await store.read(unless_version=second.version) == (second.version, {})
    assert len((await store.read(unless_version=first.version))[1]) == 3
    assert await store.read("other") == (0, {})


async def test_a_quota_evicts_the_least_recently_written_and_no_other_record(store):
    async def put(key, size=10_000):
        await store.write(key, version=(await store.read(key))[0], put={"v": b"x" * size}, quota_bytes=35_000)

    async def held():
        return "".join([key for key in "abcdefk" if (await store.read(key))[0]])

    await store.write(put={"v": b"x" * 100_000}, lifetime_seconds=60)
    for key in "abcad":
        await put(key)
    assert await held() == "acdk"
    await store.write("c", version=(await store.read("c"))[0], delete=True)
    await put("e")
    assert await held() == "adek"
    await put("f", 50_000)  # what has just been written stays, whatever its size
    assert await held() == "fk"


async def test_each_folder_has_its_own_quota(store):
    keys = ["kept", "a/kept", "b/1", "b/2", "b/3", "a/new", "new"]
    for key in keys:
        await store.write(key, put={"v": b"x" * 10_000}, quota_bytes=25_000)
    await store.write("b/3", version=(await store.read("b/3"))[0], delete=True)
    await store.write("b/4", put={"v": b"x" * 10_000}, quota_bytes=25_000)
    assert [key for key in keys if not (await store.read(key))[0]] == ["b/1", "b/3"]


async def test_large_records(store):
    fields = {str(index): b"x" for index in range(10_000)} | {"large": b"y" * 8_000_000}
    version = (await store.write(put=fields)).version
    assert await store.read(names=list(fields)) == (version, fields)
    version = (await store.write(version=version, remove=list(fields))).version
    assert version and await store.read() == (version, {})


async def test_a_write_needs_the_version_and_none_comes_back(store):
    seen = set()
    for _ in range(3):
        version = (await store.write(put={"a": b"1"})).version
        for stale in ({"put": {"a": b"2"}}, {"version": 2**64 - 1}, {"version": version - 1, "delete": True}):
            refused = await store.write(**stale)
            assert (refused.written, refused.version) == (False, version)
        assert await store.read() == (version, {"a": b"1"})
        deleted = await store.write(version=version, delete=True)
        assert (deleted.written, deleted.version, await store.read()) == (True, 0, (0, {}))
        assert not (await store.write(version=version)).written
        seen.add(version)
    assert len(seen) == 3


async def test_each_write_sets_the_lifetime(store):
    versions = {key: (await store.write(key, put={"a": b""}, lifetime_seconds=1)).version for key in "kxy"}
    await store.write("x", version=versions["x"])
    await store.write("y", version=versions["y"], lifetime_seconds=1e300)
    await asyncio.sleep(1.1)
    assert [(await store.read(key))[1] for key in "kxy"] == [{}, {"a": b""}, {"a": b""}]
    assert not (await store.write(version=versions["k"])).written
    again = await store.write(put={"b": b""})
    assert again.version != versions["k"] and await store.read() == (again.version, {"b": b""})


async def test_expired_records_are_deleted_unasked(place, tmp_path, monkeypatch):
    def held():
        if "://" not in place:
            return any(b"private" in file.read_bytes() for file in tmp_path.iterdir())
        with Valkey.from_url(place) as client:
            return client.dbsize() > 1

    monkeypatch.setattr(sqlite, "SWEEP_SECONDS", 0.1)
    async with serving(place) as store:
        await store.write(put={"a": b"private"}, lifetime_seconds=1)
        assert held()
        assert await wait_for(lambda: not held(), 10)


@pytest.mark.parametrize("place", ["sqlite", pytest.param("valkey", marks=pytest.mark.slow)], indirect=True)
async def test_processes_that_start_together_lose_no_write_and_a_kill_loses_none(place):
    async def count(store):
        for _ in range(25):
            while True:
                version, fields = await store.read()
                if (await store.write(version=version, put={"n": fields.get("n", b"") + b"."})).written:
                    break

    async def replica():
        async with process(place) as store:
            await asyncio.wait_for(together.wait(), 60)
            await asyncio.gather(count(store), count(store))

    together = asyncio.Barrier(3)
    await asyncio.gather(replica(), replica(), replica())
    async with serving(place) as store:
        assert (await store.read())[1] == {"n": b"." * 150}


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"key": ""}, "key"),
        ({"lifetime_seconds": -1}, "lifetime_seconds"),
        ({"lifetime_seconds": float("nan")}, "lifetime_seconds"),
        ({"delete": True, "put": {"a": b""}}, "delete and put"),
    ],
)
async def test_bad_writes_are_named(store, request_, named):
    with pytest.raises(grpc.aio.AioRpcError, match=f"(?s)INVALID_ARGUMENT.*{named}"):
        await store.write(**request_)


async def test_a_newer_format_is_refused(place, store, caplog):
    if "://" in place:
        with Valkey.from_url(place) as client:
            assert client.hget(valkey_records.STORE, "format") == b"1"
            client.hset(valkey_records.STORE, "format", "2")
    else:
        with closing(sqlite3.connect(place)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (1,)
            db.execute("PRAGMA user_version = 2")
    assert "have format 2, and this version of kvbaton reads format 1" in await refusal(place)
    with pytest.raises(grpc.aio.AioRpcError, match="FAILED_PRECONDITION"):
        await store.write()
    assert "have format 2" in caplog.text


@pytest.mark.parametrize("variable", ["XDG_STATE_HOME", "HOME"])
async def test_the_default_file_is_private(variable, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    async with serving(None) as store:
        await store.write()
        folder = tmp_path / (".local/state/kvbaton" if variable == "HOME" else "kvbaton")
        modes = {file.name: file.stat().st_mode & 0o777 for file in folder.iterdir()}
    assert modes == {f"records.sqlite{end}": 0o600 for end in ("", "-wal", "-shm")}


async def test_a_locked_file_holds_up_only_records(tmp_path):
    async with serving(str(tmp_path / "db")) as store:
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            db.execute("BEGIN IMMEDIATE")
            writing = asyncio.create_task(store.write())
            await asyncio.sleep(0.2)
            await KvStoreStub(store.channel).Watch(WatchRequest()).read()
            assert not writing.done()
        assert (await writing).written


async def test_bad_files_are_named(tmp_path):
    (tmp_path / "text").write_text("some words " * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE theirs (a)")
    causes = {"no/db": "No such file", "": "must be a file", "text": "not a database", "other": "another"}
    for name, cause in causes.items():
        line = await refusal(str(tmp_path / name))
        assert line.startswith(f"--records {tmp_path / name}: ") and cause in line


@pytest.mark.parametrize(
    "url",
    [
        "postgres://:hunter2@127.0.0.1",
        "valkey:/:hunter2@127.0.0.1",
        "valkey://me:hunter2/x@127.0.0.1",
        "valkey://:hunter2@127.0.0.1/zero",
        "valkey://:hunter2@",
        "valkey://127.0.0.1?password=hunter2",
        "rediss://:hunter2@127.0.0.1?ssl_ca_certs=/none",
    ],
)
async def test_bad_urls_are_refused_without_being_quoted(url):
    line = await refusal(url)
    assert line.startswith("--records") and "hunter2" not in line


async def test_what_valkey_refuses_ends_start_up_with_one_line(valkey):
    address = f"127.0.0.1:{valkey.port}"
    ended = subprocess.run(
        [*KVSTORE, "--records", f"redis://:hunter2@{address}"], capture_output=True, text=True
    )
    line = f"kvbaton: error: --records redis://{address}/0: the user or password is wrong or missing\n"
    assert (ended.returncode, ended.stderr) == (1, line)
    assert "password is wrong or missing" in await refusal(f"valkey://{address}")
    assert "DB index is out of range" in await refusal(f"{valkey.url}/99")


async def test_tls_verifies_the_server(tmp_path):
    cert, key, port = str(tmp_path / "cert"), str(tmp_path / "key"), str(free_port())
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=valkey -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    flags = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with valkey_server(tmp_path, *flags) as server:
        url = server.url.replace("valkey:", "valkeys:").replace(str(server.port), port)
        assert "certificate verify failed" in await refusal(url)
        async with serving(f"{url}?ssl_ca_certs={cert}") as store:
            assert (await store.write()).written


async def test_without_valkey_only_records_are_unavailable(valkey, caplog, monkeypatch):
    async def only_records_fail():
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)UNAVAILABLE.*does not answer") as caught:
            await store.read()
        assert f":{valkey.port}" not in caught.value.details()
        await KvStoreStub(store.channel).Watch(WatchRequest()).read()

    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(valkey_records, "WAIT_SECONDS", 1)
    valkey.kill()
    async with serving(valkey.url) as store:
        await only_records_fail()
        valkey.start()
        version = (await store.write(put={"a": b"1"})).version
        valkey.process.send_signal(signal.SIGSTOP)
        await only_records_fail()
        valkey.process.send_signal(signal.SIGCONT)
        assert await store.read("other") == (0, {})  # and not the late answer
        valkey.kill()
        await only_records_fail()
        valkey.start()
        assert await store.read() == (version, {"a": b"1"})
    assert f"127.0.0.1:{valkey.port}" in caplog.text and PASSWORD[:6] not in caplog.text
