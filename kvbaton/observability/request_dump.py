"""The format of request dumps: JSON lines, a header and then one request a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kvbaton.errors import StartupError
from kvbaton.sampling_params import SamplingOptions, SamplingParams

FORMAT, VERSION = "kvbaton-requests", 1


class Header(msgspec.Struct):
    """The first line of a dump."""

    format: str
    version: int


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    """A request as the workers saw it: tokenised, with every default filled in."""

    time: float  # of its arrival, in seconds since 1970
    request_id: str
    token_ids: list[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    stop_token_ids: list[int]
    min_tokens: int
    priority: int
    cache_salt: str
    options: dict[str, Any] = {}  # those of OPTIONS that were set, and `model` if it is an adapter
    left_out: str = ""  # what the entry lacks, without which it cannot be sent again


# The sampling parameters that an entry holds with their defaults filled in.
RESOLVED = tuple(name for name in SamplingParams.__struct_fields__ if name in Entry.__struct_fields__)
# The options that it holds as they were sent. Its stop tokens already reflect ignore_eos.
OPTIONS = (
    *(
        name
        for name in SamplingOptions.__struct_fields__
        if name not in (*Entry.__struct_fields__, "ignore_eos")
    ),
    *("logprobs", "logprob_token_ids", "prompt_logprobs_from", "hidden_states_from"),
    *("json_schema", "regex", "ebnf", "structural_tag"),
)


def line(item: Header | Entry) -> bytes:
    return msgspec.json.encode(item) + b"\n"


def read_dump(path: Path) -> Iterator[Entry]:
    """A last line that was cut off, as a crash leaves it, is passed over."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    rows = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = [(number, row) for number, row in enumerate(rows, 1) if row.strip()]
    try:
        header = msgspec.json.decode(lines[0][1] if lines else "", type=Header)
    except msgspec.DecodeError:
        header = None
    if header is None or header.format != FORMAT:
        raise StartupError(f"{path} is not a dump of kvbaton requests")
    if header.version > VERSION:
        raise StartupError(f"{path} has format version {header.version}; this release reads up to {VERSION}")
    for number, row in lines[1:]:
        try:
            yield msgspec.json.decode(row, type=Entry)
        except msgspec.DecodeError as error:
            if number < len(rows) or isinstance(error, msgspec.ValidationError):
                raise StartupError(f"{path}, line {number}: {error}") from None
