"""Stages weights from a folder, a broadcast, or another process's GPU memory."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load
from xxhash import xxh3_128

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.hf_config import read_model_config
from kvbaton.checkpoint.quant_config import read_quant_configs
from kvbaton.checkpoint.weight_files import weight_files
from kvbaton.config.addresses import is_loopback
from kvbaton.errors import StartupError
from kvbaton.v1.admin_pb2 import Broadcast, SharedTensors
from kvbaton.weight_sync.broadcast import BACKENDS, TIMEOUT, join_group, ready_key
from kvbaton.weight_sync.cuda_ipc import DriverError, open_allocation
from kvbaton.weight_sync.tensor_parts import DTYPES, dtype_name

from ..model_loader.config import network
from ..model_loader.parameters import Parameters
from ..model_loader.transposed import is_transposed
from ..protocol.refusals import aborted, invalid
from ..quantization.formats import WeightFormats
from .staging import StagedWeights, check_all, check_tensor, local_shards, stage

_CONNECT_SECONDS = 5.0


def from_folder(params: Parameters, served: Checkpoint, override: str | None, folder: Path) -> StagedWeights:
    try:
        config = read_model_config(folder, override)
        if (kind := config.get("model_type")) != served.config["model_type"]:
            raise StartupError(f"{folder} holds a model of type {kind}, not {served.config['model_type']}")
        ours, theirs = network(served.config), network(config)
        for field, value in ours.items():
            if theirs[field] != value:
                raise StartupError(f"{field} is {theirs[field]} in {folder}, and {value} in the served model")
        tensors, identity = _read_whole(weight_files(folder, config))
        shapes = {name: tuple(each.shape) for name, each in tensors.items()}
        tensors |= {
            name: tensors[name].mT for name in shapes if is_transposed(config, name, shapes.__getitem__)
        }
        _fill_in_ties(params, tensors)
        held = {each for name in params.quantized for each in params.held_names(name)}
        names = [*params.quantized, *(name for name in params.named if name not in held)]
        formats = WeightFormats(read_quant_configs(config), torch.device("cpu"))
        if missing := sorted(set(names) - {*tensors, *map(formats.weight_of, tensors)}):
            hint = (
                ""
                if served.native
                else "; if transformers renames them on loading, send them as tensors by that name"
            )
            raise StartupError(f"the weights in {folder} lack {missing[0]}{hint}")
        # So that `stage` refuses a head of its own for a model that has none.
        names += [alias for alias, name in params.tied.items() if name in params.named and alias in tensors]
        updates = _as_update(params, names, tensors, formats)
        tensors = {name: params.swapped(name, tensor) for name, tensor in updates}
    except KeyError as error:  # one of a quantized weight's tensors
        raise invalid(f"the weights in {folder} lack {error.args[0]}", "folder") from None
    except StartupError as error:
        raise invalid(str(error), "folder") from None
    for name, tensor in tensors.items():
        check_tensor(params, name, dtype_name(tensor.dtype), tensor.shape)
    return stage(params, local_shards(params, tensors), identity)


def _fill_in_ties(params: Parameters, tensors: dict[str, torch.Tensor]) -> None:
    """Of two weights that the config ties, a checkpoint may store either."""
    for alias, name in (params.tied | params.untied).items():
        if alias in tensors:
            tensors.setdefault(name, tensors[alias])
        elif name in tensors and alias in params.untied:
            tensors[alias] = tensors[name]


def _as_update(
    params: Parameters, names: list[str], stored: dict[str, torch.Tensor], formats: WeightFormats
) -> Iterator[tuple[str, torch.Tensor]]:
    """A quantized weight stays as it is if the model holds it in the same format. Otherwise it is dequantized."""
    for name in names:
        if not (method := formats.stored_in(name, stored)):
            yield name, formats.dequantize(name, stored)
        elif name in params.quantized and params.quantized[name].method.held_form == method.held_form:
            yield from method.from_checkpoint(name, stored).items()
        else:
            yield name, method.dequantize(name, stored).to(params.dtype)


def _read_whole(paths: list[Path]) -> tuple[dict[str, torch.Tensor], str]:
    """Read and not memory-mapped, since a trainer may overwrite these files while the update is queued."""
    tensors: dict[str, torch.Tensor] = {}
    total = xxh3_128()
    for path in paths:
        try:
            data = path.read_bytes()
            tensors |= load(data)
        except (OSError, SafetensorError, KeyError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        total.update(data)
    return tensors, total.hexdigest()


def receive(params: Parameters, broadcast: Broadcast, rank: int) -> dict[str, torch.Tensor]:
    """Join a trainer's broadcast. Returns whole tensors, on the host."""
    check_all(params, broadcast.tensors)
    if broadcast.backend not in BACKENDS:
        raise invalid(f"backend {broadcast.backend!r} is not supported; supported: gloo, nccl", "backend")
    if broadcast.backend == "nccl" and params.device.type != "cuda":
        raise invalid("backend nccl needs a GPU, and this worker has none", "backend")
    confined = os.environ.get("NCCL_SOCKET_IFNAME") == "=lo"
    if broadcast.backend == "nccl" and confined and not is_loopback(broadcast.host):
        message = (
            f"this worker's NCCL is on loopback; to reach {broadcast.host}, start it with NCCL_SOCKET_IFNAME"
        )
        raise invalid(message, "backend")
    if not 0 < rank < broadcast.world_size:
        raise invalid(f"world_size {broadcast.world_size} is too small for rank {rank}", "world_size")
    if not broadcast.host or not 0 < broadcast.port < 65536:
        raise invalid(f"{broadcast.host}:{broadcast.port} is not the address of a store", "broadcast")
    try:
        return _receive(broadcast, rank, params.device)
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = next(iter(str(error).splitlines()), "")
        message = f"the broadcast from {broadcast.host}:{broadcast.port} failed: {reason}"
    raise aborted(message, "broadcast")


def _receive(broadcast: Broadcast, rank: int, device: torch.device) -> dict[str, torch.Tensor]:
    # A TCPStore would retry a closed port until its timeout.
    with socket.create_connection((broadcast.host, broadcast.port), _CONNECT_SECONDS) as probe:
        own_address = probe.getsockname()[0]
    meeting = dist.TCPStore(broadcast.host, broadcast.port, is_master=False, timeout=TIMEOUT)
    meeting.set(ready_key(rank), "")
    stream = None
    if broadcast.backend == "nccl":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # by default, a timeout ends the process
        torch.cuda.set_device(device)
        stream = torch.cuda.Stream(device)  # steps must not queue behind the sender
    tensors = {}
    with join_group(meeting, broadcast.backend, rank, broadcast.world_size, own_address) as share:
        for info in broadcast.tensors:
            with torch.cuda.stream(stream) if stream else nullcontext():
                tensor = torch.empty(
                    list(info.shape), dtype=DTYPES[info.dtype], device=device if stream else "cpu"
                )
                share(tensor)
                tensors[info.name] = tensor.cpu()  # the KV pool leaves no GPU memory for a second model
    return tensors


def from_shared(params: Parameters, shared: SharedTensors) -> StagedWeights:
    check_all(params, [each.info for each in shared.tensors])
    if params.device.type != "cuda":
        raise invalid("CUDA IPC needs a GPU, and this worker has none", "shared")
    allocations: dict[bytes, torch.Tensor] = {}
    tensors: dict[str, torch.Tensor] = {}
    try:
        for each in shared.tensors:
            name, dtype = each.info.name, DTYPES[each.info.dtype]
            if each.handle not in allocations:
                try:
                    allocations[each.handle] = open_allocation(each.handle, params.device)
                except DriverError as error:
                    raise invalid(
                        f"the handle of weight {name} cannot be opened: {error}", "shared"
                    ) from None
            end, size = (
                each.offset + math.prod(each.info.shape) * dtype.itemsize,
                len(allocations[each.handle]),
            )
            if end > size or each.offset % dtype.itemsize:
                raise invalid(f"weight {name} cannot lie at offset {each.offset} of {size} bytes", "shared")
            tensors[name] = (
                allocations[each.handle][each.offset : end].view(dtype).view(list(each.info.shape))
            )
        return stage(params, local_shards(params, tensors)).watched()
    finally:  # or a traceback would keep the handles open
        allocations.clear()
        tensors.clear()
