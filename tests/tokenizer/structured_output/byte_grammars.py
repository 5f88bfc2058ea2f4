"""A schema's grammar over a vocabulary in which each byte is a token."""

import json
import re

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kvbaton.tokenizer.structured_output import lark
from kvbaton.tokenizer.structured_output.child import compile_grammar

BYTES = LLTokenizer("byte")
SHORT = {'"': r"\"", "\\": r"\\", "/": r"\/", "\n": r"\n", "\t": r"\t"}


class Grammar:
    def __init__(self, schema, strict=True):
        try:
            grammar = compile_grammar(BYTES, "json_schema", lark.json_rule(schema, strict))
        except ValueError as error:
            self.error = str(error)
        else:
            self.error, self._matcher = None, LLMatcher(BYTES, grammar, log_level=0)

    def allows(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def babble(self, chance, leaning=b'"]},'):
        """A random answer. The masks must never lead to a dead end."""
        matcher, written = self._matcher.deep_copy(), []
        while not (mask := matcher.compute_logit_bias())[BYTES.eos_token]:
            assert not matcher.is_error(), (matcher.get_error(), bytes(written))
            ends = [byte for byte in leaning if mask[byte]] if chance.random() < 0.3 else []
            written.append(chance.choice(ends or np.frombuffer(mask, np.uint8).nonzero()[0].tolist()))
            assert matcher.consume_token(written[-1])
        return bytes(written).decode()


def spell(value, chance):
    """JSON with random white space, and a random spelling of each character that some encoder escapes."""
    gap = chance.choice(["", " ", "\n  "])
    if isinstance(value, dict):
        members = (f"{spell(key, chance)}{gap}:{gap}{spell(each, chance)}" for key, each in value.items())
        return "{" + gap + f"{gap},{gap}".join(members) + gap + "}"
    if isinstance(value, list):
        return "[" + gap + f"{gap},{gap}".join(spell(each, chance) for each in value) + gap + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    letters = []
    for each in value:
        units = re.findall("....", each.encode("utf-16-be").hex())
        escape = "".join("\\u" + "".join(chance.choice([c, c.upper()]) for c in unit) for unit in units)
        plain = [each] if each >= " " and each not in '"\\' else []
        usual = each.isascii() and each.isprintable() and each not in "\"&'+/<=>\\`"
        letters.append(each if usual else chance.choice([escape, SHORT.get(each, escape), *plain]))
    return '"' + "".join(letters) + '"'
