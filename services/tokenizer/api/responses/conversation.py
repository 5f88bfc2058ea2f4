"""Gathers a request's whole input: what it continues, what it refers to, and its own items."""

import asyncio
from dataclasses import dataclass

import grpc

from kvbaton.errors import RequestError

from ...admission.budget import Account
from ...frontend import Frontend
from ...protocol.request import Request, invalid
from ..http.ignored import ignore
from . import ids
from .body import ResponseBody
from .items import HostedCall, Item, Message, Reference
from .prompt import Placed, request_of, tools_of
from .store import ResponseStore
from .threads import History
from .tools import OfferedTool
from .truncation import fitted

PREVIOUS = "previous_response_id"
_READS_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Conversation:
    """A request that is ready for the frontend, and the input to store with its response."""

    request: Request
    tools: dict[str, OfferedTool]
    history: History  # the previous response's input
    added: list[Item]  # its output, and this request's items


async def gather(
    body: ResponseBody, request_id: str, frontend: Frontend, store: ResponseStore, account: Account
) -> Conversation:
    given = await account.offload(_given_items, body)
    history, answer = await _previous(body.previous_response_id, store, account)
    own = await _resolved(given, store, account)
    items = [Placed(item, PREVIOUS) for item in history.items + answer] + own
    tools = await account.offload(tools_of, body, items)

    async def build(kept: list[Placed]) -> Request:
        return await account.offload(request_of, body, kept, tools, request_id)

    request = await (fitted(items, build, frontend, account) if body.truncation == "auto" else build(items))
    return Conversation(request, tools, history, answer + [item for item, _ in own])


def _given_items(body: ResponseBody) -> dict[str, Item | Reference]:
    """By their paths."""
    if isinstance(body.input, str):
        return {"input": Message(id=ids.new_input_id("message"), role="user", content=body.input)}
    if not (body.input or body.previous_response_id or body.instructions):
        raise invalid("input", "is required")
    items: dict[str, Item | Reference] = {}
    for index, item in enumerate(body.input):
        if isinstance(item, HostedCall):
            ignore(f"input[type={item.type}]")
        else:
            if not isinstance(item, Reference):
                item.id = item.id or ids.new_input_id(item.type)
            items[f"input[{index}]"] = item
    return items


async def _previous(
    response_id: str | None, store: ResponseStore, account: Account
) -> tuple[History, list[Item]]:
    """Its input and its output."""
    if not response_id:
        return History(None, []), []
    try:
        stored = await store.peek(response_id, PREVIOUS)
        if stored.state.running:
            message = f"{PREVIOUS} names a response that is still in progress"
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message, field=PREVIOUS)
        return await store.input(stored, account), await store.output(stored, account)
    except RequestError as error:
        if error.code == grpc.StatusCode.NOT_FOUND:
            # Clients know this error by its code, and can send the whole history instead.
            error.code, error.reason = grpc.StatusCode.INVALID_ARGUMENT, "previous_response_not_found"
        raise


async def _resolved(
    given: dict[str, Item | Reference], store: ResponseStore, account: Account
) -> list[Placed]:
    """Replace each reference with its item. Each response is read once."""
    references = {path: item.id for path, item in given.items() if isinstance(item, Reference)}
    # An item that is repeated would take memory that nothing has counted.
    first_paths = {item_id: path for path, item_id in reversed(references.items())}
    for path, item_id in references.items():
        if first_paths[item_id] != path:
            raise invalid(f"{path}.id", f"repeats {first_paths[item_id]}.id")
    found: dict[str, Item] = {}

    async def read(response_id: str, path: str) -> None:
        stored = await store.peek(response_id, f"{path}.id")
        found.update({item.id: item for item in await store.output(stored, account)})

    responses = list({ids.response_of(item_id): path for path, item_id in references.items()}.items())
    for start in range(0, len(responses), _READS_AT_ONCE):
        batch = responses[start : start + _READS_AT_ONCE]
        for failure in await asyncio.gather(*(read(*each) for each in batch), return_exceptions=True):
            if failure:
                raise failure
    for path, item_id in references.items():
        if item_id not in found:
            raise store.unknown(f"{path}.id")
    return [
        Placed(found[item.id] if isinstance(item, Reference) else item, path) for path, item in given.items()
    ]
