// Types that launchers and device code share. No includes: NVRTC has no system headers.
#pragma once

#ifdef __CUDACC__
#define JK_HOST_DEVICE __host__ __device__
#else
#define JK_HOST_DEVICE
#endif

namespace jk {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;
using u16 = unsigned short;
using u8 = unsigned char;

// Storage only: all arithmetic is in float.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

constexpr int kWarp = 32;

// In a built-in kernel's parameters, where `launch` sets it. Left unset, it has the kernel wait, which is always safe.
struct PdlFlag {
  bool is_off;
};

// Elements in the widest memory access.
template <class T>
constexpr int kVector = 16 / sizeof(T);

// A divisor with its reciprocal, since the GPU has no divide instruction.
template <class Int>
struct Divisor {
  Int value;
  Int inverse;
};

// The rows of N tensors with the same leading dimensions, each with its own strides, in bytes.
template <int N>
struct RowMap {
  static constexpr int kMaxInner = 3;
  struct Dim {
    Divisor<u64> size;
    i64 stride[N];
  };

  i64 count;
  char* base[N];
  i64 outer_stride[N];
  int inner_dims;
  Dim inner[kMaxInner];  // innermost first
};

}  // namespace jk
