"""Sets of characters, and a regex for all the ways in which a JSON string can spell one of them."""

from collections.abc import Iterable
from functools import lru_cache

Characters = tuple[tuple[int, int], ...]  # ranges of code points, with both ends; sorted and apart

_LAST = 0x10FFFF
_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_UNESCAPED: Characters = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, _LAST))
_BASIC: Characters = ((0, 0xD7FF), (0xE000, 0xFFFF))
# Control characters, and "&'+/<=>\`, which the encoders of Go, .NET, PHP and Gson escape between them.
_ESCAPED_ASCII: Characters = (
    *((0, 0x1F), (0x22, 0x22), (0x26, 0x27), (0x2B, 0x2B), (0x2F, 0x2F)),
    *((0x3C, 0x3E), (0x5C, 0x5C), (0x60, 0x60), (0x7F, 0x7F)),
)
ANY: Characters = ((0, _LAST),)


def union(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def of(text: str) -> Characters:
    return union((ord(character), ord(character)) for character in text)


def complement(characters: Characters) -> Characters:
    lows, highs = [0, *(high + 1 for _, high in characters)], [*(low - 1 for low, _ in characters), _LAST]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


@lru_cache(1024)
def spellings(characters: Characters, *, every: bool = False) -> str:
    """As itself, by a short escape, by `\\uXXXX` in either case, or by a surrogate pair. Never half a pair.

    In a set of ASCII only, `\\uXXXX` is just for what some encoder writes so, unless `every` is set. A model that is
    held to a word it did not expect prefers a backslash to the next letter, and would write `c\\u0069\\u0074\\u0079`.
    """
    choices = [plain] if (plain := unescaped(characters)) else []
    if short := "".join(letter for each, letter in _SHORT.items() if within(characters, of(each))):
        choices.append(rf"\\[{short}]")
    every = every or any(high > 0x7F for _, high in characters)
    if basic := within(characters, _BASIC if every else _ESCAPED_ASCII):
        choices.append(rf"\\u{_hexadecimal(basic, 4)}")
    beyond = [(low - 0x10000, high - 0x10000) for low, high in within(characters, ((0x10000, _LAST),))]
    for lows, highs in _blocks(beyond, 0x400).items():
        first = _hexadecimal(union((0xD800 + each, 0xD800 + each) for each in highs), 4)
        second = _hexadecimal(tuple((0xDC00 + low, 0xDC00 + high) for low, high in lows), 4)
        choices.append(rf"\\u{first}\\u{second}")
    return "|".join(choices)


def unescaped(characters: Characters) -> str:
    """The regex for those that can stand as themselves, or "" if none can."""
    return _as_class(within(characters, _UNESCAPED))


def raw(characters: Characters) -> str:
    """Each as itself, for notations that have no escapes."""
    return _as_class(within(characters, ((0, 0xD7FF), (0xE000, _LAST))))


def _as_class(characters: Characters) -> str:
    ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in characters)
    return ranges and f"[{ranges}]"


def within(characters: Characters, bounds: Characters) -> Characters:
    overlaps = ((max(low, least), min(high, most)) for low, high in characters for least, most in bounds)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _blocks(ranges: Iterable[tuple[int, int]], size: int) -> dict[Characters, list[int]]:
    """Cuts the numbers into blocks. Gives the blocks that hold each set of remainders."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low // size, high // size + 1):
            start = block * size
            remainders.setdefault(block, []).append((max(low - start, 0), min(high - start, size - 1)))
    blocks: dict[Characters, list[int]] = {}
    for block, inside in remainders.items():
        blocks.setdefault(tuple(inside), []).append(block)
    return blocks


def _hexadecimal(numbers: Characters, digits: int) -> str:
    if not digits:
        return ""
    choices = [
        "[" + "".join(f"{digit:x}{digit:X}" for digit in firsts) + "]" + _hexadecimal(rest, digits - 1)
        for rest, firsts in _blocks(numbers, 16 ** (digits - 1)).items()
    ]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
