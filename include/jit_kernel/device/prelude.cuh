// Precedes a user's source, where that is compiled as it is.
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

#include "half_types.cuh"
