"""What GET requests take in their query, and the pages of a response's input items."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from kvbaton.errors import brief

from ...protocol.request import invalid
from ..http.ignored import ignore
from .items import Item

S = TypeVar("S", bound=msgspec.Struct)


class RetrieveQuery(msgspec.Struct):
    stream: bool = False
    starting_after: int = -1


class PageQuery(msgspec.Struct):
    after: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def parse_query(query: Mapping[str, str], kind: type[S]) -> S:
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    known = {}
    for name, text in query.items():
        if name not in types:
            ignore(name)
            continue
        try:
            known[name] = msgspec.convert(text, types[name], strict=False)
        except msgspec.ValidationError as error:
            raise invalid(name, f"is {brief(text)}, which is wrong: {str(error)[:100]}") from None
    return kind(**known)


def page(items: list[Item], query: PageQuery) -> dict[str, Any]:
    items = items if query.order == "asc" else items[::-1]
    # The last with that id, so that paging ends even if a client has repeated one.
    start = max((at + 1 for at, item in enumerate(items) if item.id == query.after), default=0)
    if query.after and not start:
        raise invalid("after", f"is {brief(query.after)}, which is not among the response's input items")
    data = items[start : start + query.limit]
    return {
        "object": "list",
        "data": (item for item in data),
        "first_id": data[0].id if data else "",
        "last_id": data[-1].id if data else "",
        "has_more": start + query.limit < len(items),
    }
