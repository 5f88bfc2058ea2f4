"""Rewrites a checkpoint as NVIDIA publishes Qwen3.6: the MLPs and the head in NVFP4, and the rest in FP8."""

import json
import re

from safetensors.torch import load_file, save_file

from tests import tiny_four_bit, tiny_fp8

FOUR_BIT = r"(mlp|experts).*proj|lm_head"
_UNQUANTIZED = r"visual|in_proj_[ab]\b"


def save_mixed(source, folder, tool="modelopt", seed=0):
    """Write `folder`, and leave in `source` the float32 weights that it stands for."""
    four_bit, fp8 = ("modelopt", "tensors") if tool == "modelopt" else ("nvfp4", "channels")
    first = tiny_four_bit.save_four_bit(
        source, source / "4", four_bit, f"^(?!.*visual).*({FOUR_BIT})", seed=seed
    )
    tiny_fp8.save_fp8(source, folder, fp8, f"{FOUR_BIT}|{_UNQUANTIZED}")
    in_four, in_fp8 = (load_file(each / "model.safetensors") for each in (first, folder))
    tensors = {name: each for name, each in in_fp8.items() if not re.search(FOUR_BIT, name)}
    tensors |= {name: each for name, each in in_four.items() if re.search(FOUR_BIT, name)}
    save_file(tensors, folder / "mixed")
    (folder / "mixed").replace(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = (_modelopt if tool == "modelopt" else _compressed)(modules)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _modelopt(modules):
    layers = {name: {"quant_algo": "W4A16_NVFP4" if re.search(FOUR_BIT, name) else "FP8"} for name in modules}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _compressed(modules):
    named = {
        "targets": [name for name in modules if not re.search(FOUR_BIT, name)],
        "format": "float-quantized",
    }
    config = tiny_four_bit.LAYOUTS["nvfp4"][0]
    groups = {
        "group_0": tiny_fp8.compressed("channel")["config_groups"]["group_0"] | named,
        "group_1": config["config_groups"]["group_0"] | {"format": config["format"]},
    }
    ignored = [f"re:.*({_UNQUANTIZED})", "re:.*gate$"]
    return config | {"format": "mixed-precision", "config_groups": groups, "ignore": ignored}
