// The calls of one op that have passed its check in Python, by every fact that the check can depend on.
#pragma once

#include <jit_kernel/runtime/emulation.h>
#include <jit_kernel/runtime/launcher.h>
#include <jit_kernel/runtime/torch.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace jk::runtime {

constexpr int kMaxArguments = 32;

// Values of scalars; dtypes, devices, shapes and strides of tensors; and how far apart two tensors start if one
// is written and their address ranges meet.
class Facts {
 public:
  Facts(const Value* values, long count, u64 written) {
    const char* ends[kMaxArguments];
    u64 occupied = 0;
    for (long i = 0; i < count; ++i) {
      const Tensor& tensor = values[i].tensor;
      add(values[i].kind | u64(tensor.ndim) << 8 | u64(std::bit_cast<u32>(tensor.dtype)) << 32);
      add(tensor ? std::bit_cast<u64>(tensor.device) : values[i].integer);
      for (int d = 0; d < tensor.ndim; ++d) add(tensor.shape[d]), add(tensor.stride(d));
      ends[i] = tensor ? tensor.data + byte_span(tensor) : nullptr;
      occupied |= u64(ends[i] != tensor.data) << i;
    }
    for (u64 outputs = written & occupied; outputs; outputs &= outputs - 1) {
      const int i = std::countr_zero(outputs);
      for (u64 others = occupied ^ u64(1) << i; others; others &= others - 1) {
        const int j = std::countr_zero(others);
        const char *a = values[i].tensor.data, *b = values[j].tensor.data;
        if (a < ends[j] && b < ends[i]) add(i << 8 | j), add(b - a);
      }
    }
  }

  // The word that holds a tensor argument's size in one dimension. Its stride follows.
  static int place_of_size(const Value* values, long argument, int dim) {
    int place = 2 + 2 * dim;
    for (long i = 0; i < argument; ++i) place += 2 + 2 * std::max(values[i].tensor.ndim, 0);
    return place;
  }

  bool fits() const { return size_ <= kMaxWords; }
  u64 hash() const { return hash_; }
  const u64* begin() const { return words_; }
  const u64* end() const { return words_ + size_; }

 private:
  static constexpr int kMaxWords = 512;

  void add(u64 word) {
    words_[size_++ % kMaxWords] = word;
    hash_ = std::rotl(hash_, 7) + word;
  }

  u64 words_[kMaxWords];
  unsigned size_ = 0;
  u64 hash_ = 0;
};

class KnownCalls {
 public:
  KnownCalls(u64 fewest_tokens, u64 most_tokens) : fewest_tokens_(fewest_tokens), most_tokens_(most_tokens) {}

  Launcher* find(const Facts& facts) {
    if (!facts.fits()) return nullptr;
    const std::lock_guard lock(mutex_);  // for Python without a GIL
    for (auto [at, end] = exact_.equal_range(facts.hash()); at != end; ++at) {
      if (at->second.serves(facts)) return at->second.launcher;
    }
    for (Known& pattern : patterns_) {
      if (size_t(facts.end() - facts.begin()) != pattern.facts.size()) continue;
      const u64 tokens = facts.begin()[pattern.token_places[0]];
      for (const int place : pattern.token_places) pattern.facts[place] = tokens;
      bool fits = fewest_tokens_ <= tokens && tokens <= most_tokens_;
      for (const auto [place, per_token] : pattern.outer_strides) {
        fits &= (pattern.facts[place] = facts.begin()[place]) >= tokens * pattern.facts[per_token];
      }
      if (fits && pattern.serves(facts)) return pattern.launcher;
    }
    return nullptr;
  }

  // The places of a stride that steps over all tokens, as between columns of scales, and of the tokens' own stride.
  using OuterStrides = std::vector<std::pair<int, int>>;

  // The words at `token_places` may take any other count, if they all take the same.
  void add(const Facts& facts, Launcher* launcher, std::vector<int> token_places, OuterStrides outer_strides) {
    if (!facts.fits() || find(facts)) return;
    const std::lock_guard lock(mutex_);
    if (exact_.size() >= kMaxExact) exact_.clear();
    exact_.emplace(facts.hash(), Known{{facts.begin(), facts.end()}, launcher, {}, {}});
    if (token_places.empty()) return;
    if (patterns_.size() >= kMaxPatterns) patterns_.pop_back();
    patterns_.insert(patterns_.begin(),
                     Known{{facts.begin(), facts.end()}, launcher, std::move(token_places), std::move(outer_strides)});
  }

 private:
  static constexpr size_t kMaxExact = 1 << 14, kMaxPatterns = 32;

  struct Known {
    std::vector<u64> facts;
    Launcher* launcher;
    std::vector<int> token_places;
    OuterStrides outer_strides;

    // CPU tensors have the same facts under each emulated device.
    bool serves(const Facts& call) const {
      return std::equal(call.begin(), call.end(), facts.begin(), facts.end()) && is_present(launcher->target().device);
    }
  };

  const u64 fewest_tokens_, most_tokens_;
  std::mutex mutex_;
  std::unordered_multimap<u64, Known> exact_;
  std::vector<Known> patterns_;
};

}  // namespace jk::runtime
