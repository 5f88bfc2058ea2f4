"""Names the latest flush of a model's KV caches, for the disks and the shared store that outlive a worker.

It is not part of the desired state, which `kvbaton serve` forgets by default when it stops.
"""

from collections.abc import Mapping

from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest

from .fingerprint import fingerprint_id
from .records_client import Records

_FIELD = "name/1"  # with the version of its format


class FlushRecord:
    """Its calls raise RequestError if the records cannot be reached."""

    def __init__(self, records: Records, model: Mapping[str, str]) -> None:
        self._records, self._key = records, f"flush/{fingerprint_id(model)}"

    async def read(self) -> str:
        """Empty if there has been no flush."""
        return (await self._records.read(ReadRequest(key=self._key))).fields.get(_FIELD, b"").decode()

    async def write(self, name: str) -> None:
        while True:
            version = (await self._records.read(ReadRequest(key=self._key))).version
            request = WriteRequest(key=self._key, version=version, put={_FIELD: name.encode()})
            if (await self._records.write(request)).written:
                return
