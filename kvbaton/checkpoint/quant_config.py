"""Reads how a checkpoint is quantized. Needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.errors import StartupError

from .json_files import read_optional

_SUPPORTED = "supported: FP8 by fp8, fbgemm_fp8 or compressed-tensors"
_E4M3 = "e4m3", "float8_e4m3fn"
_LEAST_BLOCK = 32  # inputs that one FP8 instruction of a GPU sums


class QuantConfig(NamedTuple):
    """A weight format, and which weights share a scale. With neither size, a row or a whole matrix does."""

    method: str  # a key of the worker's `LINEAR_METHODS`
    block_rows: int = 0  # outputs
    group_size: int = 0  # inputs


UNQUANTIZED = QuantConfig("none")


def read_quant_config(config: dict[str, Any]) -> QuantConfig:
    """Refuses, by name, a format that no worker could load."""
    if not (given := config.get("quantization_config")):
        return UNQUANTIZED
    try:
        method = given.get("quant_method")
        if method == "compressed-tensors":
            return _compressed(given)
        if method in ("fp8", "fbgemm_fp8") and given.get("fmt", "e4m3") in _E4M3:
            return _fp8(given.get("weight_block_size"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the config's quantization_config is not valid: {error!r}") from None
    if "quant_algo" in given:
        raise _by_modelopt(given)
    how = f"{method} in {given['fmt']}" if "fmt" in given else method
    raise StartupError(f"the model is quantized by {how}, which is not supported; {_SUPPORTED}")


def check_modelopt(folder: Path) -> None:
    """ModelOpt may say how it has quantized a model in a file of its own, and leave config.json as it was."""
    given = read_optional(folder / "hf_quant_config.json").get("quantization")
    if isinstance(given, dict) and given.get("quant_algo"):
        raise _by_modelopt(given)


def _by_modelopt(given: dict[str, Any]) -> StartupError:
    return StartupError(
        f"the model is quantized to {given['quant_algo']} by modelopt, which is not supported; {_SUPPORTED}"
    )


def _compressed(given: dict[str, Any]) -> QuantConfig:
    if (
        given.get("transform_config")
        or (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise StartupError("the model is quantized with transforms or sparsity, which is not supported")
    found = set()
    for group in given["config_groups"].values():
        weights = group["weights"]
        kind, strategy = f"{weights.get('type', 'int')}{weights['num_bits']}", weights.get("strategy")
        if kind != "float8" or not weights.get("symmetric", True):
            sign = "" if weights.get("symmetric", True) else "asymmetric "
            raise StartupError(
                f"the model is quantized to {sign}{kind}, which is not supported; {_SUPPORTED}"
            )
        if strategy not in ("tensor", "channel", "block"):
            raise StartupError(
                f"the model's scales are by {strategy}, which is not supported; supported: tensor, channel, block"
            )
        found.add(_fp8(weights["block_structure"] if strategy == "block" else None))
    if len(found) != 1:
        raise StartupError(f"the model's scales are of {len(found)} kinds, and exactly one is supported")
    return found.pop()


def _fp8(size: Any) -> QuantConfig:
    if size is None:
        return QuantConfig("fp8")
    outputs, inputs = size
    if outputs < 1 or inputs < _LEAST_BLOCK or inputs.bit_count() != 1:
        raise StartupError(
            f"the model's scales are of blocks of {size}; a block's width must be a power of two from {_LEAST_BLOCK}"
        )
    return QuantConfig("fp8", outputs, inputs)
