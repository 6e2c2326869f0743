// Where a quantising kernel puts the scales that it computes.
#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct ScaleLayout {
  static constexpr int kLargestGroup = 128;  // that a kernel finds the peak of

  i64 stride;  // in bytes, between the elements of a row of scales
  int groups;  // in a row
  bool ue8m0;  // an element holds the exponents of four groups, not one float
};

}  // namespace jk
