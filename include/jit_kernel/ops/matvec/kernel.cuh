// Up to 16 tokens through up to four linear layers, with an RMSNorm before and a gate or a residual after.
// The weights are read once, straight into registers, and the first of them while the kernel before still runs.
#include "block.cuh"

namespace jk {

constexpr int kMaxWarps = 16;

// Leaves in values[0] of lane i the warp's sum of values[i / (32 / kCount)]. Each step halves the values of a lane.
template <int kCount>
__device__ __forceinline__ void sum_each(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kWarp / 2, half = kCount / 2; distance; distance /= 2, half /= 2) {
    const bool is_upper = threadIdx.x & distance;
    if (!half) values[0] += __shfl_xor_sync(~0u, values[0], distance);
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float sent = is_upper ? values[i] : values[i + half], kept = is_upper ? values[i + half] : values[i];
      values[i] = kept + __shfl_xor_sync(~0u, sent, distance);
    }
  }
}

// One token. The block's threads split the width, so that a thread's piece of the input serves all kRows rows.
template <int kRows, int kChunks>
__device__ __forceinline__ void one_token(const ProductParams& p) {
  __shared__ float of_warp[kMaxWarps][kRows + 1];
  release_at_once(p.releases_now);
  const ProductBlock<kRows, 1> block(p);
  const int bytes = p.width * sizeof(T), step = blockDim.x * 16;
  if (!p.preloads) wait_for_inputs(p.pdl);
  const i64 shift = p.experts ? __ldcg(p.experts + blockIdx.y) * p.expert_stride : 0;
  const char* const input = p.input + (p.input_by_slot ? blockIdx.y * p.input_stride : 0);
  const char* rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = block.weights(r, 0) + shift;

  u32 weights[kChunks][kRows][4], gains[kChunks][4];
  const auto load_weights = [&](int start) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int at = start + c * step;
#pragma unroll
      for (int r = 0; r < kRows; ++r) ptx::stream_weights_if(at < bytes, rows[r] + at, weights[c][r]);
      gains[c][0] = gains[c][1] = gains[c][2] = gains[c][3] = 0;
      ptx::load_if<16>(p.gain && at < bytes, p.gain + at, gains[c]);
    }
  };
  load_weights(threadIdx.x * 16);
  wait_for_inputs(p.pdl);

  const bool has_output = threadIdx.x < block.output_groups();
  const float gain_offset = !p.gain || p.adds_one;
  float sums[kRows] = {}, squares = 0;
  const auto added = block.addends(has_output, blockIdx.y, threadIdx.x);
#pragma unroll 1
  for (int start = threadIdx.x * 16;;) {
    u32 inputs[kChunks][4] = {};
#pragma unroll
    for (int c = 0; c < kChunks; ++c) ptx::load_if<16>(start + c * step < bytes, input + start + c * step, inputs[c]);
#pragma unroll
    for (int n = 0; n < kChunks * 8; ++n) {
      const int c = n / 8, word = n / 2 % 4;
      const float x = unpack<T>(inputs[c][word], n % 2), scaled = x * (unpack<T>(gains[c][word], n % 2) + gain_offset);
      squares = fmaf(x, x, squares);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] = fmaf(unpack<T>(weights[c][r][word], n % 2), scaled, sums[r]);
    }
    if ((start += kChunks * step) >= bytes) break;
    load_weights(start);
  }

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  sum_each(sums);
  if (p.gain) squares = reduce_lanes(squares, kWarp, Sum{});
  if (lane % (kWarp / kRows) == 0) of_warp[warp][lane / (kWarp / kRows)] = sums[0];
  if (lane == 0) of_warp[warp][kRows] = squares;
  __syncthreads();
  if (!has_output) return;
  float sum = 0, second_sum = 0, all_squares = 0;
#pragma unroll 4
  for (int w = 0; w < blockDim.x / kWarp; ++w) {
    sum += of_warp[w][threadIdx.x], second_sum += of_warp[w][(threadIdx.x + kRows / 2) % kRows];
    all_squares += of_warp[w][kRows];
  }
  block.store(blockIdx.y, threadIdx.x, sum, second_sum, all_squares, added);
}

// For each of a lane's two tokens, its row of the output, or -1. With experts that is its slot for this block's expert.
// False if the block of an earlier slot has the same expert, and so does the work.
__device__ __forceinline__ bool find_rows(const ProductParams& p, int group, int (&rows)[2], i64& shift) {
#pragma unroll
  for (int half = 0; half < 2; ++half) rows[half] = group + 8 * half < p.tokens && !p.experts ? group + 8 * half : -1;
  if (!p.experts) return true;
  const i64 expert = __ldcg(p.experts + blockIdx.y);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = (group + 8 * half) * p.slots, end = group + 8 * half < p.tokens ? first + p.slots : 0;
#pragma unroll 2
    for (int slot = first + threadIdx.x % 4; slot < end; slot += 4)
      rows[half] = __ldcg(p.experts + slot) == expert ? slot : rows[half];
    rows[half] = max(rows[half], __shfl_xor_sync(~0u, rows[half], 1));
    rows[half] = max(rows[half], __shfl_xor_sync(~0u, rows[half], 2));
  }
  shift = expert * p.expert_stride;
  return ptx::warp_min(min(u32(rows[0]), u32(rows[1]))) == blockIdx.y;
}

// Several tokens, on the matrix units. A block takes kTiles tiles of 8 rows, and its warps split the width. A lane's
// 16 bytes of both operands stand for the same k, so neither passes through shared memory to be put in order.
template <int kTiles, int kChunks, int kWarps>
__device__ __forceinline__ void several_tokens(const ProductParams& p) {
  __shared__ float of_warp[kWarps][kTiles][4][kWarp], squares_of_warp[kWarps][ProductParams::kMaxTokens];
  release_at_once(p.releases_now);
  const ProductBlock<kTiles, 8> block(p);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int group = lane / 4, part = lane % 4, bytes = p.width * sizeof(T), step = warps * kChunks * 64;
  if (!p.preloads) wait_for_inputs(p.pdl);
  int out_rows[2];
  i64 shift = 0;
  if (!find_rows(p, group, out_rows, shift)) return;
  const char *tiles[kTiles], *tokens[2];
#pragma unroll
  for (int i = 0; i < kTiles; ++i) tiles[i] = block.weights(i, group) + shift;
#pragma unroll
  for (int h = 0; h < 2; ++h) tokens[h] = p.input + (p.input_by_slot ? out_rows[h] : group + 8 * h) * p.input_stride;

  u32 weights[kChunks][kTiles][4], gains[kChunks][4], inputs[kChunks][2][4];
  const auto load_weights = [&](int c, int at) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) ptx::stream_weights_if(at < bytes, tiles[i] + at, weights[c][i]);
    gains[c][0] = gains[c][1] = gains[c][2] = gains[c][3] = 0;
    ptx::load_if<16>(p.gain && at < bytes, p.gain + at, gains[c]);
  };
  const auto load_inputs = [&](int c, int at) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      inputs[c][h][0] = inputs[c][h][1] = inputs[c][h][2] = inputs[c][h][3] = 0;
      ptx::load_if<16>(out_rows[h] >= 0 && at < bytes, tokens[h] + at, inputs[c][h]);
    }
  };
  int start = warp * kChunks * 64;
#pragma unroll
  for (int c = 0; c < kChunks; ++c) load_weights(c, start + c * 64 + part * 16);
  wait_for_inputs(p.pdl);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) load_inputs(c, start + c * 64 + part * 16);

  // Each warp finishes some of the 4 sums that a lane has in each tile. Its first is known now.
  const auto out_row = [&](int job) { return job & 2 ? out_rows[1] : out_rows[0]; };
  const auto column = [&](int job) { return job / 4 * 8 + part * 2 + job % 2; };
  const int jobs = block.output_groups() * 4;
  auto added = block.addends(warp < jobs && out_row(warp) >= 0, out_row(warp), column(warp));

  float sums[kTiles][4] = {}, squares[2][4] = {};
#pragma unroll 1
  for (; start < bytes; start += step) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        u32 x[] = {inputs[c][0][word], inputs[c][1][word], inputs[c][0][word + 1], inputs[c][1][word + 1]};
        if (p.gain) {  // The tokens times themselves have the sums of squares on their diagonal.
          ptx::mma<T>(squares[0], x[0], x[1], x[2], x[3], x[0], x[2]);
          ptx::mma<T>(squares[1], x[0], x[1], x[2], x[3], x[1], x[3]);
#pragma unroll
          for (int i = 0; i < 4; ++i) x[i] = ptx::fma_pair<T>(x[i], gains[c][word + i / 2], p.adds_one ? x[i] : 0);
        }
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          ptx::mma<T>(sums[i], x[0], x[1], x[2], x[3], weights[c][i][word], weights[c][i][word + 1]);
      }
      load_weights(c, start + step + c * 64 + part * 16);
      load_inputs(c, start + step + c * 64 + part * 16);
    }
  }

#pragma unroll
  for (int n = 0; n < kTiles * 4; ++n) of_warp[warp][n / 4][n % 4][lane] = sums[n / 4][n % 4];
  if (part == group / 2) {
    squares_of_warp[warp][group] = group % 2 ? squares[0][1] : squares[0][0];
    squares_of_warp[warp][group + 8] = group % 2 ? squares[1][3] : squares[1][2];
  }
  __syncthreads();
#pragma unroll 1
  for (int job = warp; job < jobs; job += warps) {
    if (out_row(job) < 0) continue;
    if (job != warp) added = block.addends(true, out_row(job), column(job));
    float sum = 0, second_sum = 0, all_squares = 0;
#pragma unroll 4
    for (int w = 0; w < warps; ++w) {
      sum += of_warp[w][job / 4][job % 4][lane];
      second_sum += of_warp[w][(job / 4 + kTiles / 2) % kTiles][job % 4][lane];
      all_squares += squares_of_warp[w][group + (job & 2) * 4];
    }
    block.store(out_row(job), column(job), sum, second_sum, all_squares, added);
  }
}

JK_KERNEL_IN_REGISTERS(128, JK_NAME(one_by_8), ProductParams, 512, one_token<8, 1>)
JK_KERNEL_IN_REGISTERS(128, JK_NAME(one_by_4), ProductParams, 512, one_token<4, 2>)
JK_KERNEL_IN_REGISTERS(128, JK_NAME(several_by_8), ProductParams, 512, several_tokens<1, 4, 16>)
JK_KERNEL_IN_REGISTERS(128, JK_NAME(several_by_16), ProductParams, 512, several_tokens<2, 2, 16>)
JK_KERNEL(JK_NAME(several_by_32), ProductParams, 256, several_tokens<4, 2, 8>)

}  // namespace jk
