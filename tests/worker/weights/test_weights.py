"""The controls for weights and memory, with the trainer's side of each update."""

import gc
import socket
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton import trainer
from kvbaton.cluster.desired_state import MEMORY_TAGS
from kvbaton.errors import RequestError
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors, TensorInfo, TensorPart
from kvbaton.weight_sync import tensor_parts
from kvbaton.worker.kernels import packed
from kvbaton.worker.protocol.scheduler_output import SchedulerOutput
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import DEVICES, logits_on_a_schedule, open_runner, random_tokens

TOKENS, NORM = random_tokens(12), "model.norm.weight"
TIED = {"tie_word_embeddings": True}


class Fleet:
    """Stands for the client and all that lies between it and the runners."""

    def __init__(self, *runners):
        self.controls = [runner.controls for runner in runners]

    def status(self):
        return SimpleNamespace(workers=[SimpleNamespace(state="ready") for _ in self.controls])

    def read_weight(self, name, worker=""):
        return self.controls[0].read_weights(name)

    def update_weights(self, messages):
        messages = list(messages)

        def stage(controls, rank):
            if messages[0].HasField("broadcast"):
                return controls.stage_broadcast(messages[0].broadcast, rank)
            return gathered(controls, [message.part for message in messages])

        with ThreadPoolExecutor(len(self.controls)) as threads:
            staged = list(threads.map(stage, self.controls, range(1, 9)))
        for controls, each in zip(self.controls, staged, strict=True):
            controls.apply(each)
        return messages[0].version


def gathered(controls, parts):
    gathering = controls.stage_parts()
    for part in parts:
        gathering.add(part)
    return gathering.finish()


def logits_of(runner):
    return torch.stack([row for *_, row in logits_on_a_schedule(runner, [TOKENS], [{0: 11}, {0: 1}])])


def assert_serves(runner, model):
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, -2:]
    torch.testing.assert_close(logits_of(runner), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def new(root):
    save_tiny_model(root / "old", "qwen2", **TIED)
    return save_tiny_model(root / "new", "qwen2", seed=1, max_shard_size="50KB", **TIED)


@pytest.fixture(params=DEVICES)
def runner(request, root, new):
    return open_runner(root / "old", device=request.param, dtype="float32", chunk_tokens=16)


@pytest.fixture(scope="module")
def controls(root, new):
    return open_runner(root / "old").controls


def test_tensors_are_sent_in_parts_and_read_back(runner, new, monkeypatch):
    monkeypatch.setattr(tensor_parts, "PART_BYTES", 1001)
    assert trainer.send_weights(Fleet(runner), new.state_dict(), "7") == "7"
    assert_serves(runner, new)
    name = "model.layers.1.self_attn.k_proj.weight"
    changed = torch.randn(64, 32).bfloat16().T
    trainer.send_weights(Fleet(runner), {name: changed})
    assert torch.equal(trainer.read_weight(Fleet(runner), name), changed.float())
    assert torch.equal(trainer.read_weight(Fleet(runner), "lm_head.weight"), new.lm_head.weight)


@pytest.mark.skipif(not packed.AVAILABLE, reason="needs FBGEMM")
def test_a_cpu_packs_16_bit_weights_with_no_loss_and_keeps_the_copies_current(tmp_path, new):
    def share_packed():
        return {packed.packed(matrix) is not None for matrix in runner._params.packable}

    old, other = (save_tiny_model(tmp_path, "qwen2", seed=seed, **TIED).bfloat16() for seed in (2, 3))
    old.model.layers[0].mlp.down_proj.weight.data[0, :2] = torch.tensor([1e-9, 9.0])  # beyond float16's range
    old.save_pretrained(tmp_path)
    runner = open_runner(tmp_path)
    assert share_packed() == {True}
    assert_serves(runner, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    trainer.send_weights(Fleet(runner), new.state_dict())
    assert share_packed() == {False}
    assert_serves(runner, new)
    runner.controls.set_released({"weights"})
    trainer.send_weights(Fleet(runner), other.state_dict())
    assert share_packed() == {False}
    runner.controls.set_released(set())
    assert share_packed() == {True}
    other.save_pretrained(tmp_path / "other")
    assert_serves(runner, AutoModelForCausalLM.from_pretrained(tmp_path / "other", dtype=torch.float32))


def test_a_broadcast_reaches_every_worker(runner, root, new):
    other = open_runner(root / "old")
    assert (
        trainer.broadcast_weights(Fleet(runner, other), new.state_dict(), host="127.0.0.1", version="b")
        == "b"
    )
    assert_serves(runner, new)
    assert_serves(other, new)
    assert not torch.distributed.is_initialized()


def test_a_refused_or_absent_broadcast_fails_at_once(controls):
    began = time.monotonic()
    with pytest.raises(RequestError, match=r"shape \[3\]"):
        fleet = Fleet(SimpleNamespace(controls=controls))
        trainer.broadcast_weights(fleet, {NORM: torch.ones(3)}, host="127.0.0.1")
    with socket.socket() as closed, pytest.raises(RequestError, match="refused"):
        closed.bind(("127.0.0.1", 0))
        where = {"host": "127.0.0.1", "port": closed.getsockname()[1]}
        controls.stage_broadcast(Broadcast(**where, backend="gloo", world_size=2, tensors=[part().info]), 1)
    assert time.monotonic() - began < 5


def test_a_sender_that_fails_midway_frees_the_workers(controls):
    class Unreadable(torch.Tensor):
        def detach(self):
            raise MemoryError

    class Watched(Fleet):
        def update_weights(self, messages):
            try:
                super().update_weights(messages)
            except RequestError as error:
                outcome.set_result(error.message)

    outcome = Future()
    tensors = {
        NORM: torch.ones(64),
        "model.layers.0.input_layernorm.weight": torch.ones(64).as_subclass(Unreadable),
    }
    with pytest.raises(MemoryError) as kept:  # its traceback holds the sender's frames
        trainer.broadcast_weights(Watched(SimpleNamespace(controls=controls)), tensors, host="127.0.0.1")
    assert "failed" in outcome.result(5), kept
    assert not torch.equal(
        trainer.read_weight(Fleet(SimpleNamespace(controls=controls)), NORM), tensors[NORM]
    )


def test_released_weights_are_updated_and_copied_to_a_peer(runner, root, new):
    peer = open_runner(root / "old")
    runner.controls.set_released(set(MEMORY_TAGS))
    staged = runner.controls.stage_folder(root / "new")
    with pytest.raises(RuntimeError, match="released"):
        runner.launch(SchedulerOutput())
    assert staged.complete
    assert (
        staged.identity
        == peer.controls.stage_folder(root / "new").identity
        != peer.controls.stage_folder(None).identity
    )
    runner.controls.apply(staged)
    copy = gathered(peer.controls, runner.controls.read_weights(None))
    assert copy.complete
    peer.controls.apply(copy)
    runner.controls.set_released(set())
    assert_serves(runner, new)
    assert_serves(peer, new)


def test_output_is_the_same_after_any_release(runner):
    before, pool = logits_of(runner), runner.pool
    for stages in [
        [{"cuda_graph"}],
        [{"kv_cache"}],
        [set(MEMORY_TAGS), {"kv_cache"}],
        [{"kv_cache"}, {"weights"}],
    ]:
        for tags in stages:
            runner.controls.set_released(tags)
            assert (pool.tensor.nbytes == 0) == ("kv_cache" in tags)
        runner.controls.set_released(set())
        assert torch.equal(logits_of(runner), before)


def test_a_resume_without_memory_leaves_the_memory_released(runner, monkeypatch):
    before = logits_of(runner)
    runner.controls.set_released(set(MEMORY_TAGS))
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="cannot be resumed"):
        patch.setattr(type(runner._params), "reload", lambda _: torch.empty(2**48, device=runner.device))
        runner.controls.set_released(set())
    assert runner.pool.tensor.nbytes == 0
    runner.controls.set_released(set())
    assert torch.equal(logits_of(runner), before)


def part(name=NORM, dtype="float32", shape=(64,), data=bytes(256)):
    return TensorPart(info=TensorInfo(name=name, dtype=dtype, shape=shape), data=data)


EMBEDDING = {"shape": (320, 64), "dtype": "float16"}


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ([], "no tensors"),
        ([part(name="norm")], "no weight 'norm'"),
        ([part(dtype="int8")], "dtype 'int8'"),
        ([part(shape=(2**60,))], "has shape"),
        ([part(data=bytes(250))], "lacks 6 of its 256 bytes"),
        ([part(), TensorPart(data=b"0")], "more than its 256 bytes"),
        ([TensorPart(data=b"0")], "must have its info"),
        ([part(), part()], "twice"),
        (
            [
                part("lm_head.weight", data=bytes(40960), **EMBEDDING),
                part("model.embed_tokens.weight", data=b"1" * 40960, **EMBEDDING),
            ],
            "tied",
        ),
    ],
)
def test_a_bad_tensor_is_named(controls, parts, named):
    with pytest.raises(RequestError, match=named):
        gathered(controls, parts)


def test_some_weights_are_not_all(controls):
    assert not gathered(controls, [part()]).complete


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("llama", {}, "type llama"),
        ("qwen2", {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ("qwen2", {"rope_theta": 5.0}, "rope_theta"),
        ("qwen2", {"intermediate_size": 96}, "gate_proj.weight has shape"),
    ],
)
def test_a_folder_with_another_network_is_refused(controls, tmp_path, family, config, named):
    save_tiny_model(tmp_path, family, **TIED | config)
    with pytest.raises(RequestError, match=named):
        controls.stage_folder(tmp_path)


@pytest.mark.gpu
def test_a_full_release_gives_the_memory_back_to_the_driver(root, new):
    gc.collect()
    torch.cuda.empty_cache()
    at_start = torch.cuda.memory_reserved()  # the driver's count would include other processes
    runner = open_runner(root / "old", device="cuda", kv_tokens=2**25, chunk_tokens=16, max_adapters=2)
    taken = torch.cuda.memory_reserved() - at_start
    runner.controls.set_released(set(MEMORY_TAGS))
    assert torch.cuda.memory_reserved() - at_start < 0.1 * taken


SENDER = """
import sys, torch
from safetensors.torch import load_file
from kvbaton.trainer import share_weights

class Pipe:
    def update_weights(self, messages):
        print(messages[0].shared.SerializeToString().hex(), flush=True)
        return input()

share_weights(Pipe(), load_file(sys.argv[1], device="cuda"))
"""


@pytest.mark.gpu
def test_tensors_are_read_from_another_process_by_cuda_ipc(root, new, tmp_path):
    new.save_pretrained(tmp_path)
    command = [sys.executable, "-c", SENDER, tmp_path / "model.safetensors"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sender:
        runner = open_runner(root / "old", device="cuda", dtype="float32", chunk_tokens=16)
        shared = SharedTensors.FromString(bytes.fromhex(sender.stdout.readline()))
        with ThreadPoolExecutor(1) as thread:
            runner.controls.apply(thread.submit(runner.controls.stage_shared, shared).result())
        assert_serves(runner, new)
        quantized, expected = (
            open_runner(folder, device="cuda", dtype="bfloat16", weight_dtype="fp8", chunk_tokens=16)
            for folder in (root / "old", tmp_path)
        )
        quantized.controls.apply(quantized.controls.stage_shared(shared))
        assert (logits_of(quantized) - logits_of(expected)).norm() < 0.1 * logits_of(expected).norm()
        shared.tensors[-1].offset = 2**40
        with pytest.raises(RequestError, match="cannot lie at offset"):
            runner.controls.stage_shared(shared)
        shared.tensors[0].handle = b"short"
        with pytest.raises(RequestError, match="cannot be opened"):
            runner.controls.stage_shared(shared)
        sender.communicate("\n")
    assert sender.returncode == 0
