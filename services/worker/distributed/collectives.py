"""What the ranks of a worker compute together: by NCCL on GPUs, and by gloo on CPUs.

With one rank, every call does nothing. The groups are not torch's default one, which is left to the operator's code.
"""

import copy
import functools
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .partition import Partition
from .rendezvous import LOOPBACK, TIMEOUT


class Ranks(Partition):
    """A rank with its process groups."""

    in_order = False  # whether all-reduces add in the order of the ranks, for batch invariance
    _everyone: Any = None
    _tp_group: Any = None
    _dp_group: Any = None
    _expert_group: Any = None  # the ranks that share one layer's experts
    _pp_group: Any = None

    def init_groups(self, store: dist.Store, device: torch.device, address: str = LOOPBACK) -> None:
        """Returns once all ranks have called it. gloo listens on `address`."""
        tp, pp, dp = self.sizes

        def join(name: str, rank: int, size: int, backend: str = device.type) -> Any:
            return _group(dist.PrefixStore(name, store), backend, rank, size, address) if size > 1 else None

        dp_rank, pp_rank, tp_rank = self.dp_rank, self.pp_rank, self.tp_rank
        self._everyone = join("everyone", self.rank, self.sizes.ranks, "cpu")
        self._tp_group = self._expert_group = join(f"tp {dp_rank} {pp_rank}", tp_rank, tp)
        self._pp_group = join(f"pp {dp_rank} {tp_rank}", pp_rank, pp)
        self._dp_group = join(f"dp {pp_rank} {tp_rank}", dp_rank, dp)
        if dp > 1:
            self._expert_group = join(f"experts {pp_rank}", dp_rank * tp + tp_rank, tp * dp)
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def without_dp(self) -> "Ranks":
        """This rank as if its DP rank were the only one, so that experts are divided among TP ranks alone."""
        alone = copy.copy(self)
        alone.sizes, alone.dp_rank = self.sizes._replace(dp=1), 0
        alone._dp_group, alone._expert_group = None, self._tp_group
        return alone

    def all_reduce_min(self, number: int) -> int:
        if not self._everyone:
            return number
        numbers = torch.tensor([number], dtype=torch.int64)
        self._everyone.allreduce(numbers, dist.ReduceOp.MIN).wait()
        return int(numbers)

    def zero_except_on_first(self, residual: Tensor) -> None:
        """Call it before each TP rank adds its partial output, so that the all-reduce counts the residual once."""
        if self.tp_rank:
            residual.zero_()

    def all_reduce_tp(self, x: Tensor) -> Tensor:
        """Sum over the TP ranks, in place."""
        return _reduce(self._tp_group, x, self.in_order)

    def all_reduce_experts(self, x: Tensor) -> Tensor:
        """Sum over the TP and DP ranks, in place."""
        return _reduce(self._expert_group, x, self.in_order)

    def all_gather_tp(self, x: Tensor) -> Tensor:
        """[tp, *x.shape]"""
        return _gather(self._tp_group, x)

    def all_gather_dp(self, x: Tensor) -> Tensor:
        """[dp, *x.shape]"""
        return _gather(self._dp_group, x)

    def broadcast_tp(self, x: Tensor) -> None:
        if self._tp_group:
            self._tp_group.broadcast(x, 0).wait()

    def send_to_next_stage(self, x: Tensor) -> None:
        """It does not wait for that stage."""
        x = x.clone()
        self._sending.append((self._pp_group.send([x], self.pp_rank + 1, 0), x))
        if len(self._sending) > 2 * (self.sizes.pp + 1):  # more than the steps in flight have sent
            self._sending.popleft()[0].wait()

    def receive_from_previous_stage(self, x: Tensor) -> None:
        """Into x."""
        self._pp_group.recv([x], self.pp_rank - 1, 0).wait()


def _reduce(group: Any, x: Tensor, in_order: bool) -> Tensor:
    """In a library's all-reduce, the order of more than two terms depends on the size of x and on the place in it."""
    if group and group.size() > 2 and in_order:
        sent = F.pad(x.flatten(), (0, -x.numel() % group.size())).view(group.size(), -1)
        group.alltoall_base(terms := torch.empty_like(sent), sent, [], []).wait()
        own = functools.reduce(Tensor.add_, terms[1:], terms[0].float()).to(x.dtype)
        x.copy_(_gather(group, own).flatten()[: x.numel()].view_as(x))
    elif group:
        group.allreduce([x]).wait()
    return x


def _gather(group: Any, x: Tensor) -> Tensor:
    if not group:
        return x[None]
    out = x.new_empty(group.size(), *x.shape)
    group.allgather([list(out.unbind())], [x]).wait()
    return out


def _group(store: dist.Store, device_type: str, rank: int, size: int, address: str) -> Any:
    """torch's public constructors need a default group, and cannot keep one gloo group on one address."""
    kind: Any = getattr(dist, "ProcessGroupNCCL" if device_type == "cuda" else "ProcessGroupGloo")
    options = kind.Options() if device_type == "cuda" else kind._Options()
    options._timeout = TIMEOUT
    if device_type != "cuda":
        options._devices = [kind.create_device(hostname=address)]
    return kind(store, rank, size, options)
