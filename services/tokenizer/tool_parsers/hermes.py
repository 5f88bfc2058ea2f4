"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes, Qwen2.5 and Qwen3 write it."""

from ..parsing.cursor import Cursor, Step, discard
from ..parsing.message import MessageBuilder
from ..structured_output import lark
from ..tokenization.tokenizer import Vocabulary
from .base import ToolChoice, ToolGrammar
from .json_call import arguments_rule, read_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class HermesParser:
    """Reads JSON calls between tags, anywhere in the output."""

    title = "Qwen (Hermes)"
    tags: tuple[str, ...] = (OPEN, CLOSE)

    def matches(self, template: str) -> bool:
        # Qwen3-Coder and GLM put XML between the same tags.
        return OPEN in template and "<function=" not in template and "<arg_key>" not in template

    def grammar(
        self, choice: ToolChoice, vocabulary: Vocabulary, reasoning_tags: tuple[str, ...]
    ) -> ToolGrammar:
        close = lark.literal("}\n" + CLOSE, vocabulary)
        calls = [
            (f'{OPEN}\n{{"name": "{name}", "arguments": ', f"{arguments_rule(tool)} {close}")
            for name, tool in choice.tools.items()
        ]
        if not choice.required:
            text = lark.triggered(
                {OPEN: calls}, vocabulary, several=choice.parallel, free_tags=reasoning_tags
            )
            return ToolGrammar(text, allows_reasoning=True)
        start = 'call ("\\n" call)*' if choice.parallel else "call"
        call = " | ".join(f"{lark.literal(opening, vocabulary)} {terms}" for opening, terms in calls)
        return ToolGrammar(f"start: {start}\ncall: {call}", allows_reasoning=False)

    def parse(self, cursor: Cursor, message: MessageBuilder, choice: ToolChoice) -> Step[None]:
        content = message.content
        while (choice.parallel or not message.num_calls) and (yield from cursor.until(OPEN, content.add)):
            read: list[str] = []
            yield from cursor.word(OPEN, read.append)
            if (yield from read_call(cursor, message, choice.tools, read)):
                yield from cursor.space(content.add)
                if (yield from cursor.word(CLOSE, discard)):
                    content.trim()
            else:
                content.add("".join(read))
