"""Checks the tensors of a weight update, and holds them apart from the model until the update is applied."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvbaton.v1.admin_pb2 import TensorInfo, TensorPart
from kvbaton.weight_sync.tensor_parts import DTYPES, dtype_name

from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import same_values
from ..protocol.refusals import invalid


@dataclass
class StagedWeights:
    """This rank's shards of an update, ready to be copied into the model."""

    tensors: dict[str, Tensor]  # by their names in `Parameters.named`
    complete: bool
    identity: str = ""
    sums: list[int] | None = None

    def watched(self) -> "StagedWeights":
        """Remember checksums of tensors that the sender can still change, as it may after its call times out."""
        self.sums = self._sums()
        return self

    def check_unchanged(self) -> None:
        if self.sums is not None and self.sums != self._sums():
            raise RuntimeError("the sender has changed its shared tensors")

    def _sums(self) -> list[int]:
        """Tensors on the host are skipped: they are our own quantized copies."""
        sums = [tensor.sum(dtype=torch.float32) for tensor in self.tensors.values() if not tensor.is_cpu]
        return torch.stack(sums).view(torch.int32).tolist() if sums else []


def check_tensor(params: Parameters, name: str, dtype: str, shape: Iterable[int]) -> None:
    if (expected := params.whole_shape(name)) is None:
        hint = (
            "; a checkpoint's own scales come only with its folder" if params.formats.weight_of(name) else ""
        )
        raise invalid(f"the model has no weight {name!r}{hint}", "tensors")
    if dtype not in DTYPES:
        raise invalid(f"weight {name} has dtype {dtype!r}; supported: {', '.join(DTYPES)}", "tensors")
    _check_dtype(params, name, dtype)
    if list(shape) != list(expected):
        raise invalid(
            f"weight {name} has shape {list(shape)}, and the model's has {list(expected)}", "tensors"
        )


def _check_dtype(params: Parameters, name: str, dtype: str) -> None:
    """Plain numbers may come in any float type. Codes and indices must come as they are held."""
    given, held = DTYPES[dtype], params.named.get(params.tied.get(name, name))
    if held is None and name not in params.quantized:  # another rank has it
        return
    own = params.dtype if held is None else held.dtype
    if given != own and (given.itemsize == 1 or not given.is_floating_point):
        raise invalid(
            f"weight {name} has dtype {dtype!r}, and the model's is not quantized to that", "tensors"
        )
    if given != own and not own.is_floating_point:
        raise invalid(
            f"weight {name} has dtype {dtype!r}, and the model's has {dtype_name(own)!r}", "tensors"
        )


def check_all(params: Parameters, infos: Iterable[TensorInfo]) -> None:
    seen = set()
    for info in infos:
        check_tensor(params, info.name, info.dtype, info.shape)
        if info.name in seen:
            raise invalid(f"weight {info.name} is given twice", "tensors")
        seen.add(info.name)
    if not seen:
        raise invalid("the update has no tensors", "tensors")


def local_shards(
    params: Parameters, tensors: dict[str, Tensor], earlier: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """This rank's shards of checked tensors, added to those that came `earlier`."""
    held = {} if earlier is None else earlier
    for name, whole in tensors.items():
        own = params.local_tensors(name, whole)
        if twice := [each for each in own if each in held]:
            raise invalid(f"weight {min(twice)} goes with {params.formats.label} values only", "tensors")
        held |= own
    return held


def stage(params: Parameters, tensors: dict[str, Tensor], identity: str = "") -> StagedWeights:
    """`tensors` are from `local_shards`."""
    used = {name: tensor for name, tensor in tensors.items() if name in params.named}
    for alias, name in params.tied.items():
        if alias in tensors and not same_values(used.setdefault(name, tensors[alias]), tensors[alias]):
            raise invalid(f"{alias} is tied to {name} in this model, and the two differ", "tensors")
    for weight, (method, _) in params.quantized.items():
        names = params.held_names(weight)
        if len({name in used for name in names}) > 1:
            raise invalid(f"{method.label} values of {' and '.join(names)} must come together", "tensors")
    for method in params.formats.methods:
        if reason := method.check_update(used):
            raise invalid(reason, "tensors")
    return StagedWeights(used, len(used) == len(params.named), identity)


class GatheredParts:
    """Assembles an update that is streamed as `TensorPart` messages."""

    def __init__(self, params: Parameters) -> None:
        self._params = params
        self._tensors: dict[str, Tensor] = {}
        self._seen: set[str] = set()
        self._name, self._whole = "", torch.empty(0)
        self._unfilled = np.empty(0, np.uint8)  # the rest of that tensor

    def add(self, part: TensorPart) -> None:
        if part.HasField("info"):
            self._keep_local_shard()
            info = part.info
            check_tensor(self._params, info.name, info.dtype, info.shape)
            if info.name in self._seen:
                raise invalid(f"weight {info.name} is given twice", "tensors")
            self._seen.add(info.name)
            self._whole = torch.empty(list(info.shape), dtype=DTYPES[info.dtype])
            self._name, self._unfilled = info.name, self._whole.view(-1).view(torch.uint8).numpy()
        elif not self._name:
            raise invalid("the first part of a tensor must have its info", "tensors")
        data = np.frombuffer(part.data, np.uint8)
        if len(data) > len(self._unfilled):
            raise invalid(f"weight {self._name} has more than its {self._whole.nbytes} bytes", "tensors")
        self._unfilled[: len(data)] = data
        self._unfilled = self._unfilled[len(data) :]

    def finish(self) -> StagedWeights:
        self._keep_local_shard()
        if not self._seen:
            raise invalid("the update has no tensors", "tensors")
        tensors, self._tensors, self._seen, self._name = self._tensors, {}, set(), ""
        return stage(self._params, tensors)

    def _keep_local_shard(self) -> None:
        if missing := len(self._unfilled):
            raise invalid(f"weight {self._name} lacks {missing} of its {self._whole.nbytes} bytes", "tensors")
        if self._name:
            local_shards(self._params, {self._name: self._whole}, self._tensors)
