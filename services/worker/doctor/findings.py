"""What the doctor reports."""

from enum import IntEnum
from typing import NamedTuple


class Level(IntEnum):
    OK = 0
    NOTE = 1  # a limit that may not matter here
    WARN = 2  # it works, but slowly or not under load
    FAIL = 3


EXIT_STATUS = {Level.OK: 0, Level.NOTE: 0, Level.WARN: 3, Level.FAIL: 1}  # 2 is for a wrong flag


class Finding(NamedTuple):
    level: Level
    subject: str
    fact: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{self.level.name.lower():<5} {self.subject:<14} {self.fact}"
        return f"{line}\n{'':<20} -> {self.remedy}" if self.remedy else line
