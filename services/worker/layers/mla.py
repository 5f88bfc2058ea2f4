"""DeepSeek's multi-head latent attention (MLA)."""

import math

from torch import Tensor

from ..distributed.partition import scaled
from ..kernels.mla_ref import LatentRope
from ..kernels.mla_up import UpProjection
from ..kernels.operands import Batch, Norm
from .build_context import BuildContext
from .indexer import Indexer, SharedIndexer

_INNER_EPS = 1e-6  # of the norms within the block, whatever the config's is


class MLAttention:
    """All heads share one cached latent for each token, from which `kv_b_proj` makes their keys and values."""

    def __init__(self, ctx: BuildContext, name: str, indexer: Indexer | SharedIndexer | None = None) -> None:
        """`name` is the layer's."""
        self._indexer = indexer
        ctx.require("attention_bias", False)
        config, loader, name = ctx.config, ctx.loader, f"{name}self_attn."
        self._backend, self._rotate_and_store = ctx.attention, ctx.pair("mla").rotate_and_store
        heads = ctx.count("num_attention_heads")
        self.heads = len(own := ctx.ranks.heads(heads, "attention heads"))
        ctx.require("num_key_value_heads", heads)
        rank, rope_dim, nope, values = map(
            ctx.count, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        )

        def inner_norm(part: str, width: int) -> Norm:
            return Norm(loader.tensor(f"{name}{part}.weight", width), _INNER_EPS)

        first, self._query_up = {"q_proj": heads * (nope + rope_dim)}, None
        rows = dict.fromkeys(("q_proj", "q_b_proj"), (scaled(own, nope + rope_dim),))
        query_rank = self.heads * (nope + rope_dim)
        if config.q_lora_rank is not None:
            first = {"q_a_proj": (query_rank := ctx.count("q_lora_rank"))}
            up = ctx.linear(name, {"q_b_proj": heads * (nope + rope_dim)}, query_rank, rows=rows)
            self._query_up = inner_norm("q_a_layernorm", query_rank), up
        self._widths = [query_rank, rank + rope_dim]
        self._down = ctx.linear(name, first | {"kv_a_proj_with_mqa": rank + rope_dim}, ctx.hidden, rows=rows)
        self._rope = LatentRope(
            ctx.rotations(rope_dim),
            bool(getattr(config, "rope_interleave", True)),
            inner_norm("kv_a_layernorm", rank),
        )
        self._kv_up = ctx.unquantized_linear(
            f"{name}kv_b_proj", heads * (nope + values), rank, scaled(own, nope + values)
        )
        self._up = UpProjection(self._kv_up.weights.weight.view(self.heads, -1, rank), nope)
        self.out = ctx.linear(name, {"o_proj": ctx.hidden}, heads * values, columns=scaled(own, values))
        self._scale, rope = (nope + rope_dim) ** -0.5, config.rope_parameters
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            self._scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
        self.kv = ctx.kv_layout.kv(name, range(1), rank + rope_dim, planes=1)

    def forward(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        lora, kv_lora = batch.lora, self._kv_up.lora
        queries, compressed = self._down(x, lora, norm).split(self._widths, 1)
        chosen = None
        if self._query_up:
            (query_norm, query_up), queries = self._query_up, queries.contiguous()
            if self._indexer:
                chosen = self._indexer.forward(x, norm, queries, query_norm, batch)
            queries = query_up(queries, lora, query_norm)
        queries, cache = queries.unflatten(1, (self.heads, -1)), self.kv.operands(batch)
        self._rotate_and_store(queries[..., self._up.key_dim :], compressed, self._rope, *cache)
        up = self._up._replace(lora=(kv_lora, lora)) if lora and kv_lora else self._up
        return self._backend.attend_mla(queries, up, *cache, self._scale, chosen).flatten(1)
