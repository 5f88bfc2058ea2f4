"""`transformers` at its best on the workloads of `benchmarks.serving`: a static cache, and on a GPU compiled steps.

python -m benchmarks.baseline --shape qwen3-8b    # compiling takes minutes
"""

import argparse
import json
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from .shapes import DENSE_SHAPES, SHAPES
from .workloads import Sizes


def seconds(model: Any, requests: int, prompt: int, output: int) -> float:
    """Of the third run: the first compiles, and the second captures graphs."""
    tokens = torch.randint(model.config.vocab_size, (requests, prompt), device=model.device)
    cache = StaticCache(model.config, prompt + output) if output > 1 else None
    for length in (min(output, 8), min(output, 8), output):
        if cache is not None:
            cache.reset()
        began = time.perf_counter()
        options = {
            "attention_mask": torch.ones_like(tokens),
            "min_new_tokens": length,
            "max_new_tokens": length,
        }
        model.generate(tokens, do_sample=False, past_key_values=cache, **options).cpu()
    return time.perf_counter() - began


def measure(shape: str, sizes: Sizes) -> dict[str, float]:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**SHAPES[shape]), dtype=torch.bfloat16
        ).eval()
    whole, first = (seconds(model, 1, sizes.short_prompt, output) for output in (sizes.output, 1))
    batch = sizes.split_requests
    return {
        "token_ms": 1000 * (whole - first) / (sizes.output - 1),
        "short_first_token_ms": 1000 * first,
        "first_token_ms": 1000 * seconds(model, 1, sizes.long_prompt, 1),
        "tokens_per_second": batch * sizes.output / seconds(model, batch, sizes.prompt, sizes.output),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    print(json.dumps(measure(parser.parse_args().shape, Sizes())))
