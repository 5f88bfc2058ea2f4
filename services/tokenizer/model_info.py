"""What the API server knows about the served model."""

from dataclasses import dataclass
from typing import Any

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.json_files import read_optional
from kvbaton.checkpoint.tokenizer_loader import end_token_ids, load_tokenizer
from kvbaton.checkpoint.vision import TiledVision
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import StartupError
from kvbaton.sampling_params import sampling_defaults

from .reasoning_parsers.base import ReasoningFormat
from .reasoning_parsers.registry import select_reasoning_parser
from .tokenization.chat_template import ChatTemplate
from .tokenization.template_files import find_templates
from .tokenization.tokenizer import NoVocabulary, Vocabulary
from .tool_parsers.base import ToolFormat
from .tool_parsers.registry import select_tool_parser


@dataclass(frozen=True)
class ModelInfo:
    """The served model's tokenizer, chat template, parsers and limits."""

    names: tuple[str, ...]  # that clients may ask for
    context_length: int
    vocab_size: int  # rows of the embedding, which may be more or fewer than the tokenizer's tokens
    hidden_size: int
    vocabulary: Vocabulary
    template: ChatTemplate
    tool_parser: ToolFormat | None
    reasoning_parser: ReasoningFormat | None
    end_token_ids: frozenset[int]
    defaults: dict[str, Any]  # of the sampling options
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        return self.names[0]


def load_model(settings: TokenizerSettings, checkpoint: Checkpoint) -> ModelInfo:
    config, template = checkpoint.text_config, settings.chat_template
    if settings.skip_tokenizer and template:
        raise StartupError("--chat-template needs a tokenizer, so it cannot go with --skip-tokenizer")
    trust = settings.trust_remote_code
    tokenizer = None if settings.skip_tokenizer else load_tokenizer(checkpoint, trust_remote_code=trust)
    # A processor's template is in the first of these. The tokenizer reads only that one.
    newer, older = (checkpoint.folder / f"chat_template.{kind}" for kind in ("jinja", "json"))
    if (
        tokenizer
        and (checkpoint.media or not tokenizer.chat_template)
        and older.is_file()
        and not newer.is_file()
    ):
        template = template or str(older)
    sources = find_templates(tokenizer, template)
    source = "\n".join(sources.values())
    calls = select_tool_parser(settings.tool_call_parser, source)
    reasoning = select_reasoning_parser(settings.reasoning_parser, source)
    chat_template = ChatTemplate(
        tokenizer,
        sources,
        parts=isinstance(checkpoint.vision, TiledVision),  # Idefics3's templates take no plain strings
        calls=calls,
        reasoning_tags=reasoning.tags_in_content if reasoning else (),
    )
    vocabulary = (
        Vocabulary(tokenizer.backend_tokenizer, source, tokenizer.truncation_side)
        if tokenizer
        else NoVocabulary(_count(config, "vocab_size"))
    )
    generation = read_optional(checkpoint.folder / "generation_config.json")
    vocab_size = _count(config, "vocab_size", vocabulary.size)
    return ModelInfo(
        names=settings.served_names(settings.model),
        context_length=checkpoint.context_length,
        vocab_size=vocab_size,
        hidden_size=_count(config, "hidden_size"),
        vocabulary=vocabulary,
        template=chat_template,
        tool_parser=calls,
        reasoning_parser=reasoning,
        end_token_ids=end_token_ids(checkpoint, tokenizer and tokenizer.eos_token_id, vocab_size),
        defaults=sampling_defaults(generation),
        checkpoint=checkpoint,
    )


def _count(config: dict[str, Any], name: str, default: int | None = None) -> int:
    value = config.get(name, default)
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"the config's {name} must be a positive whole number, not {value!r}")
    return value
