"""Cuts a long recording at its pauses, so that the parts can be transcribed side by side."""

import numpy as np

_SEARCHED_SHARE = 4  # a cut lies in the last such part of the longest segment
_PAUSES_A_SECOND = 5


def segments(clip: np.ndarray, rate: int, seconds: int) -> list[np.ndarray]:
    """Views of at most `seconds`, which together are the clip."""
    most, step, found = seconds * rate, rate // _PAUSES_A_SECOND, []
    while len(clip) > most:
        steps = max(1, most // _SEARCHED_SHARE // step)
        start = most - steps * step
        quietest = int(np.square(clip[start:most]).reshape(steps, step).sum(1).argmin())
        cut = start + quietest * step + step // 2
        found.append(clip[:cut])
        clip = clip[cut:]
    return [*found, clip]
