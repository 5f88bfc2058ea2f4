"""The indexer of DeepSeek sparse attention (DSA), which chooses the tokens that an MLA layer attends to."""

import torch.nn.functional as F
from torch import Tensor

from kvbaton.errors import StartupError

from ..kernels.mla_ref import LatentRope
from ..kernels.operands import Batch, Norm
from .build_context import BuildContext

_KEY_EPS = 1e-6


class Indexer:
    """Caches one small key for each token. Every TP rank has all of it, so that all choose alike."""

    def __init__(self, ctx: BuildContext, name: str, *, interleaved: bool) -> None:
        """`name` is the layer's."""
        name, self._count = f"{name}self_attn.indexer.", ctx.count("index_topk")
        heads, dim, self._rope_dim = map(ctx.count, ("index_n_heads", "index_head_dim", "qk_rope_head_dim"))
        if dim.bit_count() != 1 or dim <= max(8, self._rope_dim):
            raise StartupError(
                f"the config's index_head_dim must be a power of two above its qk_rope_head_dim and 8, not {dim}"
            )
        self._queries = ctx.linear(name, {"wq_b": heads * dim}, ctx.count("q_lora_rank"))
        self._key = ctx.linear(name, {"wk": dim}, ctx.hidden)
        self._weights = ctx.unquantized_linear(f"{name}weights_proj", heads, ctx.hidden)
        self._key_norm = [ctx.loader.tensor(f"{name}k_norm.{each}", dim) for each in ("weight", "bias")]
        self._rope = LatentRope(ctx.rotations(self._rope_dim), interleaved, None)
        self._rotate_and_store, self._choose = ctx.pair("mla").rotate_and_store, ctx.pair("indexer").choose
        self._kv = ctx.kv_layout.kv(name, range(1), dim, planes=1)

    def forward(
        self, x: Tensor, norm: Norm, latent_queries: Tensor, query_norm: Norm, batch: Batch
    ) -> Tensor:
        """Returns `indexer_ref.choose`'s positions. The scores' constant factors do not change their order."""
        key = self._key(x, batch.lora, norm)
        weight, bias = self._key_norm
        key = F.layer_norm(key, key.shape[1:], weight, bias, _KEY_EPS)
        queries = self._queries(latent_queries, batch.lora, query_norm).view(len(x), -1, key.shape[1])
        # The rotary dims come first here, and MLA's kernel takes them last.
        key, queries = key.roll(-self._rope_dim, -1), queries.roll(-self._rope_dim, -1)
        cache = self._kv.operands(batch)
        self._rotate_and_store(queries[..., -self._rope_dim :], key, self._rope, *cache)
        chosen = self._choose(queries, self._weights(x, batch.lora, norm), *cache, self._count)
        batch.shared(_latest)[:] = [chosen]
        return chosen


class SharedIndexer:
    """For a layer that attends to what the nearest indexer before it has chosen."""

    def forward(
        self, x: Tensor, norm: Norm, latent_queries: Tensor, query_norm: Norm, batch: Batch
    ) -> Tensor:
        return batch.shared(_latest)[0]


def _latest(_: Batch) -> list[Tensor]:
    return []
