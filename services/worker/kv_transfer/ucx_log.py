"""Learns which path UCX really uses. It falls back to tcp silently, and only its log tells."""

import ctypes
import logging
import os
import re
import tempfile

log = logging.getLogger(__name__)
_RDMA = re.compile(r"(rc|dc|ud|srd|gga)(_|$)")
# A lane that cannot reach the memory itself still carries messages, into which the owner's CPU copies the pages.
_EMULATED = re.compile("software emulation|fragmented|frag host")


def read_path(lines: list[str], memory: str) -> str | None:
    """The path of the largest reads into `memory` (`host` or `cuda`), by the last protocol table that has one."""
    path, inside = None, False
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1:  # a heading
            inside = "remote memory read" in cells[0] and f"into {memory}" in cells[0]
        elif inside and len(cells) == 3 and cells[0].endswith("inf"):
            lanes = [lane for lane in re.findall(r"(\w+)/", cells[2]) if lane != "cuda_copy"]
            if lanes:
                path = _name(lanes, emulated=bool(_EMULATED.search(cells[1])))
    return path


def _name(lanes: list[str], *, emulated: bool) -> str:
    if "tcp" in lanes:
        return "tcp"
    if emulated:
        return "emulated"
    return "rdma" if _RDMA.match(lanes[0]) else lanes[0]


class UcxLog:
    """UCX's log, in a private file. Create this before UCX is loaded, which is when it reads its logging variables."""

    def __init__(self) -> None:
        if os.environ.get("UCX_LOG_FILE"):
            log.warning(
                "UCX_LOG_FILE is replaced: the worker reads UCX's log, and repeats it at --log-level debug"
            )
        descriptor, name = tempfile.mkstemp(prefix="kvbaton-ucx-")
        os.unlink(name)  # so that no crash leaves it behind
        self._file = os.fdopen(descriptor, errors="replace")
        os.environ.update(UCX_LOG_FILE=f"/proc/self/fd/{descriptor}", UCX_PROTO_INFO="y")

    def new_lines(self) -> list[str]:
        ctypes.CDLL(None).fflush(None)  # UCX writes through a buffered FILE
        lines = self._file.read().splitlines()
        for line in lines:
            log.log(logging.WARNING if re.search(r"UCX +(WARN|ERROR)", line) else logging.DEBUG, "%s", line)
        return lines
