// Follows a user's source, and records the entry point JIT_KERNEL_ENTRY and its parameter types in the cubin,
// where jit_kernel/jit/build/cubin.py reads them. It includes nothing, so that our other headers stay out of the key.
#pragma once

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace jk {

struct bf16;
struct f16;
struct e4m3;

namespace signature {

enum Kind { kValue, kConstPointer, kPointer };
enum Code { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kBool = 6, kE4m3 = 10, kE5m2 = 12 };  // DLPack's

template <int kCode, int kBits>
struct Is {
  static constexpr int code = kCode, bits = kBits;
};

// No bits: void, or a struct.
template <class T>
struct Type : Is<0, 0> {};

template <class T>
  requires(!__is_class(T) && !__is_enum(T) && requires(T value) { value % value; })
struct Type<T> : Is<(T(-1) < T(1) ? kInt : kUInt), 8 * sizeof(T)> {};

template <class T>
  requires(__is_enum(T))
struct Type<T> : Type<__underlying_type(T)> {};

// clang-format off
template <> struct Type<bool> : Is<kBool, 8> {};
template <> struct Type<float> : Is<kFloat, 32> {};
template <> struct Type<double> : Is<kFloat, 64> {};
template <> struct Type<__half> : Is<kFloat, 16> {};
template <> struct Type<f16> : Is<kFloat, 16> {};
template <> struct Type<__nv_bfloat16> : Is<kBfloat, 16> {};
template <> struct Type<bf16> : Is<kBfloat, 16> {};
template <> struct Type<__nv_fp8_e4m3> : Is<kE4m3, 8> {};
template <> struct Type<e4m3> : Is<kE4m3, 8> {};
template <> struct Type<__nv_fp8_e5m2> : Is<kE5m2, 8> {};
// clang-format on

// What a pointer's tensor holds. For a vector type such as float4, that is the type of its x.
template <class T>
struct Element : Type<T> {};

template <class T>
  requires requires { T::x; }
struct Element<T> : Type<decltype(T::x)> {};

template <class T>
struct Element<volatile T> : Element<T> {};

template <class T>
constexpr int kAlignment = 1;
template <class T>
  requires requires { sizeof(T); }
constexpr int kAlignment<T> = alignof(T);

template <class T>
struct Parameter {
  static constexpr int kind = kValue, alignment = 1;
  using Of = Type<T>;
};
template <class T>
struct Parameter<T*> {
  static constexpr int kind = kPointer, alignment = kAlignment<T>;
  using Of = Element<T>;
};
template <class T>
struct Parameter<const T*> : Parameter<T*> {
  static constexpr int kind = kConstPointer;
};

template <class Function>
struct Of;

template <class... Params>
struct Of<void (*)(Params...)> {
  int marker = 1;  // a variable of zeros would have no bytes in the file
  int count = sizeof...(Params);
  int fields[sizeof...(Params) + 1][5] = {{Parameter<Params>::kind, Parameter<Params>::Of::code,
                                           Parameter<Params>::Of::bits, int(sizeof(Params)),
                                           Parameter<Params>::alignment}...};
};

}  // namespace signature
}  // namespace jk

extern "C" {
__device__ jk::signature::Of<decltype(&JIT_KERNEL_ENTRY)> jit_kernel_signature{};
// Its relocation names the entry point's symbol, however that is mangled.
__device__ decltype(&JIT_KERNEL_ENTRY) jit_kernel_entry = &JIT_KERNEL_ENTRY;
}
