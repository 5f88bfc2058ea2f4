"""Before a follower shows the mesh token and takes calls, the leader must prove that it knows the token too.

The leader's name can lead to an address that someone else has by now. The proof names the caller's address, so such a
stranger cannot get one from the real leader and pass it on.
"""

import hmac
import secrets
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc
import psutil

from kvbaton.errors import StartupError
from kvbaton.rpc.tokens import MeshTokens

SERVICE, METHOD = "nodes.Greeting", "Greet"  # not under `kvbaton.`, whose calls must carry the token itself
_SIZE = 32  # of a nonce, and of a proof


async def greet(channel: grpc.aio.Channel, tokens: MeshTokens, timeout: float) -> None:
    token, nonce = tokens.accepted[0], secrets.token_bytes(_SIZE)
    call: Any = channel.unary_unary(f"/{SERVICE}/{METHOD}")
    answer = await call(nonce + _proof(token, b"follower", nonce), timeout=timeout)
    proof, seen = answer[:_SIZE], answer[_SIZE:]
    if not hmac.compare_digest(proof, _proof(token, b"leader", nonce + seen)):
        raise StartupError("what answers at --master-addr does not know the mesh token")
    if seen.decode() not in {each.address for named in psutil.net_if_addrs().values() for each in named}:
        raise StartupError(
            f"the leader sees this node at {seen.decode()}, which is not its address; "
            "ranks must reach each other without NAT or a proxy"
        )


async def answer(tokens: MeshTokens, greeting: bytes, context: grpc.aio.ServicerContext) -> bytes:
    nonce, proof, seen = greeting[:_SIZE], greeting[_SIZE:], caller(context).encode()
    for token in tokens.accepted:
        if hmac.compare_digest(proof, _proof(token, b"follower", nonce)):
            return _proof(token, b"leader", nonce + seen) + seen
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong --mesh-token")


def caller(context: grpc.aio.ServicerContext) -> str:
    """The address that a call comes from."""
    return urlsplit("//" + unquote(context.peer().partition(":")[2])).hostname or ""


def _proof(token: str, speaker: bytes, data: bytes) -> bytes:
    return hmac.digest(token.encode(), speaker + data, "sha256")
