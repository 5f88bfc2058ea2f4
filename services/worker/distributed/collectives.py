"""What the ranks of a worker compute together: by NCCL on GPUs, and by gloo on CPUs.

With one rank, every call does nothing. The groups are not torch's default one, which is left to the operator's code.
"""

from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .partition import Partition

_TIMEOUT = timedelta(hours=1)  # ranks load at their own pace; the worker has shorter limits for steps


class Ranks(Partition):
    _everyone: Any = None
    _columns: Any = None
    _replicas: Any = None
    _holders: Any = None  # of one layer's experts
    _stages: Any = None

    def meet(self, store: dist.Store, device: torch.device) -> None:
        """Returns once all ranks have called it."""
        tp, pp, dp = self.sizes

        def join(name: str, rank: int, size: int, backend: str = device.type) -> Any:
            return _group(dist.PrefixStore(name, store), backend, rank, size) if size > 1 else None

        replica, stage, column = self.replica, self.stage, self.column
        self._everyone = join("everyone", self.rank, self.sizes.ranks, "cpu")
        self._columns = self._holders = join(f"columns {replica} {stage}", column, tp)
        self._stages = join(f"stages {replica} {column}", stage, pp)
        self._replicas = join(f"replicas {stage} {column}", replica, dp)
        if dp > 1:
            self._holders = join(f"holders {stage}", replica * tp + column, tp * dp)
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def least(self, number: int) -> int:
        if not self._everyone:
            return number
        numbers = torch.tensor([number], dtype=torch.int64)
        self._everyone.allreduce(numbers, dist.ReduceOp.MIN).wait()
        return int(numbers)

    def count_once(self, residual: Tensor) -> None:
        """Before each column adds its part to a tensor that all hold, and the parts are summed."""
        if self.column:
            residual.zero_()

    def sum(self, x: Tensor) -> Tensor:
        """Over the columns, in place."""
        if self._columns:
            self._columns.allreduce([x]).wait()
        return x

    def sum_experts(self, x: Tensor) -> Tensor:
        """Over the columns of all replicas, in place."""
        if self._holders:
            self._holders.allreduce([x]).wait()
        return x

    def of_columns(self, x: Tensor) -> Tensor:
        """[tp, *x.shape]"""
        return _gather(self._columns, x)

    def of_replicas(self, x: Tensor) -> Tensor:
        """[dp, *x.shape]"""
        return _gather(self._replicas, x)

    def follow_first_column(self, x: Tensor) -> None:
        if self._columns:
            self._columns.broadcast(x, 0).wait()

    def pass_on(self, x: Tensor) -> None:
        """To the next stage, without waiting for it."""
        x = x.clone()
        self._sending.append((self._stages.send([x], self.stage + 1, 0), x))
        if len(self._sending) > 2 * (self.sizes.pp + 1):  # more than the steps in flight have sent
            self._sending.popleft()[0].wait()

    def take_over(self, x: Tensor) -> None:
        """Fill x from the stage before."""
        self._stages.recv([x], self.stage - 1, 0).wait()


def _gather(group: Any, x: Tensor) -> Tensor:
    if not group:
        return x[None]
    out = x.new_empty(group.size(), *x.shape)
    group.allgather([list(out.unbind())], [x]).wait()
    return out


def _group(store: dist.Store, device_type: str, rank: int, size: int) -> Any:
    kind: Any = getattr(dist, "ProcessGroupNCCL" if device_type == "cuda" else "ProcessGroupGloo")
    options = kind.Options() if device_type == "cuda" else kind._Options()
    options._timeout = _TIMEOUT
    if device_type != "cuda":  # a worker's ranks are on one machine
        options._devices = [kind.create_device(hostname="127.0.0.1")]
    return kind(store, rank, size, options)
