"""Runs inside vLLM, and gives its dummy weights the distribution of our random ones.

vLLM's own are all within 0.001 of zero. An FP8 KV cache then holds only zeros, attention is even, and a router with a
bias sends every token to the same experts. No real model gives the GPU such work.
"""

import zlib
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.model_loader import dummy_loader, register_model_loader


class Extension:
    """Naming this in `--worker-extension-cls` makes each vLLM worker import the module."""


@register_model_loader("dummy")
class NormalLoader(dummy_loader.DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for prefix, layer in model.named_modules():
            if (info := dummy_loader.get_layerwise_info(layer)).can_load():  # it is quantized while it loads
                with patch.object(dummy_loader, "initialize_single_dummy_weight", partial(_fill, prefix)):
                    self._process_online_quant_layer(layer, info)
            else:
                for name, parameter in layer.named_parameters(prefix, recurse=False):
                    _fill(name, parameter)


def _fill(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() and not tensor.is_meta and "scale" not in name:
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        tensor.data.normal_(float("norm" in name and name.endswith("weight")), 0.02, generator=generator)
