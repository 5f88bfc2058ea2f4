import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from kvbaton.errors import StartupError
from kvbaton.worker.kv_tiers import mooncake
from kvbaton.worker.kv_tiers.mooncake import MooncakeStorage
from kvbaton.worker.kv_tiers.mooncake_url import MooncakeUrl
from kvbaton.worker.kv_tiers.storage import Scope, StorageError
from testing.served import wait_until
from tests.worker.kv_tiers.mooncake_server import mooncake_store, needs_mooncake
from tests.worker.kv_tiers.pages import PAGE_BYTES, SCOPE, find, keys_of, read, write

ROOT = Path(__file__).parents[3]
LARGE = 9 * 2**18  # a page of an 8B model


@pytest.fixture(scope="module")
def store():
    with mooncake_store() as running:
        yield running


@pytest.fixture
def namespace():
    return os.urandom(32).hex()


@pytest.fixture
def connect():
    def opened(store, scope=SCOPE, size=PAGE_BYTES):
        storage = stack.enter_context(closing(MooncakeStorage(store.url, "127.0.0.1", size)))
        if scope:
            storage.open(scope)
        return storage

    with ExitStack() as stack:
        yield opened


def client_of(parent=None):
    """The process of Mooncake's client."""
    children = (parent or psutil.Process()).children()
    (client,) = [each for each in children if any(word.endswith("client.py") for word in each.cmdline())]
    return client


def stored_names(store, namespace):
    with urllib.request.urlopen(f"http://127.0.0.1:{store.admin_port}/get_all_keys") as response:
        return [name for name in response.read().decode().split() if namespace in name]


def works(storage, numbers, size=PAGE_BYTES):
    with suppress(StorageError):
        write(storage, numbers, size)
        return read(storage, numbers, size) == list(numbers)


def test_a_url_names_the_master_and_the_protocol():
    assert MooncakeUrl.parse("mooncake://[::1]:50051/") == ("[::1]:50051", "tcp", "")
    assert MooncakeUrl.parse("mooncake://m:1?protocol=rdma&devices=a,b") == ("m:1", "rdma", "a,b")


@pytest.mark.parametrize(
    "url",
    [
        *("", "m:1", "redis://m:1", "mooncake://m", "mooncake://:1", "mooncake://m:x", "mooncake://m:70000"),
        *("mooncake://[", "mooncake://u@m:1", "mooncake://m:1/db", "mooncake://m:1?protocol=udp"),
        *("mooncake://m:1?devices=a", "mooncake://m:1?protcol=rdma", "mooncake://m:1?rdma"),
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(StartupError, match="must have the form mooncake://host:port"):
        MooncakeStorage(url, "127.0.0.1", PAGE_BYTES)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(StartupError, match=r"kvbaton\[mooncake\]"):
        MooncakeStorage("mooncake://127.0.0.1:1", "127.0.0.1", PAGE_BYTES)


@needs_mooncake
class TestWithAStore:
    def test_two_workers_see_one_dict(self, store, connect, namespace):
        rng, scope, oracle = random.Random(0), Scope(namespace, ""), set()
        workers = [connect(store, scope) for _ in range(2)]
        for _ in range(100):
            worker, numbers = rng.choice(workers), rng.sample(range(900), rng.choice([0, 1, 9, 9, 9, 300]))
            match rng.choices(["write", "read", "flush"], [10, 10, 1])[0]:
                case "write":
                    write(worker, numbers, version=scope.flush)
                    oracle.update(numbers)
                case "read":
                    held = [number for number in numbers if number in oracle]
                    assert find(worker, numbers) == read(worker, numbers, version=scope.flush) == held
                case "flush":
                    scope = scope._replace(flush=rng.randbytes(4).hex())
                    for each in workers:
                        each.open(scope)
                    oracle.clear()
        assert scope.flush and len(stored_names(store, namespace)) == len(oracle) > 0

    def test_pages_outlive_their_worker_and_stay_in_their_scope(self, store, connect, namespace):
        first = connect(store, Scope(namespace, "01"), LARGE)
        write(first, range(16), LARGE)
        first.close()
        with pytest.raises(StorageError, match="closed"):
            find(first, [1])
        second = connect(store, Scope("bb", "01"), LARGE)
        assert find(second, [1]) == []
        second.open(Scope(namespace, "01"))
        second.open(Scope(namespace, ""))
        assert read(second, range(20), LARGE) == list(range(16))
        assert f"kvbaton/1/{LARGE}/{namespace}/01/{keys_of([1])[0].hex()}" in stored_names(store, namespace)
        second.open(Scope(namespace, "02"))
        assert stored_names(store, namespace) == []

    def test_a_damaged_page_is_a_miss_and_can_be_written_again(self, store, connect, namespace):
        storage = connect(store, Scope(namespace, ""))
        write(storage, [0])
        (name,) = stored_names(store, namespace)
        code = """
import json, sys
from mooncake.store import MooncakeDistributedStore
master, name, others = json.loads(sys.argv[1])
store = MooncakeDistributedStore()
assert not store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 2**24, "tcp", "", master)
good = store.get(name)
for other, value in zip(others, [good, good[:-9], bytes(len(good))]):
    assert not store.put(other, value)
"""
        others = [name.rpartition("/")[0] + "/" + key.hex() for key in keys_of([1, 2, 3])]
        arguments = json.dumps([MooncakeUrl.parse(store.url).master, name, others])
        subprocess.run([sys.executable, "-c", code, arguments], check=True, capture_output=True)
        assert find(storage, range(4)) == [0, 1, 2, 3]
        assert read(storage, range(4)) == find(storage, range(4)) == [0]
        assert works(storage, range(4))

    @pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
    def test_its_client_listens_only_on_loopback(self, store, connect):
        connect(store)
        sockets = subprocess.check_output(
            ["ss", "--listening", "--tcp", "--numeric", "--processes"], text=True
        )
        ours = [line for line in sockets.splitlines() if f"pid={client_of().pid}," in line]
        assert ours and all("%lo:" in line for line in ours)

    def test_a_client_that_crashed_is_replaced(self, store, connect, namespace):
        storage = connect(store, Scope(namespace, ""))
        write(storage, [1])
        client_of().kill()
        assert wait_until(lambda: works(storage, [2]), 10) and read(storage, [1]) == [1]


@needs_mooncake
@pytest.mark.slow
class TestFaults:
    def test_a_worker_drains_with_its_client_and_a_killed_one_leaves_none(self, store):
        code = """
import signal, sys, time
from tests.worker.kv_tiers.test_mooncake import *
signal.signal(signal.SIGTERM, lambda *_: print(read(storage, [1]), flush=True))
storage = MooncakeStorage(sys.argv[1], "127.0.0.1", PAGE_BYTES)
storage.open(SCOPE)
write(storage, [1])
print(flush=True)
time.sleep(60)
"""
        command = [sys.executable, "-c", code, store.url]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as worker:
            worker.stdout.readline()
            client = client_of(psutil.Process(worker.pid))
            os.killpg(worker.pid, signal.SIGTERM)
            assert worker.stdout.readline() == b"[1]\n" and client_of(psutil.Process(worker.pid)) == client
            worker.kill()
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: client.status() == psutil.STATUS_ZOMBIE, 10)

    def test_a_full_store_evicts_what_was_not_used(self, connect):
        with mooncake_store(mib=128) as store:
            storage = connect(store, size=LARGE)
            for start in range(0, 160, 8):
                write(storage, range(start, start + 8), LARGE)
                assert find(storage, [0]) == [0]
            kept = read(storage, range(160), LARGE)
        assert 30 < len(kept) < 57 and {0, 159} <= set(kept) and 1 not in kept

    def test_a_store_that_is_full_of_leased_pages_refuses_more(self, connect):
        with mooncake_store("--default_kv_lease_ttl=3000", mib=16) as store:
            storage = connect(store, size=LARGE)
            with pytest.raises(StorageError, match="no store node has room"):
                for number in range(8):
                    write(storage, [number], LARGE)
                    find(storage, [number])
            assert wait_until(lambda: works(storage, [9], LARGE), 20)

    def test_a_lease_that_runs_out_in_a_read_is_a_miss(self, connect):
        with mooncake_store("--default_kv_lease_ttl=300") as store, ThreadPoolExecutor() as threads:
            storage = connect(store)
            write(storage, [1])
            store.node.process.send_signal(signal.SIGSTOP)
            reading = threads.submit(read, storage, [1])
            time.sleep(1)
            store.node.process.send_signal(signal.SIGCONT)
            assert reading.result() == [] and read(storage, [1]) == [1]

    def test_eviction_during_reads_gives_no_wrong_page(self, connect):
        def work(seed):
            rng, hits = random.Random(seed), 0
            for _ in range(150):
                numbers = rng.sample(range(150), 8)
                with suppress(StorageError):
                    if seed < 2:
                        write(storages[seed % 2], numbers, 2**18)
                    hits += len(read(storages[seed % 2], numbers, 2**18))
            return hits

        with mooncake_store("--default_kv_lease_ttl=5", mib=16) as store, ThreadPoolExecutor(6) as threads:
            storages = [connect(store, size=2**18) for _ in range(2)]
            assert 0 < sum(threads.map(work, range(6))) < 6 * 150 * 8

    @pytest.mark.parametrize("victim", ["master", "node"])
    @pytest.mark.parametrize("fault", ["killed", "frozen"])
    def test_it_fails_while_a_server_is_out_and_then_recovers(self, connect, monkeypatch, victim, fault):
        monkeypatch.setattr(mooncake, "CALL_SECONDS", 2)
        monkeypatch.setattr(mooncake, "CONNECT_SECONDS", 3)
        with mooncake_store("--client_ttl=4") as store:
            storage, server = connect(store), getattr(store, victim)
            write(storage, [1])
            server.kill() if fault == "killed" else server.freeze()
            with pytest.raises(StorageError, match=r"Mooncake at 127\.0\.0\.1"):
                read(storage, [1])
            with pytest.raises(StorageError):
                write(storage, [2])
            server.start() if fault == "killed" else server.process.send_signal(signal.SIGCONT)
            assert wait_until(lambda: works(storage, [1, 3]), 30)

    def test_it_opens_once_the_master_is_up_and_stalls_no_other_thread(self, connect):
        with mooncake_store() as store, ThreadPoolExecutor() as threads:
            store.master.kill()
            storage = connect(store, None)
            opening, ticks = threads.submit(storage.open, SCOPE), [time.monotonic()]
            while not opening.done():
                time.sleep(0.01)
                ticks.append(time.monotonic())
            assert "cannot connect" in str(opening.exception())
            assert max(after - before for before, after in pairwise(ticks)) < 1
            store.master.start()
            time.sleep(mooncake.RECONNECT_SECONDS)
            storage.open(SCOPE)
            assert wait_until(lambda: works(storage, [1]), 30)
