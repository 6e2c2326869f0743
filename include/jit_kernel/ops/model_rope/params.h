#pragma once

#include <jit_kernel/heads.h>

namespace jk {

struct ModelRopeParams {
  PdlFlag pdl;
  QkParams qk;
  HeadTensor out[2];
  HeadTensor angles[2];  // cosines and sines, which all heads share
  bool angles_f32;
  bool by_value;  // a column for each value that turns, not for each pair
  bool norm;
  float inverse_width[2];  // of Q and K, for a norm across their heads
};

}  // namespace jk
