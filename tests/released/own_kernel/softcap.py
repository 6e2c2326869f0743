"""A kernel of your own: `cap * tanh(x / cap)`. docs/own-kernels.md walks through it."""

from pathlib import Path

import torch

import jit_kernel as jk

HERE = Path(__file__).absolute().parent

SOFTCAP = jk.Kernel(
    "softcap",
    device_files=[HERE / "kernel.cuh"],
    cpp_files=[HERE / "launch.cc"],
    axes={"dtype": [torch.bfloat16, torch.float32], "unroll": [4, 8]},
)


@jk.probe
def can_use_softcap(dtype: torch.dtype, unroll: int = 8) -> None:
    SOFTCAP.load(dtype=dtype, unroll=unroll)


@jk.register_custom_op(op_name="example::softcap", out_shape="x")
def softcap(x: torch.Tensor, cap: float, unroll: int = 8) -> torch.Tensor:
    out = torch.empty_like(x)
    SOFTCAP.load(device=x.device, dtype=x.dtype, unroll=unroll).softcap(x, out, cap)
    return out


def capped_logits(x: torch.Tensor) -> torch.Tensor:
    return softcap(x, 30.0) if x.is_cuda and can_use_softcap(x.dtype) else 30 * torch.tanh(x / 30)


if __name__ == "__main__":
    x = 50 * torch.randn(4, 1001, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(capped_logits(x), 30 * torch.tanh(x / 30))
    print("ran the kernel" if x.is_cuda and can_use_softcap(x.dtype) else "ran the torch fallback")
