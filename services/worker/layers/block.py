"""A layer is a mixer and a feed-forward block, each on a branch off the residual stream."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..distributed.collectives import Ranks
from ..kernels.dispatch import Kernels
from ..kernels.operands import Batch, Linear, Norm
from .build_context import BuildContext


class Branch(NamedTuple):
    """x += scale * after(block(before(x)))"""

    before: Norm
    scale: float = 1.0
    after: Norm | None = None

    def join(self, kernels: Kernels, ranks: Ranks, x: Tensor, inner: Tensor, last: Linear) -> None:
        """Add a block's output to x, given this rank's columns of the block's last product and the input of that."""
        if self.after:
            kernels.add_norm(x, ranks.sum(kernels.product(inner, last)), self.after, self.scale)
        else:
            ranks.count_once(x)
            kernels.add_linear(x, inner, last, self.scale)
            ranks.sum(x)


class Mixer(Protocol):
    """Lets a token see those before it."""

    out: Linear

    def mix(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        """From x [tokens, hidden], which is not normed yet and must stay as it is, the contiguous input of `out`."""


class Feed(Protocol):
    """Works on each token alone. The last layer's gets only the last token of each row."""

    def add(self, x: Tensor, branch: Branch) -> None:
        """Add the branch's output to x [tokens, hidden]."""


class Layer(NamedTuple):
    mixer_branch: Branch
    mixer: Mixer
    feed_branch: Branch
    feed: Feed


def plain_layer(parts: BuildContext, name: str, mixer: Mixer, feed: Feed, scale: float = 1.0) -> Layer:
    """With a norm before each block, under Llama's names."""
    first, second = (parts.norm(name + each) for each in ("input_layernorm", "post_attention_layernorm"))
    return Layer(Branch(first, scale), mixer, Branch(second, scale), feed)
