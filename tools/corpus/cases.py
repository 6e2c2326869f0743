"""Launches of some of the kernels, as their own host code would make them. `n` scales the work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import jit_kernel as jk

HALF, BF16, INT = torch.float16, torch.bfloat16, torch.int32
Make = Callable[[int], tuple[jk.Launch, list[Any]]]


class Case(NamedTuple):
    file: str  # its package and name
    kernel: str
    make: Make


CASES: list[Case] = []


def case(file: str, kernel: str) -> Callable[[Make], None]:
    return lambda make: CASES.append(Case(file, kernel, make))


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(dtype)


def _convolution(x: Tensor) -> dict[Any, Any]:
    batch, channels, length = x.shape
    params = {"batch": batch, "dim": channels, "seqlen": length, "width": 4, "silu_activation": True, ...: 0}
    for name, tensor in (("x", x), ("out", torch.zeros_like(x))):
        params |= {f"{name}_{axis}_stride": tensor.stride(at) for at, axis in enumerate(("batch", "c", "l"))}
        params[f"{name}_ptr"] = tensor
    weight = {"weight_ptr": normal(channels, 4), "weight_c_stride": 4, "weight_width_stride": 1}
    return params | weight | {"bias_ptr": normal(channels)}


_CONVOLUTION = "causal_conv1d_{0}_kernel<Causal_conv1d_{0}_kernel_traits<{1}, at::BFloat16, float>{2}>".format


@case("causal-conv1d/causal_conv1d_fwd.cu", _CONVOLUTION("fwd", "128, 4, true", ""))
def _(n):
    return jk.Launch((2, 4 * n), 128, shared_bytes=2048), [_convolution(normal(2, 4 * n, 3000, dtype=BF16))]


@case("causal-conv1d/causal_conv1d_update.cu", _CONVOLUTION("update", "64, 4", ", false"))
def _(n):
    state = {"conv_state_ptr": normal(4 * n, 1000, 3, dtype=BF16), "conv_state_len": 3, "conv_state_l_stride": 1}
    state |= {"conv_state_batch_stride": 3000, "conv_state_c_stride": 3}
    return jk.Launch((4 * n, 16), 64), [_convolution(normal(4 * n, 1000, 2, dtype=BF16)) | state]


@case("exllamav2/rms_norm.cu", "rms_norm_kernel<2>")
def _(n):
    x, weight, out = (normal(rows, 4096, dtype=HALF) for rows in (4 * n, 1, 4 * n))
    return jk.Launch(4 * n, 1024), [x, weight, out, 1e-6, 1 / 4096, 4 * n, 4096, False, False, False]


@case("exllamav2/cache.cu", "fp16_to_fp8_kernel")
def _(n):
    x = normal(8 * n, 4096, dtype=HALF)
    return jk.Launch((16, len(x)), 32), [x, torch.zeros_like(x, dtype=torch.uint8), 4096, len(x), 0, 4096]


@case("fairseq/alignment_train_kernel.cu", "innermostScanKernel<float, 128>")
def _(n):
    return jk.Launch((16, n), 128), [1 + normal(n, 16, 300) / 100, n, 16, 300]


@case("gptqmodel/column_remap.cu", "column_remap_kernel")
def _(n):
    x, order = normal(16 * n, 1000, dtype=HALF), torch.randperm(1000).to(torch.uint32)
    return jk.Launch((4, n), 256), [x, torch.zeros_like(x), 1000, len(x), order]


@case("gsplat/AdamCUDA.cu", "gsplat::adam_kernel<float>")
def _(n):
    tensors = [*(normal(1000 * n, 3) for _ in range(3)), 0.1 + torch.rand(1000 * n, 3), torch.rand(1000 * n) < 0.9]
    return jk.Launch(12 * n, 256), [1000 * n, 3, *tensors, 0.01, 0.9, 0.999, 1e-8]


@case("gsplat/RelocationCUDA.cu", "gsplat::relocation_kernel<float>")
def _(n):
    count = 1000 * n
    given = [0.1 + torch.rand(count) / 2, normal(count, 3), torch.randint(1, 4, (count,), dtype=INT), torch.ones(4, 4)]
    return jk.Launch(4 * n, 256), [count, *given, 4, torch.zeros(count), torch.zeros(count, 3)]


@case("mmcv/group_points_cuda.cu", "group_points_forward_cuda_kernel<at::Half>")
def _(n):
    points, index = normal(n, 8, 500, dtype=HALF), torch.randint(500, (n, 60, 16), dtype=INT)
    return jk.Launch((2, 8, n), 512), [n, 8, 500, 60, 16, points, index, torch.zeros(n, 8, 60, 16, dtype=HALF)]


@case("mmcv/roi_align_rotated_cuda.cu", "roi_align_rotated_forward_cuda_kernel<float>")
def _(n):
    boxes, out = torch.rand(4 * n, 6) * torch.tensor([0, 32, 32, 16, 16, 3]), torch.zeros(4 * n, 8, 7, 7)
    return jk.Launch(4 * n, 512), [out.numel(), normal(1, 8, 32, 32), boxes, 1.0, 2, True, False, 8, 32, 32, 7, 7, out]


@case("mmcv/sync_bn_cuda.cu", "sync_bn_forward_mean_cuda_kernel<at::Half>")
def _(n):
    return jk.Launch(4 * n, 512), [normal(4, 4 * n, 900, dtype=HALF), torch.zeros(4 * n), 4, 4 * n, 900]


@case("rwkv/operators.cu", "kernel_wkv_forward<at::Half>")
def _(n):
    tensors = [-torch.rand(256), normal(256), *(normal(n, 32, 256, dtype=HALF) for _ in range(3))]
    return jk.Launch(8 * n, 32), [n, 32, 256, *tensors, normal(n, 256), 1 + torch.rand(n, 256), normal(n, 256)]


@case("rwkv/operators.cu", "kernel_mm_seq_fp32i8")
def _(n):
    weight, scales = torch.randint(256, (64, 500), dtype=torch.uint8), [normal(size) for size in (500, 500, 64, 64)]
    return jk.Launch((n, 4), (1, 128)), [n, 64, 500, normal(n, 64), 64, weight, 500, *scales, normal(n, 500), 500]


@case("rwkv/rwkv6.cu", "kernel_forward<at::BFloat16>")
def _(n):
    r, k, v, out = (normal(8, 64 * n, dtype=BF16) for _ in range(4))
    tensors = [normal(n, 64, 64), r, k, v, torch.rand(8, 64 * n), normal(n, 64, dtype=BF16), out]
    return jk.Launch(n, 64), [1, 8, 64 * n, n, *tensors]


@case("torch-scatter/segment_csr_cuda.cu", "segment_csr_kernel<at::Half, MAX, 1>")
def _(n):
    rows, starts = 1000 * n, torch.randint(1, 9, (1000 * n + 1,)).cumsum(0)
    info = {"data": starts, "sizes": [rows + 1] + [0] * 24, "strides": [1] + [0] * 24, "dims": 1}
    x, outputs = normal(int(starts[-1]), dtype=HALF), [torch.zeros(rows, dtype=each) for each in (HALF, torch.int64)]
    return jk.Launch(4 * n, 256), [x, info, *outputs, rows, len(x)]


@case("torchsort/isotonic_cuda.cu", "isotonic_l2_kernel<float>")
def _(n):
    return jk.Launch(n, 64), [*(normal(60 * n, 24) for _ in range(5)), 24, 60 * n]


@case("transformers/wkv_cuda.cu", "kernel_forward<float>")
def _(n):
    return jk.Launch(8 * n, 32), [n, 32, 256, -torch.rand(256), normal(256), *(normal(n, 32, 256) for _ in range(3))]


@case("transformers/cuda_kernel.cu", "reduce_sum_cuda_kernel")
def _(n):
    index = 4 * torch.arange(8, dtype=INT).repeat(n, 1)  # a row of its own for each block, so no two atomics meet
    return jk.Launch((2, n), (32, 4)), [normal(n, 8, 32, 32), index, torch.zeros(n, 8, 32), n, 8, 4, 8]
