"""A kernel from one string: `cap * tanh(x / cap)`. docs/own-kernels.md walks through it."""

import contextlib

import torch

import jit_kernel as jk
from jit_kernel import testing

SOFTCAP = jk.Kernel(
    "softcap",
    axes={"dtype": [torch.bfloat16, torch.float32], "unroll": [4, 8]},
    source=r"""
extern "C" __global__ void softcap(const JIT_DTYPE* x, JIT_DTYPE* out, int64_t n, float cap) {
  const int64_t first = int64_t(blockIdx.x) * blockDim.x * JIT_UNROLL + threadIdx.x;
#pragma unroll
  for (int step = 0; step < JIT_UNROLL; ++step) {
    const int64_t i = first + step * blockDim.x;
    if (i < n) out[i] = JIT_DTYPE(cap * tanhf(float(x[i]) / cap));
  }
}
""",
)


@jk.probe
def can_use_softcap(dtype: torch.dtype, unroll: int = 8) -> None:
    SOFTCAP.load(dtype=dtype, unroll=unroll)


@jk.register_custom_op(op_name="example::softcap", fake_impl=lambda x, *_: x.new_empty(x.shape))
def softcap(x: torch.Tensor, cap: float, unroll: int = 8) -> torch.Tensor:
    out = x.new_empty(x.shape)
    blocks = -(-x.numel() // (256 * unroll))
    SOFTCAP[blocks, 256](x.contiguous(), out, x.numel(), cap, dtype=x.dtype, unroll=unroll)
    return out


def capped_logits(x: torch.Tensor) -> torch.Tensor:
    return softcap(x, 30.0) if x.is_cuda and can_use_softcap(x.dtype) else 30 * torch.tanh(x / 30)


if __name__ == "__main__":
    x = 50 * torch.randn(4, 1001, device="cuda" if torch.cuda.is_available() else "cpu")
    wanted = 30 * torch.tanh(x / 30)
    torch.testing.assert_close(capped_logits(x), wanted)
    with contextlib.nullcontext() if x.is_cuda else testing.emulate():
        torch.testing.assert_close(softcap(x, 30.0), wanted)
    print("ran the kernel" if x.is_cuda else "emulated the kernel")
