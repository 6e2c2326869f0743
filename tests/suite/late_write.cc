#include "late_write.h"

#include <jit_kernel/host/launch.h>

void late_write(const jk::Tensor& from, const jk::Tensor& to) {
  static jk::Entry entry{"late_write"};
  jk::launch(entry, to.device, {64, 256}, LateWrite{(long long*)from.data, (long long*)to.data, to.numel() / 8});
}

JK_EXPORT(late_write, late_write)
