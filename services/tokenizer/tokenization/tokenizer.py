"""The model's tokenizer: text to tokens, and tokens to bytes."""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer

from .escaping import MARK, unescape
from .special_tokens import PlainTokenizer, SpecialTokens, any_of

# Byte-level tokenizers spell a byte as itself if it is visible in Latin-1, and number the rest from U+0100.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # how sentencepiece spells one


class Vocabulary:
    """Wraps the model's tokenizer: encodes texts and chats, and gives each token's bytes."""

    has_text = True

    def __init__(
        self, tokenizer: Tokenizer, template_source: str = "", truncation_side: str = "right"
    ) -> None:
        # Some checkpoints were saved with these on, which would cut or pad prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        tokens = tokenizer.get_vocab()
        self.size = max(tokens.values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, each in added.items() if each.special)
        self._tags = {
            each.content: token
            for token, each in added.items()
            if each.special or each.content[:1] + each.content[-1:] == "<>"
        }
        self._tag = re.compile(f"({any_of(self._tags)})")
        self._lead = self.encode(["a"], add_special_tokens=False)[0]
        self._lead_length = len(self.decode(self._lead, skip_special_tokens=False))
        self._bytes: dict[int, bytes] = {}
        self._special = SpecialTokens(tokenizer, template_source)
        self._reserved_ids = frozenset(self._special.ids.values())
        # A tokenizer finds these first, and then takes each text between them by itself.
        fixed = {each.content: each for each in added.values() if not each.normalized}
        self._fixed = re.compile(any_of(fixed))
        self._boundaries = {
            text
            for text, each in fixed.items()
            if text in self._special.ids and not (each.lstrip or each.single_word)
        }
        self.plain = PlainTokenizer(tokenizer, self._special)
        self.truncation_side = truncation_side

    def as_json(self) -> str:
        return self._tokenizer.to_str()

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Releases the GIL while it works."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_chats(self, chats: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Rendered chats. Their only special tokens are those that the template wrote."""
        added = self._tokenizer.num_special_tokens_to_add(False) if add_special_tokens else 0
        written = [self._special.count(chat) for chat in chats]
        usual = {
            index: unescape(chat)
            for index, chat in enumerate(chats)
            if MARK not in chat or self._special.count(unescape(chat)) == written[index]
        }
        encoded = self.encode(list(usual.values()), add_special_tokens=add_special_tokens)
        # A normalizer can make a spelling of other characters, which shows only in the tokens.
        prompts = {
            index: tokens
            for index, tokens in zip(usual, encoded, strict=True)
            if self._tokenizer.normalizer is None
            or sum(map(self._reserved_ids.__contains__, tokens)) <= written[index] + added
        }
        return [
            prompts[index] if index in prompts else self._encode_escaped(chat, add_special_tokens)
            for index, chat in enumerate(chats)
        ]

    def boundaries(self, chat: str) -> Iterator[int]:
        """Where a rendered chat can be cut without a change to its tokens."""
        return (match.start() for match in self._fixed.finditer(chat) if match[0] in self._boundaries)

    def _encode_escaped(self, chat: str, add_special_tokens: bool) -> list[int]:
        text = unescape(self.plain.trust(chat))
        (encoding,) = self.plain.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return self.plain.ids(encoding)

    def split_at_tags(self, text: str) -> list[str | int]:
        """Texts, and between them the tokens that llguidance takes for special: those flagged so, and `<...>`."""
        return [self._tags[part] if at % 2 else part for at, part in enumerate(self._tag.split(text))]

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        # Unlike `decode`, the batch call releases the GIL.
        return self._tokenizer.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text. It may be part of a character, or nothing for a model's spare rows."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._decode_token(token)
        return known

    def _decode_token(self, token: int) -> bytes:
        # Decoded behind another token, because sentencepiece drops the space at the start of a text.
        text = self._tokenizer.decode([*self._lead, token], skip_special_tokens=False)[self._lead_length :]
        if "\ufffd" in text:
            spelling = self._tokenizer.id_to_token(token) or ""
            if match := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in spelling):
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class NoVocabulary(Vocabulary):
    """For --skip-tokenizer: no token has any text."""

    has_text = False

    def __init__(self, size: int) -> None:
        self.size, self.special_ids = size, frozenset()

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        return ""

    def bytes_of(self, token: int) -> bytes:
        return b""
