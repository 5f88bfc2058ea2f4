"""DeepSeek's latent attention. Keys and values are never expanded: their matrices go onto the queries and outputs."""

import math

from torch import Tensor

from ..distributed.partition import scaled
from ..kernels.latent_ref import LatentRope
from ..kernels.operands import Batch, Norm
from ..model_loader.safetensors_reader import Part
from .build_context import BuildContext

_INNER_EPS = 1e-6  # of the norms within the block, whatever the config's is


class LatentAttention:
    def __init__(self, parts: BuildContext, name: str) -> None:
        """`name` is the layer's."""
        parts.require("attention_bias", False)
        config, loader, name = parts.config, parts.loader, f"{name}self_attn."
        self._kernels, self._latent = parts.kernels, parts.pair("latent")
        heads = parts.count("num_attention_heads")
        self.heads = len(own := parts.ranks.heads(heads, "attention heads"))
        parts.require("num_key_value_heads", heads)
        rank, turned, plain, values = map(
            parts.count, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )

        def inner_norm(part: str, width: int) -> Norm:
            return Norm(loader.tensor(f"{name}{part}.weight", width), _INNER_EPS)

        first, self._query_up = {"q_proj": heads * (plain + turned)}, None
        rows = dict.fromkeys(("q_proj", "q_b_proj"), (scaled(own, plain + turned),))
        query_rank = self.heads * (plain + turned)
        if config.q_lora_rank is not None:
            first = {"q_a_proj": (query_rank := parts.count("q_lora_rank"))}
            up = loader.linear(name, {"q_b_proj": heads * (plain + turned)}, query_rank, rows=rows)
            self._query_up = inner_norm("q_a_layernorm", query_rank), up
        self._widths = [query_rank, rank + turned]
        self._down = loader.linear(
            name, first | {"kv_a_proj_with_mqa": rank + turned}, parts.hidden, rows=rows
        )
        self._rope = LatentRope(
            parts.rotations(turned), bool(config.rope_interleave), inner_norm("kv_a_layernorm", rank)
        )
        both = loader.part(
            f"{name}kv_b_proj.weight",
            Part((heads * (plain + values), rank), 0, (scaled(own, plain + values),)),
        )
        self._of_keys, self._of_values = both.view(self.heads, -1, rank).split([plain, values], 1)
        self.out = loader.linear(name, {"o_proj": parts.hidden}, heads * values, columns=scaled(own, values))
        self._scale, rope = (plain + turned) ** -0.5, config.rope_parameters
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            self._scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
        self.kv = parts.storage.kv(name, range(1), rank + turned, planes=1)

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        queries, compressed = self._kernels.norm_linear(x, norm, self._down).split(self._widths, 1)
        if self._query_up:
            queries = self._kernels.norm_linear(queries.contiguous(), *self._query_up)
        queries, place = queries.unflatten(1, (self.heads, -1)), self.kv.place(batch)
        plain, rotary = queries.tensor_split([self._of_keys.shape[1]], 2)
        self._latent.rotate_and_store(rotary, compressed, self._rope, *place)
        found = self._latent.attend(_by_head(plain, self._of_keys), rotary, *place, self._scale)
        return _by_head(found, self._of_values.mT).contiguous().flatten(1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]"""
    return x.transpose(0, 1).bmm(matrices).transpose(0, 1)
