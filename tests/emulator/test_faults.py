"""What the emulator catches, and how it says so."""

import re

import pytest
import torch

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.testing.emulator import machine

pytestmark = pytest.mark.usefixtures("emulated")


def fault(body, *args, shape=(2, 64), before=""):
    """The body starts on line 2."""
    source = (
        f"{before} __global__ void k(float* x, float* y, int n) {{ "
        f"const int t = threadIdx.x, i = blockIdx.x * 64 + t;\n{body}\n}}"
    )
    with pytest.raises(testing.KernelFault) as caught:
        jk.Module(source=source).kernel("k")[shape](*(args or (torch.zeros(128), torch.zeros(128), 1)))
    return re.sub(r"\S*module\.source\.cu", "file", str(caught.value))


def test_the_message_has_the_parameter_the_offset_the_size_the_line_the_block_and_the_thread():
    assert fault("y[i] = 1;\ny[i] += x[i + n];") == (
        "k: out of bounds: it reads 4 bytes at byte offset 512 of x, whose size is 512 bytes (element 128 of 128)\n"
        "  at file:3, block (1, 0, 0), thread (63, 0, 0)\n    y[i] += x[i + n];"
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x[i + 128] = 1;", "writes 4 bytes at byte offset 512 of x"),  # which is inside y
        ("y[i - n] = 1;", "offset -4 of y"),
        ("atomicAdd(x + i + n, 1);", "updates 4 bytes at byte offset 512 of x"),
        ("for (float* p = x + t; p < x + 129 * n; p += 64) *p = 1;", "offset 512 of x"),
        ("(blockIdx.x ? x : y)[i + n] = 1;", "offset 512 of x"),
        ("float* both[9] = {x, y}; both[n - 1][i + n] = 1;", "offset 512 of x"),
        ("far(x, i + n);", "offset 512 of x"),
        ("y[i] = x[size_t(y[i]) + (size_t(n) << 40)];", "offset 4398046511104 of x"),
        ("y[i] = table[t];", "offset 16 of the variable table, whose size is 16"),
        ("**reinterpret_cast<float**>(x) = 1;", "address 0x0, which is in none"),
        (
            "__shared__ float s[64], r[64]; r[t] = 0, s[t + n] = 1; __syncthreads(); x[i] = s[t] + r[t];",
            "256 of the shared variable s,",
        ),
        ("extern __shared__ float s[]; s[t] = 1;", "of dynamic shared memory, whose size is 0"),
        (
            "float a[8]; for (int j = 0; j < 8; ++j) a[j] = x[j]; y[i] = a[t * n];",
            "offset 32 of its local memory, whose size is 32",
        ),
        ("*reinterpret_cast<float4*>(x + n) = {};", "misaligned access: it writes 16 bytes at byte offset 4 of x"),
        ("assert(i < 100);", r"the assertion `i < 100` failed\n  at file:2, block \(1, 0, 0\), thread \(36,"),
        ("if (i == 5) __trap();", r"trap\n  at file:2, block \(0, 0, 0\), thread \(5,"),
        (
            'if (t < 32) __syncthreads();\nelse asm volatile("bar.sync 1;");',
            r"(?s)never complete.*file:\d.*the other at file:\d",
        ),
        ('asm volatile("bar.sync 1, 96;");', "barrier can never complete"),
        ("if (t < 16) x[i] = __shfl_xor_sync(~0u, y[i], 1); __syncthreads();", "lanes of its mask"),
        ("free(x);", "malloc did not give"),
    ],
)
def test_faults(body, words):
    before = "__device__ float table[4]; __device__ __noinline__ void far(float* p, int i) { p[i] = 1; }"
    assert re.search(words, fault(body, *torch.zeros(2, 128), 1, before=before))


def test_views_and_null_pointers():
    whole = torch.zeros(16, 16)
    assert "offset 256 of x, whose size is 256" in fault("x[i] = 1;", whole[2:6], None, 0)
    assert "offset 32 of x, whose size is 992 bytes; that is between" in fault(
        "x[i] = 1;", jk.strided(whole[:, :8]), None, 0
    )
    assert "of y, which is null" in fault("y[i] = x[i];", whole, None, 0)
    assert not whole.any()  # an instruction that faults writes nothing


def test_pointers_that_are_chosen_compared_or_stored_raise_nothing():
    source = """struct P { float *a, *b; };
    __global__ void k(P p, float** table, float* c) {
      const int t = threadIdx.x;
      (t & 1 ? p.a : p.b)[t] = p.a == c;
      (t & 1 ? p.a : *table)[t] += 2;
      p.a[p.b - p.a + t] += 4;
    }"""
    a, b = torch.zeros(2), torch.zeros(2)
    jk.Module(source=source).kernel("k")[1, 2]({"a": a, "b": b}, torch.tensor([b.data_ptr()]), a)
    assert (a.tolist(), b.tolist()) == ([0, 3], [7, 4])


@pytest.mark.parametrize(
    ("body", "words", "threads"),
    [
        ("s[t] = x[i];\ny[i] = s[63 - t];", "reads what another thread wrote", (0, 63)),
        ("s[t] = x[i]; __syncwarp();\ny[i] = s[t ^ 32];", "reads what another thread wrote", (0, 32)),
        ("s[t] = x[i];\ny[i] = s[t ^ 1];", "reads what another thread wrote", (0, 1)),
        (
            "s[t] = x[i]; __syncthreads(); y[i] = s[5];\nif (t == 5) s[t] = n;",
            "overwrites what another thread read",
            (5, 63),
        ),
        ("s[t] = n;\ns[(t + n) % 64] = t; __syncthreads(); y[i] = s[t];", "writes where another thread wrote", (0, 1)),
        ("s[t] = 0; __syncthreads(); atomicAdd(s + 1, 1);\ny[i] = s[t];", "reads what another thread wrote", (1, 63)),
        (
            "s[t] = 0;\natomicAdd(s + 63 - t, 1); __syncthreads(); y[i] = s[t];",
            "writes where another thread wrote",
            (0, 63),
        ),
    ],
)
def test_a_race_names_both_lines_and_threads(body, words, threads):
    text = fault(f"__shared__ float s[64]; {body}")
    places = re.findall(r"file:(\d), block \(0, 0, 0\), thread \((\d+),", text)
    assert "race in shared memory" in text and words in text
    assert places[:2] == [("3", str(threads[0])), ("2", str(threads[1]))]


def test_other_faults_of_shared_memory():
    shared = "__shared__ float s[64];"
    assert "write different values" in fault(f"{shared} s[t / 2] = t; __syncthreads(); y[i] = s[t / 2];")
    assert "nothing wrote, at byte offset 128" in fault(f"{shared} if (t < 32) s[t] = t; __syncthreads(); y[i] = s[t];")
    assert "nothing wrote" in fault(f"{shared} atomicAdd(s + t, 1); y[i] = s[t];")
    unawaited = f"{shared} __pipeline_memcpy_async(s + t, x + i, 4); __pipeline_commit(); __syncthreads(); y[i] = s[t];"
    assert "nothing wrote" in fault(unawaited, before="#include <cuda_pipeline.h>\n")


@pytest.mark.parametrize(
    "use",
    [
        "y[i] = 2 * v;",
        "y[int(v) & 1] = 1;",
        "if (v > 0) atomicAdd(y, 1);",
        "y[i] = __shfl_xor_sync(~0u, v, 1);",
        "y[i] = __any_sync(~0u, v > 0);",
        "y[i] = n ? v : 0;",
        "__shared__ float r[64]; r[t] = v; __syncthreads(); y[i] = r[63 - t];",
        "float a[64] = {}; a[t * n] = v; y[i] = a[t];",
    ],
)
def test_an_unwritten_value_is_a_fault_where_it_is_used(use):
    text = fault(f"__shared__ float s[64]; s[t / 2] = 1; __syncthreads(); const float v = s[t];\n{use}")
    assert re.search(r"(?s)nothing wrote, at byte offset \d+ .*at file:2,.*the value is used at file:3,", text)


def test_an_unwritten_value_is_followed_through_the_matrix_units():
    body = """using namespace nvcuda::wmma; __shared__ half s[256];
    for (int j = t; j < 240; j += 32) s[j] = 1;
    __syncwarp();
    fragment<matrix_a, 16, 16, 16, half, row_major> a; fragment<matrix_b, 16, 16, 16, half, row_major> b;
    fragment<accumulator, 16, 16, 16, float> c; __shared__ float out[256];
    fill_fragment(b, 1), fill_fragment(c, 0), load_matrix_sync(a, s, 16), mma_sync(c, a, b, c);
    store_matrix_sync(out, c, 16, mem_row_major);
    for (int j = t; j < n; j += 32) y[j] = out[j];"""
    x, y = torch.zeros(2, 256)
    assert "nothing wrote" in fault(body, x, y, 256, shape=(1, 32), before="#include <mma.h>\n")
    assert y[:224].eq(16).all()  # the rows that were written


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y[0] += 1;", "overwrites what another thread read"),
        ("y[t] = i;", "write different values"),
        ("y[i] = 1; __syncthreads();\nx[i] = y[i ^ 64];", "reads what another thread wrote"),
        ("y[i] = 1;\ny[(i + n) % 128] = 2;", "writes where another thread wrote"),
        ("if (!i) y[0] = 0;\natomicAdd(y, 1);", "writes where another thread wrote"),
    ],
)
def test_races_in_global_memory(body, words):
    assert re.search(f"(?s)race in global memory, at byte offset .* of y.*{words}.*and the other at", fault(body))


def test_a_race_between_blocks_that_do_not_run_together():
    text = fault("if (!t && blockIdx.x % 999 == 0) y[0] += 1;", shape=(1000, 64))
    assert re.search(r"(?s)race in global memory.*block \(999, 0, 0\).*the other at \S+ block \(0, 0, 0\)", text)


def test_a_shuffle_from_a_lane_outside_the_mask():
    assert "a shuffle reads lane 8" in fault("if (t < 8) y[i] = __shfl_down_sync(0xff, x[i], 4);")


def test_an_overrun_through_a_table_of_pointers():
    row = torch.zeros(63)
    table = torch.tensor([row.data_ptr()]).view(torch.float32)
    assert "offset 252 of a tensor that it reaches" in fault("(*(float**)x)[t] = 1;", table, None, 0)


def test_the_checks_of_shared_memory_can_be_turned_off():
    source = (
        "__global__ void k(float* y) { __shared__ float s[4]; "
        "s[threadIdx.x] = 1; y[threadIdx.x] = s[threadIdx.x + 1]; }"
    )
    with testing.emulate(races=False):
        jk.Kernel("k", source=source)[1, 2](y := torch.zeros(2))
    assert y[0] == 1 and y[1].isnan()


def test_a_loop_with_no_end(monkeypatch):
    monkeypatch.setattr(machine, "MOST_LAPS", 500)
    text = fault("if (t) while (!*(volatile float*)x);\n__syncthreads(); *x = 1;")
    assert "over 500 times" in text and "another thread waits at a barrier" in text


def test_what_is_not_implemented_is_named_once_it_is_reached():
    source = '__global__ void k(int* x) { if (*x) asm volatile("wgmma.fence.sync.aligned;"); *x = 1; }'
    k, x = jk.Kernel("k", source=source, arch_specific=True), torch.zeros(1, dtype=torch.int32)
    k[1, 1](x)
    with pytest.raises(NotImplementedError, match=r"wgmma\.fence\.sync\.aligned is not implemented"):
        k[1, 1](x)
    with pytest.raises(testing.KernelFault, match="clusters"):
        k[jk.Launch(2, 1, cluster=2)](x)
    assert "mov.u32 of %pm0" in fault('int v; asm volatile("mov.u32 %0, %%pm0;" : "=r"(v)); x[0] = v;')
    assert "fence.acq_rel.cluster" in fault('asm volatile("fence.acq_rel.cluster;");')  # a modifier is never ignored


def test_launches_that_a_driver_would_refuse():
    k = jk.Kernel("k", source="__global__ void __launch_bounds__(64) k() {}")
    with pytest.raises(RuntimeError, match="allow 64 threads, got 65"):
        k[1, 65]()
