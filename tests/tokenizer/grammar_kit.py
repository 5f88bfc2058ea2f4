"""A real vocabulary with the added tokens of Qwen and Llama, and a real matcher over it."""

import dataclasses
import functools
import json

import llguidance
import numpy as np
from tokenizers import AddedToken, Tokenizer

from kvbaton.tokenizer.reasoning_parsers.registry import REASONING_PARSERS
from kvbaton.tokenizer.structured_output.compiler import GrammarCompiler, source_of
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS
from tests.tokenizer.scripted import END, checkpoint, smol

QWEN_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")


@functools.cache
def vocabulary(tags=True, special=False):
    tokenizer = Tokenizer.from_file(str(checkpoint().folder / "tokenizer.json"))
    if tags:  # as in Qwen's: added, but not special
        tokenizer.add_tokens([AddedToken(tag, normalized=False, special=special) for tag in QWEN_TAGS])
        tokenizer.add_special_tokens(["<|python_tag|>"])
    return Vocabulary(tokenizer)


def new_grammars(timeout=20, tags=True):
    return GrammarCompiler(vocabulary(tags), vocabulary(tags).size + 11, frozenset({END}), timeout)


grammars = functools.cache(new_grammars)
HERMES, LLAMA = "hermes", "llama3_json"


@functools.cache
def model_with(tool_format, tags=True, special=False):
    """A model with this vocabulary. Like Qwen3, the Hermes one also reasons."""
    return dataclasses.replace(
        smol(),
        vocabulary=vocabulary(tags, special),
        tool_parser=TOOL_PARSERS.get(tool_format),
        reasoning_parser=REASONING_PARSERS["qwen3"] if tool_format == HERMES else None,
    )


async def compile_request(request, tool_grammar="", using=None):
    return await (using or grammars()).compile(source_of(request, tool_grammar), request)


@functools.cache
def _tokenizer(tags):
    return llguidance.LLTokenizer(vocabulary(tags).as_json(), eos_token=END)


def encode(*chunks, tags=True):
    """Each chunk is tokenized alone, so a tag that is cut in two is spelled out."""
    return [token for ids in vocabulary(tags).encode(list(chunks), add_special_tokens=False) for token in ids]


def allows(grammar, *chunks, tags=True):
    """Whether the masks let a model write this text in its usual tokens, and then end."""
    return can_write(llguidance.LLMatcher(_tokenizer(tags), grammar, log_level=0), encode(*chunks, tags=tags))


def can_write(matcher, tokens):
    for token in [*tokens, END]:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        if not mask[token]:
            return False
        matcher.consume_token(token)
    return True


def babble(grammar, seed):
    """What a model writes that picks any allowed token, and ends as soon as it may."""
    chance, tokens = np.random.default_rng(seed), []
    matcher = llguidance.LLMatcher(_tokenizer(True), grammar, log_level=0)
    while not (mask := matcher.compute_logit_bias())[END]:
        tokens.append(int(chance.choice(np.frombuffer(mask, np.uint8).nonzero()[0])))
        assert matcher.consume_token(tokens[-1]) and len(tokens) < 2000
    assert not matcher.is_error()
    return vocabulary().decode(tokens, skip_special_tokens=False)


WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
    "required": ["city"],
    "additionalProperties": False,
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})
