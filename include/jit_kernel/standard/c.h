// What the C library and <cmath> declare in the global namespace, where NVRTC lacks it or differs.
// clang-format off
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef long intptr_t;
typedef unsigned long uintptr_t;
typedef long ssize_t;
typedef long intmax_t;
typedef unsigned long uintmax_t;
typedef signed char int_least8_t, int_fast8_t;
typedef short int_least16_t;
typedef int int_least32_t;
typedef long int_least64_t, int_fast16_t, int_fast32_t, int_fast64_t;
typedef unsigned char uint_least8_t, uint_fast8_t, __uint8_t, u_int8_t;
typedef unsigned short uint_least16_t, __uint16_t, u_int16_t;
typedef unsigned uint_least32_t, __uint32_t, u_int32_t;
typedef unsigned long uint_least64_t, uint_fast16_t, uint_fast32_t, uint_fast64_t, __uint64_t, u_int64_t;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;

extern "C" __device__ inline void __assert_fail(const char* text, const char* file, unsigned line, const char* function) noexcept {
  __assertfail(text, file, line, function, 1);
}

// Only some releases of NVRTC have these, so they are renamed, here and in the source.
__device__ inline void cudaGridDependencySynchronize() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ inline void cudaTriggerProgrammaticLaunchCompletion() { asm volatile("griddepcontrol.launch_dependents;" :::); }

// The parameter of a function that stands in for one of the host's.
template <int> struct jit_kernel_host {};

template <class T> struct jit_kernel_reference { typedef T type; };
template <class T> struct jit_kernel_reference<T&> { typedef T type; };
template <class T> using jit_kernel_unreferenced = typename jit_kernel_reference<T>::type;

// Has a `type` for a number alone: a class must choose among the plain overloads.
template <class T, bool = __is_class(T) || __is_union(T), class = decltype(T() * T())> struct jit_kernel_number {};
template <class T> struct jit_kernel_number<T, false> { typedef int type; };
#define JIT_NUMBER(T) class T, typename jit_kernel_number<T>::type = 0

// <cmath> computes in double unless all arguments are floats. A line with one of these macros follows for each
// function that the source names.
#define JIT_PROMOTE_1(f) \
  template <JIT_NUMBER(T)> __device__ inline auto f(T x) -> decltype(f(0.0)) { return f(double(x)); }
#define JIT_PROMOTE_2(f) \
  template <JIT_NUMBER(A), JIT_NUMBER(B)> __device__ inline double f(A a, B b) { return f(double(a), double(b)); }
#define JIT_PROMOTE_3(f) \
  template <JIT_NUMBER(A), JIT_NUMBER(B), JIT_NUMBER(C)> \
  __device__ inline double f(A a, B b, C c) { return f(double(a), double(b), double(c)); }
#define JIT_SCALE(f) template <JIT_NUMBER(T)> __device__ inline double f(T x, int n) { return f(double(x), n); }

// NVRTC's own overloads of these cannot be outranked, so the source's names are changed, and NVRTC's get a prefix here.
#define JIT_POWER(f) \
  __device__ inline float f(float a, float b) { return jit_kernel_builtin_##f(a, b); } \
  __device__ inline double f(double a, double b) { return jit_kernel_builtin_##f(a, b); } \
  JIT_PROMOTE_2(f)
#define JIT_CLASSIFY(f) \
  __device__ inline bool f(float x) { return jit_kernel_builtin_##f(x); } \
  __device__ inline bool f(double x) { return jit_kernel_builtin_##f(x); } \
  JIT_PROMOTE_1(f)
