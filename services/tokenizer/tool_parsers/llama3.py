"""`{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`, as Llama 3.1 to 3.3 write it."""

import json
import re

from ..parsing.cursor import Cursor, Step
from ..parsing.message import MessageBuilder
from ..structured_output import lark
from ..tokenization.tokenizer import Vocabulary
from .base import ToolChoice, ToolGrammar
from .json_call import arguments_rule, read_call

PYTHON_TAG = "<|python_tag|>"
_NO_CALL = r"/(?s:.*)/ & ~/\s*(\{|<\|python_tag\|>)(?s:.*)/"


class Llama3Parser:
    """Reads bare JSON calls. No tag marks them, so they count only at the start of the output or after a call."""

    title = "Llama 3"
    tags: tuple[str, ...] = ()

    def matches(self, template: str) -> bool:
        if "<tool_call>" in template:  # a fine-tune with Llama's headers and another format
            return False
        llama = any(word in template for word in (PYTHON_TAG, "ipython", "<|start_header_id|>"))
        return llama and re.search(r'"parameters\\?"', template) is not None

    def grammar(
        self, choice: ToolChoice, vocabulary: Vocabulary, reasoning_tags: tuple[str, ...]
    ) -> ToolGrammar:
        """One call at most, since Llama's templates refuse a message with more."""
        call = " | ".join(
            json.dumps(f'{{"name": "{name}", "parameters": ') + f' {arguments_rule(tool)} "}}"'
            for name, tool in choice.tools.items()
        )
        token = lark.token_of(PYTHON_TAG, vocabulary)
        start = "call" if token is None else f"<[{token}]>? call"
        if not choice.required:
            start = f"TEXT | {start}\nTEXT: {_NO_CALL}"
        return ToolGrammar(f"start: {start}\ncall: {call}", allows_reasoning=False)

    def parse(self, cursor: Cursor, message: MessageBuilder, choice: ToolChoice) -> Step[None]:
        while choice.parallel or not message.num_calls:
            read: list[str] = []
            yield from cursor.space(read.append)
            if message.num_calls and (yield from cursor.word(";", read.append)):
                yield from cursor.space(read.append)
            yield from cursor.word(PYTHON_TAG, read.append)
            if not (yield from read_call(cursor, message, choice.tools, read)):
                message.content.add("".join(read))
                return
