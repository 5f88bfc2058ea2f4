"""A custom tool takes free text. To the model it is a function with one parameter, `input`."""

import json

import msgspec


class _Arguments(msgspec.Struct):
    input: str


def arguments_of(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_of(arguments: str) -> str:
    """Without a grammar the model may write other arguments. The tool then gets those, and can say what is wrong."""
    try:
        return msgspec.json.decode(arguments, type=_Arguments).input
    except msgspec.DecodeError:
        return arguments
