"""Attention over pages of keys and values: to everything before, or within a sliding window."""

from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.partition import scaled
from ..kernels.operands import Batch, Norm, Rope
from ..model_loader.config import Product
from .build_context import BuildContext


class Attention:
    def __init__(
        self,
        parts: BuildContext,
        name: str,
        rotations: Tensor | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        scale: float | None = None,
        window: int = 0,
        inputs: int | None = None,
        whole_groups: bool = False,
        label: str = "",
    ) -> None:
        """`name` is the layer's. `rotations` may cover only the start of a head; None is no rope.

        gated: `q_proj` gives each head's query and then its gate, whose sigmoid multiplies the output.
        whole_groups: ranks that share a KV head each attend with all of its queries, and keep their own.
        label: tells its KV from that of another model's layer of the same name.
        """
        heads, kv_heads = parts.count("num_attention_heads"), parts.count("num_key_value_heads")
        if heads % kv_heads:
            raise StartupError(
                f"the config's {heads} attention heads are no multiple of its {kv_heads} KV heads"
            )
        own = parts.ranks.heads(heads, "attention heads")
        self.own_kv = parts.ranks.heads(kv_heads, "KV heads", shareable=True)
        asking = scaled(self.own_kv, heads // kv_heads) if whole_groups else own
        self.heads, self.kv_heads = len(asking), len(self.own_kv)
        self.kernels, self.dim = parts.kernels, parts.head_dim()
        self.scale = self.dim**-0.5 if scale is None else float(scale)
        query_norm, key_norm = (
            parts.norm(f"{name}self_attn.{part}", self.dim) if qk_norm else None
            for part in ("q_norm", "k_norm")
        )
        self.rope = Rope(rotations, query_norm, key_norm, gated)
        queries, keys = heads * self.dim, kv_heads * self.dim
        qkv = {"self_attn.q_proj": queries * (1 + gated), "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        runs = scaled(asking, self.dim * (1 + gated)), *[scaled(self.own_kv, self.dim)] * 2
        rows: dict[str, tuple[range, ...]] = {part: (run,) for part, run in zip(qkv, runs, strict=True)}
        self.products = [
            Product(qkv, inputs or parts.hidden, qkv_bias, rows),
            Product({"self_attn.o_proj": parts.hidden}, queries, out_bias, columns=scaled(own, self.dim)),
        ]
        self._kept = None if asking == own else scaled(own, self.dim, -asking.start * self.dim)
        self.qkv, self.out = (parts.loader.linear(name, *product) for product in self.products)
        covers = window >= parts.checkpoint.context_length
        self.kv = parts.storage.kv(label + name, self.own_kv, self.dim, window=0 if covers else window)

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.mix_projected(self.kernels.norm_linear(x, norm, self.qkv), batch)

    def mix_projected(self, qkv: Tensor, batch: Batch) -> Tensor:
        found = self.attend(self.kernels.rotate_and_store(qkv, self.rope, *self.kv.place(batch)), batch)
        if self.rope.gated:
            gates = qkv.view(len(qkv), -1, self.dim)[:, 1 : 2 * self.heads : 2]
            found.view(gates.shape).mul_(gates.sigmoid())
        return found[:, self._kept.start : self._kept.stop].contiguous() if self._kept else found

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """queries: [tokens, heads, dim], strided. The step's KV is stored. Returns [tokens, heads * dim]."""
        return self.kernels.attend(queries, *self.kv.place(batch), self.scale, self.kv.window)
