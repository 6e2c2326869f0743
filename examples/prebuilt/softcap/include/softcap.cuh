// out = cap * tanh(x / cap). Each thread takes kUnroll values.
template <class T, int kUnroll>
__global__ void softcap(const T* x, T* out, int64_t n, float cap) {
  const int64_t first = int64_t(blockIdx.x) * blockDim.x * kUnroll + threadIdx.x;
#pragma unroll
  for (int step = 0; step < kUnroll; ++step) {
    const int64_t i = first + step * blockDim.x;
    if (i < n) out[i] = T(cap * tanhf(float(x[i]) / cap));
  }
}
