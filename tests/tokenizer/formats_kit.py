"""Models of each family: a real vocabulary with the family's tags added, and what they make of a text."""

import dataclasses
import functools
import json
import re

import llguidance
from tokenizers import AddedToken, Tokenizer

from kvbaton.tokenizer.inputs.output_grammar import output_frame
from kvbaton.tokenizer.inputs.output_plan import plan_output
from kvbaton.tokenizer.inputs.tools import tool_choice_of
from kvbaton.tokenizer.outputs.chat_parser import ChatParser
from kvbaton.tokenizer.outputs.detokenizer import Detokenizer
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.reasoning_parsers.registry import REASONING_PARSERS
from kvbaton.tokenizer.structured_output.compiler import GrammarCompiler, source_of
from kvbaton.tokenizer.tokenization.chat_template import ChatTemplate
from kvbaton.tokenizer.tokenization.escaping import unescape
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS, select_tool_parser
from tests.tokenizer.grammar_kit import can_write
from tests.tokenizer.scripted import CHAT, END, checkpoint, oracle, smol

# What each publisher's tokenizer has as one token. The rest of the markup is ordinary text.
TAGS = (
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<mm:think>", "</mm:think>", "]<]minimax[>["),
    *(f"<\uff5ctool\u2581{name}\uff5c>" for name in ("sep", "call\u2581begin", "call\u2581end")),
    *(f"<\uff5ctool\u2581calls\u2581{name}\uff5c>" for name in ("begin", "end")),
    "\uff5cDSML\uff5c",
    *(
        f"<|tool_call{name}|>"
        for name in ("s_section_begin", "s_section_end", "_begin", "_argument_begin", "_end")
    ),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *(f"<|{name}|>" for name in ("open", "close", "sep", "start", "end", "channel", "message", "constrain")),
    *("<|python_tag|>", "<|python_start|>", "<|python_end|>", "<|start_header_id|>", "<|end_header_id|>"),
)

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Each tool-call format, with the reasoning format that its models have.
FAMILIES = [
    *((calls, "qwen3") for calls in ("hermes", "qwen3_coder", "glm45", "glm47", "minimax_m2", "kimi_k2")),
    *((f"deepseek_{version}", "deepseek_v3") for version in ("v3", "v31", "v32", "v4", "v41")),
    *((name, name) for name in ("kimi_k3", "mistral", "gemma4")),
    *((calls, None) for calls in ("mistral_v3", "llama3_json", "pythonic")),
    ("openai", "openai_gptoss"),
]


@functools.cache
def vocabulary(tags=True):
    """The tags are special, so that a parser must ask for each that it needs."""
    tokenizer = Tokenizer.from_file(str(checkpoint().folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in TAGS * tags])
    return Vocabulary(tokenizer)


@functools.cache
def _matcher_tools(tags):
    compiler = GrammarCompiler(vocabulary(tags), vocabulary(tags).size, frozenset({END}), 30)
    return compiler, llguidance.LLTokenizer(vocabulary(tags).as_json(), eos_token=END)


@dataclasses.dataclass
class Reading:
    content: str = ""
    reasoning: str = ""
    calls: list = dataclasses.field(default_factory=list)  # each a name, and its arguments as JSON text

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Output:
    """One request's output on a model with these formats, after a prompt that ends so."""

    def __init__(self, calls=None, reasoning=None, prompt_end="", *, tags=True, messages=CHAT, **options):
        self.tags, self.vocabulary = tags, vocabulary(tags)
        model = dataclasses.replace(
            smol(),
            vocabulary=self.vocabulary,
            tool_parser=TOOL_PARSERS.get(calls, calls),
            reasoning_parser=REASONING_PARSERS.get(reasoning, reasoning),
        )
        self.request = Request(Chat(messages), Options(**options))
        self.plan = plan_output(
            self.request, tool_choice_of(self.request, model), self.encode(prompt_end), model
        )

    def encode(self, *chunks):
        """Each chunk is tokenized alone, so a tag that is cut in two is spelled out."""
        return [
            token for ids in self.vocabulary.encode(list(chunks), add_special_tokens=False) for token in ids
        ]

    def read_tokens(self, batches):
        """As the API server reads them. The output is cut off unless it ends with the end token."""
        options = self.request.options
        self.parser = ChatParser(self.plan, options)
        self.detokenizer = Detokenizer(self.vocabulary, options, {END}, self.parser)
        deltas = []
        for count, batch in enumerate(batches, 1):
            while not self.detokenizer.stopped:
                before = self.detokenizer.tokens
                self.detokenizer.add(batch, last=count == len(batches))
                deltas.append(self.parser.take())
                if not (batch := batch[self.detokenizer.tokens - before :]):
                    break
        return _merged(deltas)

    def read_chunks(self, chunks, whole=True):
        """The parser alone, which gets the text in these chunks."""
        parser, deltas = ChatParser(self.plan, self.request.options), []
        for chunk in chunks:
            parser.feed(chunk)
            deltas.append(parser.take())
        parser.end("", whole=whole)
        return _merged([*deltas, parser.take()])

    def read(self, text, whole=True):
        """Asserts that tokens, characters and the text at once are read alike."""
        reading = self.read_tokens([self.encode(text) + [END] * whole])
        if not self.detokenizer.stopped and not _leaves_out_tags(text, self.plan.tags):
            assert self.read_chunks([text], whole) == self.read_chunks(text, whole) == reading
        return reading

    async def compile(self):
        source = source_of(self.request, output_frame(self.plan, self.vocabulary))
        self.grammar = await _matcher_tools(self.tags)[0].compile(source, self.request)
        self._start = llguidance.LLMatcher(
            _matcher_tools(self.tags)[1], self.grammar, log_level=0, limits=_LIMITS
        )
        return self

    def allows(self, *chunks):
        """Whether the masks let a model write this text in its usual tokens, and then end."""
        return can_write(self._start.deep_copy(), self.encode(*chunks))

    def babble(self, chance):
        """The tokens of a model that writes at random, but likes tags and punctuation enough to come to an end."""
        matcher, tokens, liked = self._start.deep_copy(), [], _liked(self.tags)
        while not tokens or tokens[-1] != END:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error() and len(tokens) < 3000, matcher.get_error()
            allowed = [token for token in liked if mask[token]]
            if not allowed or chance.random() < 0.3:
                allowed = [
                    match.start() for match in re.finditer(b"[^\0]", mask[: 300 if any(mask[:300]) else None])
                ]
            tokens.append(chance.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        return tokens


@functools.cache
def _liked(tags):
    texts = ['"', "}", "]", ")", ",", "'", *TAGS * tags]
    return [END, *(ids[0] for ids in vocabulary(tags).encode(texts, add_special_tokens=False))]


def _leaves_out_tags(text, kept):
    return any(tag in text and not any(tag in each for each in kept) for tag in TAGS)


def _merged(deltas):
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return Reading(
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [(call.name, call.arguments) for call in calls],
    )


def published(test_data, name):
    return (test_data / "chat-templates" / f"{name}.jinja").read_text()


@functools.cache
def _template(source):
    return ChatTemplate(oracle(), {"default": source}, calls=select_tool_parser("auto", source))


def render(source, messages, **options):
    """As the API server renders a chat for a model with this template."""
    request = Request(Chat(messages), Options(**options))
    return unescape(_template(source).render(request.prompt, request))
