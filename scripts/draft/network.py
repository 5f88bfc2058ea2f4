"""The draft model in plain torch, with no cache, under the names of the published checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

_THETA = 10_000.0


class Draft(nn.Module):
    """A one-layer EAGLE-3 draft model, for training."""

    def __init__(self, target: Any, vocabulary: Tensor, scales: Tensor) -> None:
        """vocabulary: the target's tokens that it can propose. scales: the divisor of each auxiliary feature."""
        super().__init__()
        config, hidden = target.config, target.config.hidden_size
        self.config, self.vocabulary, self.scales, self.heads = (
            config,
            vocabulary,
            scales,
            config.num_attention_heads,
        )
        self.embedding = target.get_input_embeddings().weight.detach()
        self.head = target.get_output_embeddings().weight.detach()[vocabulary]
        width = config.intermediate_size

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(hidden, config.rms_norm_eps)

        both = 2 * hidden, hidden
        attention = linears(q_proj=both, k_proj=both, v_proj=both, o_proj=(hidden, hidden))
        mlp = linears(gate_proj=(hidden, width), up_proj=(hidden, width), down_proj=(width, hidden))
        norms = {name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
        self.midlayer: Any = nn.ModuleDict({"self_attn": attention, "mlp": mlp, **norms})
        self.fc, self.norm = nn.Linear(len(scales), hidden, bias=False), norm()
        self.norm.weight.data.copy_(target.model.norm.weight)
        # The next token reaches the output only through attention, so a position starts by attending to itself.
        attention["k_proj"].load_state_dict(attention["q_proj"].state_dict())

    def forward(self, aux_states: Tensor, tokens: Tensor, depth: int) -> list[Tensor]:
        """aux_states: auxiliary hidden states, [texts, positions, features]. tokens: [texts, positions].

        Item d of the result has at position i the normed state that predicts token i + d + 2. It has seen the
        target's states up to i, and from there on its own, as when it drafts.
        """
        layer, length = self.midlayer, tokens.shape[1]
        states, seen = self.fc(aux_states / self.scales), torch.ones(length, length, dtype=torch.bool).tril()
        keys, values, results = list[Tensor](), list[Tensor](), []
        for ahead in range(depth):
            embedded = F.embedding(tokens.roll(-1 - ahead, 1), self.embedding)
            both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], 2)
            query, key, value = (
                layer.self_attn[f"{part}_proj"](both).unflatten(2, (self.heads, -1)).transpose(1, 2)
                for part in "qkv"
            )
            keys.append(_rope(key, ahead))
            values.append(value)
            mask = torch.cat([seen, *[torch.eye(length, dtype=torch.bool)] * ahead], 1)
            found = F.scaled_dot_product_attention(
                _rope(query, ahead), torch.cat(keys, 2), torch.cat(values, 2), mask
            )
            states = states + layer.self_attn.o_proj(found.transpose(1, 2).flatten(2))
            normed = layer.post_attention_layernorm(states)
            states = states + layer.mlp.down_proj(
                F.silu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed)
            )
            results.append(self.norm(states))
        return results

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        offsets = self.vocabulary - torch.arange(len(self.vocabulary))
        in_vocabulary = torch.zeros(self.config.vocab_size, dtype=torch.bool).index_fill_(
            0, self.vocabulary, True
        )
        others = {"fc.weight": self.fc.weight / self.scales, "lm_head.weight": self.head}
        tensors = self.state_dict() | others | {"d2t": offsets, "t2d": in_vocabulary}
        save_file(
            {name: each.detach().contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
        )
        same = ("hidden_size", "intermediate_size", "vocab_size", "rms_norm_eps", "max_position_embeddings")
        config = {name: getattr(self.config, name) for name in same} | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "rope_theta": _THETA,
            "draft_vocab_size": len(self.vocabulary),
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _rope(x: Tensor, first: int) -> Tensor:
    """x: [texts, heads, positions, dim]"""
    length, dim = x.shape[2:]
    angles = torch.arange(first, first + length)[:, None] * _THETA ** (-torch.arange(0, dim, 2) / dim)
    left, right = x.chunk(2, 3)
    return torch.cat(
        [left * angles.cos() - right * angles.sin(), right * angles.cos() + left * angles.sin()], 3
    )
