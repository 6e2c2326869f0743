"""A Hopper matrix product with TMA and wgmma. Its parameter is a struct, which Python gives as a dict."""

from pathlib import Path

import torch

import jit_kernel as jk

TILE, STAGES = 64, 4  # as in the .cu file
MATMUL = jk.Module(Path(__file__).with_suffix(".cu"), arch_specific=True).kernel("matmul")


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T` in float32. TMA moves bytes, so the dtype is ours to check."""
    (m, k), n = a.shape, len(b)
    if not a.dtype == b.dtype == torch.bfloat16 or b.shape != (n, k):
        raise ValueError("a and b must be bfloat16 matrices with rows of one length")
    out = a.new_empty(m, n, dtype=torch.float32)
    a_map, b_map = (jk.TensorMap(each, (TILE, TILE), swizzle=128) for each in (a, b))
    shape = jk.Launch((-(-n // TILE), -(-m // TILE)), 128, shared_bytes=STAGES * 2 * TILE * TILE * a.itemsize + 1024)
    MATMUL[shape]({"a": a_map, "b": b_map, "out": out, "m": m, "n": n, "k": k})
    return out


if __name__ == "__main__":
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        a, b = (torch.randn(rows, 1000, dtype=torch.bfloat16, device="cuda") for rows in (300, 517))
        torch.testing.assert_close(matmul(a, b), (a.double() @ b.double().T).float(), rtol=1e-4, atol=1e-3)
        print("ran the kernel")
    else:
        MATMUL.load(arch=90)  # the emulator has neither TMA nor wgmma
        print("compiled the kernel")
