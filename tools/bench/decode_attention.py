"""Our decode attention beside torch's back ends, for Qwen3-8B's heads."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import attention as backends
from torch.nn import functional

from jit_kernel import testing
from jit_kernel.ops.decode import attention

_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_PEERS = {"cuDNN": backends.SDPBackend.CUDNN_ATTENTION, "flash": backends.SDPBackend.FLASH_ATTENTION}


def _measure(batch: int, length: int) -> dict[str, float]:
    """Ours also stores the new token, which the peers find in the cache."""
    new = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    cache, q = new(batch, _KV_HEADS, length, 2 * _HEAD_DIM), new(batch, _HEADS, _HEAD_DIM)
    tables = {"place": [cache.data_ptr(), length, 0, 2**30], "lengths": [length - 1] * batch, "pads": [0] * batch}
    partials, arrivals = attention.workspace(batch, _HEADS, _KV_HEADS, _HEAD_DIM, _HEAD_DIM, q.device)
    arguments = attention.OP.arguments_from(
        q=q, k=new(batch, _KV_HEADS, _HEAD_DIM), v=new(batch, _KV_HEADS, _HEAD_DIM), out=torch.empty_like(q),
        cache=cache, partials=partials, arrivals=arrivals, scale=_HEAD_DIM**-0.5,
        **{name: torch.tensor(values, device="cuda") for name, values in tables.items()},
    )  # fmt: skip
    times = {"jit-kernel": testing.bench(lambda: attention.OP.routes[False](*arguments)).gpu_microseconds}
    keys, values = (each.contiguous() for each in cache.chunk(2, 3))
    for name, backend in _PEERS.items():
        with backends.sdpa_kernel(backend):
            call = functools.partial(
                functional.scaled_dot_product_attention, q[:, :, None], keys, values, enable_gqa=True
            )
            times[name] = testing.bench(call).gpu_microseconds
    return times


def run() -> Iterator[tuple[str, dict[str, float]]]:
    for batch in (1, 16):
        for length in (256, 4096, 32768):
            yield f"batch {batch}, {length:,} tokens", _measure(batch, length)
