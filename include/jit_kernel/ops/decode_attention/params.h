#pragma once

#include <jit_kernel/types.h>

namespace jk {

// Where a layer's cache lies now. It is in device memory, so that a graph outlives the cache that it was captured with.
struct CachePlace {
  char* address;  // of [batch][KV heads][slots][a key, and then its value unless that is the key's start]
  i64 slots;
  i64 first;   // the token in the first slot, since a sliding layer drops earlier ones
  i64 window;  // the tokens that one attends to, itself included
};

struct DecodeAttentionParams {
  static constexpr int kHeads = 8;  // query heads of one KV head that a block takes
  static constexpr int kMaxSplits = 2 * kWarp;

  struct Heads {
    const char* base;
    i64 batch_stride, head_stride;
  };

  PdlFlag pdl;
  bool normalises, by_value, turns_key;
  int group, kv_heads;
  float scale, softcap;  // 0 for none
  float eps, weight_offset;
  Heads parts[3];          // Q, K and V of the new token
  const char* weights[2];  // of the norms of Q and K, or null
  const char* sinks;       // a score for each head that takes weight and adds nothing, or null
  const char *cos, *sin;   // null for no RoPE
  i64 cos_stride, sin_stride;
  const CachePlace* place;
  const i64 *lengths, *pads;  // the tokens in each row's cache, and how many of those are padding on the left
  char* out;
  float* partials;  // [blocks][kHeads][a block's slice of a value + 2]
  int* arrivals;    // for each set of splits; zero before and after
};

}  // namespace jk
