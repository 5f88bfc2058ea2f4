"""Batch invariance: with it on, a token's bits depend on its own sequence, and not on what else a step holds.

Every sum then has one order, whatever the number of tokens. docs/determinism.md lists those orders. Like the cuBLAS
options that it sets, the mode belongs to the process.
"""

import torch

_enabled = False


def enabled() -> bool:
    return _enabled


def set_enabled(value: bool) -> None:
    global _enabled
    if value != _enabled:
        # Only cuBLASLt can be told not to split a product's inputs between blocks.
        torch.backends.cuda.preferred_blas_library("cublaslt" if value else "default")
        matmul = torch.backends.cuda.matmul
        matmul.allow_bf16_reduced_precision_reduction = not value, not value
        matmul.allow_fp16_reduced_precision_reduction = not value, not value
    _enabled = value
