"""Reads published traces: Mooncake's lines of requests, and WEKA's sessions of a coding agent."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Annotated

import msgspec

from ..errors import StartupError
from .workload import Request

_MOONCAKE_BLOCK_TOKENS = 512
_LONGEST_PAUSE = 60.0  # seconds between the turns of a session; some were left open for hours
_DECOMPRESSORS = {b"\xfd7zXZ": lzma.decompress, b"\x1f\x8b": gzip.decompress, b"BZh": bz2.decompress}
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Time = Annotated[float, msgspec.Meta(ge=0)]


class _Line(msgspec.Struct):
    timestamp: _Time  # ms
    input_length: _Count
    output_length: _Count
    hash_ids: list[int] = []


class _Turn(msgspec.Struct):
    t: _Time  # seconds
    input: _Count | None = msgspec.field(name="in", default=None)
    out: _Count | None = None
    hash_ids: list[int] = []
    requests: "list[_Turn] | None" = None  # of a subagent, which has no lengths of its own


class _Session(msgspec.Struct):
    requests: list[_Turn]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 64
    hash_id_scope: str = "local"


def read_trace(path: str | Path) -> list[Request]:
    """From a file, a folder or a tar archive, which may be compressed. Raises StartupError if it is no trace."""
    requests: list[Request] = []
    blocks: dict[tuple[str, int], int] = {}
    try:
        for name, data in _files(Path(path)):
            requests += _parse(name, data.removeprefix(b"\xef\xbb\xbf"), blocks)
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error, tarfile.TarError) as error:
        raise StartupError(
            f"cannot read the trace {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if not requests:
        raise StartupError(f"the trace {path} has no requests")
    return sorted(requests, key=lambda each: each.at)


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            if file.is_file() and _is_json(file):
                yield str(file), _decompressed(file.read_bytes())
    elif (data := _decompressed(path.read_bytes()))[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in sorted(archive, key=lambda each: each.name):
                if (
                    member.isfile()
                    and _is_json(PurePath(member.name))
                    and (held := archive.extractfile(member))
                ):
                    yield member.name, _decompressed(held.read())
    else:
        yield str(path), data


def _is_json(path: PurePath) -> bool:
    return not path.name.startswith(".") and bool({".json", ".jsonl"} & {*path.suffixes})


def _decompressed(data: bytes) -> bytes:
    return next((undo(data) for magic, undo in _DECOMPRESSORS.items() if data.startswith(magic)), data)


def _parse(name: str, data: bytes, blocks: dict[tuple[str, int], int]) -> Iterator[Request]:
    """`blocks` numbers the blocks of all files, because most ids have a meaning only within their own."""

    def numbered(scope: str, ids: list[int]) -> list[int]:
        return [blocks.setdefault((scope, each), len(blocks)) for each in ids]

    where = name
    try:
        if b'"requests"' in data:
            session, at, last = msgspec.json.decode(data, type=_Session), 0.0, 0.0
            scope = "" if session.hash_id_scope == "global" else name
            for t, agent, turn in sorted(_turns(session.requests, name, 0), key=lambda each: each[0]):
                at, last = at + min(t - last, _LONGEST_PAUSE), t
                ids = numbered(scope, turn.hash_ids)
                yield Request(at, turn.input or 1, turn.out or 1, ids, session.block_size, agent)
            return
        for number, text in enumerate(data.splitlines(), 1):
            if text.strip():
                where = f"line {number} of {name}"
                line = msgspec.json.decode(text, type=_Line)
                lengths, ids = (
                    (line.input_length or 1, line.output_length or 1),
                    numbered(name, line.hash_ids),
                )
                yield Request(line.timestamp / 1000, *lengths, ids, _MOONCAKE_BLOCK_TOKENS)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{where} is neither a Mooncake request nor a WEKA session: {error}") from None


def _turns(turns: list[_Turn], agent: str, began: float) -> Iterator[tuple[float, str, _Turn]]:
    """Each with its time and its agent. A subagent's times may count from its own start."""
    offset = began if turns and turns[0].t < began else 0
    for index, turn in enumerate(turns):
        if turn.requests is not None:
            yield from _turns(turn.requests, f"{agent}/{index}", offset + turn.t)
        elif turn.input is None or turn.out is None:
            raise msgspec.ValidationError(f"request {index} needs `in` and `out`")
        else:
            yield offset + turn.t, agent, turn
