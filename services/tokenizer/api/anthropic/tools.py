"""A Messages request's tools and `tool_choice`, in the chat API's shape."""

from typing import Any

from kvbaton.errors import RequestError, brief

from ...protocol.request import invalid
from ..http.ignored import ignore
from .body import MessagesTool, MessagesToolChoice

_TOOL_SEARCH = "tool_search_tool_"
# How the types begin of the tools that Anthropic's servers run.
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "advisor", _TOOL_SEARCH)


class Toolbox:
    """The tools on offer to the model, which the conversation may load and withdraw."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        self._declared: dict[str, tuple[MessagesTool, str]] = {}  # by name, each with its field
        self._offered: dict[str, bool] = {}  # by name, where the conversation has decided it
        self._server_tools: dict[str, str] = {}  # their fields, by name
        # Only the server's search could have found the deferred tools.
        self._offers_deferred = any(tool.type.startswith(_TOOL_SEARCH) for tool in tools)
        for index, tool in enumerate(tools):
            if tool.name in self._declared:
                raise invalid(f"tools[{index}]", f"repeats the name {brief(tool.name)}")
            self.declare(tool, f"tools[{index}]")
        if self._server_tools and not self._declared:  # the model would make up what they find
            raise _cannot_run(next(iter(self._server_tools.values())))

    def declare(self, tool: MessagesTool, field: str) -> None:
        if tool.type.startswith(_SERVER_TOOLS):
            self._server_tools[tool.name] = field
            ignore(f"{field}.type={tool.type}")
        elif tool.type != "custom":
            problem = (
                f"is {brief(tool.type)}, which this model does not know; describe it with an input_schema"
            )
            raise invalid(f"{field}.type", problem)
        elif not tool.name or tool.input_schema is None:
            raise invalid(f"{field}.{'input_schema' if tool.name else 'name'}", "is required")
        else:
            self._declared[tool.name] = tool, field

    def offer(self, name: str) -> None:
        self._offered[name] = True

    def withdraw(self, name: str) -> None:
        self._offered[name] = False

    def choose(self, choice: MessagesToolChoice | None) -> str | dict[str, Any] | None:
        if choice is None:
            return None
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if not choice.name:
            raise invalid("tool_choice.name", "is required")
        if choice.name in self._server_tools:
            raise _cannot_run(self._server_tools[choice.name])
        self._offered.setdefault(choice.name, True)
        return {"type": "function", "function": {"name": choice.name}}

    def functions(self) -> dict[str, dict[str, Any]]:
        """The tools on offer, keyed by the name of their field."""
        return {
            field: _function(tool)
            for tool, field in self._declared.values()
            if self._offered.get(tool.name, self._offers_deferred or not tool.defer_loading)
        }


def _function(tool: MessagesTool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _cannot_run(field: str) -> RequestError:
    return invalid(field, "is a server tool, which the request depends on, and this server runs no tools")
