// Sound kernels in the styles that people write. Each takes x of 32 rows and 64 columns, and fills part of y.
#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, int n)
#define T threadIdx.x
#define ROW (x + blockIdx.x * 64)

__device__ float warp_sum(float v) {
  for (int o = 16; o; o /= 2) v += __shfl_down_sync(~0u, v, o);
  return v;
}

__device__ float block_max(float v) {
  __shared__ float of_warp[32];
  for (int o = 16; o; o /= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, o));
  if (T % 32 == 0) of_warp[T / 32] = v;
  __syncthreads();
  v = T % 32 < blockDim.x / 32 ? of_warp[T % 32] : -INFINITY;
  for (int o = 16; o; o /= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, o));
  return v;
}

__device__ float block_sum(float v) {
  __shared__ float of_warp[32];
  v = warp_sum(v);
  if (T % 32 == 0) of_warp[T / 32] = v;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int w = 0; w < 32; ++w)
    if (w < blockDim.x / 32) total += of_warp[w];
  __syncthreads();
  return total;
}

KERNEL(sum_by_halving) {
  __shared__ float s[64];
  s[T] = ROW[T];
  for (int half = 32; half; half /= 2) {
    __syncthreads();
    if (T < half) s[T] += s[T + half];
  }
  if (!T) y[blockIdx.x] = s[0];
}

KERNEL(sum_by_doubling) {
  __shared__ float s[64];
  s[T] = ROW[T];
#pragma unroll
  for (int step = 1; step < 64; step *= 2) {
    __syncthreads();
    if (T % (2 * step) == 0) s[T] += s[T + step];
  }
  if (!T) y[blockIdx.x] = s[0];
}

KERNEL(sum_with_a_last_warp) {
  __shared__ float s[64];
  s[T] = ROW[T];
  __syncthreads();
  if (T >= 32) return;
  float v = s[T];
  for (int half = 32; half; half /= 2) {
    v += s[T + half];
    __syncwarp();
    s[T] = v;
    __syncwarp();
  }
  if (!T) y[blockIdx.x] = v;
}

KERNEL(sum_with_guarded_reads) { y[blockIdx.x] = block_sum(ROW[T]); }

KERNEL(sum_by_atomics) {
  if (!T) y[blockIdx.x] = 0;
  __syncthreads();
  const float v = warp_sum(ROW[T]);
  if (T % 32 == 0) atomicAdd(y + blockIdx.x, v);
}

KERNEL(sum_in_part_of_a_warp) {
  if (T >= 8) return;
  float v = 0;
  for (int i = T; i < n; i += 8) v += ROW[i];
  for (int o = 4; o; o /= 2) v += __shfl_down_sync(0xff, v, o);  // lanes above 0 read outside the mask, in vain
  if (!T) y[blockIdx.x] = v;
}

KERNEL(sum_of_vectors) {
  const float4 v = T < 16 ? reinterpret_cast<const float4*>(ROW)[T] : float4{};
  const float total = warp_sum(v.x + v.y + v.z + v.w);
  if (!T) y[blockIdx.x] = total;
}

KERNEL(max_of_rows) { y[blockIdx.x] = block_max(ROW[T]); }

KERNEL(max_with_a_look_first) {
  int* const best = reinterpret_cast<int*>(y + blockIdx.x);
  const int bits = __float_as_int(ROW[T]);
  if (bits > *best) atomicMax(best, bits);
}

KERNEL(max_by_compare_and_swap) {
  int* const best = reinterpret_cast<int*>(y + blockIdx.x);
  int seen = *best, guess;
  do seen = atomicCAS(best, guess = seen, __float_as_int(fmaxf(ROW[T], __int_as_float(seen))));
  while (seen != guess);
}

KERNEL(argmax_of_pairs) {
  __shared__ struct {
    float value;
    short place;
  } s[64];
  s[T] = {ROW[T], short(T)};
  for (int half = 32; half; half /= 2) {
    __syncthreads();
    if (T < half && s[T + half].value > s[T].value) s[T] = s[T + half];
  }
  if (!T) y[blockIdx.x] = s[0].place;
}

__device__ unsigned finished;
__device__ float partials[32];
KERNEL(total_by_the_last_block) {
  __shared__ bool is_last;
  const float own = block_sum(ROW[T]);
  if (!T) {
    partials[blockIdx.x] = own;
    __threadfence();
    is_last = atomicAdd(&finished, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  y[0] = block_sum(T < 32 ? partials[T] : 0);
  finished = 0;
}

__device__ int lock;
KERNEL(total_under_a_lock) {
  const float own = block_sum(ROW[T]);
  if (T) return;
  while (atomicCAS(&lock, 0, 1)) {
  }
  __threadfence();
  y[0] += own;
  __threadfence();
  atomicExch(&lock, 0);
}

KERNEL(scan_with_two_buffers) {
  __shared__ float s[2][64];
  int in = 0;
  s[0][T] = ROW[T];
  for (int step = 1; step < n; step *= 2, in ^= 1) {
    __syncthreads();
    s[in ^ 1][T] = s[in][T] + (T >= step ? s[in][T - step] : 0);
  }
  y[blockIdx.x * 64 + T] = s[in][T];
}

KERNEL(scan_up_and_down) {
  __shared__ float s[64];
  s[T] = ROW[T];
  for (int step = 1; step < 64; step *= 2) {
    __syncthreads();
    if (const int at = (T + 1) * 2 * step - 1; at < 64) s[at] += s[at - step];
  }
  for (int step = 16; step; step /= 2) {
    __syncthreads();
    if (const int at = (T + 1) * 2 * step - 1; at + step < 64) s[at + step] += s[at];
  }
  __syncthreads();
  y[blockIdx.x * 64 + T] = s[T];
}

KERNEL(scan_by_shuffles) {
  __shared__ float of_warp[33];
  float v = ROW[T];
  for (int o = 1; o < 32; o *= 2)
    if (const float lower = __shfl_up_sync(~0u, v, o); T % 32 >= o) v += lower;
  if (T % 32 == 31) of_warp[T / 32 + 1] = v;
  __syncthreads();
  y[blockIdx.x * 64 + T] = v + (T >= 32 ? of_warp[T / 32] : 0);
}

KERNEL(scan_in_global_memory) {
  float* const row = y + blockIdx.x * 64;
  row[T] = ROW[T];
  for (int step = 1; step < n; step *= 2) {
    __syncthreads();
    const float lower = T >= step ? row[T - step] : 0;
    __syncthreads();
    row[T] += lower;
  }
}

__device__ volatile int ready;
KERNEL(totals_along_a_chain_of_blocks) {
  const float own = block_sum(ROW[T]);
  if (T) return;
  while (ready != blockIdx.x) {
  }
  __threadfence();
  y[blockIdx.x] = own + (blockIdx.x ? y[blockIdx.x - 1] : 0);
  __threadfence();
  ready = (blockIdx.x + 1) % gridDim.x;
}

KERNEL(softmax_of_rows) {
  const float e = __expf(ROW[T] - block_max(ROW[T]));
  y[blockIdx.x * 64 + T] = e / block_sum(e);
}

KERNEL(softmax_in_place) {
  float* const row = y + blockIdx.x * 64;
  row[T] = expf(ROW[T]);
  __syncthreads();
  float total = 0;
  for (int i = 0; i < n; ++i) total += row[i];
  __syncthreads();
  row[T] /= total;
}

KERNEL(normalised_rows) {
  const float v = ROW[T] - block_sum(ROW[T]) / n;
  y[blockIdx.x * 64 + T] = v * rsqrtf(block_sum(v * v) / n);
}

KERNEL(transposed_by_tiles) {
  __shared__ float tile[8][9];
  const int top = blockIdx.x / 8 * 8, left = blockIdx.x % 8 * 8;
  tile[T / 8][T % 8] = x[(top + T / 8) * 64 + left + T % 8];
  __syncthreads();
  y[(left + T / 8) * 32 + top + T % 8] = tile[T % 8][T / 8];
}

KERNEL(product_by_tiles) {
  __shared__ float a[8][8], b[8][8];
  if (blockIdx.x >= 16) return;
  const int row = blockIdx.x / 4 * 8 + T / 8, column = blockIdx.x % 4 * 8;
  float sum = 0;
  for (int start = 0; start < n; start += 8) {
    a[T / 8][T % 8] = x[row * 64 + start + T % 8], b[T / 8][T % 8] = x[(column + T / 8) * 64 + start + T % 8];
    __syncthreads();
    for (int k = 0; k < 8; ++k) sum += a[T / 8][k] * b[T % 8][k];
    __syncthreads();
  }
  y[row * 32 + column + T % 8] = sum;
}

// The tile has rows that nothing writes. Their products are computed, but never stored.
KERNEL(product_of_a_ragged_tile) {
  __shared__ float rows[64][65];
  for (int row = 0; row < n / 2; ++row) rows[row][T] = x[row * 64 + T];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += rows[blockIdx.x][k] * rows[T][k];
  __shared__ float results[64];
  results[T] = sum;
  __syncthreads();
  if (T >= n / 2) y[blockIdx.x * 32 + 63 - T] = results[63 - T];
}

KERNEL(product_with_split_sums) {
  float sum = 0;
  for (int k = T / 32; k < n; k += 2) sum += ROW[k] * x[T % 32 * 64 + k];
  atomicAdd(y + blockIdx.x * 32 + T % 32, sum);
}

KERNEL(attention_with_stored_scores) {
  __shared__ float scores[64];
  if (T <= blockIdx.x) {
    float dot = 0;
    for (int k = 0; k < n; ++k) dot += ROW[k] * x[T * 64 + k];
    scores[T] = dot / 8;
  }
  __syncthreads();
  float total = 0, out = 0;
#pragma unroll
  for (int key = 0; key < 32; ++key) {
    const float weight = key <= blockIdx.x ? __expf(scores[key]) : 0;
    total += weight, out += weight * x[key * 64 + T];
  }
  y[blockIdx.x * 64 + T] = out / total;
}

KERNEL(attention_with_a_running_maximum) {
  __shared__ float tile[4][64];
  float top = -INFINITY, total = 0, out = 0;
  for (int start = 0; start <= blockIdx.x; start += 4) {
    for (int key = 0; key < 4 && start + key <= blockIdx.x; ++key) tile[key][T] = x[(start + key) * 64 + T];
    __syncthreads();
    for (int key = 0; key < 4; ++key) {
      const bool is_seen = start + key <= blockIdx.x;
      const float dot = block_sum(ROW[T] * tile[key][T]), score = is_seen ? dot / 8 : -INFINITY;
      const float next = fmaxf(top, score), shrink = __expf(top - next), weight = __expf(score - next);
      total = total * shrink + weight, out = out * shrink + weight * (is_seen ? tile[key][T] : 0), top = next;
    }
  }
  y[blockIdx.x * 64 + T] = out / total;
}

KERNEL(sorted_by_a_bitonic_network) {
  __shared__ float s[64];
  s[T] = ROW[T];
  for (int size = 2; size <= n; size *= 2)
    for (int step = size / 2; step; step /= 2) {
      __syncthreads();
      if (const int other = T ^ step; other > T && (s[T] > s[other]) == !(T & size)) {
        const float own = s[T];
        s[T] = s[other], s[other] = own;
      }
    }
  __syncthreads();
  y[blockIdx.x * 64 + T] = s[T];
}

KERNEL(histogram_by_blocks) {
  __shared__ int counts[8];
  if (T < 8) counts[T] = 0;
  __syncthreads();
  atomicAdd(counts + int(ROW[T] * 8), 1);
  __syncthreads();
  if (T < 8) atomicAdd(y + T, counts[T]);
}

KERNEL(scan_by_each_threads_own_loop) {
  float* const own = y + blockIdx.x * 64 + T;
#pragma unroll 1
  for (const float* next = ROW; next <= ROW + T; ++next) *own += *next;
}

KERNEL(flags_that_many_set) {
  if (ROW[T] > 0.5f) y[T] = 1;
}

KERNEL(stencil_with_a_halo) {
  __shared__ float s[66];
  s[T + 1] = ROW[T];
  __syncthreads();
  y[blockIdx.x * 64 + T] = (T ? s[T] : 0) + s[T + 1] + (T + 1 < n ? s[T + 2] : 0);
}

KERNEL(copied_between_swapped_pointers) {
  const float* from = ROW;
  float *to = y + blockIdx.x * 64, *spare = to + 2048;
  for (int round = 0; round < n / 20; ++round) {
    to[T] = from[(T + 1) % 64];
    __syncthreads();
    float* const done = to;
    from = done, to = spare, spare = done;
  }
}
