"""Ordinary CUDA programs give the right results, on a GPU and emulated, and the emulator raises no false alarm."""

import contextlib

import pytest
import torch

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.ops.machinery.builtin_kernel import BuiltinKernel

INDEX = "const int i = blockIdx.x * blockDim.x + threadIdx.x;"


def kernel(source, name="k", **options):
    return jk.Module(source=source.replace("INDEX", INDEX), **options).kernel(name)


def ints(device, *shape):
    return torch.zeros(shape, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_the_math_library(kernel_device, dtype, tolerance):
    names = [
        "sin",
        "cos",
        "tan",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "rsqrt",
        "tanh",
        "erf",
        "erfc",
        "atan",
        "lgamma",
        "round",
    ]
    body = "".join(f"y[{row} * 128 + i] = {name}(x[i]);" for row, name in enumerate(names))
    x = torch.rand(128, dtype=dtype, device=kernel_device) * 4 + 2.01
    x[0] = 1e9  # whose sine takes the slow path, with a table and a local array
    y = x.new_empty(len(names) + 1, 128)
    k = kernel(
        f"template <class T> __global__ void k(const T* x, T* y) {{ "
        f"INDEX {body} y[{len(names)} * 128 + i] = pow(x[i], T(1.5)); }}"
    )
    k[2, 64](x, y)
    wanted = torch.stack([*(getattr(torch, name)(x.double()) for name in names), x.double() ** 1.5])
    torch.testing.assert_close(y.double(), wanted, rtol=tolerance, atol=tolerance)


def test_half_and_float8_types(kernel_device):
    source = """#include <cuda_fp8.h>
    __global__ void k(const __half2* a, const __nv_bfloat16* b, __half2* c, __nv_fp8_e4m3* d) { INDEX
      c[i] = __hfma2(a[i], a[i], h2exp(__bfloat162float(b[i]) > 0 ? a[i] : __hneg2(a[i])));
      d[i] = __nv_fp8_e4m3(b[i] * b[i]);
    }"""
    a, b = torch.randn(64, 2, device=kernel_device).half(), torch.randn(64, device=kernel_device).bfloat16()
    kernel(source)[1, 64](a, b, c := torch.empty_like(a), d := torch.empty_like(b, dtype=torch.float8_e4m3fn))
    exponential = (a.double() * b.sign()[:, None]).exp().half()
    assert torch.equal(c, (a.double() ** 2 + exponential).half()) and torch.equal(
        d.float(), (b * b).to(d.dtype).float()
    )


def test_atomics_that_meet(kernel_device):
    source = """#include <cuda_fp16.h>
    __global__ void k(const int* bins, int* counts, int* tickets, float* total, float* product, __half* halves) { INDEX
      __shared__ int own[8];
      if (threadIdx.x < 8) own[threadIdx.x] = 0;
      __syncthreads();
      atomicAdd(own + bins[i], 1);
      tickets[i] = atomicAdd(counts + 8, 1);
      atomicAdd(total, bins[i]), atomicAdd(halves + bins[i], __float2half(1)), atomicMax(counts + 9, i);
      int* at = reinterpret_cast<int*>(product);
      for (int old = *at, seen;
           (seen = atomicCAS(at, old, __float_as_int(__int_as_float(old) * (i % 9 ? 1 : 2)))) != old;)
        old = seen;
      __syncthreads();
      if (threadIdx.x < 8) atomicAdd(counts + threadIdx.x, own[threadIdx.x]);
    }"""
    bins, counts, tickets = (
        torch.randint(8, (300,), device=kernel_device).int(),
        ints(kernel_device, 10),
        ints(kernel_device, 300),
    )
    total, product, halves = (
        torch.zeros(1).to(kernel_device),
        torch.ones(1).to(kernel_device),
        torch.zeros(8).half().to(kernel_device),
    )
    kernel(source)[3, 100](bins, counts, tickets, total, product, halves)
    assert counts.tolist() == [*bins.bincount().tolist(), 300, 299] and halves.tolist() == counts[:8].tolist()
    assert sorted(tickets.tolist()) == list(range(300)) and (total.item(), product.item()) == (
        bins.sum().item(),
        2.0**34,
    )


def test_a_lock_and_a_flag_in_shared_memory(kernel_device):
    source = """__global__ void k(int* out) {
      __shared__ int lock, sum, message;
      __shared__ volatile int is_sent;
      if (!threadIdx.x) lock = sum = is_sent = 0;
      __syncthreads();
      while (atomicCAS(&lock, 0, 1)) __nanosleep(20);
      __threadfence_block(), sum += threadIdx.x, __threadfence_block();
      atomicExch(&lock, 0);
      if (threadIdx.x == 63) message = 7, __threadfence_block(), is_sent = 1;
      if (!threadIdx.x) { while (!is_sent); __threadfence_block(); out[1] = message; }
      __syncthreads();
      out[0] = sum;
    }"""
    kernel(source)[1, 64](out := ints(kernel_device, 2))
    assert out.tolist() == [2016, 7]


def test_warps_that_part_and_meet(kernel_device):
    source = """__global__ void k(int* out, int n) { INDEX
      __shared__ int s[96], same;
      if (i >= n) return;
      same = 5, s[i] = i + same;
      if (i & 1) { out[i] = 1; __syncwarp(); } else { out[i] = 2; __syncwarp(); }
      int v = s[i ^ 1];
      for (int j = 0; j < i % 5; ++j) v += out[i];
      v = i & 2 ? __shfl_xor_sync(~0u, v + 100, 2) : __shfl_xor_sync(~0u, v, 2);
      out[i] = v + 1000 * __syncthreads_count(__activemask() >> i % 32 & 1);
    }"""
    kernel(source)[1, 96](out := ints(kernel_device, 80), 80)
    before = [(i ^ 1) + 5 + i % 5 * (2 - i % 2) + 100 * bool(i & 2) for i in range(80)]
    assert out.tolist() == [before[i ^ 2] + 80000 for i in range(80)]


def test_calls_of_every_kind_and_local_arrays(kernel_device):
    source = """struct Shape { __device__ virtual int sides() const { return 3; } };
    struct Square : Shape { __device__ int sides() const override { return 4; } };
    struct Pair { float a[3]; int n; };
    __constant__ int primes[4] = {2, 3, 5, 7};
    __device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ __noinline__ Pair bump(Pair p, const int* by) {
      __syncthreads(); p.a[p.n] += *by + __isShared(by); return p; }
    __global__ void k(int* out) { INDEX
      extern __shared__ int s[];
      Shape triangle; Square square;
      const Shape* shapes[] = {&triangle, &square};
      int* heap = static_cast<int*>(malloc(8));
      heap[1] = s[i] = i, out[i] = 10 * i;
      int v = bump({{1, 2, 3}, i % 3}, i & 1 ? s + (i ^ 1) : out + i).a[i % 3];
      switch (i % 7) { case 0: v += 11; break; case 1: v *= 3; break; case 2: v -= 5; break;
        case 4: v ^= 9; break; case 5: v = -v; }
      out[i] = v + fibonacci(i % 9) + shapes[i & 1]->sides() + primes[i % 4] + heap[1];
      free(heap);
    }"""
    kernel(source)[jk.Launch(1, 40, shared_bytes=160)](out := ints(kernel_device, 40))
    for i, got in enumerate(out.tolist()):
        v = 1 + i % 3 + (i if i & 1 else 10 * i)
        v = [v + 11, v * 3, v - 5, v, v ^ 9, -v, v][i % 7]
        assert got == v + [0, 1, 1, 2, 3, 5, 8, 13, 21][i % 9] + 3 + i % 2 + [2, 3, 5, 7][i % 4] + i


def test_a_table_of_branches(kernel_device):
    code = (
        "{ table: .branchtargets A, B, C; brx.idx %1, table; "
        "A: mov.b32 %0, 5; bra END; B: mov.b32 %0, 6; bra END; C: exit; END: }"
    )
    source = (
        f'__global__ void k(int* out) {{ INDEX int v; asm volatile("{code}" : "=r"(v) : "r"(i % 3)); out[i] = v; }}'
    )
    kernel(source)[1, 5](out := ints(kernel_device, 5))
    assert out.tolist() == [5, 6, 0, 5, 6]


def test_cub_and_cooperative_groups(kernel_device):
    source = """#include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cub/cub.cuh>
    namespace cg = cooperative_groups;
    __global__ void k(const int* x, int* scanned, int* sorted, int* sums) { INDEX
      using Scan = cub::BlockScan<int, 96>;
      using Sort = cub::BlockRadixSort<int, 96, 1>;
      using Reduce = cub::BlockReduce<int, 96>;
      __shared__ union { Scan::TempStorage scan; Sort::TempStorage sort; Reduce::TempStorage reduce; } space;
      Scan(space.scan).InclusiveSum(x[i], scanned[i]);
      __syncthreads();
      int keys[] = {x[i]};
      Sort(space.sort).Sort(keys);
      sorted[i] = keys[0];
      __syncthreads();
      if (const int sum = Reduce(space.reduce).Sum(x[i]); !threadIdx.x) sums[blockIdx.x] = sum;
      cg::this_grid().sync();
      const int of_tile = cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), x[i], cg::plus<int>());
      if (i == 9) sums[3] = sums[0] + sums[1] + sums[2], sums[4] = of_tile;
      if (x[i] & 1) if (auto odd = cg::coalesced_threads(); !odd.thread_rank()) atomicAdd(sums + 5, odd.size());
    }"""
    x = torch.randint(-999, 999, (3, 96), device=kernel_device).int()
    scanned, ordered, sums = torch.empty_like(x), torch.empty_like(x), ints(kernel_device, 6)
    kernel(source)[jk.Launch(3, 96, cooperative=True)](x, scanned, ordered, sums)
    assert torch.equal(scanned, x.cumsum(1).int()) and torch.equal(ordered, x.sort().values)
    assert sums.tolist() == [*x.sum(1).tolist(), x.sum().item(), x[0, 8:16].sum().item(), (x & 1).sum().item()]


def test_a_pipeline_of_copies_and_barriers_between_warps(kernel_device):
    source = """#include <cuda_awbarrier_primitives.h>
    #include <cuda_pipeline.h>
    __global__ void k(const int4* x, int* out) {
      __shared__ int4 tiles[2][32];
      __shared__ __mbarrier_t is_full;
      __shared__ int sums[32], doubled[32];
      const int lane = threadIdx.x % 32;
      if (!threadIdx.x) __mbarrier_init(&is_full, 64);
      __syncthreads();
      if (threadIdx.x < 32) {
        int sum = 0;
        for (int step = 0; step <= 4; ++step) {
          if (step < 4) __pipeline_memcpy_async(&tiles[step & 1][lane], x + 32 * step + lane, 16);
          __pipeline_commit(), __pipeline_wait_prior(1), __syncwarp();
          if (step) sum += tiles[~step & 1][31 - lane].y;
          __syncwarp();
        }
        sums[lane] = sum, __mbarrier_arrive(&is_full);
        asm volatile("bar.sync 1, 64;" ::: "memory");
        out[lane] = doubled[lane];
      } else {
        for (const auto token = __mbarrier_arrive(&is_full); !__mbarrier_test_wait(&is_full, token););
        doubled[lane] = 2 * sums[31 - lane];
        asm volatile("bar.arrive 1, 64;" ::: "memory");
      }
    }"""
    x = torch.randint(99, (4, 32, 4), device=kernel_device).int()
    kernel(source)[1, 64](x, out := ints(kernel_device, 32))
    assert out.tolist() == (2 * x[:, :, 1].sum(0)).tolist()


@pytest.mark.parametrize(
    ("shape", "element", "stored", "total"),
    [
        ((16, 16, 16), "half", torch.float16, "float"),
        ((32, 8, 16), "half", torch.float16, "half"),
        pytest.param((8, 32, 16), "__nv_bfloat16", torch.bfloat16, "float", marks=pytest.mark.from_arch(80)),
        pytest.param((16, 16, 8), "precision::tf32", torch.float32, "float", marks=pytest.mark.from_arch(80)),
        ((16, 16, 16), "signed char", torch.int8, "int"),
        pytest.param((8, 8, 4), "double", torch.float64, "double", marks=pytest.mark.from_arch(80)),
    ],
)
def test_wmma(kernel_device, shape, element, stored, total):
    m, n, k = shape
    source = f"""#include <cuda_bf16.h>
    #include <mma.h>
    using namespace nvcuda::wmma;
    template <class T> __global__ void k(const T* x, const T* y, {total}* z) {{
      fragment<matrix_a, {m}, {n}, {k}, {element}, row_major> a;
      fragment<matrix_b, {m}, {n}, {k}, {element}, col_major> b;
      fragment<accumulator, {m}, {n}, {k}, {total}> c;
      load_matrix_sync(a, x, {k}), load_matrix_sync(b, y, {k}), load_matrix_sync(c, z, {n}, mem_row_major);
      mma_sync(c, a, b, c);
      for (auto& each : c.x) each += each;
      store_matrix_sync(z, c, {m}, mem_col_major);
    }}"""
    dtype = {"float": torch.float32, "half": torch.float16, "int": torch.int32, "double": torch.float64}[total]
    x, y, z = (torch.randint(-4, 5, size, device=kernel_device).double() for size in ((m, k), (n, k), (m, n)))
    kernel(source)[1, 32](x.to(stored), y.to(stored), out := z.to(dtype, copy=True))
    assert torch.equal(out.view(n, m).T.double(), 2 * (x @ y.T + z))


def test_printf(emulated, capsys):
    source = r"""__global__ void k(long n) { if (threadIdx.x)
      printf("%d: %5.2f %s %lld %#x%% %c %hhd\n", -threadIdx.x, 1.5f, "is", n, 255, 'z', 255); }"""
    kernel(source)[1, 3](2**40)
    assert capsys.readouterr().out == "".join(f"{-i}:  1.50 is {2**40} 0xff% z -1\n" for i in (1, 2))


def test_a_grid_of_many_batches_in_three_dimensions(emulated):
    source = """__global__ void k(int* out) {
      const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
      const int at = block * 60 + threadIdx.x + 5 * (threadIdx.y + 4 * threadIdx.z);
      out[at] += at;
    }"""
    kernel(source)[(7, 11, 19), (5, 4, 3)](out := ints("cpu", 7 * 11 * 19 * 60))
    assert torch.equal(out, torch.arange(len(out)).int())


def test_nothing_is_emulated_outside_the_block():
    k, x = kernel("__global__ void k(int* x) { ++*x; }"), ints("cpu", 1)
    with testing.emulate():
        with testing.emulate(races=False):
            k[1, 1](x)
        k[1, 1](x), k.load(arch=80)[1, 1](x)
        assert jk.can_use_gelu_quick(torch.float32)
    with pytest.raises(ValueError, match=r"x must be on an NVIDIA GPU, got cpu; .*emulate\(\)"):
        k[1, 1](x)
    assert x.item() == 3 and jk.can_use_gelu_quick(torch.float32) == torch.cuda.is_available()


def test_the_public_fixture(pytester):
    pytester.makeconftest("from jit_kernel.testing import kernel_device")
    pytester.makepyfile("""
        import torch, jit_kernel as jk
        def test_it(kernel_device):
            x = torch.zeros(1, device=kernel_device)
            jk.Kernel("k", source="__global__ void k(float* x) { *x = 3; }")[1, 1](x)
            assert x.item() == 3""")
    pytester.runpytest_subprocess("-p", "no:cacheprovider").assert_outcomes(passed=1)


def test_a_call_that_began_under_emulation_finishes_after_it_has_ended(monkeypatch):
    """As when another thread leaves `emulate()`."""
    x, launcher = torch.randn(3, 40), BuiltinKernel.launcher
    with contextlib.ExitStack() as stack:
        stack.enter_context(testing.emulate())
        monkeypatch.setattr(BuiltinKernel, "launcher", lambda *args: stack.close() or launcher(*args))
        torch.testing.assert_close(jk.rmsnorm(x, eps=0.123), jk.reference.rmsnorm(x, eps=0.123))
