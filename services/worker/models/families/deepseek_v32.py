"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, in which an indexer chooses the tokens that each query attends to."""

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ...layers.build_context import BuildContext
from ...layers.indexer import Indexer, SharedIndexer
from ...layers.mla import MLAttention
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from ..mtp import MtpLayout
from .deepseek_v3 import build, head_after


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    ctx.require("rope_interleave", True, None)
    ctx.require("indexer_rope_interleave", ctx.config.model_type == "glm_moe_dsa", None)
    if _shares(ctx, first := ctx.layers()[0][1]):
        raise StartupError(
            f"{first.rstrip('.')} uses the indexer of an earlier layer, so it cannot be the first of a pipeline stage"
        )
    return build(ctx, _attention)


def mtp_layout(target: BuildContext) -> MtpLayout:
    return head_after(target, _attention)


def _attention(ctx: BuildContext, name: str) -> MLAttention:
    if _shares(ctx, name):
        return MLAttention(ctx, name, SharedIndexer())
    return MLAttention(ctx, name, Indexer(ctx, name, interleaved=ctx.config.model_type == "glm_moe_dsa"))


def _shares(ctx: BuildContext, name: str) -> bool:
    index = int(name.split(".")[-2])
    return (getattr(ctx.config, "indexer_types", None) or [])[index : index + 1] == ["shared"]
