"""An abort may come while a stream is between two API servers, so the latest ones are remembered."""

import time
from collections import OrderedDict

_REMEMBERED = 8192


class RecentAborts:
    """When each request id was last aborted."""

    def __init__(self) -> None:
        self._times: OrderedDict[str, float] = OrderedDict()

    def note(self, request_id: str, age: float = 0.0) -> None:
        self._times[request_id] = max(time.time() - age, self._times.pop(request_id, 0.0))
        if len(self._times) > _REMEMBERED:
            self._times.popitem(last=False)

    def since(self, request_id: str, started: float) -> bool:
        return self._times.get(request_id, 0.0) > started
