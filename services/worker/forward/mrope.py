"""Works out M-RoPE positions, as offsets from the tokens' indices in their sequence.

An image's tokens share one time, and count rows and columns from it. The text after it goes on from the longer side.
So all tokens after a prompt's last image have one offset, which holds wherever the device moves them.
"""

import numpy as np

from kvbaton.checkpoint.audio import Audio
from kvbaton.checkpoint.vision import GridVision, Vision

from ..protocol.scheduler_output import NewRequestData


class RopeOffsets:
    """Knows the images of each slot's prompt. Their sizes are enough, so a decode worker needs nothing more."""

    def __init__(self, slots: int, token_side: int) -> None:
        self._token_side = token_side
        self._ends, self._final = np.zeros((2, slots), np.int32)  # of the last image, and the offset after it
        # By slot, a column for each image: its start, length and columns, and the offsets before and after it.
        self._images: dict[int, np.ndarray] = {}

    def add_request(self, request: NewRequestData) -> None:
        images, offset, end = [(0, 0, 1, 0, 0)], 0, 0  # an empty one covers the text before the first
        for image in request.extras.images:
            rows, columns = (side // self._token_side for side in image.size)
            after = offset + max(rows, columns) - image.length
            images.append((image.start, image.length, columns, offset, after))
            offset, end = after, image.stop
        self._ends[request.slot], self._final[request.slot] = end, offset
        if end:
            self._images[request.slot] = np.array(images).T
        else:
            self._images.pop(request.slot, None)

    def fill(self, slots: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        """For a step's rows. `out` is [tokens, 3 (time, row, column)], and starts as zeros."""
        if not self._images:
            return
        out[:] = np.repeat(self._final[slots], sizes)[:, None]
        for row in np.flatnonzero(starts < self._ends[slots]):
            images, first = self._images[slots[row]], sizes[:row].sum()
            at = np.arange(starts[row], starts[row] + sizes[row])
            start, length, columns, before, after = images[:, np.searchsorted(images[0], at, "right") - 1]
            index = at - start
            inside = np.stack([np.zeros_like(index), *np.divmod(index, columns)]) + before - index
            out[first : first + sizes[row]] = np.where(index < length, inside, after).T


def rope_offsets_for(media: Vision | Audio | None, slots: int) -> RopeOffsets | None:
    return RopeOffsets(slots, media.token_side) if isinstance(media, GridVision) else None
