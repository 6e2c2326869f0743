"""New contiguous outputs. For arguments that the op's check will reject they give None, and leave the words to it."""

from typing import Any

import torch
from torch import Tensor


def like(x: Tensor, dtype: torch.dtype | None = None) -> Any:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format) if isinstance(x, Tensor) else None


def _has_rows(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() > 0


def halved(x: Tensor, dtype: torch.dtype | None = None) -> Any:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=dtype) if _has_rows(x) else None


def joined(a: Tensor, b: Tensor) -> Any:
    return a.new_empty((*a.shape[:-1], a.shape[-1] + b.shape[-1])) if _has_rows(a) and _has_rows(b) else None
