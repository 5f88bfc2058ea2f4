"""What a client has of one sequence, over all the API servers that it has tried, and whether that is right."""

from contextlib import contextmanager
from dataclasses import replace

from kvbaton.v1.worker_pb2 import LogprobsParams, PositionLogprobs
from tests import toy_model


class Wrong(Exception):
    pass


@contextmanager
def toy_weights(weights):
    before, toy_model.WEIGHTS = toy_model.WEIGHTS, weights
    yield
    toy_model.WEIGHTS = before


class Answer:
    """In a fleet with several sets of weights, it must be the whole answer of one."""

    def __init__(self, request, all_weights):
        self.request, self.tokens, self.ended = request, [], False
        self._fingerprint, self._expected = "", {}
        for weights in all_weights:
            with toy_weights(weights):
                self._expected[weights] = toy_model.reference(
                    request.prompt, request.max_tokens, request.seed, request.sampling.stop_token_ids
                )

    def next_request(self):
        """As the Python client resumes a stream."""
        if not self.tokens:
            return self.request
        first = len(self.request.prompt) + len(self.tokens)
        logprobs = self.request.logprobs and LogprobsParams(first_position=first)
        return replace(
            self.request, output=tuple(self.tokens), fingerprint=self._fingerprint, logprobs=logprobs
        )

    def take(self, tokens, stream):
        """`tokens` are all that the stream has given."""
        fitting = {weights: each for weights, each in self._expected.items() if each[: len(tokens)] == tokens}
        if not fitting:
            raise Wrong(f"has changed: {tokens} in place of {list(self._expected.values())}")
        if self.request.logprobs:
            self._check_logprobs(tokens, stream, fitting)
        reason = "stop" if tokens and tokens[-1] in self.request.sampling.stop_token_ids else "length"
        whole = tokens in fitting.values() and stream.finish_reason == reason
        if stream.finish_reason not in (None, "abort") and not whole:
            raise Wrong(f"has ended early, with {stream.finish_reason}")
        self.tokens = max(self.tokens, tokens[:], key=len)
        self._expected, self._fingerprint = fitting, stream.fingerprint

    def _check_logprobs(self, tokens, stream, all_weights):
        everything = self.request.prompt + tokens
        new = range(len(self.request.prompt) + len(self.tokens), len(everything))
        found = [
            PositionLogprobs.FromString(each).logprob for each in stream.logprobs.take(new.start, len(new))
        ]
        for weights in all_weights:
            with toy_weights(weights):
                kv = toy_model.kv_of(everything)
            if found == [toy_model.logprob(kv[:at], everything[at]) for at in new]:
                return
        raise Wrong(f"has the wrong logprobs from position {new.start}: {found}")
