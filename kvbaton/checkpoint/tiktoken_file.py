"""Reads Kimi's `tiktoken.model` as a `tokenizers` tokenizer, so that none of the checkpoint's own code has to run."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from .json_files import read_optional

NAME = "tiktoken.model"
_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # special tokens after the file's, of which the tokenizer's config names some
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The file has only the ranks. Text is first cut into runs of Han characters, words, digits, symbols and spaces.
_PIECES = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)
_NAMED_TOKENS = "bos_token", "eos_token", "pad_token", "unk_token"


def is_only_vocabulary(folder: Path) -> bool:
    return (
        (folder / NAME).is_file()
        and not (folder / "tokenizer.json").is_file()
        and read_optional(folder / "tokenizer_config.json").get("tokenizer_class") == _CLASS
    )


def load_tiktoken(folder: Path) -> Any:
    """As a `transformers` tokenizer."""
    from tokenizers import AddedToken
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = map(bytes.split, (folder / NAME).read_bytes().splitlines())
    ranks = {b64decode(token, validate=True): int(rank) for token, rank in filter(None, lines)}
    converter = TikTokenConverter(pattern="|".join(_PIECES))
    # Its own reader needs the tiktoken package, and keeps a stale cache.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend, config = converter.converted(), read_optional(folder / "tokenizer_config.json")
    for token in range(len(ranks), len(ranks) + _RESERVED):
        fields = config.get("added_tokens_decoder", {}).get(str(token), {})
        spelling, special = fields.get("content", f"<|reserved_token_{token}|>"), fields.get("special", True)
        backend.add_tokens([AddedToken(spelling, normalized=False, special=special)])
    template = folder / "chat_template.jinja"
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8-sig") if template.is_file() else config.get("chat_template"),
        **{name: config[name] for name in _NAMED_TOKENS if isinstance(config.get(name), str)},
    )
