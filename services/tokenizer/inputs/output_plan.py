"""How a chat's output is laid out: where it starts, and which thought, calls and format it may have."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec

from kvbaton.sampling_params import SamplingParams, ThinkingBudget

from ..model_info import ModelInfo
from ..parsing.markup import TAG
from ..protocol.request import Chat, Request
from ..reasoning_parsers.base import ReasoningFormat, Start
from ..reasoning_parsers.registry import THINK_TAGS
from ..tokenization.tokenizer import Vocabulary
from ..tool_parsers.base import ToolChoice, ToolFormat

_PROMPT_END_BYTES = 128  # enough to see whether the template has opened the thought


@dataclass(frozen=True, slots=True)
class OutputPlan:
    """What the parser and the grammar of one output agree on."""

    reasoning: ReasoningFormat | None
    start: Start
    calls: ToolFormat | None  # None, like `choice`, if no tool may be called
    choice: ToolChoice | None
    constraint: str | None  # the option that gives the answer's format
    tags: frozenset[str]  # of both formats
    markup_tokens: frozenset[int]  # they must reach the parser even under skip_special_tokens

    @property
    def constrained(self) -> bool:
        """Whether the output follows a grammar."""
        tools = self.choice.tools.values() if self.choice else ()
        return bool(self.constraint) or any(tool.enforced for tool in tools)

    @property
    def verbatim(self) -> bool:
        """Whether whitespace at the start of the answer is a part of its format."""
        return self.constraint in ("regex", "ebnf")


def plan_output(
    request: Request, choice: ToolChoice | None, prompt: list[int], model: ModelInfo
) -> OutputPlan | None:
    """None if the output is only content."""
    options = request.options
    reasoning = model.reasoning_parser or (THINK_TAGS if options.separate_reasoning else None)
    if not isinstance(request.prompt, Chat) or not (reasoning or choice):
        return None
    start = Start.IN_ANSWER
    # A thought that stays in the content would break the content's format.
    if reasoning and not (options.constraint and options.separate_reasoning is False and reasoning.is_plain):
        size = _PROMPT_END_BYTES + len(_open_message(request).encode())
        prompt_end = _text_at_end(prompt, size, model.vocabulary)
        start = reasoning.start_after(prompt_end, continues=options.continue_final_message)
    calls = model.tool_parser if choice else None
    return OutputPlan(
        reasoning, start, calls, choice, options.constraint, *_markup(reasoning, calls, model.vocabulary)
    )


def sampling_for(
    request: Request, plan: OutputPlan | None, params: SamplingParams, max_tokens: int, vocabulary: Vocabulary
) -> SamplingParams:
    """The parameters, with the thinking budget and with the start of a JSON answer that the output continues."""
    begun = _open_message(request) if request.options.constraint == "json_schema" else ""
    if plan and plan.reasoning:
        begun = begun.rpartition(plan.reasoning.close)[2] if plan.start is Start.IN_ANSWER else ""
    return msgspec.structs.replace(
        params,
        thinking_budget=plan and _thinking_budget(request, plan, max_tokens, vocabulary),
        grammar_prefix=tuple(vocabulary.encode([begun.lstrip()], add_special_tokens=False)[0])
        if begun
        else (),
    )


def _open_message(request: Request) -> str:
    """The text of the message that the output continues."""
    if not (isinstance(request.prompt, Chat) and request.options.continue_final_message):
        return ""
    content = request.prompt.messages[-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _thinking_budget(
    request: Request, plan: OutputPlan, max_tokens: int, vocabulary: Vocabulary
) -> ThinkingBudget | None:
    """None if it cannot take effect. An effort of "none" also ends a thought that the template cannot turn off."""
    options, form = request.options, plan.reasoning
    if (options.thinking_token_budget or 0) < 0:
        raise request.invalid("thinking_token_budget", "must not be negative")
    tokens = 0 if options.reasoning_effort == "none" else options.thinking_token_budget
    if tokens is None or form is None or plan.start is Start.IN_ANSWER:
        return None
    forced = form.close if plan.verbatim else form.forced_close or form.close
    (closing,) = vocabulary.encode([forced], add_special_tokens=False)
    if tokens + len(closing) >= max_tokens:
        return None
    return ThinkingBudget(
        tokens, "" if plan.start is Start.IN_THOUGHT else form.open, form.close, tuple(closing)
    )


def _text_at_end(prompt: list[int], size: int, vocabulary: Vocabulary) -> str:
    parts = []
    for token in reversed(prompt):
        parts.append(vocabulary.bytes_of(token))
        if (size := size - len(parts[-1])) <= 0:
            break
    return b"".join(reversed(parts)).decode(errors="replace")


@lru_cache(maxsize=16)
def _markup(
    reasoning: ReasoningFormat | None, calls: ToolFormat | None, vocabulary: Vocabulary
) -> tuple[frozenset[str], frozenset[int]]:
    texts = [text for form in (reasoning, calls) if form for text in form.texts]
    tokens = (part for text in texts for part in vocabulary.split_at_tags(text) if isinstance(part, int))
    return frozenset(tag for text in texts for tag in TAG.findall(text)), frozenset(tokens)
