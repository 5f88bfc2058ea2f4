"""The value of `--shared-cache`: `mooncake://host:port[?protocol=tcp|rdma][&devices=mlx5_0,mlx5_1]`."""

from typing import NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from kvbaton.errors import StartupError, brief

_FORM = "mooncake://host:port, optionally with ?protocol=rdma and &devices=NAME,NAME"


class MooncakeUrl(NamedTuple):
    master: str  # host:port
    protocol: str
    devices: str  # RDMA devices; if empty, Mooncake finds them

    @classmethod
    def parse(cls, url: str) -> Self:
        refusal = StartupError(f"--shared-cache {brief(url)} must have the form {_FORM}")
        try:
            parts = urlsplit(url)
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
            has_master = parts.scheme == "mooncake" and parts.hostname and parts.port
        except ValueError:
            raise refusal from None
        protocol, devices = options.pop("protocol", "tcp"), options.pop("devices", "")
        has_more = options or "@" in parts.netloc or parts.path.strip("/") or parts.fragment
        if not has_master or has_more or protocol not in (("rdma",) if devices else ("tcp", "rdma")):
            raise refusal
        return cls(parts.netloc, protocol, devices)
