"""The sizes that our Hopper kernels can be compiled for. This module needs neither Triton nor a GPU."""

import torch

from ..recurrent_operands import Sizes


def takes_attention(dim: int, group: int, page_size: int, kv_dtype: torch.dtype) -> bool:
    """`group` counts the query heads of one KV head."""
    dims = (128, 256) if kv_dtype.itemsize == 1 else (64, 128, 256, 512)
    return dim in dims and group <= (64 if dim <= 128 else 32) and page_size >= 16


def takes_recurrence(sizes: Sizes) -> bool:
    return sizes.key_dim == 128 and sizes.value_dim % 64 == 0
