// Describes the rows of strided tensors to a kernel.
#pragma once

#include <jit_kernel/float8_scales.h>
#include <jit_kernel/host/entry.h>
#include <jit_kernel/host/tensor.h>

namespace jk {

// How many chunks of `n` values cover a row in which a warp's threads take neighbouring elements: see striped_start.
inline i64 striped_chunks(i64 width, int n) {
  const i64 rest = width % (kWarp * n);
  return width / (kWarp * n) * kWarp + (rest < kWarp ? rest : kWarp);
}

// Of the scales that a kernel computes for rows of `width` values. Empty for None.
inline ScaleLayout as_scale_layout(const Tensor& scales, int width, OptionalInt group_size) {
  if (!scales) return {};
  JK_REQUIRE(!group_size.given || group_size.value <= ScaleLayout::kLargestGroup);
  return {scales.stride(-1), group_size.given ? int(width / group_size.value) : 1, scales.is<int>()};
}

// Whether one stride leads from each row of a tensor to the next.
template <int N>
bool are_evenly_spaced(const RowMap<N>& map, int tensor) {
  const auto& inner = map.inner[0];
  return map.inner_dims == 0 ||
         (map.inner_dims == 1 && map.outer_stride[tensor] == inner.stride[tensor] * i64(inner.size.value));
}

// Calls `run()` with `map` set to the rows of the tensors. The first one, which has rows, gives the
// leading dimensions; another may be None or broadcast. Dimensions that are dense in all tensors
// merge, and only what then exceeds a RowMap takes more than one call.
template <int N, class Run>
void for_rows(const Tensor* const (&tensors)[N], RowMap<N>& map, Run run) {
  constexpr int kMaxDims = 64;  // each has at least 2 elements
  typename RowMap<N>::Dim dims[kMaxDims];
  int count = 0;
  for (int d = tensors[0]->ndim - 2; d >= 0; --d) {
    if (tensors[0]->shape[d] == 1) continue;
    auto& dim = dims[count];
    bool merges = count > 0;
    for (int t = 0; t < N; ++t) {
      const int from_end = d - tensors[0]->ndim;
      dim.stride[t] = tensors[t]->ndim >= -from_end ? tensors[t]->stride(from_end) : 0;
      merges = merges && dim.stride[t] == dims[count - 1].stride[t] * i64(dims[count - 1].size.value);
    }
    if (merges) {
      dims[count - 1].size.value *= tensors[0]->shape[d];
    } else {
      dims[count++].size.value = tensors[0]->shape[d];
    }
  }
  if (count == 0) dims[count++] = {.size = {1}};

  map.inner_dims = count - 1 < map.kMaxInner ? count - 1 : map.kMaxInner;
  map.count = dims[map.inner_dims].size.value;
  for (int t = 0; t < N; ++t) map.outer_stride[t] = dims[map.inner_dims].stride[t];
  for (int d = 0; d < map.inner_dims; ++d) {
    map.inner[d] = dims[d];
    map.inner[d].size = make_divisor(dims[d].size.value);
    map.count *= dims[d].size.value;
  }

  for (u64 call = 0;; ++call) {
    u64 rest = call;
    for (int t = 0; t < N; ++t) map.base[t] = tensors[t]->data;
    for (int d = map.inner_dims + 1; d < count; rest /= dims[d++].size.value) {
      for (int t = 0; t < N; ++t) map.base[t] += rest % dims[d].size.value * dims[d].stride[t];
    }
    if (rest) return;
    run();
  }
}

}  // namespace jk
