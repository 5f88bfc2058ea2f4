"""A weight format that the worker has never heard of needs only its `LinearMethod` and a registry entry."""

import pytest
import torch
from safetensors.torch import load_file

from kvbaton import trainer
from kvbaton.worker.distributed.weight_shard import split_stack, stacked_shape
from kvbaton.worker.kernels.operands import Matrix
from kvbaton.worker.protocol.scheduler_output import Extras
from kvbaton.worker.quantization.registry import LINEAR_METHODS
from kvbaton.worker.quantization.unquantized import UnquantizedMethod
from tests.tiny_models import save_tiny_adapter
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.runner.driving import logits_on_a_schedule, open_runner, random_tokens
from tests.worker.weights.test_weights import Fleet

STEP, TOKENS = 1 / 64, random_tokens(12)


class FixedPoint(UnquantizedMethod):
    """Holds NAME as the int8 tensor NAME_steps."""

    label = "fixed-point"

    def load(self, loader, shards, bias, experts=0):
        steps = loader.allocate(*stacked_shape(shards), dtype=torch.int8)
        for name, target in split_stack(steps, shards).items():
            weight = loader.read(name, shards[name].whole, shards[name])
            loader.register(f"{name}_steps", target.copy_((weight / STEP).round()), shards[name])
        return steps.view(experts, -1, steps.shape[-1]) if experts else steps, bias

    def apply(self, x, weights, *rest):
        return super().apply(x, Matrix(weights[0] * STEP, weights[1]), *rest)

    def apply_experts(self, x, weights, routes, **options):
        return super().apply_experts(x, Matrix(weights[0] * STEP, None), routes, **options)

    def held_shapes(self, name, shape):
        return {f"{name}_steps": shape}

    def from_update(self, name, weight):
        return {f"{name}_steps": (weight / STEP).round().to(torch.int8)}


@pytest.mark.parametrize("update", ["tensors", "folder"])
def test_a_new_format_loads_takes_updates_and_carries_an_adapter(tmp_path, monkeypatch, update):
    monkeypatch.setitem(LINEAR_METHODS, "fixed", FixedPoint)
    models = [FAMILIES["qwen3_moe"](tmp_path / str(seed), seed=seed) for seed in range(2)]
    runner = open_runner(tmp_path / "0", weight_dtype="fixed", max_adapters=1)

    @torch.no_grad()
    def check(model):
        for name, weight in model.named_parameters():
            if "_proj" in name:
                weight.div_(STEP).round_().mul_(STEP)
        adapted = save_tiny_adapter(tmp_path / "adapter", model, 0, target_modules="all-linear")
        runner.controls.load_adapter(1, tmp_path / "adapter")
        rows = logits_on_a_schedule(runner, [TOKENS] * 2, [{0: 12, 1: 12}], [Extras(0), Extras(1)])
        for (_, _, got), oracle in zip(rows, (model, adapted), strict=True):
            torch.testing.assert_close(
                got, oracle(torch.tensor([TOKENS])).logits[0, -1], atol=2e-4, rtol=1e-4
            )

    check(models[0])
    if update == "folder":
        runner.controls.apply(runner.controls.stage_folder(tmp_path / "1"))
    else:
        trainer.send_weights(Fleet(runner), load_file(tmp_path / "1/model.safetensors"), version="1")
    check(models[1])
