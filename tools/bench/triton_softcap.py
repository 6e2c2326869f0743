"""The kernel of own_kernel.py in Triton, which needs it at the top level of a file."""

import triton
import triton.language as tl


@triton.jit
def softcap(x, out, n, cap, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, cap * (2 * tl.sigmoid(2 * tl.load(x + i, i < n) / cap) - 1), i < n)
