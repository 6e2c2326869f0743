"""Small CUDA programs that could go wrong when host and device code are built apart.

Each has `void go(float* out)`, and what nvcc's build leaves in `out`, which a GPU test checks.
"""

from typing import NamedTuple

PUT = "template <class T> __global__ void put(float* out, T value) { *out = value; }\n"
_UNREGISTERED = "its launch fails with cudaErrorInvalidDeviceFunction"


class Program(NamedTuple):
    files: list[str]
    result: list[float]
    refusal: str = ""  # why it needs nvcc
    needs_gpu: bool = False
    nvccs_fault: str = ""  # why nvcc gives no result; `result` is then what C++ says


def program(text, result, **options):
    return Program([text], result, **options)


PROGRAMS = {
    "ways to call": program(
        """
        __global__ void defaults(float* out, int, const char* = nullptr, double v = 7) { out[0] = v; }
        __global__ void both(float* out, int x) { out[1] = x; }
        __global__ void both(float* out, float x) { out[2] = -x; }
        template <class... A> __global__ void __launch_bounds__(32) pack(float out[], A... a) { out[3] = (a + ...); }
        extern "C" __global__ void plain(float* out) { out[4] += 5; }
        namespace n { enum class E { a, b };
        template <E e, auto size> __global__ void named(float* __restrict__ out) { out[5] = int(e) + sizeof(size); } }
        template <class T> struct Holder { void (*kernel)(T*); };
        __global__ void nothing(void) {}
        void go(float* out) {
          if (out) defaults<<<1, 1>>>(out, 'x'); else ::plain<<<1, 1>>>(out);
          both<<<1, 1>>>(out, 2), both << <dim3(1, 1), 1 >> > (out, 3.f);
          pack<<<1, 1, 0, 0>>>(out, 1, 2.5, 'a');
          auto pointer = &plain;
          if (out) (*pointer)<<<1, 1>>>(out);
          Holder<float> holders[] = {{plain}};
          holders[0].kernel<<<1'000 / 1000, sizeof("<<<") / 4>>>(out);
          nothing<<<1, 1>>>();
          return n::named<n::E::b, 1L><<<1, 8 >> 3>>>(out);
        }""",
        [7, 2, -3, 100.5, 10, 9],
    ),
    "functions of both sides": program(
        """
        template <class T> __device__ T square(const T& x) { return x * x; }
        __host__ __device__ int side() {
        #ifdef __CUDA_ARCH__
          return 1;
        #else
          return 2;
        #endif
        }
        __device__ auto lane() { return threadIdx.x % 32; }
        __device__ constexpr int three() { return 3; }
        struct Pair { int a, b; __device__ Pair(int x) : a{x}, b(x + 1) {}
          __device__ int operator()() { return a * b; } };
        template <float (*F)(const float&)> __global__ void k(float* out, int host, decltype(three()) extra) {
          out[0] = F(three()), out[1] = side(), out[2] = host, out[3] = Pair(4)() + lane() + extra;
        }
        void go(float* out) { k<square<float>><<<1, 1>>>(out, side(), 1); }""",
        [9, 1, 2, 21],
    ),
    "types of libraries that only the launch names": program(
        """
        #include <functional>
        #include <stdint.h>
        #include <thrust/iterator/reverse_iterator.h>
        typedef unsigned char uint8_t;
        template <class It, class F> __global__ void k(It last, F f, uint8_t v) { *last = f(v, 2); }
        void go(float* out) { k<<<1, 1>>>(thrust::make_reverse_iterator(out + 2), std::plus<int>(), 3); }""",
        [0, 5],
    ),
    "namesakes in two files": Program(
        [
            f"""static __global__ void a(float* out) {{ out[{at}] = {at + 1}; }}
            namespace {{ __global__ void b(float* out) {{ out[{at + 2}] = {at + 3}; }} }}
            template <class T> __global__ void c(T* out) {{ out[{at + 4}] = {at + 5}; }}
            void other(float*);
            void {name}(float* out) {{
              void* arguments[] = {{&out}};
              a<<<1, 1>>>(out), cudaLaunchKernel((void*)b, 1, 1, arguments), c<<<1, 1>>>(out); {more}
            }}"""
            for at, (name, more) in enumerate([("go", "other(out);"), ("other", "")])
        ],
        [1, 2, 3, 4, 5, 6],
    ),
    "a constructor outside its class": program(
        """struct Near { int n; __device__ Near(float); };
        __device__ Near::Near(float x) : n(__float2int_rn(x)) {}
        __global__ void k(float* out) { *out = Near(2.6f).n; }
        void go(float* out) { k<<<1, 1>>>(out); }""",
        [3],
        nvccs_fault="it hands the initialiser to the host's compiler, which lacks __float2int_rn",
    ),
    "shared memory outside any function": Program(
        [
            """__shared__ float seen[2]; void other(float*);
            __global__ void a(float* out) { seen[1] = 3, *out = seen[1]; }
            void go(float* out) { a<<<1, 1>>>(out), other(out + 1); }""",
            """__shared__ float seen[2];
            __global__ void b(float* out) { seen[0] = 4, *out = seen[0]; }
            void other(float* out) { b<<<1, 1>>>(out); }""",
        ],
        [3, 4],
    ),
    "a kernel of another file": Program(
        [
            "__global__ void k(float*); void go(float* out) { k<<<1, 1>>>(out); }",
            "__global__ void k(float* out) { *out = 4; }",
        ],
        [4],
    ),
    "shared variables": program(
        """
        __device__ int count; __constant__ float table[2];
        __device__ int next() { static int n; return ++n; }
        template <int I> __global__ void k(float* out) { out[I] = ++count + 10 * next() + table[1]; }
        template <int I> __global__ void alone(float* out) { out[I] = I; }
        void go(float* out) {
          float value = 100; int seen;
          alone<3><<<1, 1>>>(out);
          cudaMemcpyToSymbol(table, &value, 4, 4);
          k<0><<<1, 1>>>(out), k<1><<<1, 1>>>(out);
          cudaMemcpyFromSymbol(&seen, count, 4);
          if (seen == 2) alone<2><<<1, 1>>>(out);
        }""",
        [111, 122, 2, 3],
    ),
    "a pointer to a function": program(
        """
        using F = float (*)();
        __device__ float eight() { return 8; }
        __global__ void take(F* slot) { *slot = eight; }
        __global__ void use(float (**slot)(), float* out) { *out = (*slot)(), *slot = nullptr; }
        void go(float* out) { take<<<1, 1>>>((F*)(out + 2)), use<<<1, 1>>>((F*)(out + 2), out); }""",
        [8, 0, 0, 0],
    ),
    "a pointer to a constant": program(
        """
        __device__ const int table[3] = {4, 5, 6};
        __global__ void take(const int** slot, int i) { *slot = table + i; }
        __global__ void use(const int** slot, float* out) { *out = *slot ? *slot - table : -1, *slot = nullptr; }
        void go(float* out) {
          auto slot = (const int**)(out + 2);
          use<<<1, 1>>>(slot, out), take<<<1, 1>>>(slot, 2), use<<<1, 1>>>(slot, out + 1);
        }""",
        [-1, 2],
    ),
    "attributes and errors": program(
        PUT
        + """
        template <int N> __global__ void k(float* out) { extern __shared__ float s[]; s[N] = N, *out = s[N]; }
        void go(float* out) {
          int blocks, warp; cudaDeviceProp properties;
          k<20000><<<1, 1, 90000>>>(out);
          put<<<1, 1>>>(out + 1, int(cudaGetLastError() != cudaSuccess));
          cudaFuncSetAttribute(k<20000>, cudaFuncAttributeMaxDynamicSharedMemorySize, 90000);
          cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, k<20000>, 32, 90000);
          cudaLaunchConfig_t config{1, 1, 90000};
          cudaLaunchKernelEx(&config, k<20000>, out);
          put<<<1, 5000>>>(out, 1);
          put<<<1, 1>>>(out + 2, int(cudaGetLastError() != cudaSuccess));
          cudaDeviceGetAttribute(&warp, cudaDevAttrWarpSize, 0), cudaGetDeviceProperties(&properties, 0);
          put<<<1, 1>>>(out + 3, int(blocks > 0) + warp + properties.maxThreadsPerBlock + cudaGetLastError());
        }""",
        [20000, 1, 1, 1057],
    ),
    "a later macro": program(
        """
        template <class T> __global__ void k(float* out) { *out = sizeof(T); }
        struct A { char c[3]; }; struct B { char c[5]; };
        void go(float* out) { k<A><<<1, 1>>>(out); }
        #define A B
        """,
        [3],
    ),
    "math on the host": program(
        PUT
        + """void go(float* out) {
          put<<<1, 1>>>(out, min(-1, 2u)), put<<<1, 1>>>(out + 1, abs(-1.5f)), put<<<1, 1>>>(out + 2, rsqrtf(4.f));
          put<<<1, 1>>>(out + 3, sizeof(sqrt(2.f)) + pow(2.f, 3) + std::pow(2, 2));
        }""",
        [2, 1.5, 0.5, 16],
    ),
    "a lambda": program(
        "template <class F> __global__ void k(F f) { f(); }\n"
        "void go(float* out) { k<<<1, 1>>>([=] __device__() { *out = 5; }); }",
        [5],
        refusal="lambda or a local type",
    ),
    "an anonymous namesake": program(
        """template <class S> __global__ void k(float* out) { *out = S::v; }
        namespace n { namespace { struct S { static const int v = 1; }; }
        void first(float* out) { k<S><<<1, 1>>>(out); } struct S { static const int v = 2; }; }
        void go(float* out) { n::first(out); }""",
        [1],
        refusal="outside its scope that name means",
    ),
    "overloaded templates": program(
        """
        #include <type_traits>
        struct T_ { int a; };
        template <class T> static __global__ void k(float* out, T, T_) { *out = 1; }
        template <class T> static __global__ void k(float* out, T*, T_) { *out = 2; }
        template <class T> __global__ void j(float* out, std::enable_if_t<std::is_same_v<T, int>, T>) { *out = 3; }
        template <class T> __global__ void j(float* out, std::enable_if_t<(sizeof(T) > 4), T>) { *out = 4; }
        void go(float* out) {
          k<<<1, 1>>>(out, 1, T_{}), k<<<1, 1>>>(out + 1, out, T_{});
          j<int><<<1, 1>>>(out + 2, 0), j<double><<<1, 1>>>(out + 3, 0);
        }""",
        [1, 2, 3, 4],
    ),
    "a later overload that fits as well": program(
        """template <class T> __global__ void k(T* out) { *out = 1; }
        void go(float* out) { k<<<1, 1>>>(out); }
        template <class T> __global__ void k(float* out) { *out = 2; }""",
        [1],
        refusal="outside its scope that name means an overload",
        nvccs_fault=_UNREGISTERED,
    ),
    "a later overload of a template argument": program(
        """template <class T> __device__ float f(T) { return 1; }
        template <float (*F)(int)> __global__ void k(float* out) { *out = F(0); }
        void go(float* out) { k<f<int>><<<1, 1>>>(out); }
        template <class T> __device__ float f(int) { return 2; }""",
        [1],
        refusal="outside its scope that name means an overload",
        nvccs_fault=_UNREGISTERED,
    ),
    "variables with constructors": program(
        """struct Vec { float x; __device__ Vec() {} __device__ ~Vec() { /* nothing */ } };
        __constant__ Vec eye; __device__ Vec lights[2]; __shared__ Vec hit;
        __global__ void k(float* out) { hit.x = eye.x + lights[1].x, *out = hit.x; }
        void go(float* out) { float x = 6; cudaMemcpyToSymbol(eye, &x, 4), k<<<1, 1>>>(out); }""",
        [6],
    ),
    "math that only nvcc gives the host": program(
        PUT + "void go(float* out) { volatile float x = 0.5; put<<<1, 1>>>(out, sinpif(x)); }",
        [1],
        refusal="only nvcc gives host code sinpif",
    ),
    "the least long, and a tagged type": program(
        """#include <climits>
        struct [[gnu::abi_tag("v2")]] S { char c[3]; };
        template <long V, class T> __global__ void k(float* out) { *out = (V == LONG_MIN) + sizeof(T); }
        void go(float* out) { k<LONG_MIN, S><<<1, 1>>>(out); }""",
        [4],
    ),
    "a managed variable": program(
        "__managed__ int n = 3; __global__ void k(float* out) { *out = n; }\n"
        "void go(float* out) { n = 4; k<<<1, 1>>>(out); }",
        [4],
        refusal="__managed__",
    ),
    "a graph": program(
        PUT
        + """void go(float* out) {
          cudaStream_t s; cudaGraph_t graph; cudaGraphExec_t run; cudaGraphNode_t node; size_t count = 1;
          cudaStreamCreate(&s), cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal);
          put<<<1, 1, 0, s>>>(out, 9);
          cudaStreamEndCapture(s, &graph), cudaGraphInstantiate(&run, graph), cudaGraphGetNodes(graph, &node, &count);
          cudaKernelNodeParams parameters{};
          cudaGraphKernelNodeGetParams(node, &parameters);
          int value = 4 + (parameters.func == (void*)put<int>);
          void* arguments[] = {&out, &value};
          parameters.kernelParams = arguments;
          cudaGraphExecKernelNodeSetParams(run, node, &parameters), cudaGraphLaunch(run, s);
        }""",
        [5],
        needs_gpu=True,
    ),
    "a first launch under capture": program(
        PUT
        + """void go(float* out) {
          cudaStream_t s; cudaGraph_t graph; cudaGraphExec_t run;
          cudaStreamCreate(&s), cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal);
          put<<<1, 1, 0, s>>>(out, 9);
          int status = cudaStreamEndCapture(s, &graph);
          cudaGraphInstantiate(&run, graph), cudaGraphLaunch(run, s), put<<<1, 1>>>(out + 1, status + 1.f);
        }""",
        [9, 1],
        needs_gpu=True,
    ),
    "a function that is not wrapped": program(
        PUT
        + """void go(float* out) {
          cudaFunction_t function;
          int status = cudaGetFuncBySymbol(&function, (void*)put<int>);
          put<<<1, 1>>>(out, status + 1);
        }""",
        [1],
        needs_gpu=True,
    ),
    "thrust": program(
        "#include <thrust/execution_policy.h>\n#include <thrust/fill.h>\n"
        "void go(float* out) { thrust::fill(thrust::device, out, out + 2, 4.f); }",
        [4, 4],
        refusal="algorithm of",
        needs_gpu=True,
    ),
}
