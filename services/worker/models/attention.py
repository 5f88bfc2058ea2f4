"""Attention over pages of keys and values: to everything before, or within a sliding window."""

from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.operands import Batch, Norm, Rope
from .config import Product
from .parts import Parts


class Attention:
    def __init__(
        self,
        parts: Parts,
        name: str,
        rotations: Tensor | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        gated: bool = False,
        scale: float | None = None,
        window: int = 0,
    ) -> None:
        """`name` is the layer's. `rotations` may cover only the start of a head; None is no rope.

        gated: `q_proj` gives each head's query and then its gate, whose sigmoid multiplies the output.
        """
        self.heads, self.kv_heads = parts.count("num_attention_heads"), parts.count("num_key_value_heads")
        if self.heads % self.kv_heads:
            raise StartupError(
                f"the config's {self.heads} attention heads are no multiple of its {self.kv_heads} KV heads"
            )
        self.kernels, self.dim = parts.kernels, parts.head_dim()
        self.scale = self.dim**-0.5 if scale is None else float(scale)
        query_norm, key_norm = (
            parts.norm(f"{name}self_attn.{part}", self.dim) if qk_norm else None
            for part in ("q_norm", "k_norm")
        )
        self.rope = Rope(rotations, query_norm, key_norm, gated)
        queries, keys = self.heads * self.dim, self.kv_heads * self.dim
        qkv = {"self_attn.q_proj": queries * (1 + gated), "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self.products = [
            Product(qkv, parts.hidden, qkv_bias),
            Product({"self_attn.o_proj": parts.hidden}, queries, out_bias),
        ]
        self.qkv, self.out = (parts.loader.linear(name, *product) for product in self.products)
        covers = window >= parts.checkpoint.context_length
        self.kv = parts.storage.kv(self.kv_heads, self.dim, window=0 if covers else window)

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.mix_projected(self.kernels.norm_linear(x, norm, self.qkv), batch)

    def mix_projected(self, qkv: Tensor, batch: Batch) -> Tensor:
        found = self.attend(self.kernels.rotate_and_store(qkv, self.rope, *self.kv.place(batch)), batch)
        if self.rope.gated:
            gates = qkv.view(len(qkv), -1, self.dim)[:, 1 : 2 * self.heads : 2]
            found.view(gates.shape).mul_(gates.sigmoid())
        return found

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        """queries: [tokens, heads, dim], strided. The step's KV is stored. Returns [tokens, heads * dim]."""
        return self.kernels.attend(queries, *self.kv.place(batch), self.scale, self.kv.window)
