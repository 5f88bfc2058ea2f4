"""What the Python programs share: the job, two tools that note how they were called, and the report."""

import json
import secrets
import sys
from pathlib import Path

from pydantic import BaseModel

API = sys.argv[1]
MODEL, RULES, TASK = map(json.loads(Path("job.json").read_text()).get, ("model", "rules", "task"))
_ran = []


class Address(BaseModel):
    city: str
    lines: list[str]


def find_stock(item: str) -> str:
    """Say how many of an item there are."""
    return _receipt("find_stock", item=item)


def place_order(item: str, quantity: int, gift: bool, address: Address, note: str | None = None) -> str:
    """Order an item."""
    address = Address.model_validate(address).model_dump()
    return _receipt("place_order", item=item, quantity=quantity, gift=gift, address=address, note=note)


def _receipt(name, **arguments):
    _ran.append({"name": name, "arguments": arguments, "receipt": (receipt := secrets.token_hex(4))})
    return f"Done, with the receipt {receipt}."


def report(thoughts, answer):
    print(json.dumps({"ran": _ran, "thoughts": "".join(thoughts), "answer": answer}))


TOOLS = {tool.__name__: tool for tool in (find_stock, place_order)}


class FindStock(BaseModel):
    """Say how many of an item there are."""

    item: str


class PlaceOrder(BaseModel):
    """Order an item."""

    item: str
    quantity: int
    gift: bool
    address: Address
    note: str | None = None


# For the clients that take no functions.
PARAMETERS = {"find_stock": FindStock, "place_order": PlaceOrder}
