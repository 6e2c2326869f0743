// Precedes a user's source, so that it finds under NVRTC what it would under nvcc, and its dtype axes' types.
#pragma once

#ifdef __CUDACC_RTC__
#include "../nvrtc/float.h"
#include "../nvrtc/math.h"
#include "../nvrtc/stdint.h"
#else
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#endif

#ifdef JIT_KERNEL_USES_BF16
#include <cuda_bf16.h>
#endif
#ifdef JIT_KERNEL_USES_FP16
#include <cuda_fp16.h>
#endif
#ifdef JIT_KERNEL_USES_FP8
#include <cuda_fp8.h>
#endif
