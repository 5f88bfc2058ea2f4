"""Times the LoRA kernels of one Qwen3-8B step alone, for several tile sizes, to choose LORA_TILINGS.

python -m benchmarks.lora_tiles
"""

import torch
from triton.testing import do_bench_cudagraph

from kvbaton.worker.kernels import lora
from kvbaton.worker.kernels.lora_operands import LORA_TILINGS, LoraBatch, LoraTiling, LoraWeights

LAYERS, ADAPTERS, RANK, MOST_RANK = 36, 8, 16, 32
LINEARS = [((4096, 1024, 1024), 4096), ((4096,), 4096), ((12288, 12288), 4096), ((4096,), 12288)]
# For each entry of LORA_TILINGS: the tokens of a step, and changes to try.
TRIALS: dict[str, tuple[int, list[dict[str, int]]]] = {
    "few": (
        256,
        [{}, {"splits": 8}, {"tokens": 16}, {"tokens": 64}, {"outputs": 128, "warps": 4}, {"warps": 4}],
    ),
    "many": (
        8192,
        [{}, {"splits": 4}, {"tokens": 32}, {"outputs": 64}, {"outputs": 256, "warps": 8}, {"warps": 8}],
    ),
}


def batch_of(tokens: int, tiles: LoraTiling) -> LoraBatch:
    """Decode rows draw their adapters at random, and each prompt has one."""
    torch.manual_seed(0)
    of_token = (
        torch.randint(ADAPTERS, [tokens]) if tokens <= 256 else torch.arange(tokens) * ADAPTERS // tokens
    )
    count = tokens // tiles.tokens + ADAPTERS + 1
    slots, order = torch.full([count], -1), torch.full([count, tiles.tokens], -1)
    members = (
        tile for each in range(ADAPTERS) for tile in torch.where(of_token == each)[0].split(tiles.tokens)
    )
    for index, tile in enumerate(members):
        slots[index], order[index, : len(tile)] = of_token[tile[0]] + 1, tile
    return LoraBatch(slots.int().cuda(), order.int().cuda(), (of_token + 1).int().cuda(), tiles)


def time_layer(widths: tuple[int, ...], inputs: int, tokens: int, batch: LoraBatch) -> float:
    """Milliseconds for all layers."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(0.01)

    a, b = (
        random(LAYERS, ADAPTERS, len(widths), MOST_RANK, inputs),
        random(LAYERS, ADAPTERS, MOST_RANK, sum(widths)),
    )
    ranks = torch.full([ADAPTERS, 4], RANK, dtype=torch.int32, device="cuda")
    out, x = random(tokens, sum(widths)), random(tokens, inputs)
    kernel = lora.add_lora_and_gate if len(widths) == 2 else lora.add_lora

    def run() -> None:
        for layer in range(LAYERS):
            kernel(out, x, LoraWeights(a[layer], b[layer], ranks, widths), batch)

    return do_bench_cudagraph(run, rep=5)


if __name__ == "__main__":
    for name, (tokens, changes) in TRIALS.items():
        print(f"{name}: {tokens} tokens; ms for qkv, out, gate and up, down, and all")
        for change in changes:
            tiles = LORA_TILINGS[name]._replace(**change)
            times = [time_layer(*linear, tokens, batch_of(tokens, tiles)) for linear in LINEARS]
            print(*(f"{each:7.2f}" for each in (*times, sum(times))), tiles, flush=True)
