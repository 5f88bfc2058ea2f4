import os
import random
import resource
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from xxhash import xxh3_64_digest

from kvbaton.errors import StartupError
from kvbaton.worker.kv_tiers.checksum import checksum
from kvbaton.worker.kv_tiers.disk import DiskStorage
from kvbaton.worker.kv_tiers.disk_files import Files
from kvbaton.worker.kv_tiers.storage import Scope, StorageError
from tests.worker.kv_tiers.pages import PAGE_BYTES, SCOPE, find, keys_of, read, write

ROOT = Path(__file__).parents[3]


class Disk(DiskStorage):
    """`reported` is what its changes add up to. Each change must be news."""

    def __init__(self, folder, pages=8, scope=SCOPE, size=PAGE_BYTES):
        self.reported = set()
        super().__init__(folder, "decode", pages * size, size, self._changed)
        if scope:
            self.open(scope)

    def _changed(self, stored, removed):
        assert len({*stored, *removed}) == len(stored) + len(removed)
        assert self.reported.isdisjoint(stored) and self.reported.issuperset(removed)
        self.reported.update(stored)
        self.reported.difference_update(removed)

    def holds(self, numbers):
        return self.reported == set(keys_of(numbers)) and self.used == len(self.reported)


def filled(folder, numbers=range(8)):
    disk = Disk(folder)
    write(disk, numbers)
    disk.close()
    return folder / "decode-0"


def program(code, *arguments):
    imports = "import sys\nfrom tests.worker.kv_tiers.test_disk import *\n"
    return [sys.executable, "-c", imports + code, *map(str, arguments)]


def pause(monkeypatch, method):
    """Hold the next call of a method of `Files`. Returns the events for its arrival and its release."""
    arrived, release, real = Event(), Event(), getattr(Files, method)

    def paused(*arguments):
        monkeypatch.setattr(Files, method, real)
        arrived.set()
        assert release.wait(10)
        real(*arguments)

    monkeypatch.setattr(Files, method, paused)
    return arrived, release


@pytest.mark.parametrize("seed", range(8))
def test_it_behaves_as_a_dict_in_order_of_use(tmp_path, seed):
    rng = random.Random(seed)
    capacity = rng.choice([1, 7, 70, 150])
    scope, disk, oracle = SCOPE, Disk(tmp_path, capacity), {}

    def touch(numbers):
        for number in reversed(numbers):
            if number in oracle:
                oracle[number] = oracle.pop(number)

    for _ in range(250):
        numbers = rng.choices(range(2 * capacity + 3), k=rng.randrange(20))
        held = [number for number in numbers if number in oracle]
        match rng.choices(["write", "find", "read", "restart", "flush"], [40, 20, 20, 8, 1])[0]:
            case "write":
                write(disk, numbers, version=scope.flush)
                new = [number for number in dict.fromkeys(numbers) if number not in oracle]
                new = new[: capacity - len(set(held))]
                excess = max(0, len(oracle) + len(new) - capacity)
                for number in [number for number in oracle if number not in numbers][:excess]:
                    del oracle[number]
                oracle |= dict.fromkeys(new)
                touch(numbers)
            case "find":
                assert find(disk, numbers) == held
                touch(numbers)
            case "read":
                assert read(disk, numbers, version=scope.flush) == held
            case "restart":
                disk.close()
                disk = Disk(tmp_path, capacity, scope)
            case "flush":
                scope = scope._replace(flush=rng.randbytes(4).hex())
                disk.open(scope)
                oracle.clear()
        assert disk.holds(oracle)
    assert (tmp_path / "decode-0/pages").stat().st_size <= capacity * PAGE_BYTES


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("scope", "kept"),
    [
        (Scope("aa", "01"), True),
        (Scope("aa", ""), True),
        (Scope("aa", "02"), False),
        (Scope("bb", "01"), False),
    ],
)
def test_another_namespace_or_flush_empties_it(tmp_path, scope, kept, restart):
    disk = Disk(tmp_path, scope=Scope("aa", "01"))
    write(disk, [1, 2])
    if restart:
        disk.close()
        disk = Disk(tmp_path, scope=None)
    disk.open(scope)
    assert read(disk, [1, 2]) == [1, 2] * kept and disk.holds([1, 2] * kept)
    disk.close()
    assert Disk(tmp_path, scope=Scope("aa", "01")).holds([1, 2] * kept)


def test_another_page_size_empties_it(tmp_path):
    own = filled(tmp_path)
    assert Disk(tmp_path, size=64).holds([]) and (own / "pages").stat().st_size == 0


def test_a_smaller_size_keeps_what_fits_and_a_larger_one_grows(tmp_path):
    own = filled(tmp_path)
    disk = Disk(tmp_path, 3)
    assert read(disk, range(8)) == [0, 1, 2] and (own / "pages").stat().st_size == 3 * PAGE_BYTES
    disk.close()
    disk = Disk(tmp_path, 5)
    write(disk, [8, 9])
    assert read(disk, range(10)) == [0, 1, 2, 8, 9]


def test_a_folder_of_format_1_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/stored/disk-cache-1", tmp_path / "decode-0")
    assert read(Disk(tmp_path), [0, 1, 2, 3]) == [0, 1, 2]


def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path):
    own = filled(tmp_path)
    header = struct.pack("<8sQ104x", b"kvbaton", 2)
    (own / "index").write_bytes(content := header + xxh3_64_digest(header) + b"more")
    (own / "pages").rename(own / "blocks")
    disk = Disk(tmp_path, scope=None)
    for _ in range(2):
        with pytest.raises(StorageError, match="decode-0 has format version 2"):
            disk.open(SCOPE)
    write(disk, [1])
    assert find(disk, [1]) == read(disk, [1]) == []
    disk.close()
    assert sorted(os.listdir(own)) == ["blocks", "index"] and (own / "index").read_bytes() == content


@pytest.mark.parametrize("name", ["index", "pages"])
@pytest.mark.parametrize("running", [False, True])
def test_damage_costs_misses_and_it_recovers(tmp_path, name, running):
    rng, lost = random.Random(0), 0
    for attempt in range(40):
        folder = tmp_path / str(attempt)
        file = filled(folder) / name
        disk = Disk(folder, scope=SCOPE if running else None)
        data = bytearray(file.read_bytes())
        if attempt == 0:
            file.unlink()
        elif attempt < 10:
            file.write_bytes(data[: rng.randrange(len(data))])
        else:
            at, length = rng.randrange(len(data)), rng.choice([1, 8, 200])
            file.write_bytes(data[:at] + rng.randbytes(length) + data[at + length :])
        disk.open(SCOPE)
        good = read(disk, range(8))
        lost += 8 - len(good)
        assert find(disk, range(8)) == good
        write(disk, range(8))
        assert read(disk, range(8)) == list(range(8)) and disk.holds(range(8))
        disk.close()
    assert bool(lost) != (running and name == "index")  # the index is read only by `open`


def test_pages_that_changed_places_are_misses(tmp_path):
    file = filled(tmp_path, [0, 1, 2]) / "pages"
    file.write_bytes(np.fromfile(file, np.uint8).reshape(3, -1)[[1, 0, 2]].tobytes())
    disk = Disk(tmp_path)
    assert read(disk, range(3)) == [2] and disk.holds([2])


def test_a_slot_that_is_reused_during_a_read_is_a_miss(tmp_path, monkeypatch):
    disk = Disk(tmp_path, 2)
    write(disk, [0, 1])
    arrived, release = pause(monkeypatch, "read_pages")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read, disk, [0, 1])
        assert arrived.wait(10)
        write(disk, [2])
        release.set()
    assert reading.result() == [0] and read(disk, range(3)) == [0, 2] and disk.holds([0, 2])


def test_a_stuck_write_delays_no_reader_and_does_not_survive_a_flush(tmp_path, monkeypatch):
    disk = Disk(tmp_path)
    write(disk, [0])
    arrived, release = pause(monkeypatch, "write_pages")
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(write, disk, [1])]
        assert arrived.wait(10)
        assert find(disk, [0, 1]) == read(disk, [0, 1]) == [0]
        calls.append(threads.submit(disk.open, Scope("aa", "01")))
        while find(disk, [0]):
            time.sleep(0.001)
        release.set()
    assert [each.result() for each in calls] == [None, None] and disk.holds([])
    disk.close()
    assert Disk(tmp_path).holds([])


def test_threads_never_get_a_wrong_page(tmp_path):
    disk = Disk(tmp_path, 16, size=4096)

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(200):
            numbers = rng.sample(range(40), 6)
            if seed < 2:
                write(disk, numbers, 4096)
            hits += len(read(disk, find(disk, numbers), 4096))
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4)))
    assert disk.holds(read(disk, range(40), 4096))


@pytest.mark.parametrize("kills", [1, pytest.param(25, marks=pytest.mark.slow)])
def test_it_survives_a_kill_in_a_write(tmp_path, kills):
    size, rng = 2**18, random.Random(0)
    code = f"""
disk = Disk(Path(sys.argv[1]), 24, size={size})
for step in range(10**6):
    write(disk, random.sample(range(100), 8), {size})
    if step == 4:
        print(flush=True)
"""
    for _ in range(kills):
        with subprocess.Popen(program(code, tmp_path), cwd=ROOT, stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.03))
            writer.send_signal(signal.SIGKILL)
        disk = Disk(tmp_path, 24, size=size)
        found = find(disk, range(100))
        assert len(found) >= 12 and read(disk, found, size) == found
        disk.close()
    assert os.listdir(tmp_path) == ["decode-0"]


def test_after_a_refused_write_it_reuses_the_slots_that_it_has(tmp_path):
    disk = Disk(tmp_path, 100, size=2**20)
    write(disk, range(8), 2**20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(9.5 * 2**20), limits[1]))
    try:
        with pytest.raises(StorageError, match="No space left"):
            write(disk, range(8, 12), 2**20)
        assert disk.holds(range(8))
        write(disk, range(8, 12), 2**20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(disk, range(12), 2**20) == [0, 1, 2, 3, 8, 9, 10, 11]


@pytest.mark.slow
def test_it_leaves_a_tenth_of_a_small_file_system_free(tmp_path):
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs user namespaces")
    code = """
folder = Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=10m", "tmpfs", folder], check=True)
disk = Disk(folder, 1000, size=2**16)
for start in range(0, 400, 8):
    write(disk, range(start, start + 8), 2**16)
assert 140 <= disk.used <= 144 and len(read(disk, range(300, 400), 2**16)) == 100
with pytest.raises(StorageError, match="nearly full"):
    write(Disk(folder, size=2**16), [1], 2**16)
"""
    subprocess.run([*private, *program(code, tmp_path)], cwd=ROOT, check=True)


def test_workers_share_a_folder_and_a_restarted_one_gets_its_own_back(tmp_path):
    disks = [Disk(tmp_path / "new/cache") for _ in range(3)]
    for number, disk in enumerate(disks):
        write(disk, [number])
    disks[1].close()
    assert Disk(tmp_path / "new/cache").holds([1])
    assert sorted(os.listdir(tmp_path / "new/cache")) == ["decode-0", "decode-1", "decode-2"]


def test_it_takes_back_the_bits_that_a_mount_gave_to_the_group(tmp_path):
    own = filled(tmp_path)
    paths = [own, own / "index", own / "pages"]
    for path in paths:
        path.chmod(path.stat().st_mode | 0o2060)
    assert Disk(tmp_path).holds(range(8))
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]


def test_it_follows_no_link(tmp_path):
    (other := tmp_path / "other").mkdir()
    for name in ("index", "pages"):
        (other / name).write_text("mine")
    (tmp_path / "decode-0").symlink_to(other)
    (own := tmp_path / "decode-1").mkdir()
    (own / "index").symlink_to(other / "index")
    (own / "pages").hardlink_to(other / "pages")
    write(disk := Disk(tmp_path), [1])
    assert read(disk, [1]) == [1] and [each.read_text() for each in other.iterdir()] == ["mine", "mine"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_it_passes_over_another_user_s_subfolder(tmp_path):
    os.chown(filled(tmp_path), 12345, 12345)
    assert Disk(tmp_path).holds([]) and (tmp_path / "decode-1/index").exists()


def test_a_useless_folder_or_size_is_refused_at_start_up(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="file/cache cannot be used: Not a directory"):
        Disk(tmp_path / "file/cache")
    with pytest.raises(StartupError, match="--disk-cache-gib holds no page"):
        Disk(tmp_path, 0)


@pytest.mark.slow
def test_a_large_index_loads_quickly(tmp_path):
    disk, page = Disk(tmp_path, 500_000), np.zeros(PAGE_BYTES, np.uint8)
    for start in range(0, 500_000, 10_000):
        disk.write(keys_of(range(start, start + 10_000)), [page] * 10_000)
    disk.close()
    disk, start = DiskStorage(tmp_path, "decode", 2**30, PAGE_BYTES, lambda *_: None), time.process_time()
    disk.open(SCOPE)
    assert time.process_time() - start < 2 and disk.used == 500_000


@pytest.mark.slow
def test_a_checksum_lets_other_threads_run():
    page, ticks = np.ones(2**29, np.uint8), []

    def timed():
        return time.monotonic(), checksum(b"key", page), time.monotonic()

    with ThreadPoolExecutor() as threads:
        hashing = threads.submit(timed)
        while not hashing.done():
            ticks.append(time.monotonic())
            time.sleep(0.001)
    start, _, end = hashing.result()
    assert sum(start < tick < end for tick in ticks) >= 3
