"""Reads adapter_config.json, and decides as PEFT does which modules it targets, at what rank and scale."""

import math
import re
from pathlib import Path
from typing import Any

from kvbaton.checkpoint.json_files import read_json
from kvbaton.errors import StartupError

_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_DEFAULT_TARGETS = ["q_proj", "v_proj"]  # PEFT's, for those of our families that have a default
# These concern only training or saving.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "lora_ga_config", "unsloth_fixed", "ensure_weight_tying"),
}
# Other initializations change the base weights too.
_PLAIN_VALUES: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class AdapterError(Exception):
    """An adapter cannot be served. The message continues "the adapter cannot be used: "."""


class PeftConfig:
    """A LoRA config that has only options which we follow, or which do not affect inference."""

    def __init__(self, folder: Path) -> None:
        try:
            self._options = options = read_json(folder / "adapter_config.json")
        except StartupError as error:
            raise AdapterError(str(error)) from None
        if options.get("peft_type") != "LORA":
            raise AdapterError(f"its peft_type {options.get('peft_type')} is not supported; supported: LORA")
        for name, value in options.items():
            if value and name not in _FOLLOWED | _HARMLESS and value not in _PLAIN_VALUES.get(name, ()):
                raise AdapterError(f"its option {name} = {value!r} is not supported")
        self._parameters = options.get("target_parameters") or []
        if not isinstance(self._parameters, list):
            raise AdapterError(f"its target_parameters must be a list, not {self._parameters!r}")
        # A target without tensors usually changes nothing. With this option, PEFT gives it random values.
        self.random_init = options.get("init_lora_weights") is False

    def targets_parameter(self, parameter: str) -> bool:
        return _matches(self._parameters, parameter)

    def targets_module(self, module: str, layer: int) -> bool:
        options = self._options
        if (targets := options.get("target_modules")) is None:
            targets = [] if self._parameters else _DEFAULT_TARGETS
        layers, containers = options.get("layers_to_transform"), options.get("layers_pattern")
        try:
            if _matches(options.get("exclude_modules") or [], module):
                return False
            if isinstance(targets, str):
                return targets.lower() == "all-linear" or _matches(targets, module)
            if module in targets or layers in (None, []):
                return _matches(targets, module)
            containers = (
                [containers] if containers and isinstance(containers, str) else containers or ["layers"]
            )
            return (
                _matches(targets, module)
                and layer in ([layers] if isinstance(layers, int) else layers)
                and any(re.search(rf"(^|\.){each}\.{layer}\.", module) for each in containers)
            )
        except (re.error, TypeError) as error:
            raise AdapterError(f"its choice of target modules is not valid: {error}") from None

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """Of a targeted module or parameter."""
        rank = self._by_pattern("rank_pattern", name, self._options.get("r", 8))
        alpha = self._by_pattern("alpha_pattern", name, self._options.get("lora_alpha", 8))
        if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
            raise AdapterError(f"its r of {rank!r} or its lora_alpha of {alpha!r} is not valid")
        return rank, alpha / (math.sqrt(rank) if self._options.get("use_rslora") else rank)

    def _by_pattern(self, field: str, name: str, default: Any) -> Any:
        try:
            patterns = (self._options.get(field) or {}).items()
            return next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), default)
        except (re.error, AttributeError) as error:
            raise AdapterError(f"its {field} is not valid: {error}") from None


def _matches(choice: str | list[str], name: str) -> bool:
    """A string is a pattern for the whole name, and a list has suffixes of names."""
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, name))
    return any(f".{name}".endswith(f".{each}") for each in choice)
