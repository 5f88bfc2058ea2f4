"""Ends a streamed text at a stop string."""

from bisect import bisect_left

from ..protocol.request import Options


class StopStrings:
    """Passes text on, but holds back what may be the start of a stop string."""

    def __init__(self, options: Options) -> None:
        self.matched = ""
        self.armed = True  # false before min_tokens
        self._stops = sorted(options.stop_strings)
        self._keeps_stop = options.include_stop_str_in_output
        self._held = ""

    def release(self, new: str) -> str:
        """The text that has become final. None does after a stop string."""
        if not self._stops:
            return new
        if self.matched:
            return ""
        text = self._held + new
        if self.armed and (span := self._find(text, len(self._held))):
            self.matched, self._held = text[span[0] : span[1]], ""
            return text[: span[self._keeps_stop]]
        safe = 0
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text

    def _find(self, text: str, old: int) -> tuple[int, int] | None:
        """The first stop string that ends after the `old` characters; any other came before min_tokens."""
        spans = [
            (start, start + len(stop))
            for stop in self._stops
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        return min(spans, default=None)

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
