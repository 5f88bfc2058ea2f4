"""Turns the body of a Messages request into the frontend's request."""

from ...inputs import validation
from ...protocol.request import Chat, Options, Request, invalid
from ..http.generate import REQUEST_ID_HEADER
from ..http.ignored import ignore
from .body import CountTokensBody
from .conversation import Conversation
from .tools import Toolbox

_DEFAULT_EFFORT = "high"  # as in Anthropic's API
# The options that the body has under the same name and in the same shape.
_PASSED_ON = set(Options.__struct_fields__) & set(CountTokensBody.__struct_fields__) - {
    "tools",
    "tool_choice",
}
_FIELD_NAMES = {
    "request_id": REQUEST_ID_HEADER,
    "prompt": "messages",
    "continue_final_message": "messages",
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "thinking_token_budget": "thinking.budget_tokens",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}


def request_of(body: CountTokensBody, request_id: str = "") -> Request:
    validation.check_chat_length(len(body.messages), "messages")
    toolbox = Toolbox(body.tools)
    conversation = Conversation(body.system, body.messages, toolbox)
    tool_choice, functions = toolbox.choose(body.tool_choice), toolbox.functions()
    options = Options(
        **{name: getattr(body, name) for name in _PASSED_ON},
        stop=body.stop_sequences,
        continue_final_message=conversation.has_prefill,
        tools=list(functions.values()),
        tool_choice=tool_choice,
        parallel_tool_calls=not (body.tool_choice and body.tool_choice.disable_parallel_tool_use),
    )
    names = _FIELD_NAMES | conversation.field_names
    names |= {f"tools[{index}]": field for index, field in enumerate(functions)}
    _apply_thinking(body, options)
    _apply_format(body, options, names)
    return Request(
        Chat(conversation.messages), options, request_id, field_names=names, clamps_max_tokens=True
    )


def _apply_thinking(body: CountTokensBody, options: Options) -> None:
    """Clients that ask for neither thinking nor an effort expect the first block to be text."""
    thinking, effort = body.thinking, body.output_config.effort
    if thinking is None:
        options.reasoning_effort = effort or "none"
    elif thinking.type == "disabled":
        options.reasoning_effort = "none"
        if effort:
            ignore("output_config.effort")
    else:
        options.reasoning_effort = effort or _DEFAULT_EFFORT
        options.thinking_token_budget = thinking.budget_tokens


def _apply_format(body: CountTokensBody, options: Options, names: dict[str, str]) -> None:
    if body.output_format and body.output_config.format:
        raise invalid("output_format", "cannot go with output_config.format")
    if form := body.output_format or body.output_config.format:
        options.json_schema, options.strict_schema = form.schema, True  # this API promises the whole schema
        names["json_schema"] = "output_format.schema" if body.output_format else "output_config.format.schema"
