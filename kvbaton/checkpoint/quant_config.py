"""Reads how a checkpoint is quantized, from the config of the tool that did it. Needs no torch."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.errors import StartupError

from .json_files import read_optional
from .weight_names import is_head, spellings

_SUPPORTED = "supported: FP8, and 4 bits by awq, gptq, auto-round, compressed-tensors, modelopt or mxfp4"
_E4M3 = "e4m3", "float8_e4m3fn"
_LEAST_BLOCK = 32  # inputs that one FP8 instruction of a GPU sums
_FP4_METHODS = {16: "nvfp4", 32: "mxfp4"}  # by their group sizes


class QuantConfig(NamedTuple):
    """A weight format, and which weights share a scale. With neither size, a row or a whole matrix does."""

    method: str  # a key of the worker's `LINEAR_METHODS`
    block_rows: int = 0  # outputs
    group_size: int = 0  # inputs
    layout: str = ""  # how 4-bit weights are stored: a key of the worker's `LAYOUTS`
    symmetric: bool = False  # whether 4-bit integers have no zero points
    act_order: bool = False  # whether each input names its group, and groups are not runs of neighbours
    # Which modules are quantized. Only dry runs and random weights go by these: files show it themselves.
    targets: str = ""  # a regular expression for the start of their names
    excluded: str = "(?!)"
    head: bool = False  # whether the LM head may be among them

    @cache  # noqa: B019  # a list of excluded modules can be long, and each dry run asks about every weight
    def covers(self, weight: str) -> bool:
        """Whether the config says that a linear layer's weight is quantized."""
        module = re.sub(r"\bexperts\.(?:gate_)?(\w+_proj)$", r"experts.0.\1", weight.removesuffix(".weight"))
        targeted, excluded = (
            any(re.match(each, name) for name in spellings(module)) for each in (self.targets, self.excluded)
        )
        return targeted and not excluded and (self.head or not is_head(weight))


UNQUANTIZED = QuantConfig("none")
_MODELOPT_NVFP4 = QuantConfig("nvfp4", group_size=16, layout="modelopt")
_MODELOPT_FORMATS = {
    "FP8": QuantConfig("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantConfig("fp8"),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}


def with_side_files(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """ModelOpt, and the first GPTQ and AWQ tools, may leave config.json as it was and write a file of their own."""
    if _quantization_config(config):
        return config
    modelopt = read_optional(folder / "hf_quant_config.json").get("quantization")
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        return config | {"quantization_config": {"quant_method": "modelopt"} | modelopt}
    for name, method, field in (
        ("quantize_config.json", "gptq", "bits"),
        ("quant_config.json", "awq", "w_bit"),
    ):
        if "quantization_config" not in config and field in (given := read_optional(folder / name)):
            return config | {"quantization_config": {"quant_method": method} | given}
    return config


def read_quant_configs(config: dict[str, Any]) -> list[QuantConfig]:
    """No format, one, or a 4-bit one and then an FP8 one. Refuses, by name, what no worker could load."""
    if not (given := _quantization_config(config)):
        return []
    try:
        tool = "modelopt" if "quant_algo" in given else given.get("quant_method")
        if tool not in _READERS:
            raise _unsupported(f"by {tool or 'a tool that its config does not name, such as MLX'}")
        found = _READERS[tool](given)
        for each in found:
            each.covers("")  # which compiles its patterns
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"the config's quantization_config is not valid: {error!r}") from None
    # A weight's dtype tells 4 bits from FP8, but nothing in the files tells two kinds of either apart.
    if len({each.method == "fp8" for each in found}) < len(found):
        raise StartupError(
            f"the model's scales are of {len(found)} kinds; supported: one kind in 4 bits, and one in FP8"
        )
    return sorted(found, key=lambda each: each.method == "fp8")


def _quantization_config(config: dict[str, Any]) -> Any:
    text = config.get("text_config")
    return config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))


def _unsupported(how: str) -> StartupError:
    return StartupError(f"the model is quantized {how}, which is not supported; {_SUPPORTED}")


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{each})" for each in patterns) or "(?!)"


def _not_converted(given: dict[str, Any]) -> str:
    """`transformers` takes each entry as a module or its parent, whole or without its start, with wildcards."""
    names = given.get("modules_to_not_convert") or given.get("ignored_layers") or ()
    listed = _any_of(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return rf"(.*\.)?({listed})(\.|$)"


def _fp8(given: dict[str, Any]) -> list[QuantConfig]:
    if given.get("fmt", "e4m3") not in _E4M3:
        raise _unsupported(f"by {given['quant_method']} in {given['fmt']}")
    return [_fp8_blocks(given.get("weight_block_size"))._replace(excluded=_not_converted(given))]


def _fp8_blocks(size: Any) -> QuantConfig:
    if size is None:
        return QuantConfig("fp8")
    outputs, inputs = size
    if outputs < 1 or inputs < _LEAST_BLOCK or inputs.bit_count() != 1:
        raise StartupError(
            f"the model's scales are of blocks of {size}; a block's width must be a power of two from {_LEAST_BLOCK}"
        )
    return QuantConfig("fp8", outputs, inputs)


def _int4(bits: Any, group: Any, layout: str) -> QuantConfig:
    """A group size of -1 is a whole row."""
    if bits != 4:
        raise _unsupported(f"to int{bits}")
    if group != -1 and (not isinstance(group, int) or group < 1 or group % 16):
        raise StartupError(f"the model's scales are of groups of {group}, which is no multiple of 16")
    return QuantConfig("int4", group_size=max(group, 0), layout=layout)


def _awq(given: dict[str, Any]) -> list[QuantConfig]:
    version = str(given.get("version") or given.get("format") or "gemm").lower()
    if version != "gemm" or given.get("backend") == "llm-awq":
        raise StartupError(f"the model's AWQ weights are packed for {version}, and only gemm is supported")
    bits, group = given.get("bits", given.get("w_bit")), given.get("group_size", given.get("q_group_size"))
    return [_int4(bits, group, "awq")._replace(excluded=_not_converted(given))]


def _gptq(given: dict[str, Any]) -> list[QuantConfig]:
    layout = given.get("checkpoint_format") or given.get("format") or "gptq"
    layout = "marlin" if given.get("is_marlin_format") else layout
    if layout not in ("gptq", "gptq_v2") or given.get("pack_dtype", "int32") != "int32":
        how = layout if layout not in ("gptq", "gptq_v2") else given["pack_dtype"]
        raise StartupError(
            f"the model's GPTQ weights are packed as {how}; supported: gptq and gptq_v2, in int32"
        )
    if extra := next((each for each in ("rotation", "adapter") if given.get(each)), None):
        raise _unsupported(f"by gptq with {extra} set")
    found, excluded = _int4(given["bits"], given.get("group_size", -1), layout), []
    for pattern, changes in (given.get("dynamic") or {}).items():
        if pattern.startswith("-:") or changes.get("bits", 4) >= 16:
            excluded.append(pattern.removeprefix("-:").removeprefix("+:"))
        else:
            _check_alike(given, changes, pattern)
    listed = [name for names in given.get("modules_in_block_to_quantize") or () for name in names]
    found = found._replace(
        act_order=bool(given.get("desc_act") and found.group_size and not given.get("static_groups")),
        targets=_any_of(f".*{re.escape(name)}$" for name in [*listed, "lm_head"]) if listed else "",
        excluded=_any_of(excluded),
        head=bool(given.get("lm_head")),
    )
    return [found]


def _auto_round(given: dict[str, Any]) -> list[QuantConfig]:
    """It has no layout of its own."""
    packing = given.get("packing_format") or given.get("backend") or "auto_round:auto_gptq"
    if given.get("data_type", "int") != "int" or not re.search("gptq|awq|^auto_round$", packing):
        raise _unsupported(f"by auto-round to {given.get('data_type', 'int')} as {packing}")
    layout = "awq" if "awq" in packing else "gptq" if re.search("gptq(?!model)", packing) else "gptq_v2"
    modules = given.get("extra_config") or {}
    excluded = [name for name, changes in modules.items() if changes.get("bits", 4) >= 16]
    for name in modules.keys() - excluded:
        _check_alike(given, modules[name], name)
    found = _int4(given["bits"], given["group_size"], layout)
    return [found._replace(excluded=_any_of(f"{name}$" for name in excluded), head="lm_head" in modules)]


def _check_alike(given: dict[str, Any], changes: dict[str, Any], modules: str) -> None:
    for field in ("bits", "group_size", "desc_act"):
        if (value := changes.get(field, given.get(field))) != given.get(field):
            raise StartupError(
                f"the model's {modules} is quantized with {field} {value}, and the rest with {given.get(field)}; "
                "only one kind is supported"
            )


def _compressed(given: dict[str, Any]) -> list[QuantConfig]:
    if (
        given.get("transform_config")
        or (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise StartupError("the model is quantized with transforms or sparsity, which is not supported")
    if not (groups := (given.get("config_groups") or {}).values()) and not given.get("kv_cache_scheme"):
        raise StartupError("the model's compressed-tensors config has no config_groups")
    targets: dict[QuantConfig, list[str]] = {}
    for group in groups:
        kind = _compressed_weights(group["weights"], group.get("format") or given.get("format"))
        targets.setdefault(kind, []).extend(group.get("targets", ["Linear"]))

    def pattern(name: str) -> str:
        return "" if name == "Linear" else name[3:] if name.startswith("re:") else f"{re.escape(name)}$"

    def vagueness(name: str) -> int:
        """Where groups overlap, a module's name wins over a pattern, and a pattern over its class."""
        return 2 if name == "Linear" else int(name.startswith("re:"))

    found, everyone = [], [name for names in targets.values() for name in names]
    for kind, names in targets.items():
        own = min(map(vagueness, names), default=0)
        taken = [name for name in everyone if vagueness(name) < own]
        excluded = _any_of(map(pattern, [*(given.get("ignore") or ()), *taken]))
        found.append(kind._replace(targets=_any_of(map(pattern, names)), excluded=excluded, head=True))
    return found


def _compressed_weights(weights: dict[str, Any], packing: str | None) -> QuantConfig:
    kind, symmetric = f"{weights.get('type', 'int')}{weights['num_bits']}", weights.get("symmetric", True)
    strategy, group = weights.get("strategy"), weights.get("group_size")
    strategies = {
        "float8": ("tensor", "channel", "block"),
        "int4": ("channel", "group"),
        "float4": ("group", "tensor_group"),
    }
    if kind not in strategies or not (symmetric or kind == "int4"):
        raise _unsupported(f"to {'' if symmetric else 'asymmetric '}{kind}")
    if strategy not in strategies[kind]:
        raise StartupError(
            f"the model's scales are by {strategy}, which is not supported; supported: {', '.join(strategies[kind])}"
        )
    if kind == "float8":
        return _fp8_blocks(weights["block_structure"] if strategy == "block" else None)
    if packing and not packing.endswith("pack-quantized"):
        raise StartupError(
            f"the model's 4-bit weights are stored as {packing}, and only packed ones are supported"
        )
    if kind == "int4":
        found = _int4(4, group if strategy == "group" else -1, "compressed-int4")._replace(
            symmetric=symmetric
        )
    elif group in _FP4_METHODS:
        found = QuantConfig(_FP4_METHODS[group], group_size=group, layout=f"compressed-{_FP4_METHODS[group]}")
    else:
        raise _unsupported(f"to float4 in groups of {group}")
    return found._replace(act_order=weights.get("actorder") in (True, "group", "dynamic"))


def _modelopt(given: dict[str, Any]) -> list[QuantConfig]:
    given = given.get("quantization") or given
    if given["quant_algo"] != "MIXED_PRECISION":
        names = given.get("exclude_modules") or given.get("ignore") or ()
        excluded = rf"(.*\.)?({_any_of(map(fnmatch.translate, names))})"
        return [_modelopt_format(given, "the model")._replace(excluded=excluded, head=True)]
    if not given.get("quantized_layers"):
        raise StartupError(
            "the model is quantized to MIXED_PRECISION, and its config has no quantized_layers"
        )
    targets: dict[QuantConfig, set[str]] = {}
    for module, own in given["quantized_layers"].items():
        # A layer's experts are held in one format, and one pattern for each would make thousands.
        pattern = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(module))
        targets.setdefault(_modelopt_format(own, f"the model's {module}"), set()).add(rf"{pattern}(\.|$)")
    return [kind._replace(targets=_any_of(sorted(each)), head=True) for kind, each in targets.items()]


def _modelopt_format(given: dict[str, Any], what: str) -> QuantConfig:
    if not (found := _MODELOPT_FORMATS.get(given["quant_algo"])):
        raise StartupError(
            f"{what} is quantized to {given['quant_algo']} by modelopt, which is not supported; "
            f"supported: {', '.join(_MODELOPT_FORMATS)}, and MIXED_PRECISION of those"
        )
    if found.group_size and given.get("group_size") not in (None, found.group_size):
        raise StartupError(f"{what} is in NVFP4 with groups of {given['group_size']}; supported: 16")
    return found


def _mxfp4(given: dict[str, Any]) -> list[QuantConfig]:
    """`transformers` quantizes only experts to it."""
    found = QuantConfig("mxfp4", group_size=32, layout="blocks")
    return [found._replace(targets=r".*\.experts\.", excluded=_not_converted(given))]


_READERS: dict[str, Callable[[dict[str, Any]], list[QuantConfig]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
