"""The device code is what nvcc would make, or the build goes to nvcc, or it is refused with the reason."""

import contextlib
import re

import pytest
import torch

import jit_kernel as jk
from jit_kernel.compiler import build as run
from jit_kernel.errors import ToolchainError
from jit_kernel.specs import device_flags, flags

TRAIT = "template <class> struct N { enum { v = 1 }; };"
# Each sets VALUE, and NVRTC would get it wrong if it only saw the kernel's part of the file.
TRAPS = {
    "gnuc": (
        "#ifdef __GNUC__\n#define AL __attribute__((aligned(32)))\n#else\n#define AL\n#endif\n"
        "struct AL S { char c; };\n#define VALUE sizeof(S)"
    ),
    "host overload": "char pick(int); __device__ double pick(float);\n#define VALUE sizeof(pick(1))",
    "virtual": (
        "#include <string>\nstruct S { int a; virtual std::string name() { return {}; } };\n#define VALUE sizeof(S)"
    ),
    "constructor": (
        "#include <string>\nstruct B { B(std::string) {} int a; char b; }; struct S : B { char c; };\n"
        "#define VALUE sizeof(S)"
    ),
    "promotion": (
        "#define VALUE sizeof(pow(1.f, 2)) + 10 * sizeof(fmin(1.f, 2)) "
        "+ 100 * sizeof(atan2(1.f, 2.0)) + 1000 * sizeof(sqrt(2))"
    ),
    "int64": (
        "#include <cstdint>\n#include <type_traits>\n"
        "#define VALUE (std::is_same_v<int64_t, long> + 2 * sizeof(isnan(1.f)))"
    ),
    "rtc": (
        "#if defined(__CUDACC_RTC__) || !defined(__linux__) || __CUDA_ARCH__ != 900\n"
        "#define VALUE 1\n#else\n#define VALUE 2\n#endif"
    ),
    "limits": (
        "#include <limits>\n#include <cuda_fp16.h>\n"
        "#define VALUE (std::numeric_limits<__half>::is_specialized + std::numeric_limits<short>::max() "
        "+ std::numeric_limits<char8_t>::max())"
    ),
    "packing": "#pragma pack(push, 1)\nstruct S { char a; int b; };\n#pragma pack(pop)\n#define VALUE sizeof(S)",
    "specialisation": (
        "template <class T> struct N { enum { v = 1 }; }; template <> struct N<int> { enum { v = 7 }; };\n"
        "#define VALUE N<int>::v"
    ),
    "namesake in <cmath>": "struct A; enum { B, T };\n#define VALUE sizeof(pow(1.f, 2)) + sizeof(sqrt(2))",
    "namesake of a parameter": (
        f"struct T {{}}; {TRAIT} template <class T> struct N<T*> {{ enum {{ v = 7 }}; }};\n#define VALUE N<int*>::v"
    ),
    "namesake of an alias": (
        f"namespace a {{ struct X; }} using X = int; {TRAIT} template <> struct N<X> {{ enum {{ v = 7 }}; }};\n"
        "#define VALUE N<int>::v"
    ),
    "specialised for a member": (
        f"template <class T> struct S {{ using I = T; }}; template <class> using L = long; struct U; {TRAIT}\n"
        "template <> struct N<S<int>::I> { enum { v = 20 }; }; template <> struct N<L<U>> { enum { v = 300 }; };\n"
        "#define VALUE N<int>::v + N<long>::v"
    ),
    "specialised for a value": (
        "enum { three = 3 }; struct S { int a; }; template <int> struct N { enum { v = 1 }; };\n"
        "template <> struct N<three> { enum { v = 20 }; }; template <> struct N<sizeof(S)> { enum { v = 300 }; };\n"
        "#define VALUE N<3>::v + N<4>::v"
    ),
    "library macro": "#include <cub/version.cuh>\n#if CUB_VERSION > 1\n#define VALUE 3\n#else\n#define VALUE 4\n#endif",
    "dialect": (
        "__extension__ typedef __signed__ char C; __const __typeof(1.) d = 1;\n"
        '__device__ u_int32_t five() { __uint32_t x; __asm__ __volatile__("mov.u32 %0, 5;" : "=r"(x)); return x; }\n'
        "#define VALUE (five() + 10 * __alignof(d) + 100 * sizeof(C) + 1000 * (FLT_MAX_EXP - DBL_MIN_EXP))"
    ),
    "specialised for an array": (
        f"#include <array>\n{TRAIT} template <class T, size_t n> struct N<std::array<T, n>> {{ enum {{ v = n }}; }};\n"
        "#define VALUE N<std::array<int, 7>>::v"
    ),
    "storage": (
        "#include <type_traits>\n"
        "#define VALUE sizeof(std::aligned_storage<6, 4>::type) + 100 * alignof(std::aligned_storage_t<64, 32>)"
    ),
    "shadow": "constexpr int n = 1; namespace a { constexpr int n = 2, m = n; } using a::m;\n#define VALUE m",
}
NEEDS_NVCC = (
    "#include <vector>\n\n__global__ void k(int* out) {\n#if __has_builtin(__builtin_trap)\n*out = 12;\n#endif\n}"
)


def load(source, name="k", **options):
    return jk.Module(source=source, **options).kernel(name).load(arch=90)


def test_traps_give_nvccs_values(emulated, nvcc, cccl):
    """nvcc builds them all at once, which saves it seconds."""
    values = {}
    for name, trap in TRAPS.items():
        source = f"{trap}\n__global__ void k(long* out) {{ *out = VALUE; }}"
        jk.Module(source=source, compiler="nvrtc").kernel("k")[1, 1](out := torch.zeros(1, dtype=torch.int64))
        values[name] = out.item()
    headers = "".join(re.findall(r"#include .*\n", "".join(TRAPS.values())))
    parts = (
        f"namespace n{at} {{\n{trap}\n__device__ long f() {{ return VALUE; }} }}\n#undef VALUE\n"
        for at, trap in enumerate(TRAPS.values())
    )
    stores = "".join(f"out[{at}] = n{at}::f();" for at in range(len(TRAPS)))
    together = jk.Module(
        source=f"{headers}{''.join(parts)}__global__ void k(long* out) {{ {stores} }}",
        compiler="nvcc",
        extra_cuda_cflags=["--expt-relaxed-constexpr"],
    )
    together.kernel("k")[1, 1](out := torch.zeros(len(TRAPS), dtype=torch.int64))
    assert values == dict(zip(TRAPS, out.tolist(), strict=True))


def test_torchs_version_is_known():
    source = (
        "#include <torch/extension.h>\n__global__ void k(int* out) {\n"
        "#if TORCH_VERSION_MAJOR >= 2\n*out = 7000 + TORCH_VERSION_MINOR;\n#endif\n}"
    )
    assert f", {7000 + int(torch.__version__.split('.')[1])};" in load(source, compiler="nvrtc").ptx


def test_a_doubt_goes_to_nvcc_with_one_line(cache, caplog, nvcc):
    source = NEEDS_NVCC
    assert ", 12;" in load(source).ptx
    [line] = caplog.messages
    assert re.fullmatch(r"module k sm_90 is built by nvcc, because .*cu\(4\).*depends on __has_builtin.*", line)
    assert jk.prewarm(jk.Module(source=source), arch=90) == {"module k sm_90": "cached"}


def test_a_doubt_is_an_error_without_nvcc(cache, monkeypatch):
    source = NEEDS_NVCC
    with pytest.raises(jk.CompileError, match=r"^module.source.cu\(4\): error: .*__has_builtin"):
        load(source, compiler="nvrtc")

    def none(spec):
        raise ToolchainError("none was found")

    monkeypatch.setattr(run, "find_toolchain", none)
    with pytest.raises(jk.CompileError, match=r"(?s)cu\(4\).*__has_builtin.*needs nvcc, but: none was found"):
        load(source)


def test_the_underlying_type_of_a_plain_enum_is_a_doubt(cccl):
    source = (
        "#include <type_traits>\nenum E %s {A};\n__global__ void k(int* x) { *x = std::underlying_type_t<E>(-1) < 0; }"
    )
    assert jk.Module(source=source % ": int", compiler="nvrtc").kernel("k").load(arch=90)
    with pytest.raises(jk.CompileError, match=r"\(2\): error: .*underlying type of this enum"):
        jk.Module(source=source % "", compiler="nvrtc").kernel("k").load(arch=90)


def test_the_limits_of_a_128_bit_integer_are_not_guessed(nvcc):
    source = "#include <limits>\n__global__ void k(int* x) { *x = std::numeric_limits<__int128>::digits; }"
    assert ", 127;" in load(source).ptx


@pytest.mark.parametrize(
    ("source", "value"),
    [
        (f"{TRAIT} template <> struct N<std::streamsize> {{ enum {{ v = 7 }}; }};", "N<long>::v"),
        ("__host__ __device__ int f(std::streamoff) { return 7; } __device__ int f(int) { return 1; }", "f(1l)"),
        (
            "__host__ __device__ int f(int, std::string* = 0) { return 7; } __device__ int f(float) { return 1; }",
            "f(1)",
        ),
        ("char (&f(std::string))[3]; __device__ double f(...);", "sizeof(f(nullptr))"),
        ("struct S { S(int, std::string = {}); };", "std::is_convertible_v<int, S>"),
        ("struct S {}; std::string operator+(S, S); template <class T> concept C = requires(T a) { a + a; };", "C<S>"),
        (
            "struct S { std::string name(); }; template <class T, auto = &T::name> __device__ int f(int) { return 7; }"
            "template <class> __device__ int f(...) { return 1; }",
            "f<S>(0)",
        ),
    ],
)
def test_what_a_declaration_for_the_host_decides_is_refused(source, value, cccl):
    with pytest.raises(jk.CompileError, match=r"\(2\): error: "):
        load(f"#include <string>\n{source}\n__global__ void k(int* x) {{ *x = {value}; }}", compiler="nvrtc")


@pytest.mark.parametrize(
    ("code", "reason", "value"),
    [
        ("std::tuple<int, int> t{1, 2}; memcpy(out, &t, 8);", 'has no member "tuple"', 2 + (1 << 32)),
        ("*out = sizeof(std::array<double, 0>);", "an empty std::array", 1),
        ("*out = 5 + std::is_trivially_copyable_v<std::pair<int, int>>;", "whether std::pair is trivial", 5),
    ],
    ids=["tuple", "array", "pair"],
)
def test_where_libcudacxx_differs_from_libstdcxx_nvcc_builds(code, reason, value, emulated, nvcc, cccl, caplog):
    source = f"#include <array>\n#include <tuple>\n__global__ void k(long* out) {{ {code} }}"
    module = jk.Module(source=source, extra_cuda_cflags=["--expt-relaxed-constexpr"])
    module.kernel("k")[1, 1](out := torch.zeros(1, dtype=torch.int64))
    assert out.item() == value and reason in caplog.text


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("auto [a, b] = two(); *out = 10 * a + b;", False),
        ("const auto t = two(); *out = 10 * std::get<0>(t) + std::get<1>(t);", False),
        ("auto t = two(); memcpy(out, &t, 8);", True),
        ("*out = __builtin_bit_cast(long, two());", True),
    ],
)
def test_a_tuple_may_be_a_result(code, is_refused, emulated, cccl):
    source = "#include <tuple>\n__device__ std::tuple<int, int> two() { return std::make_tuple(1, 2); }"
    kernel = jk.Kernel("k", source=f"{source} __global__ void k(long* out) {{ {code} }}", compiler="nvrtc")
    with pytest.raises(jk.CompileError, match="its layout differs") if is_refused else contextlib.nullcontext():
        kernel[1, 1](out := torch.zeros(1, dtype=torch.int64))
        assert out == 12


def test_no_address_of_a_kernel_is_stored_on_the_device():
    """ptxas would make longer code of it."""
    ptx = load("__global__ void k() {}", compiler="nvrtc").ptx
    assert "_Z1kv" in ptx and not re.search(r"\.global.*_Z1kv", ptx)


@pytest.mark.parametrize("kind", ["optional<int>", "aligned_storage_t<4>"])
def test_a_layout_that_depends_on_the_hosts_library_is_not_guessed(kind):
    with pytest.raises(jk.CompileError, match=kind.partition("<")[0]):
        load(f"#include <optional>\n__global__ void k(int* x) {{ *x = sizeof(std::{kind}); }}", compiler="nvrtc")


@pytest.mark.parametrize("standard", ["17", "20"])
def test_arrays_and_pairs_otherwise_build_under_nvrtc(standard, emulated, cccl):
    source = """#include <array>
    #include <tuple>
    template <class T, size_t N> __device__ std::pair<T, int> ends(const std::array<T, N>& a) { return {a[0], N}; }
    __global__ void k(long* out) {
      std::array<long, 3> a{7, 8, 9};
      const auto [first, count] = ends(a);
      out[0] = first, out[1] = count, out[2] = std::get<2>(a);
    }"""
    module = jk.Module(source=source, compiler="nvrtc", extra_cuda_cflags=[f"-std=c++{standard}"])
    module.kernel("k")[1, 1](out := torch.zeros(3, dtype=torch.int64))
    assert out.tolist() == [7, 3, 9]


def test_a_doubt_about_host_code_is_none():
    assert load("void f() {\n#ifdef __GLIBC__\nputs(0);\n#endif\n}\n__global__ void k() {}", compiler="nvrtc")


@pytest.mark.parametrize("compiler", ["nvrtc", "auto"])
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("__global__ void k() {\n  typo = 1;\n}", r"\(2\): error: identifier .typo. is undefined"),
        ("\n__global__ void k(Missing* x) {}", r"\(2\): error: identifier .Missing. is undefined"),
        ("\n__global__ void k(int* x) {\n  if (x) { *x = 1; }\n", r'\(2\): error: this "\{" has no "\}"'),
        ("\ntemplate <class T> __global__ void k(T*) {}", r"\(2\): error: k is a template"),
        ("int on_host() { return 1; }\n__global__ void k(int* x) { *x = on_host(); }", "on_host"),
    ],
)
def test_a_mistake_is_reported_once_at_its_line(cache, caplog, source, words, compiler):
    with pytest.raises(jk.CompileError, match=words) as caught:
        jk.Kernel("k", source=source, compiler=compiler).load(arch=90)
    assert len(re.findall("error|fatal", str(caught.value).partition("full log")[0])) == 1 and not caplog.messages
    assert "signature.cuh" not in str(caught.value)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_no_macro_of_the_users_reaches_our_code(compiler, nvcc):
    source = (
        "\ufeff#define count 4\n#define Of 1\n#define value 2\n"
        "__global__ void k(T* x, JIT_DTYPE* y) { *x = count + Of + value + size; }"
    )
    options = {"extra_cuda_cflags": ["-DT=float", "-Dsize=3", "-std=c++17"], "axes": {"dtype": [torch.bfloat16]}}
    assert jk.Kernel("k", source=source, compiler=compiler, **options).load(arch=90, dtype=torch.bfloat16)


@pytest.mark.parametrize("declare", [jk.Kernel, lambda name, **options: jk.Module(**options).kernel(name)])
def test_a_source_is_read_as_nvcc_reads_it_unless_it_builds_only_as_plain_nvrtc_code(declare, cache, caplog):
    def ptx(source):
        return declare("k", source=source, compiler="nvrtc").load(arch=90).ptx

    assert ", 32;" in ptx("__global__ void k(int* x) {\n#ifdef __CUDACC_RTC__\n*x = 31;\n#else\n*x = 32;\n#endif\n}")
    assert ", 34;" in ptx("typedef unsigned long long uint64_t;\n__global__ void k(uint64_t* x) { *x = 34; }")
    assert not caplog.messages
    assert ", 33;" in ptx("#ifndef __CUDACC_RTC__\n#error\n#endif\n__global__ void k(int* x) { *x = 33; }")
    assert "as plain NVRTC code" in caplog.text


@pytest.mark.parametrize("header", ['"cuda_utils.h"', "<device_helpers.h>", '"config"', '"cublas_wrapper.h"'])
def test_a_header_that_is_not_found_is_an_error(header):
    with pytest.raises(jk.CompileError, match=rf'\(1\): error: cannot open source file "{header[1:-1]}"'):
        load(f"#include {header}\n__global__ void k() {{}}", compiler="nvrtc")


def test_when_nvcc_fails_too_both_errors_are_shown(nvcc):
    source = "void host() { typo_in_host_code; }\n__global__ void k(int* x) { *x = typo_in_kernel; }"
    with pytest.raises(jk.CompileError, match=r"(?s)^\S+\(2\): error.*typo_in_kernel.*nvcc fails too.*typo_in_host"):
        load(source)


@pytest.mark.parametrize(
    "source",
    [
        "#include <cooperative_groups.h>\n#include <cooperative_groups/memcpy_async.h>\n__global__ void k(int* x) {"
        "__shared__ int s[8]; auto g = cooperative_groups::this_thread_block();"
        "memcpy_async(g, s, x, 32); wait(g); *x = *s; }",
        "#include <c10/util/bit_cast.h>\n__global__ void k(unsigned* y, float x) { *y = c10::bit_cast<unsigned>(x); }",
        "#include <arpa/inet.h>\n#ifdef MY_OWN\n#error\n#endif\n__global__ void k() {}",
        "template <int N = 2, class T = float> __global__ void k(T* x) { *x = N; }",
        "#include <string>\n__global__ void k(int*) {}\nvoid k(int* x, int) { k<<<1, 1>>>(x); }\nvoid k(std::string);",
    ],
    ids=["memcpy_async", "bit_cast", "a system header", "default template arguments", "a host namesake"],
)
def test_valid_sources_build_under_nvrtc(source, cccl):
    assert ".entry _Z1k" in load(source, compiler="nvrtc").ptx


def test_a_kernel_may_be_named_like_a_function_of_cudas():
    assert ".entry _Z4normPf" in load("__global__ void norm(float* x) { *x = 1; }", "norm", compiler="nvrtc").ptx


def test_device_files_beside_a_launcher_take_any_source(tmp_path):
    (tmp_path / "k.cu").write_text(
        '#include <iostream>\nvoid show() { std::cout << 1; }\nextern "C" __global__ void k() {}'
    )
    options = {
        "cpp_sources": ["int one() { return 1; }"],
        "cpp_wrappers": [("one", "one")],
        "extra_cuda_cflags": ["-O3"],
    }
    assert jk.load_jit("mixed", device_files=[tmp_path / "k.cu"], arch=90, **options).one() == 1


def test_the_runtimes_functions_for_pdl():
    source = "__global__ void k() { cudaGridDependencySynchronize(); cudaTriggerProgrammaticLaunchCompletion(); }"
    assert re.findall(r"griddepcontrol\.(\w+)", load(source, compiler="nvrtc").ptx) == ["wait", "launch_dependents"]


@pytest.mark.parametrize("kind", ["int", "half"])
def test_the_second_part_of_a_header(kind):
    source = f"#include <cuda_fp16.h>\n#include <cuda_fp16.hpp>\n__global__ void k({kind}* x) {{ *x = 1; }}"
    assert load(source, compiler="nvrtc")


def test_the_toolkit_may_be_in_the_include_path(tmp_path):
    (tmp_path / "cufft.h").write_text("/* NVIDIA Corporation\n * NOTICE TO LICENSEE: */\n#error for the host")
    (tmp_path / "cuda_utils.h").write_text("/* NVIDIA Corporation */\n#define VALUE 31")
    source = "#include <cufft.h>\n#include <cuda_utils.h>\n__global__ void k(int* x) { *x = VALUE; }"
    assert ", 31;" in load(source, extra_include_paths=[tmp_path], compiler="nvrtc").ptx


@pytest.mark.parametrize(
    ("source", "name"),
    [("__global__ void k();", "k"), ("template <int> __global__ void k() {}", "k<float>"), ("int x;", "a::k")],
)
def test_the_error_for_a_wrong_entry_shows_no_code_of_ours(source, name):
    with pytest.raises(jk.CompileError) as caught:
        load(source, name, compiler="nvrtc")
    assert not re.search(r"\0|jit_kernel_(of|entry)", str(caught.value))


def test_ndebug_turns_assertions_off():
    source = "#include <cassert>\n__global__ void k(int* x) { assert(*x); }"
    assert ["__assertfail" in load(source, extra_cuda_cflags=given).ptx for given in ([], ["-DNDEBUG"])] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-O3 -g --threads 4 -ccbin g++ -rdc=true -lcuda -lineinfo", "-lineinfo"),
        ("-gencode arch=compute_80,code=sm_80 -arch=sm_80 -use_fast_math", "--use_fast_math"),
        (
            "-Xptxas -O2,-v -maxrregcount 64 --std c++17",
            "--ptxas-options=-O2 --ptxas-options=-v -maxrregcount=64 -std=c++17",
        ),
        ("-Xcompiler -fPIC,-funsigned-char --novel", "-Xcompiler=-funsigned-char --novel"),  # which NVRTC then refuses
    ],
)
def test_nvccs_flags(given, kept):
    assert device_flags.for_nvrtc(flags.parse_for_nvcc([given])) == kept.split()


def test_a_specific_target_among_the_flags():
    module = jk.Module(source="__global__ void k() {}", extra_cuda_cflags=["-gencode", "arch=compute_90a,code=sm_90a"])
    assert ".target sm_90a" in module.kernel("k").load(arch=90).ptx
