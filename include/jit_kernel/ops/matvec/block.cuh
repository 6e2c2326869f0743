// What the two kinds of product share: which rows of weights a block takes, and what becomes of their sums.
#pragma once

#include <jit_kernel/device/activate.cuh>
#include <jit_kernel/device/convert.cuh>
#include <jit_kernel/device/reduce.cuh>

#include "params.h"

namespace jk {

using T = JIT_DTYPE;

// A block takes kGroups groups of kGroup rows. In a gated product, the second half of them is the second layer's.
template <int kGroups, int kGroup>
class ProductBlock {
 public:
  __device__ __forceinline__ explicit ProductBlock(const ProductParams& p)
      : p_(p),
        layer_(p.layers[(blockIdx.x >= p.layers[1].first_block) + (blockIdx.x >= p.layers[2].first_block) +
                        (blockIdx.x >= p.layers[3].first_block)]),
        first_((blockIdx.x - layer_.first_block) * output_groups() * kGroup) {}

  __device__ __forceinline__ int output_groups() const { return p_.gated ? kGroups / 2 : kGroups; }

  // Past the layer's end it repeats the last row, whose sum is then not stored.
  __device__ __forceinline__ const char* weights(int group, int row) const {
    const bool is_second = p_.gated && group >= kGroups / 2;
    const ProductParams::Layer& layer = is_second ? p_.layers[1] : layer_;
    return layer.weight +
           min(first_ + (group - is_second * (kGroups / 2)) * kGroup + row, layer_.rows - 1) * layer.stride;
  }

  // What is added to one output. It is loaded before the sums are complete.
  struct Addends {
    float bias, second_bias, given;
  };

  __device__ __forceinline__ Addends addends(bool wanted, int out_row, int column) const {
    const i64 at = (first_ + column) * i64(sizeof(T));
    wanted &= first_ + column < layer_.rows;
    return {load_one_if<T>(wanted && layer_.bias, layer_.bias + at),
            load_one_if<T>(wanted && p_.gated && p_.layers[1].bias, p_.layers[1].bias + at),
            load_one_if<T>(wanted && p_.given, p_.given + offset(out_row, column))};
  }

  // The norm's scale commutes with the product, so it is applied here.
  __device__ __forceinline__ void store(int out_row, int column, float sum, float second_sum, float squares,
                                        Addends added) const {
    const float scale = p_.gain ? ptx::rsqrt(squares / p_.width + p_.eps) : 1.0f;
    float value = fmaf(sum, scale, added.bias);
    if (p_.gated || p_.gates_given) {
      value = Function(p_.function) == Function::silu   ? activate<Function::silu, T>(value)
              : Function(p_.function) == Function::gelu ? activate<Function::gelu, T>(value)
                                                        : activate<Function::gelu_tanh, T>(value);
      value *= p_.gated ? fmaf(second_sum, scale, added.second_bias) : added.given;
    }
    const bool exists = first_ + column < layer_.rows;
    const u32 bits = __float_as_uint(value);
    store_one_if<T>(exists && !layer_.out_f32, layer_.out + offset(out_row, column),
                    p_.gates_given ? value : value + added.given);
    ptx::store_if<4>(exists && layer_.out_f32, layer_.out + 2 * offset(out_row, column), &bits);
  }

 private:
  __device__ __forceinline__ i64 offset(int out_row, int column) const {
    return (i64(out_row) * layer_.rows + first_ + column) * sizeof(T);
  }

  const ProductParams& p_;
  const ProductParams::Layer& layer_;
  const int first_;
};

}  // namespace jk
