"""`jit-kernel demo`: a kernel from a string, a fault caught in it, and the fused QK norm and RoPE of Qwen3-8B."""

import argparse
import contextlib
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .. import settings
from ..kernels.kernel import Kernel
from ..loader import host_runtime
from ..loader.resolve import resolve
from ..once import no_fork
from ..ops import fused_qk_norm_rope as fused
from ..torch_bridge import gpu
from . import options

_Q, _KV, _DIM, _EPS, _BASE = 32, 8, 128, 1e-6, 1e6
_CHECKED_TOKENS = 256
_SOURCE = """\
extern "C" __global__ void axpy(const float* x, float* y, float a, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}"""


def register(commands: options.Commands) -> None:
    options.add_command(
        commands, "demo", "compile, run and check a kernel from a string and a built-in op", run, json=False
    )


def _seconds(step: Callable[[], object], repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if gpu.available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def exact_heads(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor) -> Tensor:
    """Q and K of the demo's call, in float64."""
    heads = qkv.double().unflatten(1, (-1, _DIM))[:, : _Q + _KV]
    weights = torch.cat([q_weight.expand(_Q, -1), k_weight.expand(_KV, -1)])
    first, second = (heads / (heads.square().mean(-1, keepdim=True) + _EPS).sqrt() * weights).chunk(2, dim=-1)
    angle = positions[:, None, None] * _BASE ** (torch.arange(0, _DIM, 2, device=qkv.device).double() / -_DIM)
    turned = torch.complex(first, second) * torch.complex(angle.cos(), angle.sin())
    return torch.cat([turned.real, turned.imag], dim=-1).flatten(1)


def _run_op(device: str, tokens: int) -> None:
    torch.manual_seed(0)
    qkv = torch.randn(tokens, (_Q + 2 * _KV) * _DIM, dtype=torch.bfloat16, device=device)
    q_weight, k_weight = 1 + torch.randn(2, _DIM, dtype=torch.bfloat16, device=device) / 10
    positions = torch.randint(1 << 20, (tokens,), device=device)
    exact = exact_heads(qkv[:_CHECKED_TOKENS], q_weight, k_weight, positions[:_CHECKED_TOKENS])

    def call() -> None:
        fused.fused_qk_norm_rope(
            qkv, _Q, _KV, _KV, _DIM, _EPS, q_weight, k_weight, _BASE, True, positions, 1.0, 0, 0, 1.0
        )

    call()
    error, rounding = (
        ((values - exact).norm() / exact.norm()).item()
        for values in (qkv[:_CHECKED_TOKENS, : exact.shape[1]], exact.bfloat16())
    )
    print(f"batch:      {tokens} tokens, {_Q} query and {_KV} KV heads of {_DIM}, bfloat16, positions up to 2^20")
    print(f"error:      {error:.3e} against float64 (rounding to bfloat16 alone gives {rounding:.3e})")
    if device == "cuda":
        moved = 2 * tokens * exact.shape[1] * qkv.element_size()
        source, target = torch.randint(256, (2, moved // 2), dtype=torch.uint8, device=device)
        ours, copy = (min(_seconds(step, 50) for _ in range(3)) for step in (call, lambda: target.copy_(source)))
        print(
            f"bandwidth:  {moved / ours / 1e9:.0f} GB/s, {copy / ours:.0%} of a plain copy ({ours * 1e6:.0f} µs a call)"
        )


def _run_string_kernel(device: str) -> None:
    axpy = Kernel("axpy", source=_SOURCE)
    print(_SOURCE)
    print(f"compiled:   from this string in {_seconds(axpy.load):.2f} s")
    x, y = torch.randn(2, 1000, device=device)
    wanted = y + 2 * x
    axpy[4, 256](x, y, 2.0, len(x))
    print(f"launched:   axpy[4, 256](x, y, 2.0, 1000), which differs from torch by {(y - wanted).abs().max():.1e}")
    try:
        axpy[4, 256](x.half(), y, 2.0, 1000)
    except TypeError as error:
        print(f"checked:    {error}")


def _catch_a_fault() -> None:
    with no_fork:
        from .. import testing

    wrong, x, y = Kernel("axpy", source=_SOURCE.replace("i < n", "i <= n")), torch.zeros(1000), torch.zeros(1000)
    try:
        with testing.emulate():
            wrong[4, 256](x, y, 2.0, len(x))
    except testing.KernelFault as fault:
        print(f"caught:     with `i <= n`, the emulator says: {fault}\n")


def run(args: argparse.Namespace) -> int:
    with no_fork:
        from .. import testing  # the other commands need no emulator

    device = "cuda" if gpu.available() else "cpu"
    host_runtime.load()
    with settings.empty_cache(), contextlib.nullcontext() if gpu.available() else testing.emulate():
        _run_string_kernel(device)
        _catch_a_fault()
        spec = fused.KERNEL._spec_on(gpu.device_index(), fused.variant(_DIM, True, torch.bfloat16, False))
        built, loaded = _seconds(lambda: resolve(spec, load=False)), _seconds(lambda: resolve(spec, load=True))
        print(f"kernel:     {spec.title}")
        print(f"cold load:  {built + loaded:.2f} s, compiling into an empty cache")
        print(f"warm load:  {loaded * 1e3:.1f} ms, from the cache")
        where = f"on {torch.cuda.get_device_name()}" if gpu.available() else "emulated on the CPU, for lack of a GPU"
        print(f"ran:        the CUDA kernels, {where}")
        _run_op(device, 32768 if gpu.available() else _CHECKED_TOKENS)
    return 0
