"""A package that ships its kernel prebuilt. docs/tutorial.md walks through it."""

from pathlib import Path

import torch

import jit_kernel as jk

_HERE = Path(__file__).parent
_BLOCK = 256

jk.add_readonly_cache(_HERE / "prebuilt")

SOFTCAP = jk.Kernel(
    "softcap",
    device_files=["softcap.cuh"],
    source_dir=_HERE / "include",
    entry="softcap<JIT_DTYPE, JIT_UNROLL>",
    axes={"dtype": [torch.bfloat16, torch.float32], "unroll": [1, 8]},
)


@jk.cache_once
def _handle(dtype: torch.dtype, unroll: int):
    return SOFTCAP.load(dtype=dtype, unroll=unroll)


@jk.probe
def can_use_softcap(dtype: torch.dtype) -> None:
    for unroll in SOFTCAP.axes["unroll"]:
        _handle(dtype, unroll)


def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    unroll = 8 if x.numel() >= 1 << 16 else 1
    out, blocks = x.new_empty(x.shape), -(-x.numel() // (_BLOCK * unroll))
    _handle(x.dtype, unroll)[blocks, _BLOCK](x.contiguous(), out, x.numel(), cap)
    return out
