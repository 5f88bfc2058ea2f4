"""Embeddings and reranker scores, from the hidden states that workers return."""

from collections.abc import Sequence

import numpy as np

from ..model_info import ModelInfo
from ..protocol.logprobs import hidden_state_of
from .delta import Delta


def embedding_of(model: ModelInfo, output: Delta, dimensions: int | None) -> np.ndarray:
    """The output's one hidden state is the worker's sum over the pooled positions."""
    pooling, length = model.checkpoint.pooling, len(output.sequence.prompt)
    assert pooling
    total = hidden_state_of(output.hidden_states[0])[:dimensions]
    vector = total / np.float32(length if pooling.mode == "mean" else 1)
    if pooling.normalise or dimensions:
        return vector / max(np.linalg.norm(vector), np.float32(1e-12))
    return vector


def ranking_of(model: ModelInfo, outputs: Sequence[Delta], top_n: int | None) -> list[tuple[int, float]]:
    """(index, score), the best first."""
    assert model.checkpoint.pooling
    logits = np.array([hidden_state_of(output.hidden_states[0])[0] for output in outputs])
    scores = np.exp(-np.logaddexp(0, -logits)) if model.checkpoint.pooling.sigmoid else logits
    return [(int(index), float(scores[index])) for index in np.argsort(-logits, kind="stable")[:top_n]]
