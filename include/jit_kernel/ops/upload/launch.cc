#include <jit_kernel/runtime/launcher.h>

#include "params.h"

namespace jk {

class Upload : public runtime::Launcher {
 public:
  using Launcher::Launcher;

  void run(const Target& target, const Tensor& input, const Tensor& output, Pdl pdl) {
    const i64 bytes = input.numel() * input.itemsize();
    for (i64 done = 0; done < bytes; done += kLargePayload) {
      const i64 rest = bytes - done;
      UploadParams<kLargePayload> p;  // a smaller entry point reads only the front of it
      p.out = output.data + done;
      p.bytes = rest < kLargePayload ? rest : kLargePayload;
      __builtin_memcpy(p.payload, input.data + done, p.bytes);
      Entry& chosen = rest <= kTinyPayload     ? tiny_
                      : rest <= kSmallPayload  ? small_
                      : rest <= kMediumPayload ? medium_
                                               : large_;
      launch(chosen, target, {ceil_div(p.bytes, 4 * kUploadBlock), kUploadBlock}, p, pdl);
    }
  }

 private:
  Entry tiny_ = entry("tiny"), small_ = entry("small"), medium_ = entry("medium"), large_ = entry("large");
};

JK_LAUNCHER(Upload)

}  // namespace jk
