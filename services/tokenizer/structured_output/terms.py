"""How a schema travels to the child process: within a Lark grammar, as `%json {TERM: SchemaTerm}`."""

from typing import Any

import msgspec

TERM = "x-kvbaton"


class SchemaTerm(msgspec.Struct):
    schema: dict[str, Any]
    strict: bool = False
    name: str = ""
