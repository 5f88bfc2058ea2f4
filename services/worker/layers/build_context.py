"""What a model family and its blocks are built from."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.vision import GridVision
from kvbaton.checkpoint.weight_names import ROOTS
from kvbaton.errors import StartupError

from ..kernels.dispatch import kernels_for, pair_for
from ..kernels.operands import Norm
from ..model_loader.config import count, parse_config
from ..model_loader.sharded_loader import Loader, module_shards, weight_shards
from .linear import ExpertLinear, Linear
from .rotary import mrope_axes, rotations, uses_long_factors


class BuildContext:
    """The config, the loader, the ranks and the back ends of a model that is being built."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader, *, norm_offset: float = 0.0) -> None:
        """With a `norm_offset` of 1, norms multiply by `1 + weight`."""
        self.checkpoint, self.loader, self.kv_layout = checkpoint, loader, loader.kv_layout
        self.device, self.ranks = loader.params.device, loader.ranks
        self.attention = loader.attention
        self.linears: list[Linear | ExpertLinear] = []  # those that a LoRA adapter may target
        self.kernels = kernels_for(self.device.type)
        self.whole = parse_config(checkpoint.config)
        self.config = self.whole.text_config if checkpoint.nested else self.whole
        self.hidden = self.count("hidden_size")
        # The prefix of the weights' names. A tied embedding would not show it, as it may be stored as the head.
        self.root = loader.stored(*(f"{each}layers." for each in ROOTS)).removesuffix("layers.")
        self._norm_offset = norm_offset
        self._rotations: dict[str, Tensor] = {}
        self._axes: dict[int, Tensor] = {}

    def count(self, field: str) -> int:
        return count(self.config, field)

    def require(self, field: str, *supported: Any) -> Any:
        """The config's value, which is None where it has none. Any other than these is refused."""
        if (value := getattr(self.config, field, None)) not in supported:
            names = ", ".join(json.dumps(each) for each in supported)
            raise StartupError(f"the config's {field} of {value!r} is not supported; supported: {names}")
        return value

    def pair(self, name: str) -> Any:
        """The module kernels/NAME.py on a GPU, and kernels/NAME_ref.py elsewhere."""
        return pair_for(name, self.device.type)

    def layers(self) -> list[tuple[int, str]]:
        """The index and name of each layer of this pipeline stage. Like every prefix here, a name ends in a dot."""
        return [
            (index, f"{self.root}layers.{index}.")
            for index in self.ranks.layers(self.count("num_hidden_layers"))
        ]

    def linear(
        self,
        parent: str,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        rows: Mapping[str, tuple[range, ...]] | None = None,
        columns: range | None = None,
    ) -> Linear:
        """Load the modules that `outputs` names as one layer, in the model's weight format. See `module_shards`."""
        loader, modules = self.loader, module_shards(parent, outputs, inputs, rows, columns)
        method, weights = loader.stack(weight_shards(modules), loader.bias(modules) if bias else None)
        if method is loader.unquantized:
            loader.params.packable.append(weights.weight)
        self.linears.append(linear := Linear(method, weights, modules))
        return linear

    def unquantized_linear(
        self, name: str, outputs: int, inputs: int, rows: range | None = None, *, bias: bool = False
    ) -> Linear:
        """For a module that no format quantizes, or whose block reads `weights.weight` itself."""
        modules = module_shards("", {name: outputs}, inputs, {name: (rows or range(outputs),)})
        method = self.loader.unquantized
        weights = method.load(
            self.loader, weight_shards(modules), self.loader.bias(modules) if bias else None
        )
        self.linears.append(linear := Linear(method, weights, modules))
        return linear

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.loader.tensor(f"{name}.weight", width or self.hidden)
        return Norm(weight, float(self.config.rms_norm_eps), self._norm_offset)

    def head_dim(self) -> int:
        given = getattr(self.config, "head_dim", None) is not None
        dim = self.count("head_dim") if given else self.hidden // self.count("num_attention_heads")
        if dim % 2 or not dim:
            raise StartupError(f"the config's head size must be even, not {dim}")
        return dim

    def rotations(
        self, dim: int | None = None, rope: dict[str, Any] | None = None, *, partial: bool = False
    ) -> Tensor:
        """The RoPE table for heads of size `dim` and these rope parameters, by default the config's. It is cached."""
        rope = rope or self.config.rope_parameters
        if (fraction := rope.get("partial_rotary_factor", 1)) != 1 and not (partial and 0 < fraction < 1):
            raise StartupError(f"a partial_rotary_factor of {fraction} is not supported for this model")
        rope_dim = int((dim or self.head_dim()) * (1 if rope["rope_type"] == "proportional" else fraction))
        if (key := json.dumps([rope_dim, rope], sort_keys=True)) not in self._rotations:
            lengths = self.count("max_position_embeddings"), self.checkpoint.context_length
            self._rotations[key] = rotations(rope, rope_dim, *lengths, self.device)
            if uses_long_factors(rope, *lengths):
                self.kv_layout.notes.add("keys turned by long_factor")
        return self._rotations[key]

    def mrope_axes(self, rotations: Tensor | None) -> Tensor | None:
        """`Rope.axes` for a RoPE table. None unless images are served, since text has one position on all axes."""
        if rotations is None or not isinstance(vision := self.checkpoint.vision, GridVision):
            return None
        if (pairs := rotations.shape[2]) not in self._axes:
            axes = mrope_axes(vision.mrope, pairs)
            self._axes[pairs] = torch.tensor(axes, dtype=torch.int32, device=self.device)
        return self._axes[pairs]

    def windows(self) -> list[int]:
        """Each layer's sliding window, by `layer_types` and `sliding_window`; 0 is full attention.

        Without `layer_types`, a window applies to every layer.
        """
        if not getattr(self.config, "layer_types", None):
            window = 0 if self.config.sliding_window is None else self.count("sliding_window")
            return [window] * self.count("num_hidden_layers")
        kinds = self.layer_types("full_attention", "sliding_attention")
        return [self.count("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds]

    def layer_types(self, *supported: str) -> list[str]:
        kinds, layers = list(self.config.layer_types), self.count("num_hidden_layers")
        if len(kinds) != layers:
            raise StartupError(f"the config has {len(kinds)} layer_types for {layers} layers")
        if unknown := sorted(set(kinds) - set(supported)):
            raise StartupError(
                f"the config's layer type {unknown[0]!r} is not supported; supported: {', '.join(supported)}"
            )
        return kinds
