"""What steers a sequence beyond its sampling options: a logit bias, a processor and a grammar.

The last two need the token before. They wait for it only once the next step's logits are queued, so
the device is busy while the host works out the masks.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..kernels.device import upload
from ..kernels.dispatch import kernels_for
from ..protocol.scheduler_output import Fault, LateMask, NewRequestData, Processor
from ..structured_output.grammar import Grammars
from ..structured_output.masks import Masks
from ..structured_output.matcher import Matcher
from .output import SamplerOutput

Bias = tuple[np.ndarray, np.ndarray]  # token ids, and what is added to each


@dataclass(eq=False, slots=True)
class _Guide:
    bias: Bias | None
    processor: Processor | None
    matcher: Matcher | None
    stops: frozenset[int]
    prompt: list[int]
    output: list[int]
    fault: Fault | LateMask | None = None

    def retire(self, fault: Fault | LateMask | None = None) -> None:
        self.processor, self.matcher, self.fault = None, None, fault


Guided = list[tuple[int, _Guide]]  # by row


class Guides:
    def __init__(self, grammars: Grammars, vocabulary: int, device: torch.device) -> None:
        self._grammars, self._vocabulary, self._device = grammars, vocabulary, device
        self._mask = kernels_for(device.type).mask
        self._seated: dict[int, _Guide] = {}  # by slot
        self._unread: tuple[SamplerOutput, Guided] | None = None
        self._last_bias: tuple[object, Bias | None] = (), None  # a batch's sequences come one after another
        self.masks = Masks()

    def new_request(self, new_request: NewRequestData) -> None:
        sampling, length = new_request.sampling, new_request.prompt_length
        if not (sampling.logit_bias or sampling.processor or sampling.grammar):
            self._seated.pop(new_request.slot, None)
            return
        output = new_request.tokens[length:]
        self._seated[new_request.slot] = _Guide(
            bias=self._bias(sampling.logit_bias),
            processor=sampling.processor,
            matcher=sampling.grammar and self.masks.matcher(new_request.slot, sampling.grammar, output),
            stops=sampling.stop_token_ids,
            prompt=new_request.tokens[:length] if sampling.processor else [],
            output=output,
        )

    def of(self, slots: np.ndarray) -> Guided:
        """slots: [rows], negative where a row does not sample."""
        if not (seated := self._seated):
            return []
        return [(row, seated[slot]) for row, slot in enumerate(slots.tolist()) if slot in seated]

    @staticmethod
    def any_follows(guided: Guided) -> bool:
        """Whether any of them needs the token before."""
        return bool(_followers(guided))

    def steer(self, guided: Guided, logits: Tensor, is_copy: bool) -> Tensor:
        """logits: [rows, vocabulary], float32 if they are a copy."""
        biases = [(row, *guide.bias) for row, guide in guided if guide.bias]
        if not is_copy and (biases or any(guide.processor for _, guide in guided)):
            logits = logits.to(torch.float32, copy=True)
        if biases:
            cells = np.concatenate([ids + row * self._vocabulary for row, ids, _ in biases])
            values = np.concatenate([values for _, _, values in biases])
            logits.view(-1).index_add_(0, upload(cells, self._device), upload(values, self._device))
        if followers := _followers(guided):
            self._catch_up()
            for row, guide in followers:
                if guide.processor:
                    _process(guide, logits[row])
            return self._constrain(followers, logits)
        return logits

    def expect(self, guided: Guided, launched: SamplerOutput) -> None:
        """Note the step that samples the next token of these rows."""
        if followers := _followers(guided):
            self._unread = launched, followers

    def warm_up(self, dtype: torch.dtype) -> None:
        masks = torch.zeros(1, self._grammars.mask_words, dtype=torch.int32, device=self._device)
        for kind in (dtype, torch.float32):
            self._mask(masks.new_zeros(1, self._vocabulary, dtype=kind), masks, masks.new_zeros(1))

    def _bias(self, pairs: tuple[tuple[int, float], ...]) -> Bias | None:
        if pairs != self._last_bias[0]:
            ids, values = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * len(pairs)).reshape(-1, 2).T
            # On a GPU, an index outside the logits would cost the process its CUDA context.
            inside = (ids >= 0) & (ids < self._vocabulary)
            bias = ids[inside].astype(np.int64), values[inside].astype(np.float32)
            self._last_bias = pairs, bias if inside.any() else None
        return self._last_bias[1]

    def _catch_up(self) -> None:
        if not self._unread:
            return
        (launched, followers), self._unread = self._unread, None
        tokens = launched.wait()
        for row, guide in followers:
            if (token := tokens[row]) in guide.stops:  # any later step only overshoots the end
                guide.retire()
            else:
                guide.output.append(token)

    def _constrain(self, followers: Guided, logits: Tensor) -> Tensor:
        bound = [(row, guide, guide.matcher) for row, guide in followers if guide.matcher]
        if not bound:
            return logits
        for _, guide, matcher in bound:
            matcher.extend(guide.output)
        words = self._grammars.mask_words
        masks = torch.empty(len(bound), words, dtype=torch.int32, pin_memory=logits.is_cuda)
        good = self.masks.fill([matcher for _, _, matcher in bound], masks)
        which = np.full(len(logits), -1, np.int32)
        for index, (row, guide, matcher) in enumerate(bound):
            if index in good:
                which[row] = index
            else:
                guide.retire(Fault(-1, "grammar", matcher.problem) if matcher.problem else LateMask(-1))
        return self._mask(logits, masks.to(self._device, non_blocking=True), upload(which, self._device))


def faults_of(guided: Guided) -> list[Fault | LateMask]:
    return [guide.fault._replace(row=row) for row, guide in guided if guide.fault]


def _followers(guided: Guided) -> Guided:
    return [(row, guide) for row, guide in guided if guide.matcher or guide.processor]


def _process(guide: _Guide, logits: Tensor) -> None:
    assert guide.processor
    try:
        guide.processor(guide.prompt, guide.output[:], logits)
    except BaseException as error:  # the operator's code may raise anything
        guide.retire(Fault(-1, "logit_processor", f"{type(error).__name__}: {error}"))
