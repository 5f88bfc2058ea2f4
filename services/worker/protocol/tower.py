"""What the batch scheduler knows of a vision tower: the arithmetic that it does, and the room that it has."""

from typing import NamedTuple


class TowerShape(NamedTuple):
    """The sizes that decide a tower's work, which is counted in floating-point operations."""

    hidden: int
    layers: int
    full_layers: int  # whose attention spans the image; that within windows is too little to count
    patches_per_token: int

    def matmul_flops(self, patches: int) -> float:
        """Of one layer."""
        return matmul_flops(self.hidden) * patches

    def attention_flops(self, queries: int, keys: int) -> float:
        """Of one layer."""
        return 4.0 * self.hidden * queries * keys

    def flops(self, tokens: int) -> float:
        """Of a whole image."""
        patches = tokens * self.patches_per_token
        attention = self.full_layers * self.attention_flops(patches, patches)
        return self.layers * self.matmul_flops(patches) + attention


class TowerSpec(NamedTuple):
    """The limits of a worker's tower. Sizes are in the decoder's tokens."""

    shape: TowerShape
    most_tokens: int  # of an image
    batch_tokens: int  # smaller images are encoded together, up to this many
    cache_tokens: int  # of the features that are kept
    token_bytes: int  # of one token's features
    token_flops: float  # the work that takes as long as the decoder does for one token
    least_flops: float  # a smaller slice would not be worth its launches

    @property
    def spare_bytes(self) -> int:
        """What the cache can hold beside the largest image, and so beyond the peak of a warm-up."""
        return (self.cache_tokens - self.most_tokens) * self.token_bytes


def matmul_flops(hidden: int) -> float:
    """About what one token takes in a transformer layer of this width, without its attention."""
    return 24.0 * hidden**2
