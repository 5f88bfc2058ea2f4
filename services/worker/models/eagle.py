"""An EAGLE-3 draft: one layer that predicts the token after next, from the target's states and the next token."""

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.operands import Batch
from ..layers.attention import Attention
from ..layers.block import Branch
from ..layers.build_context import BuildContext
from ..layers.mlp import GatedMlp
from ..model_loader.sharded_loader import Loader

_UNNEEDED = {"t2d"}


class Eagle:
    """Slot i of its KV is of the target's states at position i, and of token i + 1."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, target: BuildContext) -> None:
        parts = BuildContext(checkpoint, loader)
        self.taps, self._ranks, self._kernels = tapped_layers(checkpoint, target), parts.ranks, parts.kernels
        _check(parts, target)
        if not parts.ranks.last_stage:
            return
        name, hidden = loader.stored("midlayer.", "layers.0."), parts.hidden
        known = getattr(parts.config, "draft_vocab_size", None) or parts.count("vocab_size")
        self._fuse = loader.linear("", {"fc": hidden}, len(self.taps) * target.hidden)
        self._token_norm, self._state_norm, feed_norm = (
            parts.norm(name + each) for each in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        bias = parts.config.attention_bias
        self._attention = Attention(
            parts, name, parts.rotations(), inputs=2 * hidden, qkv_bias=bias, out_bias=bias, label="draft."
        )
        self._feed, self._feed_branch = GatedMlp(parts, name, bias=parts.config.mlp_bias), Branch(feed_norm)
        self._norm, self._head = parts.norm("norm"), loader.linear("", {"lm_head": known}, hidden)
        self._vocabulary, self._offsets, self.embedding = parts.count("vocab_size"), None, None
        if known < self._vocabulary or loader.has("d2t"):
            self._offsets = loader.tensor("d2t", known, dtype=torch.int64)
        if loader.has("embed_tokens.weight"):
            self.embedding = loader.tensor("embed_tokens.weight", self._vocabulary, hidden)
        # Its output for the latest token in a page. So whatever moves pages moves all that drafting needs.
        self.latest = parts.storage.per_page("draft.latest", range(1), hidden)
        if others := sorted(loader.unread() - _UNNEEDED):
            raise StartupError(f"the draft has a weight {others[0]}, which EAGLE-3 does not")

    def fuse(self, tapped: Tensor) -> Tensor:
        """tapped: [tokens, taps, the target's hidden]. Returns [tokens, hidden]."""
        return self._kernels.product(tapped.flatten(1), self._fuse)

    def forward(self, states: Tensor, embedded: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        """Store the KV of each token, and return each row's last output, or `every` one.

        states: what `fuse` or this gave. It may be overwritten. embedded: of the tokens that follow.
        """
        kernels, attention = self._kernels, self._attention
        both = [kernels.rms_norm(embedded, self._token_norm), kernels.rms_norm(states, self._state_norm)]
        found = attention.mix_projected(kernels.product(torch.cat(both, 1), attention.qkv), batch)
        if len(batch.tiles) and not every:
            states, found = states.index_select(0, batch.last), found.index_select(0, batch.last)
        Branch(self._state_norm).join(kernels, self._ranks, states, found, attention.out)
        self._feed.add(states, self._feed_branch)
        return states

    def predict(self, outputs: Tensor) -> Tensor:
        """The likeliest token of the target's vocabulary for each, int32. Outputs may be stale bytes."""
        best = self._kernels.norm_linear(outputs, self._norm, self._head).argmax(1)
        if self._offsets is not None:
            best = best + self._offsets.index_select(0, best)
        return best.clamp(0, self._vocabulary - 1).int()


def tapped_layers(draft: Checkpoint, target: BuildContext) -> list[int]:
    """The target's layers whose inputs the draft reads. A config names them by the layers before."""
    depth = target.count("num_hidden_layers")
    named = (draft.config.get("eagle_config") or draft.config).get("eagle_aux_hidden_state_layer_ids")
    if not (named is None or (isinstance(named, list) and named and all(type(n) is int for n in named))):
        raise StartupError(
            f"the draft's eagle_aux_hidden_state_layer_ids must be a list of layers, not {named!r}"
        )
    taps = [each + 1 for each in named] if named else [2, depth // 2, depth - 3]
    if not all(0 <= tap < depth for tap in taps):
        raise StartupError(f"the draft reads the inputs of layers {taps}, and the model has {depth} layers")
    return taps


def _check(draft: BuildContext, target: BuildContext) -> None:
    expected = getattr(draft.config, "target_hidden_size", None) or draft.hidden
    borrows = not draft.loader.has("embed_tokens.weight") and draft.loader.stores_weights
    for what, theirs, ours in (
        ("vocabulary", draft.count("vocab_size"), target.count("vocab_size")),
        ("hidden size", expected, target.hidden),
        ("embedding width", draft.hidden if borrows else target.hidden, target.hidden),
    ):
        if theirs != ours:
            raise StartupError(f"the draft is for a {what} of {theirs}, and the model's is {ours}")
