"""A torch extension moved over. Its .cu file is unedited, and its host function becomes the Python below."""

import contextlib
from pathlib import Path

import torch

import jit_kernel as jk
from jit_kernel import testing

EXTENSION = jk.Module(Path(__file__).with_suffix(".cu"))


def bias_gelu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The launch checks devices, dtypes and contiguity, and deduces `scalar_t`. Sizes are still ours to check."""
    if bias.numel() != x.shape[-1]:
        raise ValueError("bias must be as long as a row of x")
    out = torch.empty_like(x)
    EXTENSION.kernel("bias_gelu_kernel")[(x.numel() + 255) // 256, 256](x, bias, out, x.numel(), bias.numel())
    return out


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    with contextlib.nullcontext() if on_gpu else testing.emulate():
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(8, 333, dtype=dtype, device="cuda" if on_gpu else "cpu")
            wanted = torch.nn.functional.gelu(x.double() + x[0].double())
            torch.testing.assert_close(bias_gelu(x, x[0]), wanted.to(dtype))
    print("ran the kernel" if on_gpu else "emulated the kernel")
