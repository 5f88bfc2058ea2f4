"""Clients of the gRPC API, blocking and asyncio. Every failed call raises RequestError."""

from ..errors import RequestError
from ..v1.inference_pb2 import GenerateRequest, GenerateResponse
from ._asyncio import AsyncClient
from ._blocking import Client
from ._messages import EmbedOptions, Options, PromptOptions, request

__all__ = [
    "AsyncClient",
    "Client",
    "EmbedOptions",
    "GenerateRequest",
    "GenerateResponse",
    "Options",
    "PromptOptions",
    "RequestError",
    "request",
]
