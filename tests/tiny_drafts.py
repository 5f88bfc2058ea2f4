"""Tiny random MTP heads and speculators, made of `transformers`' modules and saved under their published names.

Each `save_*` returns a `Reference`, which drafts with no cache.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.tiny_models import TINY, random_model


class Reference(NamedTuple):
    target: nn.Module
    fuse: Callable  # from the target's hidden states to the draft's first input
    forward: Callable  # from states and the embeddings of the following tokens to outputs, all [1, n, hidden]
    predict: Callable  # from one output to a token
    embed: Callable

    @torch.no_grad()
    def drafts(self, tokens, first, count, **images):
        """{position: the `count` tokens that are drafted from there on}, for each position after `first`."""
        tokens = torch.tensor([tokens])
        # The last hidden state is normed, so it is taken before its norm too.
        norm, last = self.target.get_decoder().norm, []
        with norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
            hidden = self.target(tokens, output_hidden_states=True, **images).hidden_states
        fused, found = self.fuse([*hidden[:-1], *last]), {}
        embedded = hidden[0] if images else self.embed(tokens)
        for position in range(first + 1, tokens.shape[1]):
            states, following, found[position] = fused[:, : position - 1], embedded[:, 1:position], []
            for _ in range(count):
                output = self.forward(states, following)[:, -1:]
                found[position].append(token := self.predict(output))
                states = torch.cat([states, output], 1)
                following = torch.cat([following, self.embed(torch.tensor([[token]]))], 1)
        return found


def _context(model, x):
    """What a decoder layer takes beside its input."""
    count, decoder = x.shape[1], model.get_decoder()
    positions = torch.arange(count)[None]
    if "mrope_section" in decoder.config.rope_parameters:
        positions = positions.expand(3, 1, count)
    mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
    return {"position_embeddings": decoder.rotary_emb(x, positions), "attention_mask": mask}


def _randomized(module, seed=7):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.normal_(0, 0.1, generator=generator)
    return module.eval()


def _by_expert(tensors):
    """Checkpoints keep an MTP head's experts as a module each, also where the model's own are fused."""
    for name, tensor in tensors.items():
        block, _, projection = name.partition("experts.")
        if projection not in ("gate_up_proj", "down_proj"):
            yield name, tensor
            continue
        kinds = projection.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(tensor):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                yield f"{block}experts.{expert}.{kind}_proj.weight", part


def save_mtp(folder, model):
    """Add a head to the saved `model`."""
    decoder = model.get_decoder()
    config, depth = copy.deepcopy(decoder.config), len(decoder.layers)
    parts = ["enorm", "hnorm", "eh_proj", "post_norm", "mtp_block"]
    if not config.model_type.startswith("qwen"):
        for field, kind in (("mlp_layer_types", "sparse"), ("indexer_types", "full")):
            setattr(config, field, [*(getattr(config, field, None) or [kind] * depth), kind])
        names = [
            f"model.layers.{depth}.{each}"
            for each in ("enorm.", "hnorm.", "eh_proj.", "shared_head.norm.", "")
        ]
    else:
        config.layer_types = [*config.layer_types, "full_attention"]
        modules = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "layers.0"
        names = [f"mtp.{each}." for each in modules]
    head = _randomized(MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), depth))
    tensors = load_file(path := Path(folder) / "model.safetensors")
    for part, name in zip(parts, names, strict=True):
        tensors |= _by_expert(getattr(head, part).state_dict(prefix=name))
    save_file({name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"})
    return Reference(
        model,
        lambda hidden: decoder.norm(hidden[-1]),
        lambda states, following: head(
            following, states, position_ids=None, past_key_values=None, **_context(model, states)
        ),
        lambda output: int(model.lm_head(output).argmax()),
        model.get_input_embeddings(),
    )


def save_speculator(folder, target, layer_config, **options):
    """An EAGLE-3 draft in the speculators layout, which can propose every second token."""
    hidden, vocabulary = target.config.hidden_size, target.config.vocab_size
    aux_layers = options.get("eagle_aux_hidden_state_layer_ids") or [2, 4, 5]
    sizes = TINY | {"vocab_size": vocabulary, "num_hidden_layers": 1} | layer_config
    base = random_model(AutoModelForCausalLM, sizes.pop("model_type"), **sizes)
    draft, first = base.model, base.model.layers[0]
    attention, norm = first.self_attn, type(draft.norm)
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(attention, name, nn.Linear(2 * hidden, getattr(attention, name).out_features, bias=False))
    first.hidden_norm, draft.lm_head = norm(hidden), nn.Linear(hidden, vocabulary // 2, bias=False)
    draft.fc = nn.Linear(len(aux_layers) * hidden, hidden, bias=False)
    if options.get("norm_before_fc"):
        draft.input_norm = norm(len(aux_layers) * hidden)
    if options.get("fc_norm"):
        draft.fc_norm = nn.ModuleList(norm(hidden) for _ in aux_layers)
    maps = {"d2t": torch.arange(vocabulary // 2), "t2d": torch.arange(vocabulary) % 2 == 0}
    Path(folder).mkdir()
    save_file(_randomized(draft).state_dict() | maps, Path(folder) / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "draft_vocab_size": vocabulary // 2,
        "target_hidden_size": None,
        "eagle_aux_hidden_state_layer_ids": None,
        "transformer_layer_config": base.config.to_diff_dict(),
    }
    (Path(folder) / "config.json").write_text(json.dumps(config | options))

    def fuse(states):
        parts = [states[layer] for layer in aux_layers]
        if options.get("fc_norm"):
            parts = [each(part) for each, part in zip(draft.fc_norm, parts, strict=True)]
        return draft.fc(getattr(draft, "input_norm", nn.Identity())(torch.cat(parts, 2)))

    def context(index, x):
        found = _context(base, x)
        if sizes.get("layer_types") and sizes["layer_types"][index] == "sliding_attention":
            found["attention_mask"] += torch.full_like(found["attention_mask"], -torch.inf).tril(
                -sizes["sliding_window"]
            )
        return found

    def forward(states, following):
        normed = first.hidden_norm(states)
        attended, _ = attention(
            torch.cat([first.input_layernorm(following), normed], 2), **context(0, states)
        )
        x = attended + (normed if options.get("norm_before_residual") else states)
        x = x + first.mlp(first.post_attention_layernorm(x))
        for index, layer in enumerate(draft.layers[1:], 1):
            x = layer(x, **context(index, x))
        return draft.norm(x) if options.get("norm_output") else x

    def predict(output):
        return 2 * int(draft.lm_head(output if options.get("norm_output") else draft.norm(output)).argmax())

    return Reference(target, fuse, forward, predict, draft.embed_tokens)
