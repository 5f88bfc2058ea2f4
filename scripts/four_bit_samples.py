"""Writes one small weight in each 4-bit layout, as that layout's own library packs and dequantizes it.

The tests compare our readers with the result, so that they need none of the libraries. In an environment of its own:

    pip install autoawq==0.2.9 auto-round==0.16.1 nvidia-modelopt==0.49.0 compressed-tensors==0.20.1
    python scripts/four_bit_samples.py awq auto_round modelopt compressed gpt_oss
    pip install gptqmodel==7.3.4 compressed-tensors==0.12.2  # later releases have no g_idx
    python scripts/four_bit_samples.py gptq compressed_act_order

Each run replaces its own samples in the file, and keeps the others.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

PATH = Path(__file__).parent.parent / "tests/worker/quantization/samples.safetensors"


class Sample(NamedTuple):
    name: str
    config: dict[str, Any]  # the quantization_config
    tensors: dict[str, Tensor]  # of the module "layer"
    dequantized: Tensor  # [outputs, inputs]


def _linear(outputs: int, inputs: int) -> torch.nn.Linear:
    """The first row is positive, so its zero points are 0."""
    layer = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    layer.weight.normal_().mul_(torch.rand(outputs, 1) * (1 + torch.arange(inputs) // 16 % 3) / 20)[0].abs_()
    return layer


def _ranges(weight: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's lowest and highest value, [outputs, groups], with 0 among them."""
    zeros, at = weight.new_zeros(len(weight), int(groups.max()) + 1), groups.long().expand_as(weight)
    return zeros.scatter_reduce(1, at, weight, "amin"), zeros.scatter_reduce(1, at, weight, "amax")


def _scales_and_zeros(weight: Tensor, groups: Tensor, symmetric: bool = False) -> tuple[Tensor, Tensor]:
    low, high = _ranges(weight, groups)
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 14).half().float()
    return scales, torch.full_like(scales, 8) if symmetric else (-low / scales).ceil()


def awq() -> Iterator[Sample]:
    packer, unpack = import_module("awq.modules.linear.gemm"), import_module("awq.utils.packing_utils")
    for group in (32, 128):
        scales, zeros = _scales_and_zeros(
            (layer := _linear(32, 2 * group)).weight, torch.arange(2 * group) // group
        )
        packed = packer.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
        weight = unpack.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
        config = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group,
            "version": "gemm",
            "zero_point": True,
        }
        yield Sample(f"awq {group}", config, packed.state_dict(), weight)


def gptq() -> Iterator[Sample]:
    kernels, convert = (
        import_module("gptqmodel.nn_modules.qlinear.torch"),
        import_module("gptqmodel.utils.model"),
    )
    for layout, group, symmetric, act_order, inputs in (
        ("gptq", 128, True, False, 160),
        ("gptq", 32, False, True, 96),
        ("gptq", -1, False, False, 160),
        ("gptq_v2", 64, False, True, 160),
    ):
        groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // (
            group if group > 0 else inputs
        )
        scales, zeros = _scales_and_zeros((layer := _linear(32, inputs)).weight, groups, symmetric)
        config = {"bits": 4, "group_size": group, "sym": symmetric, "desc_act": act_order}
        packed = kernels.TorchLinear(**config, in_features=inputs, out_features=32, register_buffers=True)
        packed.pack_original(layer, scales, zeros, groups.int())
        packed.post_init()
        weight = packed.dequantize_weight().T
        if layout == "gptq":
            convert.convert_gptq_v2_to_v1_format_module(
                packed, import_module("gptqmodel").QuantizeConfig(**config)
            )
        tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
        yield Sample(
            f"{layout} {group}",
            config | {"quant_method": "gptq", "checkpoint_format": layout},
            tensors,
            weight,
        )


def auto_round() -> Iterator[Sample]:
    for packing, module in (("auto_round:auto_gptq", "qlinear_torch_zp"), ("auto_round", "qlinear_torch")):
        scales, zeros = _scales_and_zeros(
            (layer := _linear(32, 96)).weight, torch.arange(96) // 32, symmetric=True
        )
        packed = import_module(f"auto_round_extension.torch.{module}").QuantLinear(4, 32, 96, 32, False)
        packed.device = "cpu"
        packed.pack(layer, scales * (1 - torch.arange(32) % 2 * 2)[:, None], zeros, None, "cpu")
        config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "packing_format": packing}
        yield Sample(packing, config, packed.state_dict(), packed(torch.eye(96).half()).T)


def _compressed_config(packing: str, arguments: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": json.loads(arguments.model_dump_json())}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"group_0": group}}


def compressed() -> Iterator[Sample]:
    schemes, helpers = (import_module(f"compressed_tensors.quantization{end}") for end in ("", ".utils"))
    integers = partial(schemes.QuantizationArgs, num_bits=4, type="int")
    for name, packing, shape, arguments in (
        ("symmetric 32", "pack-quantized", (16, 96), integers(group_size=32)),
        ("symmetric 128", "pack-quantized", (16, 256), integers(group_size=128)),
        ("asymmetric 64", "pack-quantized", (12, 192), integers(group_size=64, symmetric=False)),
        ("channels", "pack-quantized", (12, 140), integers(group_size=-1, symmetric=False)),
        ("nvfp4", "nvfp4-pack-quantized", (16, 144), schemes.preset_name_to_scheme("NVFP4A16", []).weights),
        ("mxfp4", "mxfp4-pack-quantized", (16, 160), schemes.preset_name_to_scheme("MXFP4A16", []).weights),
    ):  # fmt: skip
        tensors = {"weight": (weight := _linear(*shape).weight.data.bfloat16())}
        low, high = _ranges(
            weight, torch.arange(shape[1]) // (shape[1] if name == "channels" else arguments.group_size)
        )
        if name == "nvfp4":
            tensors["weight_global_scale"] = helpers.generate_gparam(low.min(), high.max())
        tensors["weight_scale"], tensors["weight_zero_point"] = helpers.calculate_qparams(
            low, high, arguments, tensors.get("weight_global_scale")
        )
        scheme = schemes.QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = import_module("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(
            packing
        )
        tensors = compressor.compress(tensors, scheme)
        weight = compressor.decompress(tensors, scheme)["weight"]
        yield Sample(f"compressed {name}", _compressed_config(packing, arguments), tensors, weight)


def compressed_act_order() -> Iterator[Sample]:
    schemes, helpers = (import_module(f"compressed_tensors.quantization{end}") for end in ("", ".utils"))
    arguments = schemes.QuantizationArgs(num_bits=4, type="int", group_size=64, actorder="group")
    weight, groups = _linear(16, 192).weight.data.bfloat16(), (torch.randperm(192) // 64).int()
    scales, _ = helpers.calculate_qparams(*_ranges(weight, groups), arguments)
    compressor = import_module("compressed_tensors.compressors").PackedQuantizationCompressor()
    tensors = compressor.compress_weight(weight, scales, arguments, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    weight = compressor.decompress_weight(tensors, arguments)
    yield Sample("compressed act-order", _compressed_config("pack-quantized", arguments), tensors, weight)


def modelopt() -> Iterator[Sample]:
    packed, scales, factor = import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor.quantize(
        _linear(16, 144).weight.data, 16
    )
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    weight = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    yield Sample("modelopt", {"quant_algo": "NVFP4", "group_size": 16}, tensors, weight)


def gpt_oss() -> Iterator[Sample]:
    """`transformers` packs these only on a GPU, but any bytes are valid."""
    blocks, scales = torch.randint(256, (3, 8, 5, 16)).byte(), torch.randint(115, 131, (3, 8, 5)).byte()
    weight = import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors(blocks, scales).mT
    yield Sample(
        "gpt-oss", {"quant_method": "mxfp4"}, {"weight_blocks": blocks, "weight_scales": scales}, weight
    )


def main() -> None:
    tensors, configs = {}, {}
    if PATH.exists():
        with safe_open(PATH, "pt") as file:
            tensors, configs = (
                {name: file.get_tensor(name).clone() for name in file.offset_keys()},
                file.metadata(),
            )
    for maker in sys.argv[1:]:
        torch.manual_seed(0)
        for name, config, own, dequantized in globals()[maker]():
            own = {f"layer.{end}": each for end, each in own.items()} | {"dequantized": dequantized}
            tensors = {key: each for key, each in tensors.items() if not key.startswith(f"{name}/")}
            tensors |= {f"{name}/{key}": each.detach().contiguous() for key, each in own.items()}
            configs[name] = json.dumps(config)
    save_file(tensors, PATH, configs)


if __name__ == "__main__":
    main()
