"""New weights on their way into the model: checked, and held where they do no harm."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from grpc import StatusCode
from torch import Tensor

from kvbaton.errors import RequestError
from kvbaton.v1.admin_pb2 import TensorInfo, TensorPart
from kvbaton.weight_sync.tensor_parts import DTYPES

from ..kernels.fp8_ref import FP8
from ..model_loader.parameters import Parameters
from ..model_loader.safetensors_reader import same_values
from ..quantization.fp8 import SCALE, is_scale


@dataclass
class StagedWeights:
    tensors: dict[str, Tensor]  # by the store's names
    complete: bool
    identity: str = ""
    sums: list[int] | None = None

    def watched(self) -> "StagedWeights":
        """For tensors that their sender can still change, as one does whose call has timed out."""
        self.sums = self._sums()
        return self

    def check_unchanged(self) -> None:
        if self.sums is not None and self.sums != self._sums():
            raise RuntimeError("the sender has changed its shared tensors")

    def _sums(self) -> list[int]:
        """Those on the host are our own quantised copies."""
        sums = [tensor.sum(dtype=torch.float32) for tensor in self.tensors.values() if not tensor.is_cpu]
        return torch.stack(sums).view(torch.int32).tolist() if sums else []


def refusal(message: str, field: str = "tensors") -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message, field=field)


def check_tensor(store: Parameters, name: str, dtype: str, shape: Iterable[int]) -> None:
    if (expected := store.whole_shape(name)) is None:
        hint = "; an FP8 checkpoint's own scales come only with its folder" if is_scale(name) else ""
        raise refusal(f"the model has no weight {name!r}{hint}")
    if dtype not in DTYPES:
        raise refusal(f"weight {name} has dtype {dtype!r}; supported: {', '.join(DTYPES)}")
    if DTYPES[dtype] == FP8 and store.tied.get(name, name) in store.named and not store.is_fp8(name):
        raise refusal(f"weight {name} has dtype {dtype!r}, and the model's is not FP8")
    if list(shape) != list(expected):
        raise refusal(f"weight {name} has shape {list(shape)}, and the model's has {list(expected)}")


def check_all(store: Parameters, infos: Iterable[TensorInfo]) -> None:
    seen = set()
    for info in infos:
        check_tensor(store, info.name, info.dtype, info.shape)
        if info.name in seen:
            raise refusal(f"weight {info.name} is given twice")
        seen.add(info.name)
    if not seen:
        raise refusal("the update has no tensors")


def own_parts(
    store: Parameters, tensors: dict[str, Tensor], earlier: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """What this rank holds of weights that have been checked, added to those that came `earlier`."""
    held = {} if earlier is None else earlier
    for name, whole in tensors.items():
        own = store.own_parts(name, whole)
        if twice := [each for each in own if each in held]:
            raise refusal(f"weight {min(twice)} goes with FP8 values only")
        held |= own
    return held


def stage(store: Parameters, tensors: dict[str, Tensor], identity: str = "") -> StagedWeights:
    """`tensors` are from `own_parts`."""
    used = {name: tensor for name, tensor in tensors.items() if name in store.named}
    for alias, name in store.tied.items():
        if alias in tensors and not same_values(used.setdefault(name, tensors[alias]), tensors[alias]):
            raise refusal(f"{alias} is tied to {name} in this model, and the two differ")
    for name in filter(store.is_fp8, store.named):
        if (name in used) != (name + SCALE in used):
            raise refusal(f"FP8 values of {name} and {name}{SCALE} must come together")
    return StagedWeights(used, len(used) == len(store.named), identity)


class GatheredParts:
    def __init__(self, store: Parameters) -> None:
        self._store = store
        self._tensors: dict[str, Tensor] = {}
        self._seen: set[str] = set()
        self._name, self._whole = "", torch.empty(0)
        self._unfilled = np.empty(0, np.uint8)  # the rest of that tensor

    def add(self, part: TensorPart) -> None:
        if part.HasField("info"):
            self._keep_own_part()
            info = part.info
            check_tensor(self._store, info.name, info.dtype, info.shape)
            if info.name in self._seen:
                raise refusal(f"weight {info.name} is given twice")
            self._seen.add(info.name)
            self._whole = torch.empty(list(info.shape), dtype=DTYPES[info.dtype])
            self._name, self._unfilled = info.name, self._whole.view(-1).view(torch.uint8).numpy()
        elif not self._name:
            raise refusal("the first part of a tensor must have its info")
        data = np.frombuffer(part.data, np.uint8)
        if len(data) > len(self._unfilled):
            raise refusal(f"weight {self._name} has more than its {self._whole.nbytes} bytes")
        self._unfilled[: len(data)] = data
        self._unfilled = self._unfilled[len(data) :]

    def finish(self) -> StagedWeights:
        self._keep_own_part()
        if not self._seen:
            raise refusal("the update has no tensors")
        tensors, self._tensors, self._seen, self._name = self._tensors, {}, set(), ""
        return stage(self._store, tensors)

    def _keep_own_part(self) -> None:
        if missing := len(self._unfilled):
            raise refusal(f"weight {self._name} lacks {missing} of its {self._whole.nbytes} bytes")
        if self._name:
            own_parts(self._store, {self._name: self._whole}, self._tensors)
