"""The vision tower and connector of Idefics3 and SmolVLM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.vision import TiledVision

from ..layers.bidirectional import Block, activation, layer_norm
from ..model_loader.config import count, head_count, parse_config
from ..model_loader.sharded_loader import Loader
from ..protocol.tower import TowerShape
from .tower import Encoding, Normalizer


class Idefics3Tower:
    """Each of its images is one tile."""

    roots: tuple[str, ...] = ("model.vision_model.",)
    deepstack = 0

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        vision, whole = checkpoint.vision, parse_config(checkpoint.config)
        assert isinstance(vision, TiledVision)
        config, (root,) = whole.vision_config, self.roots
        hidden, mlp, eps = (
            count(config, "hidden_size"),
            count(config, "intermediate_size"),
            config.layer_norm_eps,
        )
        self._patch, self._merged = count(config, "patch_size"), count(whole, "scale_factor")
        self._across = vision.tile_side // self._patch
        self._normalize = Normalizer(vision, loader)
        name = f"{root}embeddings.patch_embedding"
        self._weight = loader.tensor(f"{name}.weight", hidden, 3, self._patch, self._patch)
        self._bias = loader.tensor(f"{name}.bias", hidden)
        self._positions = loader.tensor(
            f"{root}embeddings.position_embedding.weight", self._across**2, hidden
        )
        qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)
        self._blocks = [
            Block(
                heads=head_count(config),
                activation=activation(config.hidden_act),
                qkv=loader.matrix(f"{layer}self_attn.", qkv, hidden),
                out=loader.matrix(layer, {"self_attn.out_proj": hidden}, hidden),
                attention_norm=layer_norm(loader, f"{layer}layer_norm1", hidden, eps),
                up=loader.matrix(layer, {"mlp.fc1": mlp}, hidden),
                down=loader.matrix(layer, {"mlp.fc2": hidden}, mlp),
                mlp_norm=layer_norm(loader, f"{layer}layer_norm2", hidden, eps),
            )
            for layer in (f"{root}encoder.layers.{at}." for at in range(count(config, "num_hidden_layers")))
        ]
        self.shape = TowerShape(hidden, len(self._blocks), len(self._blocks), self._merged**2)
        self._norm = layer_norm(loader, f"{root}post_layernorm", hidden, eps)
        self._connector = loader.tensor(
            "model.connector.modality_projection.proj.weight",
            whole.text_config.hidden_size,
            hidden * self._merged**2,
        )

    def encode(self, images: list[Tensor]) -> Encoding:
        across, merged, x = self._across, self._merged, self._embed(torch.stack(images))
        work = len(x) * self.shape.flops(across**2 // merged**2) / len(self._blocks)
        for block in self._blocks:
            x += block.attend(block.attention_norm(x))
            x += block.mlp(block.mlp_norm(x))
            yield work
        squares = self._norm(x).view(len(x), across // merged, merged, across // merged, -1).transpose(2, 3)
        return F.linear(squares.reshape(-1, 1, self._connector.shape[1]), self._connector)

    def _embed(self, tiles: Tensor) -> Tensor:
        across, patch = self._across, self._patch
        pixels = self._normalize(tiles[:, : across * patch, : across * patch])
        patches = pixels.reshape(-1, across, patch, across, patch, 3).permute(0, 1, 3, 5, 2, 4)
        x = F.linear(patches.reshape(len(tiles), across**2, -1), self._weight.flatten(1), self._bias)
        return x.add_(self._positions)
