// From a thread's number to its addresses.
#pragma once

#include <jit_kernel/types.h>

namespace jk {

template <class Int>
struct Quotient {
  Int whole, rest;
};

__device__ __forceinline__ u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
__device__ __forceinline__ u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

template <class Int>
__device__ __forceinline__ Quotient<Int> divide(Int n, const Divisor<Int>& divisor) {
  const Int whole = high_product(n, divisor.inverse);  // right, or one too small
  const Int rest = n - whole * divisor.value;
  return rest < divisor.value ? Quotient<Int>{whole, rest} : Quotient<Int>{whole + 1, rest - divisor.value};
}

template <int N>
struct Row {
  char* of[N];
};

// With kFlat the map has no inner dimensions.
template <bool kFlat = false, int N>
__device__ __forceinline__ Row<N> find_row(const RowMap<N>& map, u64 row) {
  Row<N> found;
#pragma unroll
  for (int t = 0; t < N; ++t) found.of[t] = map.base[t];
#pragma unroll 1
  for (int d = 0; !kFlat && d < map.inner_dims; ++d) {
    const auto split = divide(row, map.inner[d].size);
    row = split.whole;
#pragma unroll
    for (int t = 0; t < N; ++t) found.of[t] += split.rest * map.inner[d].stride[t];
  }
#pragma unroll
  for (int t = 0; t < N; ++t) found.of[t] += row * map.outer_stride[t];
  return found;
}

}  // namespace jk
