// What the scanner reads in place of tvm-ffi's headers. These macros only ever make host code.
// clang-format off
#pragma once
#define TVM_FFI_DLL_EXPORT_TYPED_FUNC(...)
#define TVM_FFI_STATIC_INIT_BLOCK() static void jit_kernel_static_init()
#define TVM_FFI_DLL_EXPORT
