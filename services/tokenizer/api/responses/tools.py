"""Tools and `tool_choice`, converted to the chat API's shape, which the frontend takes."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from kvbaton.errors import brief

from ...protocol.request import invalid
from ..http.ignored import ignore
from .tagged import Tagged

_DEFAULT_NAMESPACE = "functions"


class _Callable(Tagged, kw_only=True):
    name: str
    description: str | None = None


class Function(_Callable, tag="function"):
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FreeText(Tagged, tag="text"):
    pass


class ToolGrammar(Tagged, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class Custom(_Callable, tag="custom"):
    format: FreeText | ToolGrammar | None = None


class Namespace(Tagged, tag="namespace"):
    name: str
    tools: list[Function | Custom]
    description: str = ""


class Hosted(Tagged):
    """A tool that we cannot run, and that agents offer unasked. The model never sees it.

    Any other hosted tool is refused, since its caller would get an answer made without the data that it asked for.
    """


class WebSearch(Hosted, tag="web_search"):
    pass


class WebSearchPreview(Hosted, tag="web_search_preview"):
    pass


class DatedWebSearch(Hosted, tag="web_search_2025_08_26"):
    pass


class DatedWebSearchPreview(Hosted, tag="web_search_preview_2025_03_11"):
    pass


class ToolSearch(Hosted, tag="tool_search"):
    pass


class ImageGeneration(Hosted, tag="image_generation"):
    pass


_WebSearch = WebSearch | WebSearchPreview | DatedWebSearch | DatedWebSearchPreview
Tool = Function | Custom | Namespace | _WebSearch | ToolSearch | ImageGeneration


class OfferedTool(NamedTuple):
    """A tool that the model may call."""

    tool: Function | Custom
    namespace: str | None
    path: str  # in the request
    preface: str = ""  # its namespace's description, if it is the first tool there

    def in_chat_shape(self) -> dict[str, Any]:
        tool = self.tool
        fields: dict[str, Any] = {
            "name": model_name(tool.name, self.namespace),
            "description": "\n\n".join(filter(None, (self.preface, tool.description))) or None,
        }
        if isinstance(tool, Function):
            fields |= {"parameters": tool.parameters, "strict": tool.strict or None}
        elif isinstance(tool.format, ToolGrammar):
            grammar = {"syntax": tool.format.syntax, "definition": tool.format.definition}
            fields["format"] = {"type": "grammar", "grammar": grammar}
        given = {name: value for name, value in fields.items() if value is not None}
        return {"type": tool.type, tool.type: given}


def model_name(name: str, namespace: str | None) -> str:
    """The name that the model sees. Several formats of tool calls give a dot a meaning of their own."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def offered_tools(lists: Mapping[str, list[Tool]]) -> dict[str, OfferedTool]:
    """By the model's names for them. `lists` are keyed by their paths, and a later one may redefine a tool."""
    offered: dict[str, OfferedTool] = {}
    for path, tools in lists.items():
        own: dict[str, OfferedTool] = {}
        for each in _flattened(tools, path):
            if own.setdefault(name := model_name(each.tool.name, each.namespace), each) is not each:
                raise invalid(each.path, f"repeats the name {brief(name)}")
        offered |= own
    return offered


def _flattened(tools: list[Tool], path: str) -> Iterator[OfferedTool]:
    for index, tool in enumerate(tools):
        if isinstance(tool, Hosted):
            ignore(f"tools[type={tool.type}]")
        elif isinstance(tool, Namespace):
            for at, member in enumerate(tool.tools):
                preface = "" if at else tool.description
                yield OfferedTool(member, tool.name, f"{path}[{index}].tools[{at}]", preface)
        else:
            yield OfferedTool(tool, None, f"{path}[{index}]")


def chat_tool_choice(choice: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _named(choice, "tool_choice")
    if not isinstance(tools := choice.get("tools"), list):
        raise invalid("tool_choice.tools", "must be an array")
    hosted = [each.__struct_config__.tag for each in Hosted.__subclasses__()]
    allowed = [
        _named(tool, f"tool_choice.tools[{index}]")
        for index, tool in enumerate(tools)
        if not (isinstance(tool, dict) and tool.get("type") in hosted)
    ]
    if (mode := choice.get("mode") or "auto") == "auto" and not allowed:
        return "none"
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}


def _named(tool: Any, path: str) -> dict[str, Any]:
    match tool:
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            return {"type": kind, kind: {"name": model_name(name, tool.get("namespace"))}}
    raise invalid(path, f'must be {{"type": "function" or "custom", "name": ...}}, not {brief(tool)}')
