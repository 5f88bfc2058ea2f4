"""Cuts from a GIF what would cost Pillow time or memory before the image's size can be checked.

On opening, Pillow joins comments in quadratic time, and fills a buffer of the frame's size if the frame asks to be
disposed of. The first frame needs neither.
"""

from .fetch import BadMedia

BLOCKS = 2**16  # before the first frame; a megabyte of metadata takes about 4,000
_EXTENSION, _CONTROL, _FRAME = b"!", b"!\xf9\x04", b","
_TRANSPARENT = 1  # the only flag of a control block that is kept


def from_first_frame(data: bytes) -> bytes:
    """The header, the palette, the transparent colour, and all from the first frame on. Other formats pass."""
    if not data.startswith((b"GIF87a", b"GIF89a")) or len(data) < 13:
        return data
    flags = data[10]
    at = header_end = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)
    control, in_extension = b"", False
    for _ in range(BLOCKS):
        if at >= len(data):
            raise BadMedia("is a damaged image: a GIF without a frame")
        if in_extension:  # each of its blocks starts with its size, and an empty one ends it
            in_extension = data[at] > 0
            at += 1 + data[at]
        elif data.startswith(_FRAME, at):
            return data[:header_end] + control + data[at:]
        elif data.startswith(_EXTENSION, at):
            if data.startswith(_CONTROL, at) and at + 7 <= len(data):
                control = _CONTROL + bytes([data[at + 3] & _TRANSPARENT, 0, 0, data[at + 6], 0])
            at, in_extension = at + 2, True
        else:  # padding, which viewers skip too
            at += 1
    raise BadMedia(f"is a GIF with too much before its first frame; the limit is {BLOCKS} blocks")
