"""Checkpoints with some modules in 4 bits and others in FP8, against `transformers` on the dequantized weights."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kvbaton import trainer
from kvbaton.checkpoint.quant_config import read_quant_configs
from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import RequestError, StartupError
from kvbaton.worker.kernels.operands import BatchShape
from tests import tiny_fp8
from tests.tiny_four_bit import compressed
from tests.tiny_hybrids import save_tiny
from tests.tiny_mixed import save_mixed
from tests.worker.distributed.together import Together
from tests.worker.quantization.test_four_bit import DOWN, LLAMA, QUERY, in_four_bits
from tests.worker.quantization.test_fp8 import assert_computes, held_in_fp8, logits
from tests.worker.runner.driving import check_logits, open_runner
from tests.worker.weights.test_weights import Fleet, gathered

NEMOTRON = partial(save_tiny, family="nemotron_h")
QWEN = partial(save_tiny, family="qwen3_5", intermediate_size=96)


def published(folder, save=LLAMA, tool="modelopt", seed=0):
    """A mixed checkpoint, and the model that it stands for."""
    save(folder / "float", seed=seed)
    mixed = save_mixed(folder / "float", folder / "mixed", tool, seed)
    return mixed, AutoModelForCausalLM.from_pretrained(folder / "float")


@pytest.mark.parametrize(
    ("save", "tool", "counts"),
    [(QWEN, "modelopt", (10, 10)), (NEMOTRON, "modelopt", (11, 12)), (LLAMA, "compressed-tensors", (7, 8))],
    ids=["qwen3_5", "nemotron_h", "compressed-tensors"],
)
def test_each_weight_keeps_its_format_with_files_and_without(tmp_path, save, tool, counts):
    folder, model = published(tmp_path, save, tool)
    assert_computes(runner := open_runner(folder), model)
    assert (len(in_four_bits(runner)), len(held_in_fp8(runner))) == counts
    assert open_runner(folder, random_weights=True)._params.nbytes == runner._params.nbytes
    assert_computes(Together(folder, ParallelSizes(tp=2)), model)


def test_updates_reach_both_formats(tmp_path):
    (first, _), (second, model) = (published(tmp_path / str(seed), seed=seed) for seed in range(2))
    runner, peer, unquantized = open_runner(first), open_runner(first), open_runner(tmp_path / "0/float")
    for each in (runner, unquantized):
        each.controls.apply(each.controls.stage_folder(second))
        assert_computes(each, model)
    peer.controls.apply(staged := gathered(peer.controls, runner.controls.read_weights(None)))
    assert staged.complete and torch.equal(logits(peer), logits(runner))

    plain, fleet = load_file(tmp_path / "0/float/model.safetensors"), Fleet(runner)
    trainer.send_weights(fleet, {QUERY: plain[QUERY], DOWN: torch.zeros_like(plain[DOWN])}, version="1")
    with torch.no_grad():
        model.get_parameter(DOWN).zero_()
        rounded = trainer.read_weight(fleet, QUERY).float() * trainer.read_weight(fleet, f"{QUERY}_scale")
        torch.testing.assert_close(rounded, plain[QUERY], rtol=1 / 16, atol=1e-4)
        model.get_parameter(QUERY).copy_(rounded)
    assert_computes(runner, model)
    for name, label in ((f"{QUERY}_scale", "FP8"), (f"{DOWN}_codes", "NVFP4")):
        with pytest.raises(RequestError, match=f"^{label} values of .* must come together"):
            trainer.send_weights(fleet, {name: trainer.read_weight(fleet, name)}, version="2")


@pytest.mark.gpu
def test_a_mix_in_graphs_stays_near_the_model(tmp_path):
    folder, model = published(tmp_path)
    shapes = [BatchShape(1, 1, 1, 0), BatchShape(4, 4, 4, 0), BatchShape(128, 8, 4, 8)]
    check_logits(open_runner(folder, shapes, device="cuda"), model, tolerance=0.5)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"lm_head": {"quant_algo": "NVFP4"}, "up_proj": {"quant_algo": "MXFP8"}}, "up_proj .* to MXFP8 by"),
        ({"up_proj": {"quant_algo": "NVFP4", "group_size": 32}}, "up_proj .* groups of 32"),
        ({}, "no quantized_layers"),
    ],
)
def test_other_mixes_are_refused_by_name(layers, message):
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    with pytest.raises(StartupError, match=message):
        read_quant_configs({"quantization_config": config})


@pytest.mark.parametrize(
    ("in_fp8", "in_int4"),
    [("re:.*q_proj", "Linear"), (QUERY.removesuffix(".weight"), "re:.*proj"), ("Linear", "re:.*down_proj")],
)
def test_of_two_groups_the_one_that_names_a_module_more_closely_has_it(in_fp8, in_int4):
    groups = {
        "fp8": tiny_fp8.compressed("channel")["config_groups"]["group_0"] | {"targets": [in_fp8]},
        "int4": compressed(32)["config_groups"]["group_0"] | {"targets": [in_int4]},
    }
    found = read_quant_configs({"quantization_config": compressed(32) | {"config_groups": groups}})
    assert [[each.method for each in found if each.covers(name)] for name in (QUERY, DOWN)] == [
        ["fp8"],
        ["int4"],
    ]
