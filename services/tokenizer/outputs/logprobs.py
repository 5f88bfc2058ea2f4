"""The text of the tokens in logprobs."""

from ..protocol.request import Request
from ..tokenization.tokenizer import Vocabulary


class LogprobFormatter:
    """Formats the tokens in one request's logprobs."""

    def __init__(self, vocabulary: Vocabulary, request: Request) -> None:
        self.bytes_of = vocabulary.bytes_of
        self.chosen = request.options.logprob_token_ids
        self.with_text = request.options.logprob_text is not False and vocabulary.has_text

    def text(self, token: int) -> str:
        if not self.with_text:
            return f"token_id:{token}"
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
