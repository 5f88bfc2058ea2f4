"""Distributions of the lengths of prompts and answers."""

import math
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Uniform:
    least: int
    most: int

    def __post_init__(self) -> None:
        if not 1 <= self.least <= self.most:
            raise ValueError("the least length must be from 1 to the greatest")

    def draw(self, chance: Random) -> int:
        return chance.randint(self.least, self.most)


@dataclass(frozen=True)
class Lognormal:
    median: int
    sigma: float  # the standard deviation of the length's logarithm

    def __post_init__(self) -> None:
        if self.median < 1 or not 0 <= self.sigma <= 3:
            raise ValueError("the median must be above 0, and sigma from 0 to 3")

    def draw(self, chance: Random) -> int:
        return max(1, round(chance.lognormvariate(math.log(self.median), self.sigma)))


Lengths = int | Uniform | Lognormal


def draw(lengths: Lengths, chance: Random) -> int:
    return lengths if isinstance(lengths, int) else lengths.draw(chance)


def parse_lengths(text: str) -> Lengths:
    """Raises ValueError, with what is wrong."""
    match text.split(":"):
        case [length] if length.isdecimal() and int(length) > 0:
            return int(length)
        case ["uniform", least, most] if (least + most).isdecimal() and least and most:
            return Uniform(int(least), int(most))
        case ["lognormal", median, sigma] if median.isdecimal() and sigma.replace(".", "", 1).isdecimal():
            return Lognormal(int(median), float(sigma))
    raise ValueError("it must be a number above 0, uniform:LEAST:MOST or lognormal:MEDIAN:SIGMA")
