import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.worker.forward.cuda_graphs import graph_shapes, padded_shape
from kvbaton.worker.forward.input_batch import Rows
from kvbaton.worker.kvcache.allocator import FIRST_PAGE
from kvbaton.worker.kvcache.sizing import GIB, cgroup_limits, gpu_pool_pages
from kvbaton.worker.protocol.scheduler_output import Row
from kvbaton.worker.startup.warmup import Bounds, fullest_step
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import Driver, open_runner


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_tiny_model(path, "qwen3")
    return path


def override(**fields):
    return {"config_override": json.dumps(fields)}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"device": "gpu"}, "--device must be"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"spare_threads": 4096}, "--spare-threads would leave none"),
        ({"page_size": 24}, "power of two"),
        ({"kv_tokens": 10**13}, "--kv-tokens"),
        (override(rope_scaling={"rope_type": "longrope"}), "longrope"),
        (override(rope_scaling={"rope_type": "llama3", "factor": 2.0}), "low_freq_factor"),
        (override(rope_theta="high"), "rope_theta"),
        (override(hidden_act="gelu"), "gelu"),
        (override(layer_types=["sliding_attention"] * 2), "sliding_window"),
        (override(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (override(hidden_size="wide"), "hidden_size"),
        (override(num_key_value_heads=0), "num_key_value_heads"),
        (override(num_key_value_heads=3), "no multiple"),
        (override(attention_bias=True), "lack model.layers.0.self_attn.q_proj.bias"),
        (override(intermediate_size=96), r"gate_proj.weight has shape \[112, 64\]"),
        (override(intermediate_size=10**12), "the weights need"),
    ],
)
def test_a_mistake_ends_start_up_with_one_line(folder, options, named):
    with pytest.raises(StartupError, match=named) as caught:
        open_runner(folder, **options)
    assert "\n" not in str(caught.value)


def test_a_damaged_file_is_named(tmp_path):
    save_tiny_model(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(StartupError, match=r"cannot read .*model.safetensors"):
        open_runner(tmp_path)


def test_a_host_pool_is_no_larger_than_its_requests_can_fill(folder):
    assert open_runner(folder, kv_tokens=None, max_running=3, context_length=40).pool.pages == 3 * 3


def test_workers_on_one_gpu_divide_what_all_of_them_leave():
    shared = {"memory_fraction": 0.5, "device_workers": 2, "device_memory_mib": 80 * 1024, "pool_share": 0.25}
    settings = WorkerSettings(model="unused", kvstore="unused:1", **shared)
    assert gpu_pool_pages(settings, 2**20, free_at_start=GIB, own_bytes=16 * GIB) == 2048 - FIRST_PAGE
    with pytest.raises(StartupError, match="no GPU memory is left"):
        gpu_pool_pages(settings, 2**20, free_at_start=80 * GIB, own_bytes=20 * GIB)


@pytest.mark.parametrize(("limit", "headroom"), [("1000", [500]), ("max", [])])
def test_a_cgroup_limit_counts_file_cache_as_free(tmp_path, limit, headroom):
    files = {"memory.max": limit, "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"}
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert [
        each.free for each in cgroup_limits(tmp_path, "0::/a/container/that/sees/only/its/own")
    ] == headroom


def test_a_limit_counts_at_any_depth_of_either_version(tmp_path):
    for folder, names in (
        (tmp_path / "job", ("memory.max", "memory.current")),
        (tmp_path / "memory/job/step", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ):
        folder.mkdir(parents=True)
        for name, text in zip((*names, "memory.stat"), ("1000", "300", ""), strict=True):
            (folder / name).write_text(text)
    assert cgroup_limits(tmp_path, "4:memory:/job/step\n0::/job/step\n") == [(1000, 700)] * 2


def test_steps_are_padded_to_the_smallest_graph_of_their_kind():
    def padded(*sizes):
        return padded_shape(Rows([Row(0, 0, size, True) for size in sizes]).shape, graph_shapes(20, 200))

    assert padded(1, 1, 1) == (4, 4, 4, 0)
    assert padded(*[1] * 20) == (32, 32, 32, 0)
    assert padded(130, 2, 2) == (192, 8, 0, 8)
    assert padded(1, 5) == (16, 24, 16, 8)
    assert padded(*[9] * 40) == (360, 40, 0, 40)


@pytest.mark.parametrize(("rows", "tokens"), [(256, 8192), (256, 256), (512, 384), (64, 64), (1, 16)])
def test_the_step_that_measures_the_memory_of_graphs_has_a_chunk(rows, tokens):
    """Prefill has workspaces of its own, however few its tokens are."""
    bounds = Bounds(0, rows, tokens, 4096, True, False)
    shape = Rows(fullest_step(bounds, graph_shapes(rows, tokens)[-1]).rows).shape
    assert (shape.prefills, shape.tokens) == (1, min(tokens, 1024)) and shape.rows <= rows


def test_a_step_does_without_the_spare_threads_when_it_is_told_to(folder):
    before, counts = torch.get_num_threads(), []
    try:
        driver = Driver(open_runner(folder, threads=3, spare_threads=2))
        driver.new_request(0, [5])
        for spares in (False, True, False):
            driver.runner.launch(replace(driver.step({0: [5]}), spares_threads=spares)).wait()
            counts.append(torch.get_num_threads())
    finally:
        torch.set_num_threads(before)
    assert counts == [3, 1, 3]


def test_only_the_launcher_keeps_its_cores():
    program = """
import threading, torch
from kvbaton.worker.kernels.device import reserve_cores
torch.set_num_threads(3)
reserve_cores()
later = threading.Thread(target=lambda: print(torch.get_num_threads()))
later.start(), later.join()
print(torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "3"]
