"""The flags with which a command finds a running mesh."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import RequestError, StartupError

if TYPE_CHECKING:
    from ..client import Client


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", metavar="HOST:GRPC_PORT", default="127.0.0.1:50051", help="default: %(default)s"
    )
    for key in ("api", "admin"):
        variable = f"KVBATON_{key.upper()}_KEY"
        parser.add_argument(f"--{key}-key", default=os.environ.get(variable), help=f"default: ${variable}")
    parser.add_argument("--tls", action="store_true", help="connect over TLS")
    parser.add_argument("--ca-file", metavar="PEM", help="connect over TLS, and trust this authority")


@contextmanager
def connect(args: argparse.Namespace) -> Iterator["Client"]:
    import grpc

    from ..client import Client

    tls = args.tls or args.ca_file is not None
    try:
        client = Client(
            args.address, api_key=args.api_key, admin_key=args.admin_key, tls=tls, ca_file=args.ca_file
        )
    except OSError as error:
        raise StartupError(f"cannot read --ca-file {args.ca_file}: {error.strerror}") from None
    try:
        with client:
            yield client
    except RequestError as error:
        raise StartupError(f"{args.address}: {error.message}") from None
    except grpc.RpcError as error:
        raise StartupError(f"{args.address}: {error.details()}") from None
