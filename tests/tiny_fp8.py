"""Rewrites a checkpoint in the layouts of published FP8 ones."""

import json
import re

import torch
from safetensors.torch import load_file, save_file


def compressed(strategy, **weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


# The config, what ends a scale's name, and the rows and columns that share a scale; None is all.
LAYOUTS = {
    "blocks": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 32]}, "_scale_inv", (24, 32)),
    "blocks of 128": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, None)),
    "channels": (compressed("channel"), "_scale", (1, None)),
    "compressed blocks": (compressed("block", block_structure=[32, 64]), "_scale", (32, 64)),
}


def save_fp8(source, folder, layout, skip="^$"):
    """Write `folder` in FP8, and leave in `source` the float32 weights that it stands for."""
    config, suffix, block = LAYOUTS[layout]
    floats, quantized = load_file(source / "model.safetensors"), {}
    for name, weight in floats.items():
        if weight.ndim < 2 or "proj" not in name or re.search(skip, name):
            quantized[name] = weight
            continue
        rows, columns = (each or size for each, size in zip(block, weight.shape[-2:], strict=True))
        values = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        scales = torch.empty(
            *weight.shape[:-2], -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns)
        )
        for down, across in torch.cartesian_prod(*map(torch.arange, scales.shape[-2:])).tolist():
            at = ..., slice(down * rows, (down + 1) * rows), slice(across * columns, (across + 1) * columns)
            scale = weight[at].abs().amax((-2, -1), keepdim=True) / 448
            scales[..., down, across], values[at] = scale[..., 0, 0], (weight[at] / scale).clamp(-448, 448)
            weight[at] = values[at].float() * scale
        quantized |= {name: values, name + suffix: scales.squeeze() if layout == "tensors" else scales}
        if layout == "tensors":
            quantized[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    folder.mkdir()
    save_file(quantized, folder / "model.safetensors")
    save_file(floats, source / "rounded")
    (source / "rounded").replace(source / "model.safetensors")
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
