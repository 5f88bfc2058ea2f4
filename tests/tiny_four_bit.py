"""Rewrites a checkpoint in the layouts of published 4-bit ones, with random codes.

Our readers equal each layout's own library (see tests/worker/quantization/test_layouts.py), and so check these writers.
"""

import json
import re
import zlib
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _bytes(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte().contiguous()


def _words(codes):
    return _bytes(F.pad(codes, (0, -codes.shape[-1] % 8))).flatten().view(torch.int32).view(len(codes), -1)


def _integers(shape, groups, symmetric):
    codes, count = torch.randint(16, shape), (shape[0], int(groups.max()) + 1)
    scales, zeros = (0.01 + 0.02 * torch.rand(count)).half(), torch.randint(7, 9, count)
    zeros = torch.full(count, 8) if symmetric else zeros
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales.float()[:, groups]


def _awq(shape, groups):
    codes, scales, zeros, weight = _integers(shape, groups, False)
    codes, zeros = (_words(each.T.unflatten(1, (-1, 4, 2)).mT.flatten(1)) for each in (codes, zeros))
    return {".qweight": codes, ".qzeros": zeros, ".scales": scales.T}, weight


def _gptq(shape, groups, less=1):
    codes, scales, zeros, weight = _integers(shape, groups, False)
    tensors = {".qweight": _words(codes).T, ".qzeros": _words(zeros.T - less), ".scales": scales.T}
    return tensors | {".g_idx": groups.int()}, weight


def _compressed(shape, groups, symmetric=True):
    codes, scales, zeros, weight = _integers(shape, groups, symmetric)
    tensors = {".weight_packed": _words(codes), ".weight_scale": scales, ".weight_shape": torch.tensor(shape)}
    if (groups.diff() < 0).any():
        tensors[".weight_g_idx"] = groups.int()
    return tensors | ({} if symmetric else {".weight_zero_point": _words(zeros.T).T}), weight


def _mxfp4(shape, groups):
    codes, scales = torch.randint(16, shape), torch.randint(121, 124, (*shape[:-1], int(groups.max()) + 1))
    weight = E2M1[codes] * (scales - 127).exp2()[..., groups]
    if len(shape) == 3:
        return {"_blocks": _bytes(codes).unflatten(-1, (-1, 16)), "_scales": scales.byte()}, weight
    return {".weight_packed": _bytes(codes), ".weight_scale": scales.byte()}, weight


def _nvfp4(shape, groups, modelopt=False):
    codes, factor = torch.randint(16, shape), (1 + torch.rand(())) * 1e-4
    scales = (448 * torch.rand(shape[0], int(groups.max()) + 1)).to(torch.float8_e4m3fn)
    tensors = {".weight_packed": _bytes(codes), ".weight_global_scale": 1 / factor[None]}
    if modelopt:
        tensors = {".weight": _bytes(codes), ".weight_scale_2": factor, ".input_scale": torch.ones(())}
    return tensors | {".weight_scale": scales}, E2M1[codes] * scales.float()[:, groups] * factor


def gptq(group_size, **fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size} | fields


def compressed(group_size, packing="pack-quantized", ignore=("lm_head",), **weights):
    weights = {
        "num_bits": 4,
        "strategy": "group" if group_size else "channel",
        "group_size": group_size,
    } | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": groups,
        "ignore": ignore,
    }


# The config, the writer, and the inputs of a group; None is all.
LAYOUTS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, _awq, 32),
    "gptq": (gptq(128), _gptq, 128),
    "gptq v2 channels": (gptq(-1, checkpoint_format="gptq_v2", desc_act=True), partial(_gptq, less=0), None),
    "gptq act-order": (gptq(32, desc_act=True), _gptq, 32),
    "w4a16": (compressed(32), _compressed, 32),
    "w4a16 act-order": (compressed(48, symmetric=False, actorder="group"), partial(_compressed, symmetric=False), 48),
    "mxfp4": (compressed(32, "mxfp4-pack-quantized", type="float"), _mxfp4, 32),
    "nvfp4": (compressed(16, "nvfp4-pack-quantized", type="float", strategy="tensor_group"), _nvfp4, 16),
    "modelopt": ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}, partial(_nvfp4, modelopt=True), 16),
    "blocks": ({"quant_method": "mxfp4"}, _mxfp4, 32),
}  # fmt: skip


def save_four_bit(source, folder, layout, modules="proj", *, seed=0, own_order="^$"):
    """Write `folder`, and leave in `source` the float32 weights that it stands for.

    With act-order, the modules of one parent share an order, as their inputs do, except for those of `own_order`.
    """
    config, write, group = LAYOUTS[layout]
    floats, quantized = load_file(source / "model.safetensors"), {}
    for name, weight in floats.items():
        if weight.ndim != 2 + (layout == "blocks") or not re.search(modules, name):
            quantized[name] = weight
            continue
        module, inputs = name.removesuffix(".weight"), weight.shape[-1]
        parent = module if re.search(own_order, module) else module.rpartition(".")[0]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed + zlib.crc32(parent.encode()))
            order = torch.randperm(inputs) if "act-order" in layout else torch.arange(inputs)
            torch.manual_seed(seed + zlib.crc32(name.encode()))
            tensors, floats[name] = write(tuple(weight.shape), order // (group or inputs))
        quantized |= {module + end: each.contiguous() for end, each in tensors.items()}
    folder.mkdir()
    save_file(quantized, folder / "model.safetensors")
    save_file(floats, source / "rounded")
    (source / "rounded").replace(source / "model.safetensors")
    fields = json.loads((source / "config.json").read_text())
    if layout == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        fields["quantization_config"] = config
    (folder / "config.json").write_text(json.dumps(fields))
    return folder
