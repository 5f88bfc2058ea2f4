"""The audio tower and projector of Qwen3-ASR."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ..kernels.bidirectional_ref import Spans
from ..kernels.device import upload
from ..kernels.dispatch import pair_for
from ..layers.bidirectional import Block, activation, layer_norm, project
from ..model_loader.config import count, head_count, parse_config
from ..model_loader.sharded_loader import Loader
from ..protocol.tower import TowerShape
from .tower import Encoding

_EPS = 1e-5
_CHUNKS_AT_ONCE = 16  # on a GPU always this many, since cuDNN plans each new shape


class Qwen3AsrTower:
    """Each of its inputs is one window of a spectrogram."""

    roots: tuple[str, ...] = ("model.audio_tower.", "thinker.audio_tower.", "audio_tower.")
    deepstack = 0

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        assert checkpoint.audio
        whole, root, self._audio = (
            parse_config(checkpoint.config),
            loader.stored(*self.roots),
            checkpoint.audio,
        )
        config, self._device = whole.audio_config, loader.params.device
        hidden, width = count(config, "d_model"), count(config, "encoder_ffn_dim")
        channels, self._activation = (
            count(config, "downsample_hidden_size"),
            activation(config.activation_function),
        )
        self._kernels = pair_for("bidirectional", self._device.type)
        self._convolutions = [
            (
                loader.tensor(f"{root}conv2d{number}.weight", channels, inputs, 3, 3),
                loader.tensor(f"{root}conv2d{number}.bias", channels),
            )
            for number, inputs in enumerate((1, channels, channels), 1)
        ]
        self._embedding = loader.tensor(
            f"{root}conv_out.weight", hidden, channels * -(-self._audio.bins // 8)
        )
        self._positions = _sinusoids(self._audio.tokens(self._audio.chunk_frames), hidden).to(self._embedding)
        qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)
        self._blocks = [
            Block(
                heads=head_count(config),
                activation=self._activation,
                qkv=loader.matrix(f"{layer}self_attn.", qkv, hidden),
                out=loader.matrix(layer, {"self_attn.out_proj": hidden}, hidden),
                attention_norm=layer_norm(loader, f"{layer}self_attn_layer_norm", hidden, _EPS),
                up=loader.matrix(layer, {"fc1": width}, hidden),
                down=loader.matrix(layer, {"fc2": hidden}, width),
                mlp_norm=layer_norm(loader, f"{layer}final_layer_norm", hidden, _EPS),
            )
            for layer in (f"{root}layers.{at}." for at in range(count(config, "encoder_layers")))
        ]
        self.shape = TowerShape(hidden, len(self._blocks), 0, 1)
        self._norm = layer_norm(loader, f"{root}ln_post", hidden, _EPS)
        name = loader.stored(root.replace("audio_tower.", "multi_modal_projector.linear_"), f"{root}proj")
        self._up = loader.matrix(name, {"1": hidden}, hidden)
        self._down = loader.matrix(name, {"2": count(whole.text_config, "hidden_size")}, hidden)

    def encode(self, inputs: list[Tensor]) -> Encoding:
        sizes = [self._audio.tokens(len(each)) for each in inputs]
        spans = Spans(sizes, upload(np.cumsum([0, *sizes], dtype=np.int32), self._device), are_windows=True)
        x = self._embed(inputs, sizes)
        attended = torch.empty_like(x)
        for block in self._blocks:
            qkv = project(block.attention_norm(x), block.qkv).view(len(x), 3, block.heads, -1)
            self._kernels.attend(qkv, spans, range(max(sizes)), attended.view(len(x), block.heads, -1))
            x += project(attended, block.out)
            x += block.mlp(block.mlp_norm(x))
            yield self.shape.matmul_flops(len(x))
        return project(self._activation(project(self._norm(x), self._up)), self._down)[:, None]

    def _embed(self, windows: list[Tensor], sizes: list[int]) -> Tensor:
        """A window's last chunk is padded with zeros, and the tokens of that padding are dropped."""
        frames, per_chunk = self._audio.chunk_frames, len(self._positions)
        padded = torch.cat([F.pad(each, (0, 0, 0, -len(each) % frames)) for each in windows]).to(
            self._embedding
        )
        chunks = padded.view(-1, 1, frames, self._audio.bins).mT
        if self._device.type == "cuda":
            chunks = F.pad(chunks, (0,) * 7 + (-len(chunks) % _CHUNKS_AT_ONCE,))
        x = torch.cat([self._convolve(each.contiguous()) for each in chunks.split(_CHUNKS_AT_ONCE)]).flatten(
            0, 1
        )
        firsts = np.cumsum([0, *(size + -size % per_chunk for size in sizes)])
        return torch.cat([x[first : first + size] for first, size in zip(firsts, sizes, strict=False)])

    def _convolve(self, x: Tensor) -> Tensor:
        """From [chunks, 1, bins, frames] to [chunks, tokens, hidden]."""
        for weight, bias in self._convolutions:
            x = F.gelu(F.conv2d(x, weight, bias, stride=2, padding=1))
        return F.linear(x.permute(0, 3, 1, 2).flatten(2), self._embedding).add_(self._positions)


def _sinusoids(length: int, width: int) -> Tensor:
    frequencies = torch.exp(torch.arange(width // 2) * -math.log(10000) / (width // 2 - 1))
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)
