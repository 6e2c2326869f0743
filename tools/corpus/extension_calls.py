"""Calls of each package in extensions.json: a forward pass, and then its backward pass if it has one.

Each gives the tensors that it wrote. Sums by atomics are left out, or have one term, since their order varies.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Sequence[Tensor]]
Calls = Iterator[Call]
BF16, FP16 = torch.bfloat16, torch.float16


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to("cuda", dtype)


def _writing(
    function: Callable[..., Any], *arguments: Any, written: Sequence[Tensor]
) -> Callable[[], Sequence[Tensor]]:
    def call() -> Sequence[Tensor]:
        function(*arguments)
        return written

    return call


def _causal_conv1d(module: Any) -> Calls:
    x, out, gradient, of_x = (_random(1, 2048, 1024, dtype=BF16) for _ in range(4))
    weight, bias = _random(2048, 4), _random(2048)
    yield _writing(module.causal_conv1d_fwd, x, weight, bias, None, None, out, None, True, written=[out])
    sums = torch.zeros_like(weight), torch.zeros_like(bias)
    yield _writing(
        module.causal_conv1d_bwd,
        x,
        weight,
        bias,
        gradient,
        None,
        None,
        None,
        of_x,
        *sums,
        None,
        True,
        written=[of_x, *sums],
    )


def _mamba(module: Any) -> Calls:
    u, delta, gradient = (_random(2, 512, 512, dtype=BF16) for _ in range(3))
    b, c = (_random(2, 1, 16, 512, dtype=BF16) for _ in range(2))
    inputs = u, delta, -_random(512, 16).abs(), b, c, _random(512), None, _random(512)
    yield lambda: module.fwd(*inputs, True)[:1]
    yield lambda: module.bwd(*inputs, gradient, module.fwd(*inputs, True)[1], None, None, True, False)[:2]


def _scatter(_library: str) -> Calls:
    x, starts = _random(10000, 64), torch.arange(0, 10001, 10, device="cuda")
    yield lambda: torch.ops.torch_scatter.segment_max_csr(x, starts, None)
    leaf = x.clone().requires_grad_()
    yield lambda: torch.autograd.grad(torch.ops.torch_scatter.segment_mean_csr(leaf, starts, None), leaf, x[:1000])


def _rwkv(_module: Any) -> Calls:
    k, v, y = (_random(64, 1024, dtype=FP16) for _ in range(3))
    decay, state = (-_random(1024).abs(), _random(1024)), (_random(1024), _random(1024).abs(), _random(1024))
    yield _writing(torch.ops.rwkv.wkv_forward, 1, 64, 1024, *decay, k, v, y, *state, written=[y])


def _gsplat(module: Any) -> Calls:
    shapes = _random(100000, 4), _random(100000, 3).abs() + 0.1
    yield lambda: module.quat_scale_to_covar_preci_fwd(*shapes, True, True, False)
    yield lambda: module.quat_scale_to_covar_preci_bwd(*shapes, False, _random(100000, 3, 3), _random(100000, 3, 3))


def _fairseq(module: Any) -> Calls:
    alpha = _random(4, 16, 128)
    yield _writing(module.alignment_train_cuda, _random(4, 16, 128).sigmoid(), alpha, 1e-6, written=[alpha])


def _exllama(module: Any) -> Calls:
    x, y = (_random(512, 4096, dtype=FP16) for _ in range(2))
    yield _writing(module.rms_norm, x, _random(4096, dtype=FP16), y, 1e-6, written=[y])


def _flash_attention(module: Any) -> Calls:
    q, k, v = (_random(4, 1024, 16, 64, dtype=BF16) for _ in range(3))

    def forward() -> Sequence[Tensor]:
        return module.fwd(q, k, v, None, None, 0.0, 0.125, True, -1, -1, 0.0, False, None)[:2]

    def check() -> Sequence[Tensor]:
        """torch's build takes hours, so torch's own attention is the independent answer."""
        heads_first = (each.transpose(1, 2).float() for each in (q, k, v))
        wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
        torch.testing.assert_close(forward()[0].float(), wanted, atol=2e-2, rtol=2e-2)
        return []

    def backward() -> Sequence[Tensor]:
        """The last of the options asks for sums in a fixed order."""
        options = None, 0.0, 0.125, True, -1, -1, 0.0, True
        return module.bwd(_random(*q.shape, dtype=BF16), q, k, v, *forward(), *[None] * 3, *options, None, None)[:3]

    yield from (forward, check, backward)


def _torchsort(module: Any) -> Calls:
    x = _random(64, 256)
    yield lambda: [module.isotonic_l2(x)]
    yield lambda: [module.isotonic_l2_backward(x, module.isotonic_l2(x), _random(64, 256))]


CALLS: dict[str, Callable[[Any], Calls]] = {
    "causal-conv1d": _causal_conv1d,
    "mamba-ssm": _mamba,
    "torch-scatter": _scatter,
    "rwkv": _rwkv,
    "gsplat": _gsplat,
    "fairseq": _fairseq,
    "exllamav2": _exllama,
    "flash-attn": _flash_attention,
    "torchsort": _torchsort,
}
