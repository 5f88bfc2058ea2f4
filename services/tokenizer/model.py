"""All that the front door knows about the served model."""

from dataclasses import dataclass
from typing import Any

from kvbaton.checkpoint import Checkpoint, read_json
from kvbaton.errors import StartupError
from kvbaton.settings import TokenizerSettings

from .sampling import sampling_defaults
from .template import ChatTemplate
from .vocabulary import Vocabulary, load_tokenizer


@dataclass(frozen=True)
class Model:
    name: str
    context_length: int
    vocab_size: int  # rows of the embedding, which may be more or fewer than the tokenizer's tokens
    vocabulary: Vocabulary
    template: ChatTemplate
    end_token_ids: frozenset[int]
    defaults: dict[str, Any]  # of the sampling options


def load_model(settings: TokenizerSettings, checkpoint: Checkpoint) -> Model:
    tokenizer = load_tokenizer(checkpoint, trust_remote_code=settings.trust_remote_code)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    path = checkpoint.folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}
    vocab_size = checkpoint.config.get("vocab_size", vocabulary.size)
    if not isinstance(vocab_size, int) or vocab_size < 1:
        raise StartupError(f"the config's vocab_size must be a number of tokens, not {vocab_size!r}")
    # Checkpoints often name the end of a turn in only one of the three.
    named = generation.get("eos_token_id"), checkpoint.config.get("eos_token_id"), tokenizer.eos_token_id
    ends = [token for each in named for token in (each if isinstance(each, list) else [each])]
    return Model(
        name=settings.served_model_name or settings.model,
        context_length=checkpoint.context_length,
        vocab_size=vocab_size,
        vocabulary=vocabulary,
        template=ChatTemplate(tokenizer, settings.chat_template),
        end_token_ids=frozenset(end for end in ends if isinstance(end, int) and 0 <= end < vocab_size),
        defaults=sampling_defaults(generation),
    )
