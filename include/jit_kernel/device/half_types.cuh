// The headers of the dtypes that a kernel's axes or deduced arguments have.
#pragma once

#ifdef JIT_KERNEL_USES_BF16
#include <cuda_bf16.h>
#endif
#ifdef JIT_KERNEL_USES_FP16
#include <cuda_fp16.h>
#endif
#ifdef JIT_KERNEL_USES_FP8
#include <cuda_fp8.h>
#endif
