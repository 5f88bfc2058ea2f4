"""Pages in host memory, and how much of it a worker takes."""

import random

import numpy as np
import pytest
import torch

from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.kvcache import host_pool
from kvbaton.worker.kvcache.host_pool import HostPool
from kvbaton.worker.kvcache.pool import PageFormat, PagePool
from kvbaton.worker.kvcache.sizing import GIB, HostBudget, HostMemory, host_budget
from kvbaton.worker.protocol.scheduler_output import SchedulerOutput
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import DEVICES, Driver, open_runner, random_tokens

PAGE_BYTES = 1536  # eight make a whole number of the system's pages


def pinned(host):
    while host.pin() < host.pages:
        pass
    return host


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("way", ["copy", "swap"])
@pytest.mark.parametrize("device", DEVICES)
def test_pages_come_back_across_slabs_and_pieces(monkeypatch, device, way, shared):
    for name in ("_SLAB_BYTES", "_SAVE_BYTES", "_LOAD_BYTES"):
        monkeypatch.setattr(host_pool, name, 3 * PAGE_BYTES)
    pool = PagePool(30, PageFormat(4, PAGE_BYTES, torch.bfloat16, ""), torch.device(device))
    pool.write(list(range(33)), random.Random(0).randbytes(33 * PAGE_BYTES))
    host = pinned(HostPool(pool, HostBudget(21 * PAGE_BYTES + 5), shared=shared))
    assert host.pages == 21
    pages, host_pages, targets = [*range(3, 16), 20], [*range(5, 18), 20], [32, *range(4, 17)]
    data, move = pool.read(pages), getattr(host, way)
    move(list(zip(pages, host_pages, strict=True)), save=True)
    pool.tensor.zero_()
    pool.tensor.sum().item()  # waits for the device
    memory = np.memmap(host.path, np.uint8).reshape(-1, PAGE_BYTES) if shared else host.memory()
    assert memory[host_pages].tobytes() == data
    move(list(zip(targets, host_pages, strict=True)), save=False)
    pool.tensor.sum().item()
    assert pool.read(targets) == data


@pytest.mark.gpu
def test_it_stops_growing_when_the_machine_is_short_of_memory(monkeypatch):
    pool = PagePool(1, PageFormat(4, 1 << 20, torch.bfloat16, ""), torch.device("cuda"))
    host = HostPool(pool, HostBudget(GIB, least_free=GIB))
    assert host.pin() == 64
    monkeypatch.setattr(host_pool, "free_bytes", lambda _: GIB)
    assert host.pin() == 64


@pytest.mark.gpu
def test_a_step_that_loads_by_layers_gives_the_same_logits_however_late_they_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(host_pool, "_LAYERWISE_BYTES", 0)
    monkeypatch.setattr(host_pool, "_LEAST_PIECE_BYTES", 0)
    save_tiny_model(tmp_path, "qwen3", num_hidden_layers=8)
    runner = open_runner(tmp_path, device="cuda", dtype="float32", cuda_graphs=False)
    driver, tokens, host = Driver(runner), random_tokens(200), pinned(runner.host)
    for slot in (0, 1):
        driver.new_request(slot, tokens)
        runner.launch(driver.step({slot: tokens[:160]}, samples=False)).wait()
    expected = runner.logits(driver.step({0: tokens[160:]}))
    pairs = [(page, at) for at, page in enumerate(driver.pages[1])]
    runner.launch(SchedulerOutput(swap_out=pairs)).wait()
    runner.pool.tensor[driver.pages[1]] = torch.nan
    copy_columns, groups = host_pool.pinned.copy_columns, []

    def late(*arguments):
        with torch.cuda.stream(arguments[-1]):
            torch.cuda._sleep(100_000_000)
        groups.append(copy_columns(*arguments))

    monkeypatch.setattr(host_pool.pinned, "copy_columns", late)
    step = driver.step({1: tokens[160:]})
    step.swap_in = pairs
    assert torch.equal(runner.logits(step), expected)
    assert len(groups) == 8 and not host._arriving


@pytest.mark.parametrize(
    ("options", "gpus", "free", "gib"),
    [
        ({}, 1, 116, 50),
        ({"device_workers": 2}, 1, 116, 21),
        ({}, 8, 2016, 125),
        ({"tp": 2}, 2, 116, 21),
        ({}, 1, 12, 1.5),
        ({"swap_gib": 70}, 1, 116, 70),
        ({"prefix_cache": False}, 1, 116, 4),
        ({}, 0, 116, 4),
        ({"device_workers": 2}, 0, 4, 0.5),
        ({"host_cache_gib": 100, "tp": 4}, 4, 116, 25),
        ({"host_cache_gib": 0}, 1, 116, 0),
    ],
)
def test_the_default_leaves_room_for_the_weights_and_for_other_workers(options, gpus, free, gib):
    settings = WorkerSettings(model="m", kvstore="s:1", **options)
    assert (
        host_budget(settings, gpus, 60 * GIB, 16 * GIB, HostMemory(free * GIB, free * GIB)).nbytes
        == gib * GIB
    )


def test_workers_that_are_started_one_after_another_leave_a_fifth_of_the_machine():
    settings, free = WorkerSettings(model="m", kvstore="s:1"), 1000 * GIB
    for _ in range(8):
        free -= (own := host_budget(settings, 1, 60 * GIB, 16 * GIB, HostMemory(1000 * GIB, free)).nbytes)
        assert own >= 4 * GIB
    assert free > 200 * GIB


def test_more_than_is_free_is_refused():
    settings = WorkerSettings(model="m", kvstore="s:1", host_cache_gib=40)
    with pytest.raises(StartupError, match=r"--host-cache-gib 40 .* 30\.0 GiB"):
        host_budget(settings, 1, GIB, GIB, HostMemory(99 * GIB, 30 * GIB))
