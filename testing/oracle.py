"""What `transformers` says a model's output should be."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import write_model
from kvbaton.worker.forward.input_batch import Rows
from kvbaton.worker.protocol.scheduler_output import NewRequestData, Row, Sampling
from kvbaton.worker.sampling.sampler import Sampler, SamplingMetadata

ROUNDING = 1e-4  # of a float32 logit


def write_tiny_model(folder: Path, dtype: torch.dtype = torch.float32) -> None:
    write_model(folder, "tiny")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).save_pretrained(
            folder
        )


@cache
def load(model: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model: str, prompt: list[int], count: int) -> list[int]:
    """Exactly `count` tokens, past any end token."""
    output: list[int] = []
    past, fresh = None, prompt
    for _ in range(count):
        result = load(model)(torch.tensor([fresh]), past_key_values=past, use_cache=True)
        past, fresh = result.past_key_values, [int(result.logits[0, -1].argmax())]
        output += fresh
    return output


@torch.no_grad()
def likeliest(model: str, prompt: list[int], output: list[int]) -> list[int]:
    """The best token at each place of `output`, from one pass. They equal `output` only if it is the greedy one."""
    logits = load(model)(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits
    return logits[0].argmax(1).tolist()


@torch.no_grad()
def differ_at_a_tie(
    model: str, prompt: list[int], one: list[int], other: list[int], options: dict[str, Any]
) -> bool:
    """Whether two outputs part where rounding could give either token."""
    at = next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return False
    tokens = prompt + one[:at]
    logits = load(model)(torch.tensor([tokens])).logits[:, -1]
    sampler = Sampler(1, logits.shape[1], torch.device("cpu"))
    sampler.add_request(
        NewRequestData(
            0, Sampling(temperature=options["temperature"], seed=options.get("seed", 0)), tokens, len(prompt)
        )
    )
    host = sampler.metadata_of(Rows([Row(0, len(tokens) - 1, 1, True)]))
    metadata = SamplingMetadata(host, torch.from_numpy(host.view("int32").reshape(1, -1)))

    def wins_with_a_nudge(token: int) -> bool:
        nudged = logits.clone()
        nudged[0, token] += ROUNDING
        return bool(sampler.sample(nudged, metadata).tokens == token)

    return wins_with_a_nudge(one[at]) and wins_with_a_nudge(other[at])
