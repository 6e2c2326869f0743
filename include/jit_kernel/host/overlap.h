// Whether strided tensors share memory. jit_kernel/checks/overlap.py must give the same answers.
#pragma once

#include <jit_kernel/host/tensor.h>

namespace jk {
namespace detail {

// The byte offsets  sum of stride[i] * n[i]  for  0 <= n[i] <= last[i],  largest stride first.
struct Offsets {
  static constexpr int kMaxTerms = 130;  // torch allows 64 dimensions
  static constexpr int kMaxSteps = 10000;

  i64 stride[kMaxTerms], last[kMaxTerms];
  int terms = 0;
  int steps = 0;
  i64 span = 0;
  bool repeated = false;  // two terms had the same stride

  [[gnu::noinline]] void add(i64 step, i64 count) {
    if (count <= 1) return;
    span += step * (count - 1);
    int at = 0;
    while (at < terms && stride[at] > step) ++at;
    if (at < terms && stride[at] == step) {
      last[at] += count - 1;
      repeated = true;
      return;
    }
    JK_REQUIRE(step >= 0 && terms < kMaxTerms);
    for (int i = terms++; i > at; --i) stride[i] = stride[i - 1], last[i] = last[i - 1];
    stride[at] = step, last[at] = count - 1;
  }

  void add(const Tensor& tensor) {
    add(1, tensor.itemsize());
    for (int d = 0; d < tensor.ndim; ++d) add(tensor.stride(d), tensor.shape[d]);
  }

  // Whether the terms from `i` on, which span `rest`, can sum to `target`. Says yes rather than search for long.
  [[gnu::noinline]] bool reach(i64 target, int i, i64 rest) {
    if (i == terms || stride[i] == 0) return target == 0;
    rest -= stride[i] * last[i];
    const i64 most = target / stride[i] < last[i] ? target / stride[i] : last[i];
    for (i64 n = most; n >= 0 && target - n * stride[i] <= rest; --n) {
      if (++steps > kMaxSteps || reach(target - n * stride[i], i + 1, rest)) return true;
    }
    return false;
  }
};

inline const char* last_byte(const Tensor& tensor) {
  i64 elements = 1;
  for (int d = 0; d < tensor.ndim; ++d) elements += (tensor.shape[d] - 1) * tensor.strides[d];
  return tensor.data + elements * tensor.itemsize() - 1;
}

}  // namespace detail

[[gnu::noinline]] inline bool overlap(const Tensor& a, const Tensor& b) {
  if (!a || !b || a.data > detail::last_byte(b) || b.data > detail::last_byte(a)) return false;
  if (!a.numel() || !b.numel()) return false;
  // They meet where an offset into a, plus an offset back from b's end, covers the distance.
  detail::Offsets offsets;
  offsets.add(a);
  offsets.add(b);
  return offsets.reach(detail::last_byte(b) - a.data, 0, offsets.span);
}

// False if each stride steps over all that the smaller ones span, as in any view short of expand and unfold.
[[gnu::noinline]] inline bool overlaps_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  detail::Offsets offsets;
  offsets.add(tensor);
  for (int i = 0; i < offsets.terms; ++i) {
    offsets.span -= offsets.stride[i] * offsets.last[i];
    if (offsets.stride[i] <= offsets.span) return true;
  }
  return offsets.repeated;
}

// Whether `out` can be written while the others are in use. True for None.
template <class... Others>
bool is_writable(const Tensor& out, const Others&... others) {
  return !out || (!overlaps_itself(out) && (... && !overlap(out, others)));
}

inline bool same_view(const Tensor& a, const Tensor& b) {
  bool same = a.data == b.data && same_dtype(a, b) && same_shape(a, b);
  for (int d = 0; same && d < a.ndim; ++d) same = a.stride(d) == b.stride(d);
  return same;
}

// Whether an elementwise op may read `in` and write `out`.
inline bool same_or_apart(const Tensor& out, const Tensor& in) { return same_view(out, in) || !overlap(out, in); }

}  // namespace jk
