"""Writes the numbers within some bounds as a Lark terminal. Bounds may be of any size."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from .rules import either

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_INFINITY = Decimal("Infinity")


class Range(NamedTuple):
    low: Decimal
    without_low: bool
    high: Decimal
    without_high: bool

    @classmethod
    def of(cls, parts: list[dict[str, Any]]) -> "Range":
        """What all the schemas allow."""
        lows, highs = [(-_INFINITY, False)], [(_INFINITY, True)]
        for part in parts:
            lows += [(exact(part[name]), name != "minimum") for name in BOUNDS[:2] if name in part]
            highs += [(exact(part[name]), name == "maximum") for name in BOUNDS[2:] if name in part]
        high, with_high = min(highs)
        return cls(*max(lows), high, not with_high)

    def holds(self, number: Decimal) -> bool:
        above = number > self.low if self.without_low else number >= self.low
        return above and (number < self.high if self.without_high else number <= self.high)

    def whole(self) -> "Range":
        """With integers for its ends."""
        low, high = self.low, self.high
        if low.is_finite():
            low = Decimal(math.floor(low) + 1 if self.without_low else math.ceil(low))
        if high.is_finite():
            high = Decimal(math.ceil(high) - 1 if self.without_high else math.floor(high))
        return Range(low, False, high, False)


def exact(number: float) -> Decimal:
    return Decimal(repr(number))


def is_multiple(number: Decimal, step: Decimal) -> bool:
    return Fraction(number) % Fraction(step) == 0


def terminal(bounds: Range, integers: bool, fractions: bool) -> str:
    """It is "" if there is no such number. Only a number without bounds may have an exponent."""
    if integers and bounds.low.is_infinite() and bounds.high.is_infinite():
        return f"/-?{_WHOLE}{_FRACTION}(?:[eE][+-]?[0-9]+)?/" if fractions else f"/-?{_WHOLE}/"
    if fractions:
        shape = f"/{_WHOLE}{_FRACTION}/" if integers else rf"/{_WHOLE}\.[0-9]*[1-9]0*/"
    else:
        shape, bounds = f"/{_WHOLE}/", bounds.whole()
    low, without_low, high, without_high = bounds
    if not integers and low == high == low.to_integral_value():
        return ""
    zero = Decimal(0)
    positive = _magnitudes(shape, Range(*max((low, without_low), (zero, False)), high, without_high))
    least = max((high.copy_negate(), without_high), (zero if fractions else Decimal(1), fractions))
    negative = _magnitudes(shape, Range(*least, low.copy_negate(), without_low))
    return either([positive, negative and f'"-" {negative}'])


def _magnitudes(shape: str, bounds: Range) -> str:
    if bounds.low >= bounds.high and not bounds.holds(bounds.low):
        return ""
    terms = [shape]
    if bounds.low or bounds.without_low:
        terms.append(_above(bounds.low, not bounds.without_low))
    if bounds.high.is_finite():
        terms.append("~" + _above(bounds.high, bounds.without_high))
    return f"({' & '.join(terms)})"


def _above(bound: Decimal, or_equal: bool) -> str:
    """A greater number has more digits before its point, or as many and comes later in the order of texts."""
    text = f"{bound.copy_abs():f}"
    digits, text = len(text.partition(".")[0]), text.rstrip("0.")
    later = [f"{re.escape(text[:at])}[{int(each) + 1}-9]" for at, each in enumerate(text) if each not in ".9"]
    later.append(re.escape(text) + ("" if or_equal else "[0.]*[1-9]"))
    return f"(/[0-9]{{{digits + 1}}}.*/ | /[0-9]{{{digits}}}.*/ & /(?:{'|'.join(later)}).*/)"
