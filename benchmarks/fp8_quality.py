"""Measure what FP8 costs a real model in quality, with a GPU's rounding emulated in `transformers` on a CPU.

python -m benchmarks.fp8_quality    # or --text FILE
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from kvbaton.worker.kernels.fp8_ref import LARGEST, dequantize, fake_quantize, quantize, saturate

CONFIGS = {
    "float32": (),
    "weights": ("weights",),
    "weights and inputs": ("weights", "inputs"),
    "weights, and inputs by static scales": ("weights", "static"),
    "KV": ("kv",),
    "weights, inputs and KV": ("weights", "inputs", "kv"),
}


def emulate(model: Any, *what: str) -> Any:
    """Make a dense model round its layers' "weights", their "inputs", or its "kv" as a worker does."""
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            if "weights" in what:
                module.weight.data = dequantize(*quantize(module.weight.data))
            if "inputs" in what:
                module.register_forward_pre_hook(lambda _, inputs: fake_quantize(inputs[0]))
    if "kv" in what:
        AttentionInterface.register("fp8_kv", _attend)
        model.set_attn_implementation("fp8_kv")
    return model


@torch.no_grad()
def use_static_scales(model: Any, passages: Tensor) -> None:
    """Round each layer's inputs by one scale, from the largest that it sees on these passages, as calibration does."""
    largest = {each: 0.0 for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)}

    def observe(module: torch.nn.Linear, inputs: tuple[Tensor]) -> None:
        largest[module] = max(largest[module], float(inputs[0].abs().max()))

    def rounded(module: torch.nn.Linear, inputs: tuple[Tensor]) -> Tensor:
        return saturate(inputs[0] * (LARGEST / largest[module])).float() * (largest[module] / LARGEST)

    with ExitStack() as hooks:
        for module in largest:
            hooks.enter_context(module.register_forward_pre_hook(observe))
        evaluate(model, passages)
    for module in largest:
        module.register_forward_pre_hook(rounded)


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    key, value = saturate(key).float(), saturate(value).float()
    found = F.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=layer.scaling, enable_gqa=True
    )
    return found.transpose(1, 2), None


@torch.no_grad()
def evaluate(model: Any, passages: Tensor) -> tuple[float, Tensor]:
    """The perplexity, and the likeliest token at each position."""
    losses, choices = [], []
    for tokens in passages:
        logits = model(tokens[None], use_cache=False).logits[0, :-1].float()
        losses.append(F.cross_entropy(logits, tokens[1:]))
        choices.append(logits.argmax(1))
    return float(torch.stack(losses).mean().exp()), torch.cat(choices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens of a passage")
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.passages * args.length:
        parser.error(f"the text has only {len(tokens)} tokens")
    passages = torch.stack([each[: args.length] for each in tokens.tensor_split(args.passages)])
    perplexity, expected = evaluate(
        AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16"), passages
    )
    print("bfloat16", json.dumps({"perplexity": perplexity}), flush=True)
    for name, what in CONFIGS.items():
        model = emulate(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"), *what)
        if "static" in what:
            use_static_scales(model, passages)
        perplexity, choices = evaluate(model, passages)
        figures = {"perplexity": perplexity, "top_1_agreement": float((choices == expected).float().mean())}
        print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
