"""Runs a decoder that has no family here from its `transformers` class, with our attention on our pages.

A step's tokens go through the class as one sequence with their own positions. That is right only if attention
is all that lets tokens see each other, so loading verifies that.
"""

import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.hf_config import ARCHITECTURES
from kvbaton.errors import StartupError

from ..kernels.dispatch import kernels_for
from ..kernels.operands import Batch, Rope
from ..kvcache.layout import KV
from ..model_loader.config import parse_config
from ..model_loader.sharded_loader import Loader

log = logging.getLogger(__name__)
_NAME = "kvbaton"
_TRIAL_TOKENS = 4
_UNSUPPORTED = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "biases attention",
    "mask": "makes a mask of its own",
    "bidirectional": "is not causal",
}
_current = threading.local()  # `attend`: what this thread's model calls for attention


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Each is [1, heads, tokens, dim]. Returns [1, tokens, heads, dim]."""
    options["mask"] = (
        attention_mask  # none is made for this implementation, so one that comes is the class's own
    )
    options["bidirectional"] = (
        not (options.get("is_causal", True) is not False and getattr(module, "is_causal", True)) or None
    )
    return _current.attend(*(each[0].transpose(0, 1) for each in (query, key, value)), options)[None], None


AttentionInterface.register(_NAME, _attention)


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Each is [tokens, heads, dim]. There is one query, or one for each key."""
    query, key, value = (each.to(value.dtype).transpose(0, 1)[None] for each in (query, key, value))
    found = F.scaled_dot_product_attention(
        query, key, value, is_causal=query.shape[2] > 1, scale=options.get("scaling"), enable_gqa=True
    )
    return found[0].transpose(0, 1).contiguous()


class _Given(torch.nn.Module):
    """Stands in for the model's body, so that its own code makes logits from states."""

    def __init__(self, output: type) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output(last_hidden_state=inputs_embeds)

    decoder = forward  # where OPT keeps its body


class TransformersDecoder:
    """A `Model` made of a `transformers` class."""

    capturable = False

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        self._kernels, self._layers = kernels_for(loader.params.device.type), list[KV]()
        self._backend = loader.attention
        self._model = _load_model(checkpoint, loader)
        self._body, self._embedding = self._model.base_model, self._model.get_input_embeddings()
        self._verify(checkpoint, loader)

    @torch.no_grad()
    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding(tokens)

    def forward(self, x: Tensor, batch: Batch, *, every: bool = False) -> Tensor:
        layers = iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            kv, qkv = next(layers), torch.cat([query, key, value], 1).to(x.dtype).flatten(1)
            queries = self._kernels.rotate_and_store(qkv, Rope(None, None, None), *kv.operands(batch))
            return self._backend.attend(queries, *kv.operands(batch), options.get("scaling"), kv.window).view(
                query.shape
            )

        states = self._run(
            self._body, attend, inputs_embeds=x, position_ids=batch.positions.long()
        ).last_hidden_state[0]
        return states if every or not batch.has_prefill else states.index_select(0, batch.last)

    def normed(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor) -> Tensor:
        return self._run(self._model, None, inputs_embeds=states).logits[0].contiguous()

    @staticmethod
    @torch.no_grad()
    def _run(module: Any, attend: Callable[..., Tensor] | None, **inputs: Tensor) -> Any:
        _current.attend = attend
        return module(**{name: value[None] for name, value in inputs.items()}, use_cache=False)

    def _verify(self, checkpoint: Checkpoint, loader: Loader) -> None:
        """A few tokens must come out as the class computes them itself, also when the last is computed apart."""
        calls: list[tuple[Tensor, Tensor, dict[str, Any]]] = []
        model, positions = self._model, torch.arange(_TRIAL_TOKENS, device=loader.params.device)

        def first(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            calls.append((key, value, options))
            return _plain_attention(query, key, value, options)

        def last(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            keys, values, _ = calls.pop(0)
            return _plain_attention(query, torch.cat([keys, key]), torch.cat([values, value]), options)

        x = self.embed(positions + 3)
        self._run(self._body, first, inputs_embeds=x[:-1].clone(), position_ids=positions[:-1])
        self._add_kv_specs(calls, checkpoint, loader)
        if x.is_meta:  # a dry run has no values to compare
            return
        output = self._run(self._body, last, inputs_embeds=x[-1:], position_ids=positions[-1:])
        model.config._attn_implementation = "eager"
        expected = self._run(model, None, input_ids=positions + 3).logits[0, -1].float()
        model.config._attn_implementation = _NAME
        setattr(model, model.base_model_prefix, _Given(type(output)))
        error = self.logits(output.last_hidden_state[0])[0].float() - expected
        if not error.norm() <= (1e-3 if x.dtype == torch.float32 else 0.1) * expected.norm():
            raise _refusal(checkpoint, "it gives other logits with our attention than with its own")

    def _add_kv_specs(
        self, calls: list[tuple[Tensor, Tensor, dict[str, Any]]], checkpoint: Checkpoint, loader: Loader
    ) -> None:
        config = self._model.config
        if len(calls) != config.num_hidden_layers:
            raise _refusal(
                checkpoint,
                f"{len(calls)} of its {config.num_hidden_layers} layers use the attention interface",
            )
        kinds = getattr(config, "layer_types", None)
        # A class takes no notice of a window that its config does not declare.
        declared = "sliding_window" in inspect.signature(type(config)).parameters
        window = config.sliding_window if declared and getattr(config, "use_sliding_window", True) else None
        for index, (key, value, options) in enumerate(calls):
            problems = [problem for name, problem in _UNSUPPORTED.items() if options.get(name) is not None]
            if key.shape != value.shape:
                problems.append("has keys and values of different sizes")
            if kinds and kinds[index] not in ("full_attention", "sliding_attention"):
                problems.append(f"has layers of type {kinds[index]}")
            if problems:
                raise _refusal(checkpoint, f"it {problems[0]}")
            # Some classes leave their window to the mask, which is not made here.
            slides = window if not kinds or kinds[index] == "sliding_attention" else None
            self._layers.append(
                loader.kv_layout.kv(
                    f"call {len(self._layers)}",
                    range(key.shape[1]),
                    key.shape[2],
                    window=options.get("sliding_window", slides) or 0,
                )
            )
        loader.kv_layout.notes.add("computed by transformers")


def load(checkpoint: Checkpoint, loader: Loader) -> TransformersDecoder:
    try:
        decoder = TransformersDecoder(checkpoint, loader)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever a class of `transformers` raises
        raise _refusal(
            checkpoint, f"it failed to load or run: {' '.join(str(error).split())[:300]}"
        ) from None
    if loader.params.device.type != "meta":
        log.warning(
            "%s runs from its transformers class, which is the slower path", _architecture(checkpoint)
        )
    return decoder


def _load_model(checkpoint: Checkpoint, loader: Loader) -> Any:
    """Its parameters end up in `loader.params`, under their names in the checkpoint where those can be told."""
    params, config = loader.params, parse_config(checkpoint.config)
    kind = getattr(transformers, _architecture(checkpoint), None)
    if checkpoint.nested or kind is None or not hasattr(inspect.getmodule(kind), "ALL_ATTENTION_FUNCTIONS"):
        raise _refusal(
            checkpoint, "transformers has no plain decoder of that name with its attention interface"
        )
    if getattr(
        config, "attn_logit_softcapping", None
    ):  # `_verify` would find this too, but only after loading
        raise _refusal(checkpoint, f"it {_UNSUPPORTED['softcap']}")
    rope = getattr(config, "rope_parameters", None) or {}
    trained = rope.get("original_max_position_embeddings", checkpoint.context_length)
    if rope.get("rope_type") == "longrope" and checkpoint.context_length > trained:
        raise _refusal(
            checkpoint, f"its rope changes beyond {trained} tokens; --context-length {trained} would work"
        )
    options = {"dtype": params.dtype, "attn_implementation": _NAME}
    if stored := set(params.unused):
        options["use_kernels"] = False  # or newer releases fetch kernels from the hub, and run them
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, config=config, use_safetensors=True, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise StartupError(f"the weights in {checkpoint.folder} lack {min(report['missing_keys'])}")
    else:
        if params.device.type == "meta":  # where no token can choose its experts
            options["experts_implementation"] = "batched_mm"
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, **options)
    names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        short = name.removeprefix(f"{model.base_model_prefix}.")
        if (first := names.setdefault(id(parameter), name := short if short in stored else name)) != name:
            params.tied[name] = first
            continue
        params.named[name] = params.allocate(*parameter.shape, dtype=parameter.dtype).copy_(
            parameter.detach()
        )
        parameter.requires_grad_(False).data = params.named[name]
        params.unused.pop(name, None)
    return model.to(params.device).eval()


def _architecture(checkpoint: Checkpoint) -> str:
    return (checkpoint.config.get("architectures") or [checkpoint.config["model_type"]])[0]


def _refusal(checkpoint: Checkpoint, reason: str) -> StartupError:
    supported = ", ".join(dict.fromkeys(names[0] for names in ARCHITECTURES.values()))
    return StartupError(
        f"{_architecture(checkpoint)} cannot run from its transformers class, since {reason}; supported: {supported}"
    )
