"""The prefixes that a worker's tiers hold, as events for the KV store's index. Plain policy."""

from collections import Counter, defaultdict

from kvbaton.v1.kvstore_pb2 import CacheEvents

from ..kvcache.keys import labels


class Inventory:
    """Several DP ranks or snapshots may hold one prefix, so it counts them, and reports the first and the last."""

    def __init__(self) -> None:
        self._held: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._unsent: defaultdict[str, dict[int, bool]] = defaultdict(dict)  # whether it was stored

    def note(self, tier: str, stored: list[bytes], removed: list[bytes]) -> None:
        held, unsent = self._held[tier], self._unsent[tier]
        for keys, change in ((removed, -1), (stored, 1)):
            for label in labels(keys):
                held[label] += change
                if held[label] == (change > 0) and unsent.pop(label, None) is None:
                    unsent[label] = change > 0
                if not held[label]:
                    held.pop(label)

    def changes(self) -> list[CacheEvents]:
        """Since the last call."""
        unsent, self._unsent = self._unsent, defaultdict(dict)
        return [
            CacheEvents(
                tier=tier,
                stored=[label for label, stored in changed.items() if stored],
                removed=[label for label, stored in changed.items() if not stored],
            )
            for tier, changed in unsent.items()
            if changed
        ]

    def everything(self) -> list[CacheEvents]:
        """Call `changes` just before."""
        return [CacheEvents(tier=tier, stored=list(held)) for tier, held in self._held.items() if held]
