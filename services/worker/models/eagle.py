"""An EAGLE-3 draft: one layer that predicts the token after next, from the target's states and the next token."""

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.operands import Batch
from ..layers.attention import Attention
from ..layers.block import Residual
from ..layers.build_context import BuildContext
from ..layers.mlp import GatedMlp
from ..model_loader.sharded_loader import Loader

_UNNEEDED = {"t2d"}


class Eagle:
    """The draft model. Position i of its KV comes from the target's states at position i and from token i + 1."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, target: BuildContext) -> None:
        ctx = BuildContext(checkpoint, loader)
        self.aux_layers, self._ctx, self._kernels = _aux_layers(checkpoint, target), ctx, ctx.kernels
        _check(ctx, target)
        if not ctx.ranks.last_stage:
            return
        name, hidden = loader.stored("midlayer.", "layers.0."), ctx.hidden
        draft_vocabulary = getattr(ctx.config, "draft_vocab_size", None) or ctx.count("vocab_size")
        self._fuse = ctx.linear("", {"fc": hidden}, len(self.aux_layers) * target.hidden)
        self._token_norm, self._state_norm, mlp_norm = (
            ctx.norm(name + each) for each in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        bias = ctx.config.attention_bias
        self._attention = Attention(
            ctx, name, ctx.rotations(), inputs=2 * hidden, qkv_bias=bias, out_bias=bias, label="draft."
        )
        self._mlp, self._mlp_residual = GatedMlp(ctx, name, bias=ctx.config.mlp_bias), Residual(mlp_norm)
        self._norm, self._head = ctx.norm("norm"), ctx.linear("", {"lm_head": draft_vocabulary}, hidden)
        self._vocabulary, self._offsets, self.embedding = ctx.count("vocab_size"), None, None
        if draft_vocabulary < self._vocabulary or loader.has("d2t"):
            self._offsets = loader.tensor("d2t", draft_vocabulary, dtype=torch.int64)
        if loader.has("embed_tokens.weight"):
            self.embedding = loader.tensor("embed_tokens.weight", self._vocabulary, hidden)
        # Each page holds the draft's output for its latest token, so a KV transfer brings all that drafting needs.
        self.latest = ctx.kv_layout.per_page("draft.latest", range(1), hidden)
        if others := sorted(loader.unread() - _UNNEEDED):
            raise StartupError(f"the draft has a weight {others[0]}, which EAGLE-3 does not")

    def fuse(self, aux_states: Tensor) -> Tensor:
        """aux_states: [tokens, aux layers, the target's hidden]. Returns [tokens, hidden]."""
        return self._fuse(aux_states.flatten(1))

    def forward(self, states: Tensor, embedded: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        """Store the KV of each token, and return each row's last output, or `every` one.

        states: what `fuse` or this gave. It may be overwritten. embedded: of the tokens that follow.
        """
        kernels, attention = self._kernels, self._attention
        both = [kernels.rms_norm(embedded, self._token_norm), kernels.rms_norm(states, self._state_norm)]
        attended = attention.forward_projected(attention.qkv(torch.cat(both, 1)), batch)
        if batch.has_prefill and not every:
            states, attended = states.index_select(0, batch.last), attended.index_select(0, batch.last)
        Residual(self._state_norm).add(self._ctx, states, attended, attention.out, None)
        self._mlp.add(states, self._mlp_residual, None)
        return states

    def predict(self, outputs: Tensor) -> Tensor:
        """The likeliest token of the target's vocabulary for each, int32. Outputs may be stale bytes."""
        best = self._head(outputs, None, self._norm).argmax(1)
        if self._offsets is not None:
            best = best + self._offsets.index_select(0, best)
        return best.clamp(0, self._vocabulary - 1).int()


def _aux_layers(draft: Checkpoint, target: BuildContext) -> list[int]:
    """The target's layers whose inputs the draft reads. A config names the layers whose outputs those are."""
    depth = target.count("num_hidden_layers")
    named = (draft.config.get("eagle_config") or draft.config).get("eagle_aux_hidden_state_layer_ids")
    if not (named is None or (isinstance(named, list) and named and all(type(n) is int for n in named))):
        raise StartupError(
            f"the draft's eagle_aux_hidden_state_layer_ids must be a list of layers, not {named!r}"
        )
    aux_layers = [each + 1 for each in named] if named else [2, depth // 2, depth - 3]
    if not all(0 <= layer < depth for layer in aux_layers):
        raise StartupError(
            f"the draft reads the inputs of layers {aux_layers}, and the model has {depth} layers"
        )
    return aux_layers


def _check(draft: BuildContext, target: BuildContext) -> None:
    expected = getattr(draft.config, "target_hidden_size", None) or draft.hidden
    borrows = not draft.loader.has("embed_tokens.weight") and bool(draft.loader.stored_tensors)
    for what, theirs, ours in (
        ("vocabulary", draft.count("vocab_size"), target.count("vocab_size")),
        ("hidden size", expected, target.hidden),
        ("embedding width", draft.hidden if borrows else target.hidden, target.hidden),
    ):
        if theirs != ours:
            raise StartupError(f"the draft is for a {what} of {theirs}, and the model's is {ours}")
