"""Reads a LoRA adapter as PEFT saves it."""

import logging
import math
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.checkpoint.json_files import read_json
from kvbaton.errors import StartupError

from ..model_loader.config import Adaptable

log = logging.getLogger(__name__)
_NAME = re.compile(
    r"base_model\.model\.(?P<module>(model\.(text_model\.)?)?layers\.(?P<layer>\d+)\.(?P<projection>\w+\.\w+))"
    r"\.lora_(?P<side>[AB])\.weight"
)
_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_USUAL_TARGETS = ["q_proj", "v_proj"]  # PEFT's, for every family that takes adapters
# These concern training or saving.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "lora_ga_config", "unsloth_fixed", "ensure_weight_tying"),
}
# Other ways to initialise change the base weights too.
_PLAIN_VALUES: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class AdapterError(Exception):
    pass


def read_adapter(
    folder: Path, model: Adaptable, most_rank: int, dtype: torch.dtype
) -> dict[tuple[int, str], tuple[Tensor, Tensor]]:
    """By layer and projection: A [rank, inputs], and B [outputs, rank] times the adapter's scale."""
    options = _read_options(folder)
    sizes = {name: (size, each.inputs) for each in model.products for name, size in each.outputs.items()}
    modules: dict[tuple[str, int, str], dict[str, Tensor]] = {}
    for name, tensor in _read_tensors(folder).items():
        if not (match := _NAME.fullmatch(name)) or match["projection"] not in sizes:
            supported = ", ".join(each.partition(".")[2] for each in sizes)
            raise AdapterError(
                f"its tensor {name} is not supported; supported: LoRA on the decoder's {supported}"
            )
        if int(match["layer"]) >= model.layers:
            raise AdapterError(f"it has {name}, and the model has {model.layers} layers")
        if not tensor.is_floating_point():
            raise AdapterError(f"its tensor {name} is of type {tensor.dtype}")
        modules.setdefault((match["module"], int(match["layer"]), match["projection"]), {})[match["side"]] = (
            tensor
        )
    if not modules:
        raise AdapterError("it has no tensors")
    if ignored := [key for key in modules if not _is_target(options, *key[:2])]:
        if len(ignored) == len(modules):
            raise AdapterError("its config targets none of the modules that its file holds")
        log.warning(
            "as PEFT does, leaving out %d modules of %s that its config does not target, such as %s",
            *(len(ignored), folder, ignored[0][0]),
        )
        for key in ignored:
            del modules[key]
    if options.get("init_lora_weights") is False:
        _check_complete(options, {module for module, _, _ in modules}, model.layers, sizes)
    found = {}
    for (module, layer, projection), sides in modules.items():
        rank, scale = _rank_and_scale(options, module)
        if rank > most_rank:
            raise AdapterError(f"its rank of {rank} in {module} is above --max-adapter-rank {most_rank}")
        outputs, inputs = sizes[projection]
        for side, shape in {"A": [rank, inputs], "B": [outputs, rank]}.items():
            if side not in sides:
                raise AdapterError(f"it lacks {module}.lora_{side}")
            if list(sides[side].shape) != shape:
                raise AdapterError(
                    f"its {module}.lora_{side} has shape {list(sides[side].shape)}, not {shape}"
                )
        found[layer, projection] = pair = sides["A"].to(dtype), (sides["B"].float() * scale).to(dtype)
        if not all(side.isfinite().all() for side in pair):
            raise AdapterError(f"its {module} has values that are not finite as {dtype}")
    return found


def _read_options(folder: Path) -> dict[str, Any]:
    try:
        options = read_json(folder / "adapter_config.json")
    except StartupError as error:
        raise AdapterError(str(error)) from None
    if options.get("peft_type") != "LORA":
        raise AdapterError(f"its peft_type {options.get('peft_type')} is not supported; supported: LORA")
    for name, value in options.items():
        if value and name not in _FOLLOWED | _HARMLESS and value not in _PLAIN_VALUES.get(name, ()):
            raise AdapterError(f"its option {name} = {value!r} is not supported")
    return options


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        raise AdapterError(f"{folder} has no {path.name}; weights must be safetensors")
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError) as error:
        raise AdapterError(f"cannot read {path}: {error}") from None


def _is_target(options: dict[str, Any], module: str, layer: int) -> bool:
    """Whether PEFT would adapt this module. It takes no notice of tensors for any other."""
    targets = options.get("target_modules")
    targets = _USUAL_TARGETS if targets is None else targets
    layers, containers = options.get("layers_to_transform"), options.get("layers_pattern")
    try:
        if _names(options.get("exclude_modules") or [], module):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _names(targets, module)
        if module in targets or layers in (None, []):
            return _names(targets, module)
        containers = [containers] if containers and isinstance(containers, str) else containers or ["layers"]
        return (
            _names(targets, module)
            and layer in ([layers] if isinstance(layers, int) else layers)
            and any(re.search(rf"(^|\.){each}\.{layer}\.", module) for each in containers)
        )
    except (re.error, TypeError) as error:
        raise AdapterError(f"its choice of target modules is not valid: {error}") from None


def _names(choice: str | list[str], module: str) -> bool:
    """A string is a pattern for the whole name, and a list has ends of names."""
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, module))
    return any(f".{module}".endswith(f".{each}") for each in choice)


def _check_complete(options: dict[str, Any], held: set[str], layers: int, projections: Iterable[str]) -> None:
    """A target without tensors usually changes nothing. With this option, PEFT gives it random values."""
    root = min(held).partition("layers.")[0]
    for layer, projection in product(range(layers), projections):
        if (module := f"{root}layers.{layer}.{projection}") not in held and _is_target(
            options, module, layer
        ):
            raise AdapterError(f"it lacks {module}, which its config targets with init_lora_weights false")


def _rank_and_scale(options: dict[str, Any], module: str) -> tuple[int, float]:
    rank = _for_module(options, "rank_pattern", module, options.get("r", 8))
    alpha = _for_module(options, "alpha_pattern", module, options.get("lora_alpha", 8))
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise AdapterError(f"its r of {rank!r} or its lora_alpha of {alpha!r} is not valid")
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _for_module(options: dict[str, Any], field: str, module: str, default: Any) -> Any:
    try:
        patterns = (options.get(field) or {}).items()
        return next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except (re.error, AttributeError) as error:
        raise AdapterError(f"its {field} is not valid: {error}") from None
