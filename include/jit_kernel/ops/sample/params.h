#pragma once

#include <jit_kernel/types.h>

namespace jk {

struct SampleParams {
  static constexpr int kBlock = 1024;
  enum Mark : u8 { kSeen = 1, kBanned = 2, kStops = 4 };  // of a token, in each row
  enum Status : i64 { kFinished, kUnfinished, kNoDistribution };

  bool draws, bans;
  int vocabulary, top_k;  // 0 for all
  float penalty, temperature, top_p, min_p;
  const char* logits;
  i64 stride;
  u8* marks;
  i64 marks_stride;
  u64* candidates;   // room for the whole vocabulary in each row
  const i64* seeds;  // one for each row
  i64 pad;
  i64* state;   // [4][batch]: the token and the Status, then a position and a length that both go up by one
  i64* report;  // a copy of the first two, in the host's pinned memory; or null
};

}  // namespace jk
