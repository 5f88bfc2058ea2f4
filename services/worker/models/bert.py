"""BERT and RoBERTa, with the pooling or the head that ends them."""

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint, first_position
from kvbaton.errors import StartupError

from ..layers.bidirectional import Block, activation, layer_norm, project
from ..model_loader.config import count, head_count, parse_config
from ..model_loader.sharded_loader import Loader


class Encoder:
    """An embedding or reranking model that computes each sequence in one pass."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        assert checkpoint.pooling
        config = parse_config(checkpoint.config)
        if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
            raise StartupError(f"position_embedding_type {kind!r} is not supported; supported: absolute")
        if config.is_decoder:
            raise StartupError("an encoder with is_decoder set is not supported")
        self._mode, self._first_position = checkpoint.pooling.mode, first_position(checkpoint.config)
        self._pad = None if config.model_type == "bert" else config.pad_token_id
        root = loader.stored("embeddings.", "bert.", "roberta.").removesuffix("embeddings.")
        hidden, mlp, eps = (
            count(config, "hidden_size"),
            count(config, "intermediate_size"),
            config.layer_norm_eps,
        )
        tables = {
            "word": "vocab_size",
            "position": "max_position_embeddings",
            "token_type": "type_vocab_size",
        }
        self._words, self._positions, self._types = (
            loader.tensor(f"{root}embeddings.{table}_embeddings.weight", count(config, field), hidden)
            for table, field in tables.items()
        )
        self._norm = layer_norm(loader, f"{root}embeddings.LayerNorm", hidden, eps)
        qkv = dict.fromkeys(("query", "key", "value"), hidden)
        self._blocks = [
            Block(
                heads=head_count(config),
                activation=activation(config.hidden_act),
                qkv=loader.matrix(f"{layer}attention.self.", qkv, hidden),
                out=loader.matrix(layer, {"attention.output.dense": hidden}, hidden),
                attention_norm=layer_norm(loader, f"{layer}attention.output.LayerNorm", hidden, eps),
                up=loader.matrix(layer, {"intermediate.dense": mlp}, hidden),
                down=loader.matrix(layer, {"output.dense": hidden}, mlp),
                mlp_norm=layer_norm(loader, f"{layer}output.LayerNorm", hidden, eps),
            )
            for layer in (f"{root}encoder.layer.{at}." for at in range(count(config, "num_hidden_layers")))
        ]
        if self._mode == "score":
            bert = config.model_type == "bert"
            dense, last = (
                (f"{root}pooler.dense", "classifier") if bert else ("classifier.dense", "classifier.out_proj")
            )
            self._head = [loader.matrix("", part, hidden) for part in ({dense: hidden}, {last: 1})]

    def forward(self, tokens: Tensor, lengths: Tensor, second_texts: Tensor) -> Tensor:
        """tokens: [sequences, longest]; the others: [sequences].

        Returns float32 [sequences, hidden], in which a mean is still a sum, or [sequences, 1] of scores.
        """
        at = torch.arange(tokens.shape[1], device=tokens.device)
        real, positions = at < lengths[:, None], at
        if self._pad is not None:  # RoBERTa does not count padding tokens, even within a text
            counted = tokens != self._pad
            positions = counted.cumsum(1) * counted - 1
        x = self._words[tokens] + self._positions[positions + self._first_position]
        second = (at >= second_texts[:, None]) & (second_texts[:, None] > 0) & (len(self._types) > 1)
        x = self._norm(x + self._types[second.long()])
        for block in self._blocks:
            x = block.attention_norm(x + block.attend(x, real[:, None, None]))
            x = block.mlp_norm(x + block.mlp(x))
        if self._mode == "mean":
            return torch.where(real[..., None], x, 0).sum(1, dtype=torch.float32)
        if self._mode == "last":
            return x[torch.arange(len(x), device=x.device), lengths - 1].float()
        if self._mode == "score":
            return project(project(x[:, 0], self._head[0]).tanh(), self._head[1]).float()
        return x[:, 0].float()
