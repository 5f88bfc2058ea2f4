"""What LoRA adapters and a JSON schema cost in throughput, and what sleep mode frees, through the whole mesh."""

import asyncio
import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import pynvml
from safetensors.numpy import save_file

from kvbaton.client import AsyncClient
from testing.served import Served

from .workloads import nvml_gpus

ADAPTERS, RANK = 8, 16
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 100}  # no answer ends before its length


def write_adapter(folder: Path, config: dict[str, Any]) -> None:
    """A random LoRA adapter on all seven projections."""
    hidden, mlp, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    sizes = {
        f"self_attn.{name}_proj": (hidden, width)
        for name, width in (("q", queries), ("k", keys), ("v", keys))
    }
    sizes |= {"self_attn.o_proj": (queries, hidden), "mlp.down_proj": (mlp, hidden)}
    sizes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (hidden, mlp))
    noise = np.random.default_rng(0).normal(0, 0.01, RANK * max(hidden, mlp, queries)).astype(np.float16)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (inputs, outputs) in sizes.items():
            stem = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{stem}.lora_A.weight"] = noise[: RANK * inputs].reshape(RANK, inputs)
            tensors[f"{stem}.lora_B.weight"] = noise[: RANK * outputs].reshape(outputs, RANK)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in sizes]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


async def throughput(
    mesh: Served, prompts: list[list[int]], output: int, kinds: list[dict[str, Any]]
) -> float:
    """Output tokens a second, with all prompts streaming at once and taking the options of `kinds` in turn."""

    async def stream(index: int) -> int:
        options = kinds[index % len(kinds)]
        deltas = client.stream(prompts[index], max_tokens=output, temperature=1, **options)
        return sum([len(delta.token_ids) async for delta in deltas])

    async with AsyncClient(mesh.address) as client:
        await client.flush_cache()
        began = time.perf_counter()
        tokens = sum(await asyncio.gather(*map(stream, range(len(prompts)))))
        seconds = time.perf_counter() - began
    if tokens != len(prompts) * output:
        raise RuntimeError(f"{tokens} tokens came, and not {len(prompts) * output}")
    return tokens / seconds


async def compare(mesh: Served, requests: int, prompt: int, output: int, vocabulary: int) -> dict[str, Any]:
    folder = Path(mesh.model)
    write_adapter(folder / "adapter", json.loads((folder / "config.json").read_text()))
    for index in range(ADAPTERS):
        mesh.client.load_adapter(f"adapter-{index}", folder / "adapter")
    mixes: dict[str, list[dict[str, Any]]] = {
        "plain": [{"ignore_eos": True}],
        "adapters": [{"ignore_eos": True, "model": f"adapter-{index}"} for index in range(ADAPTERS)],
        "json": [{"json_schema": SCHEMA}],
    }
    prompts = [random.choices(range(vocabulary), k=prompt) for _ in range(requests)]
    figures = {}
    for name, kinds in mixes.items():
        await throughput(mesh, prompts[:1], 4, kinds)  # the first grammar builds the vocabulary's trie
        figures[f"{name}_tokens_per_second"] = await throughput(mesh, prompts, output, kinds)
    return figures


def release(mesh: Served, unused_mib: int) -> dict[str, Any]:
    """`unused_mib` is what the GPU had in use before the mesh started."""

    def answer() -> list[int]:
        mesh.client.flush_cache()
        return list(
            mesh.client.generate(list(range(100)), max_tokens=32, temperature=0, ignore_eos=True).token_ids
        )

    expected, held, began = answer(), used_mib() - unused_mib, time.perf_counter()
    mesh.client.release_memory()
    figures: dict[str, Any] = {"release_s": time.perf_counter() - began, "held_mib": held}
    figures["held_after_release_mib"], began = used_mib() - unused_mib, time.perf_counter()
    mesh.client.resume_memory()
    return figures | {"resume_s": time.perf_counter() - began, "same_output": answer() == expected}


def used_mib() -> int:
    return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in nvml_gpus()) >> 20
