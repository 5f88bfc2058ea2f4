"""Ids of responses and their items. They are random, since any key of the tenant can read a response by its id."""

import re
import secrets

from ...protocol.resume import CallIdentity

_RESPONSE_ID = re.compile("resp_[0-9a-f]{40}")
_OUTPUT_ID = re.compile("[a-z]+_([0-9a-f]{40})[0-9a-f]{6}")
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}


def new_response_id(identity: CallIdentity) -> str:
    return "resp_" + identity.derive(20, "response").hex()


def is_response_id(text: str) -> bool:
    return _RESPONSE_ID.fullmatch(text) is not None


def new_input_id(kind: str) -> str:
    return f"{_PREFIXES[kind]}_{secrets.token_hex(16)}"


def output_id(kind: str, response_id: str, index: int) -> str:
    """It holds its response's id, so that an `item_reference` needs no index of items."""
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{index:06x}"


def response_of(item_id: str) -> str:
    """The id of the response that has this output item, or "" if it is not an id of ours."""
    found = _OUTPUT_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""
