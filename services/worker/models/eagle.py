"""An EAGLE-3 draft: a small decoder that reads the states of a few of the target's layers."""

from typing import Any

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.operands import Batch
from ..layers.attention import Attention
from ..layers.block import Layer, pre_norm_layer
from ..layers.build_context import BuildContext
from ..layers.mlp import GatedMlp
from ..model_loader.sharded_loader import Loader
from .decoder import Decoder
from .draft import Draft

_FOR_TRAINING = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight"}


class Eagle(Draft):
    """Its first layer attends from the normed embedding and state side by side. Any further ones are ordinary."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, target: Decoder) -> None:
        ctx, config = BuildContext(checkpoint, loader), checkpoint.config
        self.aux_layers = _aux_layers(config, target.depth)
        self._ctx, self._kernels, self._target = ctx, ctx.kernels, target
        _check(ctx, target.ctx)
        if not ctx.ranks.last_stage:
            return
        first, hidden, count = loader.stored("midlayer.", "layers.0."), ctx.hidden, len(self.aux_layers)
        self._aux_norms = []  # of equal parts of the auxiliary states
        if config.get("norm_before_fc"):
            self._aux_norms = [ctx.norm("input_norm", count * target.hidden)]
        elif config.get("fc_norm"):
            self._aux_norms = [ctx.norm(f"fc_norm.{at}", target.hidden) for at in range(count)]
        self._fuse = ctx.linear("", {"fc": hidden}, count * target.hidden)
        self._state_norm = ctx.norm(f"{first}hidden_norm")
        self._normed_residual, self._normed_output = map(config.get, ("norm_before_residual", "norm_output"))
        self._attention = _attention(ctx, first, 0)
        self._layers = [_layer(ctx, first, self._attention)]
        for index in range(1, ctx.count("num_hidden_layers")):
            self._layers.append(_layer(ctx, name := f"layers.{index}.", _attention(ctx, name, index)))
        self._vocabulary, self._offsets, self._embedding = ctx.count("vocab_size"), None, None
        draft_vocabulary = config.get("draft_vocab_size") or self._vocabulary
        self._norm, self._head = ctx.norm("norm"), ctx.linear("", {"lm_head": draft_vocabulary}, hidden)
        if draft_vocabulary < self._vocabulary or loader.has("d2t"):
            self._offsets = loader.tensor("d2t", draft_vocabulary, dtype=torch.int64)
        if loader.has("embed_tokens.weight"):
            self._embedding = loader.tensor("embed_tokens.weight", self._vocabulary, hidden)
        self.keep_latest(ctx.kv_layout, hidden)
        if others := sorted(loader.unread() - _FOR_TRAINING):
            raise StartupError(f"the draft has a weight {others[0]}, which its config does not call for")

    def embed(self, tokens: Tensor) -> Tensor:
        table = self._embedding
        return self._target.embed(tokens) if table is None else table.index_select(0, tokens)

    def fuse(self, aux_states: Tensor) -> Tensor:
        joined = aux_states.flatten(1)
        if norms := self._aux_norms:
            parts = zip(joined.chunk(len(norms), 1), norms, strict=True)
            joined = torch.cat([self._kernels.rms_norm(part.contiguous(), norm) for part, norm in parts], 1)
        return self._fuse(joined)

    def forward(self, states: Tensor, embedded: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        kernels, first = self._kernels, self._layers[0]
        normed = kernels.rms_norm(states, self._state_norm)
        both = torch.cat([kernels.rms_norm(embedded, first.attention_residual.before), normed], 1)
        x = normed if self._normed_residual else states
        attended = self._attention.forward_projected(self._attention.qkv(both), batch)
        for layer in self._layers:
            kept = batch.last if layer is self._layers[-1] and batch.has_prefill and not every else None
            x = layer.forward(self._ctx, x, batch, kept, attended if layer is first else None)
        return kernels.rms_norm(x, self._norm) if self._normed_output else x

    def predict(self, outputs: Tensor) -> Tensor:
        best = self._head(outputs, None, None if self._normed_output else self._norm).argmax(1)
        if self._offsets is not None:
            best = best + self._offsets.index_select(0, best)
        return best.clamp(0, self._vocabulary - 1).int()


def _attention(ctx: BuildContext, name: str, index: int) -> Attention:
    config, bias = ctx.checkpoint.config, ctx.config.attention_bias
    slides = (config.get("layer_types") or [])[index : index + 1] == ["sliding_attention"]
    attention = Attention(
        ctx,
        name,
        ctx.rotations(partial=True),
        inputs=ctx.hidden if index else 2 * ctx.hidden,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=config["model_type"] == "qwen3",
        window=(config.get("sliding_window") or 0) if slides else 0,
        label="draft.",
    )
    attention.kv.keeps_all = True  # or the target's prefix hits could end only at snapshots
    return attention


def _layer(ctx: BuildContext, name: str, attention: Attention) -> Layer:
    mlp = GatedMlp(ctx, name, bias=bool(ctx.checkpoint.config.get("mlp_bias")))
    return pre_norm_layer(ctx, name, attention, mlp)


def _aux_layers(config: dict[str, Any], depth: int) -> list[int]:
    """A speculators config names the layers whose inputs the draft reads, and any other those whose outputs."""
    named = (config.get("eagle_config") or config).get("eagle_aux_hidden_state_layer_ids")
    if not (named is None or (isinstance(named, list) and named and all(type(n) is int for n in named))):
        raise StartupError(
            f"the draft's eagle_aux_hidden_state_layer_ids must be a list of layers, not {named!r}"
        )
    shift = 0 if "speculators_model_type" in config else 1
    aux_layers = [each + shift for each in named] if named else [2, depth // 2, depth - 3]
    if not all(0 <= layer <= depth for layer in aux_layers):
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
