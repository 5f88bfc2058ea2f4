"""Which of a model's weights a LoRA adapter may change, and at what rank."""

import re
from typing import NamedTuple

from kvbaton.config.settings import WorkerSettings

from ..layers.linear import Linear
from ..models.decoder import Decoder

_ROUTER = re.compile(r"\.router(\.layer)?$")
# By default, the slots for routed experts take at most this share of the weights' size, or else this many bytes.
_EXPERT_SHARE, _EXPERT_BYTES = 1 / 16, 256 << 20


def target_key(name: str) -> str:
    """A name from "layers." on, with one spelling of the experts' block and router, of which there are several."""
    return _ROUTER.sub(".gate", name[name.index("layers.") :]).replace(".block_sparse_moe.", ".mlp.")


def stacked_projections(key: str) -> tuple[str, ...]:
    """The modules of one expert that a fused parameter holds, in the order of its outputs."""
    return ("gate_proj", "up_proj") if key.endswith("gate_up_proj") else (key.rpartition(".")[2],)


class LoraTargets(NamedTuple):
    """The whole model's targets, so that every rank accepts and refuses the same adapters."""

    layers: int
    modules: dict[str, tuple[int, ...]]  # (outputs, inputs), by `target_key`
    experts: dict[str, tuple[int, ...]]  # (experts, outputs, inputs) of the fused parameters
    max_rank: int
    max_expert_rank: int  # of one projection of one expert
    data_parallel: bool  # if so, the router and the routed experts cannot be adapted


def find_targets(whole: Decoder, settings: WorkerSettings, dp: int) -> LoraTargets:
    """`whole` is a dry run of the model on one rank."""
    modules: dict[str, tuple[int, ...]] = {}
    experts, params = {}, whole.ctx.loader.params
    for linear in whole.ctx.linears:
        if isinstance(linear, Linear):
            modules |= {target_key(name): shard.whole for name, shard in linear.modules.items()}
        else:
            experts[target_key(linear.name)] = linear.shard.whole
    expert_rank = 0 if dp > 1 or not experts else settings.max_expert_adapter_rank
    if expert_rank is None:
        values = sum(
            len(stacked_projections(key)) * count * (outputs + inputs)
            for key, (count, outputs, inputs) in experts.items()
        )
        budget = max(_EXPERT_BYTES, int(params.nbytes * _EXPERT_SHARE))
        expert_rank = min(
            settings.max_adapter_rank, budget // (settings.max_adapters * values * params.dtype.itemsize)
        )
    return LoraTargets(whole.depth, modules, experts, settings.max_adapter_rank, expert_rank, dp > 1)
