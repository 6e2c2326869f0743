// QK norm and RoPE from the cosines and sines that a model has made for these very tokens.
#include <jit_kernel/device/qk.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;
constexpr int kHeadDim = JIT_HEAD_DIM;
constexpr bool kInterleave = JIT_INTERLEAVE;
constexpr bool kAcross = JIT_ACROSS_HEADS;
constexpr HeadLayout kLayout(kHeadDim);
constexpr int P = kLayout.pairs;

// A thread's cosines or sines, as two runs of P columns. With a column for each pair, both are the same run.
template <bool kAligned>
class Angles {
 public:
  __device__ __forceinline__ Angles(const ModelRopeParams& p, const char* row, const PairRun& run) : p_(p) {
    const int pairs = run.exists ? run.rotary - run.first : 0;
    const bool mixed = kInterleave && p.by_value;
    const int first = mixed ? 2 * run.first : run.first, second = !p.by_value ? 0 : mixed ? P : run.rotary;
    at_[0] = row + u32(first * value_size<T>(p.angles_f32));
    at_[1] = at_[0] + u32(second * value_size<T>(p.angles_f32));
    span_[0] = {mixed ? 2 * pairs : pairs}, span_[1] = {mixed ? 2 * pairs - P : pairs};
  }

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int c = 0; c < 2; ++c) columns_[c].load(at_[c], span_[c], p_.angles_f32);
  }

  __device__ __forceinline__ PairValues<P> values() const {
    PairValues<P> values;
#pragma unroll
    for (int n = 0; n < 2 * P; ++n)
      values.side[n % 2][n / 2] = kInterleave && p_.by_value ? columns_[n / P][n % P] : columns_[n % 2][n / 2];
    return values;
  }

 private:
  const ModelRopeParams& p_;
  const char* at_[2];
  Span span_[2];
  Chunk<T, P, kAligned> columns_[2];
};

template <int kHeads, bool kAligned>
__device__ __forceinline__ void model_rope(const ModelRopeParams& p) {
  using Thread = QkThread<T, kHeadDim, kInterleave, kHeads, kAligned, kAcross>;
  if (!has_group<Thread::kDecode>(p.qk.grid)) return;
  Thread thread(p.qk);
  thread.write_to(p.out[thread.group.part]);
  const RowReduction<Sum, kMaxPartBlock / kWarp, true> sum(kAcross);
  Angles<kAligned> cos(p, thread.group.address(p.angles[0]), thread.run);
  Angles<kAligned> sin(p, thread.group.address(p.angles[1]), thread.run);

  wait_for_inputs(p.pdl);
  thread.load();
  cos.load(), sin.load();
  const Rotation<P> rotation{cos.values(), sin.values()};
  const auto nothing_more = [](int, const PairValues<P>&) {};
  if constexpr (kAcross) {
    thread.finish_across(rotation, sum, p.inverse_width[thread.group.part], nothing_more);
  } else {
    thread.finish(rotation, p.norm, nothing_more);
  }
}

constexpr int kRegisters = kLayout.registers + 16;
constexpr int kBlock = kAcross ? kMaxPartBlock : kHeadBlock;

JK_KERNEL(JK_NAME(decode), ModelRopeParams, kBlock, if constexpr (!kAcross) model_rope<1, true>)
JK_KERNEL_IN_REGISTERS(kRegisters, JK_NAME(prefill), ModelRopeParams, kAcross ? kThreadsPerSm<kRegisters> : kBlock,
                       model_rope<kLayout.prefill_heads, true>)
JK_KERNEL(JK_NAME(unaligned), ModelRopeParams, kBlock, model_rope<kAcross ? kLayout.prefill_heads : 1, false>)

}  // namespace jk
