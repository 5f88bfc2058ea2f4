"""MiniCPM4: Llama with three multipliers, and with a `sparse_config`, InfLLM-v2 attention."""

import math
from typing import Any

from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ...kernels.operands import Batch
from ...kernels.sparse_ref import COARSE, Sparsity
from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False}
_SPARSE_DEFAULTS = {
    "kernel_size": 32,
    "kernel_stride": 16,
    "init_blocks": 1,
    "block_size": 64,
    "window_size": 2048,
    "topk": 64,
    "dense_len": 8192,
    "use_nope": False,
}
_MOST_BLOCKS = 4096  # one program ranks them all


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    config = ctx.config
    vars(config).update(_DEFAULTS | vars(config))
    ctx.require("num_experts", None, 0)
    sparsity = read_sparsity(getattr(config, "sparse_config", None), checkpoint.context_length)
    biases = dict.fromkeys(("qkv_bias", "out_bias"), config.attention_bias)
    depth, layers = _number(config, "scale_depth") / math.sqrt(ctx.count("num_hidden_layers")), []
    for _, name in ctx.layers():
        attention = (
            SparseAttention(ctx, name, sparsity, **biases)
            if sparsity
            else Attention(ctx, name, ctx.rotations(), **biases)
        )
        layers.append(pre_norm_layer(ctx, name, attention, GatedMlp(ctx, name), depth))
    multipliers = Multipliers(
        _number(config, "scale_emb"), logits=_number(config, "dim_model_base") / ctx.hidden
    )
    return Decoder(ctx, layers, multipliers)


class SparseAttention(Attention):
    """InfLLM-v2: a query attends to the blocks of keys that score best against it."""

    def __init__(self, ctx: BuildContext, name: str, sparsity: Sparsity, **options: Any) -> None:
        super().__init__(ctx, name, ctx.rotations(), whole_groups=True, **options)
        if self.dim.bit_count() != 1 or not 16 <= self.dim <= 128 or self.heads > 16 * self.kv_heads:
            raise StartupError(
                "sparse attention needs a head size of 16, 32, 64 or 128 and at most 16 heads to a KV head, "
                f"not {self.dim} and {self.heads // self.kv_heads}"
            )
        self._sparsity = sparsity
        self._means = ctx.kv_layout.per_page(
            name, self.own_kv, sum(sparsity.slots(ctx.kv_layout.page_size)), self.dim
        )

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        return self.backend.attend_sparse(
            queries, *self.kv.operands(batch), self._means.view, self._sparsity, self.scale
        )


def read_sparsity(given: Any, context_length: int) -> Sparsity | None:
    """None if no query within the context would be sparse."""
    if given is None:
        return None
    if not isinstance(given, dict) or given.keys() - _SPARSE_DEFAULTS.keys():
        raise StartupError(
            f"the config's sparse_config must be an object with some of {', '.join(_SPARSE_DEFAULTS)}"
        )
    values = _SPARSE_DEFAULTS | given
    if values.pop("use_nope"):
        raise StartupError("sparse_config's use_nope is not supported")
    for field, value in values.items():
        if type(value) is not int or value < (-1 if field == "dense_len" else 0):
            raise StartupError(f"sparse_config's {field} must be a whole number, not {value!r}")
    stride, block = values["kernel_stride"], values["block_size"]
    if stride not in (4, 8, 16) or (values["kernel_size"], block) != (2 * stride, COARSE * stride):
        raise StartupError(
            "sparse_config's kernel_stride must be 4, 8 or 16, its kernel_size twice that, and its block_size 4 times"
        )
    local, rest = divmod(values["window_size"], block)
    if rest or values["topk"] <= values["init_blocks"] or values["topk"] + local < 2:
        raise StartupError(
            "sparse_config's window_size must be a multiple of block_size, and topk above init_blocks, "
            "so that at least two blocks are kept"
        )
    sparsity = Sparsity(stride, values["init_blocks"], local, values["topk"] + local, values["dense_len"])
    if context_length < sparsity.dense_below or context_length <= sparsity.kept_blocks * block:
        return None
    if context_length > _MOST_BLOCKS * block:
        raise StartupError(
            f"sparse attention takes up to {_MOST_BLOCKS * block} tokens; lower --context-length"
        )
    return sparsity


def _number(config: Any, field: str) -> float:
    value = getattr(config, field, 1)
    if not isinstance(value, int | float) or value <= 0:
        raise StartupError(f"the config's {field} must be a positive number, not {value!r}")
    return float(value)
