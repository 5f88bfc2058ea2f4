"""The tool-call formats, and the choice of one for a model."""
# ruff: noqa: RUF001

from dataclasses import replace

from kvbaton.errors import StartupError

from ..parsing.markup import AT_END, NAME_CHARACTERS, SPACE, pattern_of
from .base import ToolFormat
from .element_notation import ElementNotation
from .json_notation import JsonNotation
from .literal_notations import GemmaNotation, PythonNotation

JSON = JsonNotation()

HERMES = ToolFormat(
    clues=("<tool_call>",),
    heads=('<tool_call>\n{"name": "$name", "arguments": ',),
    arguments=JSON,
    tail="}\n</tool_call>",
    lead="\n",
    separator="\n",
)

QWEN_XML = ToolFormat(
    clues=("<tool_call>", "<function="),
    heads=("<tool_call>\n<function=$name>\n", "<function=$name>\n"),
    arguments=ElementNotation("<parameter=$key>", "</parameter>\n", padding="\n", python=True),
    tail="</function>\n</tool_call>",
    lead="\n\n",
    separator="\n",
    loose_tail=f"{SPACE}</(?:function|tool_call)>(?:{AT_END}|(?={SPACE}<(?:tool_call>|function=)))",
)

GLM45 = ToolFormat(
    clues=("<arg_key>", "</arg_key>\n"),
    heads=("<tool_call>$name\n",),
    arguments=ElementNotation("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
    tail="</tool_call>",
    lead="\n",
    separator="\n",
)
GLM47 = replace(
    GLM45,
    clues=("<arg_key>",),
    heads=("<tool_call>$name",),
    arguments=ElementNotation("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    separator="",
)

MINIMAX_M2 = ToolFormat(
    clues=("<minimax:tool_call>",),
    section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
    heads=('<invoke name="$name">\n',),
    arguments=ElementNotation('<parameter name="$key">', "</parameter>\n"),
    tail="</invoke>\n",
    lead="\n",
)

DEEPSEEK_V31 = ToolFormat(
    clues=("<｜tool▁calls▁begin｜>",),
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    heads=("<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",),
    arguments=JSON,
    tail="<｜tool▁call▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    clues=("<｜tool▁calls▁begin｜>", "```json"),
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)


def _dsml(section: str, space: str = "") -> ToolFormat:
    tag = f"｜DSML｜{space}"
    return ToolFormat(
        clues=("DSML", f"{space}{section}>"),
        section=(f"<{tag}{section}>\n", f"</{tag}{section}>"),
        heads=(f'<{tag}invoke name="$name">\n',),
        arguments=ElementNotation(
            f'<{tag}parameter name="$key" string="$type">', f"</{tag}parameter>\n", types=("true", "false")
        ),
        tail=f"</{tag}invoke>\n",
        lead="\n\n",
        loose_head=pattern_of(f'<{tag}invoke name="$name"') + "(?=/>)",
        loose_tail="/>",
    )


KIMI_K2 = ToolFormat(
    clues=("<|tool_calls_section_begin|>",),
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    heads=("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",),
    arguments=JSON,
    tail="<|tool_call_end|>",
    call_id="functions.{name}:{index}",
    loose_head=rf"[^<]{{0,64}}<\|tool_call_begin\|>{SPACE}(?:functions\.)?(?P<name>[{NAME_CHARACTERS}]{{1,128}}):\w+"
    rf"{SPACE}<\|tool_call_argument_begin\|>",
)

KIMI_K3 = ToolFormat(
    clues=("<|end_of_msg|>",),
    section=("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    heads=('<|open|>call tool="$name" index="$id"<|sep|>',),
    arguments=ElementNotation(
        '<|open|>argument key="$key" type="$type"<|sep|>',
        "<|close|>argument<|sep|>",
        types=("string", "number", "boolean", "null", "array", "object"),
        escapes_keys=True,
    ),
    tail="<|close|>call<|sep|>",
)

MISTRAL = ToolFormat(
    clues=("[TOOL_CALLS]", "[ARGS]"),
    heads=("[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
    arguments=JSON,
    call_id="{index:09}",
)
MISTRAL_LIST = replace(
    MISTRAL,
    clues=("[TOOL_CALLS]",),
    section=("[TOOL_CALLS]$space[", "]"),
    heads=('{"name": "$name", "arguments": ',),
    tail="}",
    separator=", ",
)

GEMMA4 = ToolFormat(
    clues=("<|tool_call>",), heads=("<|tool_call>call:$name",), arguments=GemmaNotation(), tail="<tool_call|>"
)

_RECIPIENT, _CHANNEL = pattern_of("to=functions.$name"), r"<\|channel\|>\w{1,16}"
HARMONY = ToolFormat(
    clues=("<|channel|>commentary",),
    heads=(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.$name<|constrain|>json<|message|>",
        " to=functions.$name<|channel|>commentary json<|message|>",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
    ),
    arguments=JSON,
    single=True,
    loose_head=rf"(?:{_CHANNEL} {_RECIPIENT}| ?{_RECIPIENT}{_CHANNEL}) ?(?:<\|constrain\|>)? ?\w{{0,16}}<\|message\|>",
)

LLAMA3 = ToolFormat(
    clues=("<|start_header_id|>", '"parameters'),
    heads=('{"name": "$name", "parameters": ',),
    arguments=JSON,
    tail="}",
    single=True,
    bare=True,
    markers=("<|python_tag|>", ""),
)

LLAMA4 = replace(
    LLAMA3, clues=("<|header_start|>", '"parameters'), markers=("<|python_start|>", "<|python_end|>")
)

PYTHONIC = ToolFormat(
    clues=("<|header_start|>", "tool_calls"),
    section=("[", "]"),
    heads=("$name(",),
    arguments=PythonNotation(),
    separator=", ",
    bare=True,
    markers=LLAMA4.markers,
)

# By the names that --tool-call-parser takes, which are vLLM's. Detection takes the first that matches.
TOOL_PARSERS: dict[str, ToolFormat] = {
    "minimax_m2": MINIMAX_M2,
    "glm45": GLM45,
    "glm47": GLM47,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "hermes": HERMES,
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "kimi_k2": KIMI_K2,
    "kimi_k3": KIMI_K3,
    "mistral": MISTRAL,
    "mistral_v3": MISTRAL_LIST,
    "gemma4": GEMMA4,
    "openai": HARMONY,
    "llama3_json": LLAMA3,
    "llama4_json": LLAMA4,
    "llama4_pythonic": PYTHONIC,
    "pythonic": PYTHONIC,
}
_NOT_HERMES = ("]<]minimax[>[", "<tool_calls>")  # MiniMax-M3 and Apriel have its tag in other formats


def check_tool_parser_name(name: str) -> None:
    if name != "auto" and name not in TOOL_PARSERS:
        names = ", ".join(["auto", *sorted(TOOL_PARSERS)])
        raise StartupError(f"--tool-call-parser must be one of {names}, not {name!r}")


def select_tool_parser(name: str, template: str) -> ToolFormat | None:
    """The named format, or for "auto" the one that the chat template shows."""
    check_tool_parser_name(name)
    shown = next(
        (form for form in TOOL_PARSERS.values() if all(clue in template for clue in form.clues)), None
    )
    if shown is HERMES and any(clue in template for clue in _NOT_HERMES):
        shown = None
    if name == "auto" or (name == "mistral" and shown is MISTRAL_LIST):  # to vLLM, both of Mistral's are one
        return shown
    return TOOL_PARSERS[name]
