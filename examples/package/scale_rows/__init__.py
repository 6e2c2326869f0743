"""A package with a CUDA extension. Its wheel has no machine code for any GPU."""

import torch

from . import _C  # noqa: F401


def scale_rows_(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Multiplies each row of `x` by its scale, in place."""
    with torch.cuda.device_of(x):
        torch.ops.scale_rows.scale(x, scales, torch.cuda.current_stream().cuda_stream if x.is_cuda else 0)
    return x
