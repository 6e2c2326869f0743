// Parameters shared by the kernels that work on attention heads.
#pragma once

#include <jit_kernel/types.h>

namespace jk {

constexpr int kHeadBlock = 128;
constexpr int kMaxPartBlock = 512;  // for a norm across heads, one block has all of a token's Q or K

// [batch, token, head, dim], strides in bytes.
struct HeadTensor {
  char* data;
  i64 batch_stride, token_stride, head_stride;
  int heads;
};

// int32 or int64 values at [axis, batch, token], strides in bytes.
struct IndexTensor {
  const char* data;
  i64 batch_stride, token_stride, axis_stride;
  bool wide;
};

// A group is a few neighbouring heads of one token and one part (q, k or v), handled by one row of threads.
struct HeadGrid {
  u32 groups;
  Divisor<u32> groups_per_token;
  Divisor<u32> tokens_per_batch;
  u32 k_begin, v_begin;  // a token's first group of that part
  u32 tokens_ahead;      // see prefetch_distance
};

// Cosines and sines by position, strides in bytes.
struct AngleTable {
  const char* cos;
  const char* sin;
  i64 cos_stride, sin_stride;
  i64 rows;
  bool f32;
};

// How a head is spread over threads.
struct HeadLayout {
  int pairs;          // per thread
  int lanes;          // threads per head
  int prefill_heads;  // per group, once the GPU is full
  int registers;      // for that entry point

  JK_HOST_DEVICE constexpr explicit HeadLayout(int head_dim)
      : pairs(head_dim > 256 ? 8 : 4),
        lanes(head_dim <= 16 * pairs   ? 8
              : head_dim <= 32 * pairs ? 16
                                       : 32),
        prefill_heads(head_dim > 256 ? 2 : 4),
        registers(head_dim > 256 ? 104 : 64) {}
};

struct HeadNorm {
  const char* weight[3];  // by part; null for none
  bool weight_f32[3];
  float weight_offset;
  float eps;
};

struct QkParams {
  HeadGrid grid;
  IndexTensor positions;
  HeadNorm norm;
  int rotary_pairs;
  HeadTensor part[3];
};

// Paged caches; a flat one is a single page. HeadTensor's batch is the page here.
struct KvStore {
  IndexTensor slots;
  u64 capacity;
  Divisor<u32> page_size;
  HeadTensor cache[2];
  const char* scale[2];  // float32; null for 1
  i64 scale_stride[2];   // bytes from head to head
};

}  // namespace jk
