"""Models with 4-bit weights, against `transformers` on the dequantized ones."""

import json
from collections import ChainMap
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton import trainer
from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.cluster.desired_state import MEMORY_TAGS
from kvbaton.config.parallel import ParallelSizes
from kvbaton.errors import RequestError, StartupError
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.protocol.scheduler_output import Extras
from kvbaton.worker.quantization.packing import Packing
from tests.tiny_four_bit import LAYOUTS, compressed, save_four_bit
from tests.tiny_models import save_tiny_adapter, save_tiny_model
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.distributed.together import Together
from tests.worker.quantization.test_fp8 import TOKENS, assert_computes, logits
from tests.worker.runner.driving import check_logits, logits_on_a_schedule, open_runner
from tests.worker.weights.test_weights import Fleet, gathered

DOWN, QUERY = "model.layers.1.mlp.down_proj.weight", "model.layers.0.self_attn.q_proj.weight"
# Its MLP is no multiple of most groups, and two ranks divide it within a block.
LLAMA = partial(save_tiny_model, family="llama", intermediate_size=352, attention_bias=True, mlp_bias=True)
EXPERTS = partial(FAMILIES["qwen3_moe"], moe_intermediate_size=32, intermediate_size=96)


def published(folder, layout, save=LLAMA, *arguments, **options):
    """A 4-bit checkpoint, and the model that it stands for."""
    save(folder / "float")
    quantized = save_four_bit(folder / "float", folder / "four", layout, *arguments, **options)
    return quantized, AutoModelForCausalLM.from_pretrained(folder / "float")


@torch.no_grad()
def rounded(model):
    """As --weight-dtype int4 holds it."""
    packing = Packing.of(QuantConfig("int4"))
    for weight in (each for name, each in model.named_parameters() if "proj" in name and each.ndim > 1):
        weight.copy_(packing.dequantize(packing.quantize(weight, weight.device), weight.shape[-1]))
    return model


def in_four_bits(runner):
    named = runner._params.named
    return {
        name.removesuffix("_codes") for name in named if name.endswith("_codes") and named[name].itemsize == 1
    }


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "blocks"])
def test_each_layout_stays_in_four_bits_and_matches_on_one_rank_and_two(tmp_path, layout):
    folder, model = published(tmp_path, layout, LLAMA, "proj|lm_head")
    assert_computes(runner := open_runner(folder), model)
    assert len(in_four_bits(runner)) == 15 and not runner._params.unused
    assert_computes(Together(folder, ParallelSizes(tp=2)), model)


@pytest.mark.parametrize(
    ("layout", "save"),
    [("gptq act-order", EXPERTS), ("modelopt", EXPERTS), ("blocks", partial(EXPERTS, fused=True))],
    ids=["act-order", "modelopt", "blocks"],
)
def test_experts_match_on_one_rank_and_two(tmp_path, layout, save):
    folder, model = published(tmp_path, layout, save, r"proj|mlp\.gate\.")
    assert_computes(runner := open_runner(folder), model)
    assert any("experts" in name for name in in_four_bits(runner))
    assert_computes(Together(folder, ParallelSizes(tp=2)), model)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "deepseek_v3"])
def test_the_rest_of_a_fused_group_stays_in_four_bits(tmp_path, family):
    modules = r"^(?!.*(visual|in_proj_[ab]|k_proj|q_a_proj|0\.mlp\.up_proj)).*proj"
    folder, model = published(tmp_path, "w4a16", FAMILIES[family], modules)
    assert_computes(runner := open_runner(folder), model)
    stored = [name for name in load_file(folder / "model.safetensors") if name.endswith("_packed")]
    assert {name for name in stored if "kv_b_proj" not in name} == {
        f"{name}_packed" for name in in_four_bits(runner)
    }


def test_modules_with_orders_of_their_own_are_multiplied_apart_and_refused_in_an_expert(tmp_path):
    folder, model = published(tmp_path / "dense", "gptq act-order", own_order="k_proj|up_proj")
    assert_computes(runner := open_runner(folder), model)
    assert len(in_four_bits(runner)) == 14
    with pytest.raises(StartupError, match="of one expert have different g_idx"):
        open_runner(published(tmp_path / "experts", "gptq act-order", EXPERTS, own_order="up_proj")[0])


def test_quantizing_at_load_gives_the_same_weights_to_any_ranks(tmp_path):
    model = rounded(EXPERTS(tmp_path))
    assert_computes(runner := open_runner(tmp_path, weight_dtype="int4"), model)
    assert_computes(Together(tmp_path, ParallelSizes(tp=2, pp=2), weight_dtype="int4"), model)
    assert runner.fingerprint["weight_dtype"] == "int4" and "lm_head.weight" not in in_four_bits(runner)


def test_random_weights_are_held_as_the_files_would_be(tmp_path):
    folder, _ = published(tmp_path, "w4a16", LLAMA, r"^(?!.*(k_proj|1\.mlp\.down)).*proj")
    ignore = ["lm_head", "re:.*k_proj", "model.layers.1.mlp.down_proj"]
    override = json.dumps({"quantization_config": compressed(32, ignore=ignore)})
    stored, random = (
        open_runner(folder, config_override=override, random_weights=each) for each in (False, True)
    )
    assert in_four_bits(random) == in_four_bits(stored) and random._params.nbytes == stored._params.nbytes
    assert logits(random).isfinite().all()


@pytest.mark.parametrize("save", [LLAMA, EXPERTS], ids=["dense", "experts"])
def test_an_adapter_applies_to_the_unsorted_inputs(tmp_path, save):
    folder, model = published(tmp_path, "gptq act-order", save)
    adapted = save_tiny_adapter(tmp_path / "adapter", model, 0, target_modules="all-linear")
    (runner := open_runner(folder, max_adapters=1)).controls.load_adapter(1, tmp_path / "adapter")
    rows = logits_on_a_schedule(runner, [TOKENS] * 2, [{0: 12, 1: 12}], [Extras(0), Extras(1)])
    for (_, _, got), oracle in zip(rows, (model, adapted), strict=True):
        torch.testing.assert_close(got, oracle(torch.tensor([TOKENS])).logits[0, -1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["gptq act-order", "modelopt"])
def test_a_folder_of_the_same_format_is_taken_as_it_is_and_passed_on_to_a_peer(tmp_path, layout):
    first, _ = published(tmp_path / "first", layout)
    second, model = published(tmp_path / "second", layout, seed=1)
    runner, peer, unquantized = open_runner(first), open_runner(first), open_runner(tmp_path / "first/float")
    runner.controls.set_released(set(MEMORY_TAGS))
    for each in (runner, unquantized):
        each.controls.apply(each.controls.stage_folder(second))
        each.controls.set_released(set())
        assert_computes(each, model)
    peer.controls.apply(staged := gathered(peer.controls, runner.controls.read_weights(None)))
    assert staged.complete and torch.equal(logits(peer), logits(runner))


def test_plain_weights_and_other_formats_are_rounded_in_an_update(tmp_path):
    LLAMA(tmp_path / "first")
    runner, model = open_runner(tmp_path / "first", weight_dtype="int4"), LLAMA(tmp_path / "second", seed=1)
    trainer.send_weights(Fleet(runner), load_file(tmp_path / "second/model.safetensors"), version="1")
    assert_computes(runner, rounded(model))
    for layout, oracle in (("mxfp4", rounded), ("gptq", lambda model: model)):
        folder, model = published(tmp_path / layout, layout)
        runner.controls.apply(runner.controls.stage_folder(folder))
        assert_computes(runner, oracle(model))


def test_an_update_that_would_part_what_belongs_together_is_refused(tmp_path):
    fleet = Fleet(open_runner(published(tmp_path, "gptq act-order")[0]))
    held = {
        DOWN + end: trainer.read_weight(fleet, DOWN + end) for end in ("_codes", "_code_scales", "_order")
    }
    for tensors, message in (
        ({f"{DOWN}_codes": held[f"{DOWN}_codes"]}, "must come together"),
        (held | {f"{DOWN}_order": held[f"{DOWN}_order"] + 1}, "does not list each input once"),
        (held | {f"{DOWN}_codes": held[f"{DOWN}_codes"].float()}, "the model's has 'uint8'"),
        ({DOWN: torch.zeros(64, 352, dtype=torch.uint8)}, "is not quantized to that"),
        ({DOWN.replace("weight", "qweight"): torch.zeros(44, 64, dtype=torch.int32)}, "only with its folder"),
        ({QUERY: torch.zeros(64, 64)}, "share an order of inputs"),
    ):
        with pytest.raises(RequestError, match=message):
            trainer.send_weights(fleet, tensors, version="1")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "save", "modules"),
    [
        ("awq", LLAMA, "proj|lm_head"),
        ("gptq act-order", EXPERTS, "proj"),
        ("modelopt", EXPERTS, "[qvonp]_proj"),
        ("mxfp4", LLAMA, "proj"),
    ],
    ids=["awq", "act-order", "modelopt", "mxfp4"],
)
def test_four_bits_in_graphs_match_also_after_a_sleep(tmp_path, layout, save, modules):
    # In float16 and with every expert chosen, so that rounding changes no routing.
    folder, model = published(tmp_path, layout, partial(save, num_experts_per_tok=8), modules)
    shapes = [BatchShape(1, 1, 1, 0), BatchShape(4, 4, 4, 0), BatchShape(128, 8, 4, 8)]
    check_logits(runner := open_runner(folder, shapes, device="cuda", dtype="float16"), model, tolerance=0.05)
    before = logits(runner)
    runner.steps.drop_graphs()  # as a sleep does, which would capture every shape on waking
    runner._params.offload()
    runner._params.reload()
    runner.steps.capture(shapes, False)
    assert torch.equal(logits(runner), before)


@pytest.mark.parametrize("stored", ["fused", "moe.experts"])
def test_gemma4_experts_load_as_quantizers_store_them(tmp_path, stored):
    """All in one packed tensor, or a module for each under the name that vLLM gives their block."""
    model, tensors = FAMILIES["gemma4"](tmp_path, moe_intermediate_size=32), {}
    config, write, group = LAYOUTS["w4a16"]
    for name, weight in model.state_dict().items():
        block, found, projection = name.partition("experts.")
        if not found:
            tensors[name] = weight.clone()
            continue
        kinds = projection.split("_")[:-1]
        parts = []
        for index, matrix in enumerate(weight.view(len(weight) * len(kinds), -1, weight.shape[2])):
            part, rounded_matrix = write(tuple(matrix.shape), torch.arange(matrix.shape[1]) // group)
            matrix.copy_(rounded_matrix)
            module = f"{block}{stored}.{index // len(kinds)}.{kinds[index % len(kinds)]}_proj"
            parts.append({module + end: each for end, each in part.items()} if stored != "fused" else part)
        for end in ("_packed", "_scale") if stored == "fused" else ():
            tensors[name + end] = torch.cat([part[f".weight{end}"] for part in parts]).view(
                *weight.shape[:2], -1
            )
        tensors |= ChainMap(*parts) if stored != "fused" else {}
    save_file({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    fields = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_computes(runner := open_runner(tmp_path), model)
    assert len(in_four_bits(runner)) == (10 if stored == "fused" else 60)
    runner.controls.apply(runner.controls.stage_folder(tmp_path))
    assert_computes(runner, model)
    assert_computes(Together(tmp_path, ParallelSizes(tp=2)), model)
