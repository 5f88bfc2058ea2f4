"""The vision tower and connector of Idefics3 and SmolVLM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint

from ..layers.bidirectional import Block, activation, layer_norm
from ..model_loader.config import count, head_count, parse_config
from ..model_loader.sharded_loader import Loader

_PATCHES_AT_ONCE = {"cuda": 16384, "cpu": 2048}


class VisionTower:
    """Encodes image tiles into embeddings for the decoder."""

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None:
        assert checkpoint.vision
        whole, device = parse_config(checkpoint.config), loader.params.device
        config, root = whole.vision_config, "model.vision_model."
        hidden, mlp, eps = (
            count(config, "hidden_size"),
            count(config, "intermediate_size"),
            config.layer_norm_eps,
        )
        self.vision = vision = checkpoint.vision
        self._patch, self._merged = count(config, "patch_size"), count(whole, "scale_factor")
        self._across = vision.tile_side // self._patch
        self.tiles_at_once = max(1, _PATCHES_AT_ONCE[device.type] // self._across**2)
        self._mean, self._deviation = torch.tensor([vision.mean, vision.deviation], device=device)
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
        self._norm = layer_norm(loader, f"{root}post_layernorm", hidden, eps)
        self._connector = loader.tensor(
            "model.connector.modality_projection.proj.weight",
            whole.text_config.hidden_size,
            hidden * self._merged**2,
        )

    def forward(self, tiles: Tensor) -> Tensor:
        """tiles: uint8 [tiles, side, side, 3]. Returns [tiles, tokens of a tile, the decoder's hidden]."""
        across, patch, merged = self._across, self._patch, self._merged
        pixels = tiles[:, : across * patch, : across * patch].float() * self.vision.rescale
        pixels = ((pixels - self._mean) / self._deviation).to(self._weight.dtype)
        patches = pixels.reshape(-1, across, patch, across, patch, 3).permute(0, 1, 3, 5, 2, 4)
        x = F.linear(patches.reshape(len(tiles), across**2, -1), self._weight.flatten(1), self._bias)
        x += self._positions
        for block in self._blocks:
            x += block.attend(block.attention_norm(x))
            x += block.mlp(block.mlp_norm(x))
        squares = (
            self._norm(x).view(len(tiles), across // merged, merged, across // merged, -1).transpose(2, 3)
        )
        return F.linear(squares.reshape(len(tiles), self.vision.tile_tokens, -1), self._connector)
