"""Reads a LoRA adapter as PEFT saves it, and checks it against the model.

Adapters for routed experts come in two forms. Those trained on `transformers` 4 have a module for each expert, as in
"experts.7.up_proj". Those with `target_parameters` have one pair of matrices for all experts of a fused parameter.
Both are read into the second form.
"""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..layers.moe import NUMBERED
from .peft_config import AdapterError, PeftConfig
from .targets import LoraTargets, stacked_projections, target_key

log = logging.getLogger(__name__)
_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>(model\.(text_model\.|language_model\.)?|language_model\.model\.|backbone\.)?"
    r"layers\.(?P<layer>\d+)\.[\w.]+)\.lora_(?P<side>[AB])\.weight"
)
_VISION_TOWER = re.compile(r"base_model\.model\.(model\.)?(vision_tower|visual|multi_modal_projector)\.")
_ONE_EXPERT = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>(gate|up|down)_proj|w[123])"
)
_ALL_EXPERTS = re.compile(r"(?P<experts>.*\.experts)(?P<inner>\.base_layer)?")
_FUSED = "gate_up_proj", "up_proj", "down_proj"  # in the order in which PEFT wraps them; a model has two

# A [rank, inputs] and B [outputs, rank], each after [experts] if it has them.
Matrices = tuple[Tensor, Tensor]


class _Target(NamedTuple):
    """What the tensors under one module name in the file are for."""

    key: str  # in `LoraTargets`
    name: str  # that the config's patterns are matched against
    targeted: bool  # by the config
    expert: int | None = None  # if they are of one projection of one expert


class Adapter(NamedTuple):
    """An adapter's part for the decoder."""

    matrices: dict[str, Matrices]  # by their keys in `LoraTargets`; B includes the adapter's scale
    changes_tower: bool  # its part for the vision tower, which is left out, would change an image's features


def read_adapter(folder: Path, model: LoraTargets, dtype: torch.dtype) -> Adapter:
    config = PeftConfig(folder)
    sides: dict[str, dict[str, Tensor]] = {}
    targets: dict[str, _Target] = {}
    tensors = _read_tensors(folder)
    if of_tower := {name: tensors.pop(name) for name in list(tensors) if _VISION_TOWER.match(name)}:
        log.info("leaving out %d tensors of %s for the vision tower", len(of_tower), folder)
    # Training on text alone leaves each B of the tower at zero.
    changes_tower = any(".lora_A." not in name and tensor.any() for name, tensor in of_tower.items())
    for name, tensor in tensors.items():
        match = _TENSOR.fullmatch(name)
        if match and int(match["layer"]) >= model.layers:
            raise AdapterError(f"it has {name}, and the model has {model.layers} layers")
        if not match or not (target := _resolve(match["module"], int(match["layer"]), config, model)):
            supported = ", ".join(
                dict.fromkeys(key.split(".", 3)[3] for key in [*model.modules, *model.experts])
            )
            raise AdapterError(
                f"its tensor {name} is not supported; supported: LoRA on the decoder's {supported}"
            )
        if not tensor.is_floating_point():
            raise AdapterError(f"its tensor {name} is of type {tensor.dtype}")
        targets[match["module"]] = target
        sides.setdefault(match["module"], {})[match["side"]] = tensor
    if not targets:
        raise AdapterError("it has no tensors for the decoder")
    if untargeted := [module for module, target in targets.items() if not target.targeted]:
        if len(untargeted) == len(targets):
            raise AdapterError("its config targets none of the modules that its file holds")
        log.warning(
            "as PEFT does, leaving out %d modules of %s that its config does not target, such as %s",
            *(len(untargeted), folder, untargeted[0]),
        )
        targets = {module: target for module, target in targets.items() if target.targeted}
    if config.random_init:
        _check_complete(config, model, targets)
    adapter: dict[str, Matrices] = {}
    by_expert: dict[str, dict[tuple[int, str], Matrices]] = {}
    for module, target in targets.items():
        matrices = _checked(module, target, sides[module], config, model, dtype)
        if target.expert is None:
            _add_once(adapter, target.key, matrices)
        else:
            by_expert.setdefault(target.key, {})[target.expert, _projection(module)] = matrices
    for key, modules in by_expert.items():
        _add_once(adapter, key, _fuse(modules, stacked_projections(key), model.experts[key]))
    return Adapter(adapter, changes_tower)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        raise AdapterError(f"{folder} has no {path.name}; weights must be safetensors")
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError) as error:
        raise AdapterError(f"cannot read {path}: {error}") from None


def _resolve(module: str, layer: int, config: PeftConfig, model: LoraTargets) -> _Target | None:
    """None for a module that the model does not have."""
    if (key := target_key(module)) in model.modules:
        if config.targets_parameter(parameter := f"{module}.weight"):
            return _Target(key, parameter, True)
        return _Target(key, module, config.targets_module(module, layer))
    if match := _ONE_EXPERT.fullmatch(module):
        parameter = f"{match['experts']}.{_projection(module)}"
        if target_key(parameter) not in model.experts:
            parameter = f"{match['experts']}.gate_up_proj"
        if (key := target_key(parameter)) in model.experts and int(match["expert"]) < model.experts[key][0]:
            targeted = config.targets_module(module, layer) or config.targets_parameter(parameter)
            return _Target(key, module, targeted, int(match["expert"]))
    if (match := _ALL_EXPERTS.fullmatch(module)) and target_key(
        f"{match['experts']}.down_proj"
    ) in model.experts:
        # The file does not name the parameter. PEFT nests a wrapper for each one that the config targets.
        wrapped = [name for each in _FUSED if config.targets_parameter(name := f"{match['experts']}.{each}")]
        wrapped = [name for name in wrapped if target_key(name) in model.experts]
        if len(wrapped) <= (depth := bool(match["inner"])):
            raise AdapterError(
                f"its target_parameters do not say which of the experts' weights {module} is for"
            )
        return _Target(target_key(wrapped[-1 - depth]), wrapped[-1 - depth], True)
    return None


def _projection(module: str) -> str:
    """Of one expert's module, by its usual name."""
    name = module.rpartition(".")[2]
    return next((usual for usual, numbered in NUMBERED.items() if numbered == name), name)


def _check_complete(config: PeftConfig, model: LoraTargets, targets: dict[str, _Target]) -> None:
    root, held = min(targets).partition("layers.")[0], {target.key for target in targets.values()}
    for key in sorted((model.modules | model.experts).keys() - held):
        name, layer = root + key, int(key.split(".")[1])
        if key in model.modules:
            targeted = config.targets_module(name, layer) or config.targets_parameter(f"{name}.weight")
        else:
            targeted = config.targets_parameter(name)
        if targeted:
            raise AdapterError(f"it lacks {name}, which its config targets with init_lora_weights false")


def _checked(
    module: str,
    target: _Target,
    sides: dict[str, Tensor],
    config: PeftConfig,
    model: LoraTargets,
    dtype: torch.dtype,
) -> Matrices:
    rank, scale = config.rank_and_scale(target.name)
    if model.data_parallel and (
        target.key in model.experts or target.key.endswith((".gate", ".router.proj", "_latent_proj"))
    ):
        raise AdapterError(f"its {module} cannot be adapted with a dp size above 1; a tp size would work")
    if target.key in model.modules:
        experts, (outputs, inputs) = 1, model.modules[target.key]
        flag, limit, needed = "--max-adapter-rank", model.max_rank, rank
    else:
        (experts, outputs, inputs), stacked = model.experts[target.key], len(stacked_projections(target.key))
        flag, limit, needed = "--max-expert-adapter-rank", model.max_expert_rank, rank
        if target.expert is None:  # PEFT doubles the rank where it fuses the gate and the up projection
            needed = -(-rank // stacked)
        else:
            experts, outputs = 1, outputs // stacked
    if needed > limit:
        raise AdapterError(f"its rank of {needed} in {module} is above {flag} {limit}")
    for side, shape in {"A": [experts * rank, inputs], "B": [outputs, rank * experts]}.items():
        if side not in sides:
            raise AdapterError(f"it lacks {module}.lora_{side}")
        if list(sides[side].shape) != shape:
            raise AdapterError(f"its {module}.lora_{side} has shape {list(sides[side].shape)}, not {shape}")
    a, b = sides["A"].to(dtype), (sides["B"].float() * scale).to(dtype)
    if not (a.isfinite().all() and b.isfinite().all()):
        raise AdapterError(f"its {module} has values that are not finite as {dtype}")
    if target.key in model.experts and target.expert is None:
        return a.view(experts, rank, inputs), b.view(outputs, rank, experts).permute(2, 0, 1)
    return a, b


def _fuse(
    modules: dict[tuple[int, str], Matrices], projections: tuple[str, ...], shape: tuple[int, ...]
) -> Matrices:
    """Stack the experts. Within one, the projections' A are concatenated, and their B are block-diagonal."""
    (experts, outputs, inputs), first = shape, next(iter(modules.values()))[0]
    rank, width = max(len(a) for a, _ in modules.values()), outputs // len(projections)
    all_a = first.new_zeros(experts, len(projections) * rank, inputs)
    all_b = first.new_zeros(experts, outputs, len(projections) * rank)
    for (expert, projection), (a, b) in modules.items():
        index = projections.index(projection)
        directions = slice(index * rank, index * rank + len(a))
        all_a[expert, directions], all_b[expert, index * width : (index + 1) * width, directions] = a, b
    return all_a, all_b


def _add_once(adapter: dict[str, Matrices], key: str, matrices: Matrices) -> None:
    if key in adapter:
        raise AdapterError(f"it has two sets of tensors for {key}")
    adapter[key] = matrices
