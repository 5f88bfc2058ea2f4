"""How a session is stored: one field for its tree, and one for what each finished turn added."""

import json
from collections.abc import Iterable
from typing import Any

import grpc
import msgspec

from ..protocol.request import MEDIA_PARTS
from .turns import FORMAT, Tree, refusal

TREE = "tree"


class _Header(msgspec.Struct):
    format: int


class _Addition(msgspec.Struct, array_like=True):
    # JSON, since a tool call's arguments may hold numbers that MessagePack cannot.
    messages: str
    images: list[bytes]  # and audio clips; the messages have an index into this in each one's place
    tokens: list[int]


def encode_tree(tree: Tree) -> bytes:
    return msgspec.json.encode(tree)


def decode_tree(data: bytes, name: str) -> Tree:
    found = msgspec.json.decode(data, type=_Header).format
    if found != FORMAT:
        problem = f"names a session of format {found}, and this version of kvbaton reads format {FORMAT}"
        raise refusal(grpc.StatusCode.FAILED_PRECONDITION, name, problem)
    return msgspec.json.decode(data, type=Tree)


def encode_addition(messages: list[dict[str, Any]], tokens: list[int]) -> bytes:
    images: list[bytes] = []

    def set_aside(image: bytes) -> int:
        images.append(image)
        return len(images) - 1

    text = json.dumps(messages, default=set_aside, separators=(",", ":"))
    return msgspec.msgpack.encode(_Addition(text, images, tokens))


def decode_history(additions: Iterable[bytes]) -> tuple[list[dict[str, Any]], list[int]]:
    messages, tokens = [], []
    for data in additions:
        addition = msgspec.msgpack.decode(data, type=_Addition)
        tokens += addition.tokens
        for message in json.loads(addition.messages):
            messages.append(message)
            for part in message["content"] if isinstance(message.get("content"), list) else ():
                for kind in MEDIA_PARTS:
                    if isinstance(part.get(kind), int):
                        part[kind] = addition.images[part[kind]]
    return messages, tokens
