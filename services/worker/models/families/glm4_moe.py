"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.build_context import BuildContext
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from ..mtp import MtpLayout
from .deepseek_v3 import build, head_after


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    return build(BuildContext(checkpoint, loader), _attention)


def mtp_layout(target: BuildContext) -> MtpLayout:
    return head_after(target, _attention)


def _attention(ctx: BuildContext, name: str) -> Attention:
    config, rotations = ctx.config, ctx.rotations(partial=True)
    return Attention(ctx, name, rotations, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
