"""Qwen's towers, M-RoPE and DeepStack in a runner, against transformers."""

import json
import math

import pytest
import torch

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import ModelSettings
from kvbaton.errors import StartupError
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.multimodal import tower
from kvbaton.worker.multimodal.qwen3_vl import Qwen3Tower
from kvbaton.worker.protocol.scheduler_output import Encode, SchedulerOutput, TowerStep
from tests.mesh.features import picture
from tests.tiny_fp8 import LAYOUTS, save_fp8
from tests.tiny_qwen_vl import FAMILIES, rewrite_weights, save_tiny_qwen_vl
from tests.worker.distributed.together import Together
from tests.worker.runner.driving import (
    DEVICES,
    Driver,
    imitate_graphs,
    logits_on_a_schedule,
    open_runner,
    random_tokens,
)


def showing(*sizes):
    images = [{"type": "image", "image": picture(seed, size)} for seed, size in enumerate(sizes)]
    return [{"role": "user", "content": [images[0], {"type": "text", "text": "and"}, *images[1:]]}]


CHATS = showing((59, 37), (9, 70), (150, 100)), showing((33, 33), (80, 16))
OUTPUT = random_tokens(6, vocabulary=250)
# Rows end within images and at their edges, and one of a single token lies within an image.
SCHEDULE = [{0: 7, 1: 12}, {1: 1, 0: 20}, {0: 60, 1: 15}, {0: 1, 1: 1}]


def check(runner, oracle, tolerance=2e-4):
    prompts, extras = zip(*map(oracle.for_runner, CHATS), strict=True)
    sequences = [[*prompt, *OUTPUT] for prompt in prompts]
    expected, reached = [oracle.logits(chat, OUTPUT) for chat in CHATS], {}
    rest = {slot: len(prompts[slot]) - sum(each[slot] for each in SCHEDULE) for slot in (0, 1)}
    schedule = [*SCHEDULE, rest, *[{0: 1, 1: 1}] * 3]
    for slot, position, logits in logits_on_a_schedule(runner, sequences, schedule, extras):
        torch.testing.assert_close(logits, expected[slot][position], atol=tolerance, rtol=tolerance)
        reached[slot] = position
    assert all(reached[slot] > len(prompts[slot]) for slot in reached)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, monkeypatch, family, device):
    monkeypatch.setitem(tower.PATCHES_AT_ONCE, device, 200)  # the largest image is worked on in pieces
    oracle, graphs = save_tiny_qwen_vl(tmp_path, family), [BatchShape(2, 2, 2, 0), BatchShape(32, 8, 2, 8)]
    check(
        open_runner(tmp_path, graphs, device=device, dtype="float32"),
        oracle,
        2e-4 if device == "cpu" else 2e-2,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_gpu_warms_up_and_queues_images_without_waiting(tmp_path, family):
    oracle = save_tiny_qwen_vl(tmp_path, family)
    runner = open_runner(tmp_path, device="cuda", dtype="float16", chunk_tokens=256, max_running=2)
    check(runner, oracle, 5e-2)
    tokens, extras = oracle.for_runner(showing((70, 90), (20, 20)))
    (driver := Driver(runner)).new_request(0, tokens, extras=extras)
    step = driver.step({0: tokens})
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = runner.launch(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.wait() and not output.faults()


def test_graphs_take_images_and_the_warm_up_leaves_nothing(tmp_path, monkeypatch):
    imitate_graphs(monkeypatch)
    oracle = save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    runner = open_runner(tmp_path, chunk_tokens=128, max_running=2, pacing=False)
    assert not runner.steps.mm_inputs._cache._features
    replayed, replay = [], runner.steps.graphs.replay
    runner.steps.graphs.replay = lambda shape, lora: replayed.append(shape) or replay(shape, lora)
    check(runner, oracle)
    # All but the largest step, and the one whose image tokens are all in rows of one token.
    assert [bool(shape.prefills) for shape in replayed] == [True] * 3 + [False] * 3
    text = [{"role": "user", "content": "Hi"}]
    tokens, _ = oracle.inputs(text)
    ((_, _, logits),) = logits_on_a_schedule(runner, [tokens], [{0: len(tokens)}])
    torch.testing.assert_close(logits, oracle.logits(text)[-1], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_vl", ParallelSizes(2, 2)), ("qwen3_vl_moe", ParallelSizes(1, 1, 2))]
)
def test_ranks_give_the_same(tmp_path, family, sizes):
    oracle = save_tiny_qwen_vl(tmp_path, family)
    check(Together(tmp_path, sizes), oracle)


def test_deepstack_must_end_in_the_first_stage(tmp_path):
    save_tiny_qwen_vl(tmp_path, "qwen3_vl")
    with pytest.raises(StartupError, match="first 2 layers, and with a pp size of 3 it can reach only 1"):
        Together(tmp_path, ParallelSizes(pp=3))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_an_fp8_checkpoint_keeps_its_tower_unquantized(tmp_path, monkeypatch, family):
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}  # square, as published ones are
    monkeypatch.setitem(LAYOUTS, "blocks", (config, "_scale_inv", (32, 32)))
    oracle = save_tiny_qwen_vl(source := tmp_path / "source", family)
    folder = save_fp8(source, tmp_path / "fp8", "blocks", skip="visual")
    (folder / "preprocessor_config.json").write_text((source / "preprocessor_config.json").read_text())
    oracle.model = type(oracle.model).from_pretrained(source)
    runner = open_runner(folder)
    assert runner._params.quantized and not any("visual" in name for name in runner._params.quantized)
    check(runner, oracle)


def test_slices_of_the_tower_add_up_and_features_last_while_they_are_kept(tmp_path, monkeypatch):
    oracle, runs, encode = save_tiny_qwen_vl(tmp_path, "qwen3_vl"), [], Qwen3Tower.encode
    monkeypatch.setattr(
        Qwen3Tower, "encode", lambda self, images: runs.append(len(images)) or encode(self, images)
    )
    runner, (tokens, extras) = open_runner(tmp_path), oracle.for_runner(CHATS[0])
    *small, large = extras.mm_inputs
    kept, work = frozenset(each.digest for each in extras.mm_inputs), runner.tower.shape.flops(large.length)
    rest, cache = large._replace(data=b""), runner.steps.mm_inputs._cache

    def run(*encodes, kept=kept):
        runner.launch(SchedulerOutput(tower=TowerStep(kept, encodes))).wait()

    def ask():
        (driver := Driver(runner)).new_request(0, tokens, extras=extras)
        found = runner.logits(driver.step({0: tokens}))[0]
        torch.testing.assert_close(found, oracle.logits(CHATS[0])[-1], atol=2e-4, rtol=2e-4)

    run(Encode(large, 0.3 * work))
    run(Encode(rest, 0.6 * work), *(Encode(each, math.inf) for each in small))
    assert 0.6 * work <= cache._paused.done < 0.9 * work
    run(Encode(rest, math.inf))
    ask(), ask()
    assert runs == [1, 2]
    run(kept=kept - {large.digest})
    ask()
    assert runs == [1, 2, 1]


def test_a_qwen3_5_without_a_tower_or_a_processor_serves_text(tmp_path):
    oracle, chat = save_tiny_qwen_vl(tmp_path, "qwen3_5"), [{"role": "user", "content": "Hi"}]
    (tokens, _), processor = oracle.inputs(chat), tmp_path / "preprocessor_config.json"
    identities = set()

    def serves_images(**options):
        runner = open_runner(tmp_path, **options)
        ((_, _, logits),) = logits_on_a_schedule(runner, [tokens], [{0: len(tokens)}])
        torch.testing.assert_close(logits, oracle.logits(chat)[-1], atol=2e-4, rtol=2e-4)
        identities.add(
            str(open_checkpoint(ModelSettings(model=str(tmp_path), **options), weights=False).identity())
        )
        return runner.tower is not None

    assert serves_images() and not serves_images(language_model_only=True)
    rewrite_weights(
        tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "visual" not in name}
    )
    assert not serves_images() and open_runner(tmp_path, random_weights=True).tower
    processor.write_text('{"patch_size": 5}')
    assert not serves_images()
    processor.unlink()
    assert not serves_images()
    assert len(identities) == 1  # stored sessions belong to it


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vision_config": {"out_hidden_size": 32}}, "gives 32 values.*--language-model-only"),
        ({"vision_config": {"hidden_act": "gelu"}}, "activation 'gelu' is not supported"),
        ({"text_config": {"rope_parameters": {"mrope_section": [1, 2, 3]}}}, "must divide 8 frequencies"),
    ],
)
def test_a_tower_that_cannot_work_is_refused(tmp_path, change, words):
    save_tiny_qwen_vl(tmp_path, "qwen2_5_vl")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {name: config[name] | change[name] for name in change})
    )
    with pytest.raises(StartupError, match=words):
        open_runner(tmp_path)
