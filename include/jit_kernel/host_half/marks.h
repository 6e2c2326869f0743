// Turns CUDA's keywords into the words that jit_kernel/cuda_source/host_half.py looks for.
// It follows any precompiled header, whose device functions are all inline and need no rewriting.
#undef __global__
#undef __device__
#undef __host__
#undef __constant__
#undef __managed__
#undef __shared__
#define __global__ jit_kernel_global
#define __device__ jit_kernel_device
#define __host__ jit_kernel_host
#define __constant__ jit_kernel_constant
#define __managed__ jit_kernel_managed
#define __shared__ jit_kernel_shared

// These concern only the device half.
#undef __grid_constant__
#undef __launch_bounds__
#undef __cluster_dims__
#undef __maxnreg__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
