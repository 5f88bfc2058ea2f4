"""Which tokens only a chat template may write, and a tokenizer to which their spellings are plain text."""

import json
import re
import secrets
from collections.abc import Iterable
from itertools import groupby

from tokenizers import AddedToken, Encoding, Tokenizer
from tokenizers.models import Model

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class SpecialTokens:
    """The tokens that the tokenizer flags as special, and the unflagged added tokens that structure a chat.

    DeepSeek's roles and Qwen's `<tool_call>` are of the second kind. Gemma's `<table>` is ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self.ids = {
            added.content: token
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if len(added.content) > 1 and (added.special or _frames(added.content, template_source))
        }
        self.pattern = re.compile(any_of(self.ids))

    def count(self, text: str) -> int:
        return len(self.pattern.findall(text))


def _frames(spelling: str, template_source: str) -> bool:
    return bool(_BARRED_TAG.fullmatch(spelling) or (_TAG.fullmatch(spelling) and spelling in template_source))


def any_of(words: Iterable[str]) -> str:
    """A regex for the longest of the words. It has the shape of a trie, so that thousands cost no more than ten."""
    ordered = sorted(set(words))
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    if ordered[:1] == [""]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})" if branches else "(?!)"


class PlainTokenizer:
    """The model's tokenizer, with each special token under a secret name.

    A text goes through it in one pass, so prefix spaces, stripping and normalizers work as they always do.
    """

    def __init__(self, tokenizer: Tokenizer, special: SpecialTokens) -> None:
        secret = secrets.token_hex(12)
        self._pattern = special.pattern
        self._names = {spelling: f"<{secret}{token}>" for spelling, token in special.ids.items()}
        self._original, self._model = tokenizer, _model_without(tokenizer, self._names)
        # Tokens that lie beyond the model's own come first and keep their ids. The post-processor has those.
        size, added = tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.get_added_tokens_decoder()
        self._added = {
            token: self._renamed(added[token]) for token in sorted(added, key=lambda at: (at < size, at))
        }
        self.tokenizer = self.copy()
        self._true_ids = {
            self.tokenizer.token_to_id(each.content): token for token, each in self._added.items()
        }

    def copy(self) -> Tokenizer:
        """One like `tokenizer`, with settings of its own. They share the vocabulary's memory."""
        plain = Tokenizer(self._model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(plain, stage, getattr(self._original, stage))
        plain.add_tokens(list(self._added.values()))
        return plain

    def trust(self, text: str) -> str:
        """The text in a form whose special tokens this tokenizer reads as such."""
        return self._pattern.sub(lambda match: self._names[match[0]], text)

    def ids(self, encoding: Encoding) -> list[int]:
        true_id = self._true_ids.get
        return [true_id(token, token) for token in encoding.ids]

    def _renamed(self, added: AddedToken) -> AddedToken:
        if added.content not in self._names:
            return added
        name = self._names[added.content]
        return AddedToken(name, lstrip=added.lstrip, rstrip=added.rstrip, normalized=False)


def _model_without(tokenizer: Tokenizer, names: dict[str, str]) -> Model:
    """The same model, unless it finds special tokens by itself, as Unigram does. Then a copy with their new names."""
    model = tokenizer.model
    if not any(
        model.token_to_id(spelling) is not None and model.tokenize(spelling)[0].value == spelling
        for spelling in names
    ):
        return model
    state = json.loads(tokenizer.to_str())["model"]
    if isinstance(state["vocab"], list):
        state["vocab"] = [[names.get(piece, piece), score] for piece, score in state["vocab"]]
    else:
        state["vocab"] = {names.get(piece, piece): token for piece, token in state["vocab"].items()}
    if "merges" in state:
        state["merges"] = [
            pair for pair in state["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
    if state.get("unk_token") in names:
        state["unk_token"] = names[state["unk_token"]]
    return Tokenizer.from_str(json.dumps({"model": state})).model
