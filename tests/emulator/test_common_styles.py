"""Sound kernels in common styles, and cub's algorithms, raise no false alarm and give the right values."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import jit_kernel as jk

SOURCE = Path(__file__).with_name("common_styles.cu")
NAMES = re.findall(r"(?m)^KERNEL\((\w+)\)", SOURCE.read_text())
BY_FIRST_WORD = {
    "sum": lambda x: x.sum(1),
    "max": lambda x: x.amax(1),
    "argmax": lambda x: x.argmax(1),
    "total": torch.sum,
    "totals": lambda x: x.sum(1).cumsum(0),
    "scan": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(1),
    "normalised": lambda x: functional.layer_norm(x, [64], eps=0),
    "transposed": torch.t,
    "product": lambda x: x @ x.T,
    "attention": lambda x: functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "sorted": lambda x: x.sort().values,
    "histogram": lambda x: x.histc(8, 0, 1),
    "flags": lambda x: (x > 0.5).any(0),
    "stencil": lambda x: functional.pad(x, (1, 1)).unfold(1, 3, 1).sum(2),
    "copied": lambda x: x.roll(-3, 1),
}


def check(kernel, grid, block, device, reference):
    x, y = torch.rand(32, 64, device=device), torch.zeros(4096, device=device)
    kernel[grid, block](x, y, 64)
    wanted = reference(x.double()).flatten().float()
    torch.testing.assert_close(y[: len(wanted)], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_common_styles(kernel_device, name):
    check(jk.Module(SOURCE).kernel(name), 32, 64, kernel_device, BY_FIRST_WORD[name.partition("_")[0]])


_CUB = """
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/warp/warp_merge_sort.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#define WITH(...) __VA_ARGS__(room<__VA_ARGS__>())
using namespace cub;
template <class A> __device__ auto& room() { __shared__ typename A::TempStorage s[4]; __syncthreads(); return s[0]; }
struct Less { __device__ bool operator()(float a, float b) const { return a < b; } };
extern "C" __global__ void k(const float* x, float* y, int n) {
  const int t = threadIdx.x, valid = 2 * n - 9;
  float given[2], v[2];
  WITH(BlockLoad<float, 64, 2, BLOCK_LOAD_WARP_TRANSPOSE>).Load(x, given);
  auto put = [&] { WITH(BlockStore<float, 64, 2, BLOCK_STORE_TRANSPOSE>).Store(y, v, valid), y += valid; };
  auto reset = [&] { v[0] = given[0], v[1] = given[1]; };
  auto put_first = [&](float sum) { if (!t) *y = sum; ++y; };
  reset(), WITH(BlockMergeSort<float, 64, 2>).Sort(v, Less()), put();
  reset(), WITH(BlockMergeSort<float, 64, 2>).Sort(v, Less(), valid, 9.f), put();
  reset(), WITH(BlockRadixSort<float, 64, 2>).Sort(v), put();
  WITH(BlockScan<float, 64>).InclusiveSum(given, v), put();
  WITH(BlockScan<float, 64, BLOCK_SCAN_WARP_SCANS>).InclusiveSum(given, v), put();
  put_first(WITH(BlockReduce<float, 64>).Sum(given[0], n - 30));
  put_first(WITH(BlockReduce<float, 64, BLOCK_REDUCE_RAKING>).Sum(given[0], n - 30));
  __shared__ WarpReduce<float, 24>::TempStorage of_sum;
  __shared__ WarpScan<float>::TempStorage of_scan;
  __shared__ WarpMergeSort<float, 2>::TempStorage of_sort;
  if (t >= 32) return;
  put_first(t < 24 ? WarpReduce<float, 24>(of_sum).Sum(given[0]) : 0);
  WarpScan<float>(of_scan).InclusiveSum(given[0], y[t]);
  reset(), WarpMergeSort<float, 2>(of_sort).Sort(v, Less());
  y[32 + 2 * t] = v[0], y[33 + 2 * t] = v[1];
}"""


def test_cubs_block_and_warp_algorithms(kernel_device, cccl):
    def reference(x):
        x = x.flatten()[:128]
        of_block = [x.sort().values, x[:119].sort().values, x.sort().values, x.cumsum(0), x.cumsum(0)]
        sums = torch.stack([x[:68:2].sum(), x[:68:2].sum(), x[:48:2].sum()])
        return torch.cat([*(each[:119] for each in of_block), sums, x[:64:2].cumsum(0), x[:64].sort().values])

    check(jk.Kernel("k", source=_CUB), 1, 64, kernel_device, reference)


_GROUPS = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>
namespace cg = cooperative_groups;
extern "C" __global__ void k(const float* x, float* y, int n) {
  __shared__ alignas(16) float s[128];
  #pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> arrived;
  const auto block = cg::this_thread_block();
  if (!threadIdx.x) init(&arrived, 128);
  block.sync();
  cuda::memcpy_async(block, s, x + blockIdx.x * 128, cuda::aligned_size_t<16>(sizeof s), arrived);
  arrived.arrive_and_wait();
  const auto tile = cg::tiled_partition<64>(block);
  y[blockIdx.x * 2 + tile.meta_group_rank()] = cg::reduce(tile, s[threadIdx.x], cg::plus<float>());
}"""


@pytest.mark.from_arch(80)  # before which such tiles need memory of the kernel's
def test_a_copy_with_a_barrier_and_tiles_of_two_warps(kernel_device, cccl):
    check(jk.Module(source=_GROUPS).kernel("k"), 16, 128, kernel_device, BY_FIRST_WORD["sum"])


def test_a_table_of_pointers(kernel_device):
    rows = [torch.ones(4, device=kernel_device) for _ in range(2)]
    kernel = jk.Module(source="__global__ void k(float** rows) { rows[blockIdx.x][threadIdx.x] *= 2; }").kernel("k")
    kernel[2, 4](torch.tensor([each.data_ptr() for each in rows], device=kernel_device))
    assert torch.cat(rows).tolist() == [2] * 8


def test_an_atomic_on_the_last_byte(emulated, cccl):
    source = (
        "#include <cuda/atomic>\n__global__ void k(char* x) { cuda::atomic_ref<char>(x[threadIdx.x]).fetch_min(1); }"
    )
    jk.Module(source=source).kernel("k")[1, 5](x := torch.full((5,), 9, dtype=torch.int8))
    assert x.tolist() == [1] * 5


def test_all_resident_blocks_run_together(emulated):
    source = """__global__ void k(int* count) {
      if (!threadIdx.x) for (atomicAdd(count, 1); atomicAdd(count, 0) < gridDim.x;) {}
      __syncthreads();
    }"""
    jk.Module(source=source).kernel("k")[264, 256](count := torch.zeros(1, dtype=torch.int32))
    assert count == 264
