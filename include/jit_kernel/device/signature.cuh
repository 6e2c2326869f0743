// Records the types of a user's entry points and variables in the cubin, as strings that
// jit_kernel/compiler/signatures.py reads. It comes before the user's macros, includes nothing, and is C++11.
#pragma once

namespace jit_kernel_signature {

enum Kind { kValue, kConstPointer, kPointer };
enum Code { kInt = 0, kUInt = 1, kFloat = 2, kBool = 6 };  // DLPack's

template <int kCode, int kBits>
struct Is {
  static constexpr int code = kCode, bits = kBits;
};

// No bits: void, a pointer, or a class, which Python knows by its name.
template <class T, bool = __is_class(T) || __is_union(T), bool = __is_enum(T), class = void>
struct Type : Is<0, 0> {};
template <class T>
struct Type<T, false, false, decltype(void(T() % T(1)))> : Is<(T(-1) < T(1) ? kInt : kUInt), 8 * sizeof(T)> {};
template <class T>
struct Type<T, false, true> : Type<__underlying_type(T)> {};
template <>
struct Type<bool> : Is<kBool, 8> {};
template <>
struct Type<float> : Is<kFloat, 32> {};
template <>
struct Type<double> : Is<kFloat, 64> {};

template <class T, class = void>
struct Layout {
  static constexpr int size = 0, alignment = 1;
};
template <class T>
struct Layout<T, decltype(void(sizeof(T)))> {
  static constexpr int size = sizeof(T), alignment = alignof(T);
};

// Its name in a function's name is the record.
template <int kEntry, int kIndex, int kKind, int kCode, int kBits, int kSize, int kAlignment, class T>
struct Record;
template <class T>
__device__ constexpr const char* spell() {
  return __PRETTY_FUNCTION__;
}

template <int kEntry, int kIndex, int kKind, class T>
struct Described {
  const char* text =
      spell<Record<kEntry, kIndex, kKind, Type<T>::code, Type<T>::bits, Layout<T>::size, Layout<T>::alignment, T>>();
};
template <int kEntry, int kIndex, int kKind, class T>
struct Described<kEntry, kIndex, kKind, volatile T> : Described<kEntry, kIndex, kKind, T> {};

// A pointer to rows, as `float x[][4]` is, takes a tensor of their elements.
template <class T>
struct Element {
  typedef T type;
};
template <class T, unsigned long kExtent>
struct Element<T[kExtent]> : Element<T> {};

#ifdef JIT_KERNEL_LAYOUTS
// In a build with debug information, this function's parameter shows the fields of T.
template <int kEntry, int kIndex, class T>
__global__ void show_layout(T value) {
  reinterpret_cast<volatile char&>(value) = 0;  // nvcc leaves out a parameter that is not used
}
#endif

template <int kEntry, int kIndex, class T>
struct Parameter {
  Described<kEntry, kIndex, kValue, T> described{};
#ifdef JIT_KERNEL_LAYOUTS
  void (*shown)(T) = &show_layout<kEntry, kIndex, T>;
#endif
};
template <int kEntry, int kIndex, class T>
struct Parameter<kEntry, kIndex, T*> {
  Described<kEntry, kIndex, kPointer, typename Element<T>::type> described{};
};
template <int kEntry, int kIndex, class T>
struct Parameter<kEntry, kIndex, const T*> {
  Described<kEntry, kIndex, kConstPointer, typename Element<T>::type> described{};
};

template <int kEntry, class Function, int kIndex = 0>
struct Of;
template <int kEntry, int kIndex>
struct Of<kEntry, void (*)(), kIndex> {};
template <int kEntry, int kIndex, class First, class... Others>
struct Of<kEntry, void (*)(First, Others...), kIndex> {
  Parameter<kEntry, kIndex, First> first{};
  Of<kEntry, void (*)(Others...), kIndex + 1> others{};
};
#ifdef __cpp_noexcept_function_type
template <int kEntry, class... Params>
struct Of<kEntry, void (*)(Params...) noexcept> : Of<kEntry, void (*)(Params...)> {};
#endif

// A variable's record has the entry -1. Those of its extents follow, with the entry -2 - kIndex.
template <int kIndex, class T, int kRank = 0>
struct Variable : Described<-1, kIndex, kValue, T> {};
template <int kIndex, class T>
struct Variable<kIndex, T&, 0> : Variable<kIndex, T> {};
template <int kIndex, class T, unsigned long kExtent, int kRank>
struct Variable<kIndex, T[kExtent], kRank> {
  const char* extent = spell<Record<-2 - kIndex, kRank, 0, 0, 0, int(kExtent), 0, void>>();
  Variable<kIndex, T, kRank + 1> element{};
};

}  // namespace jit_kernel_signature

// The code that follows the user's macros has only these names, which none of them can clash with.
template <int kEntry, class Function>
using jit_kernel_of = jit_kernel_signature::Of<kEntry, Function>;
template <int kIndex, class T>
using jit_kernel_variable = jit_kernel_signature::Variable<kIndex, T>;

template <class... Params>
constexpr __host__ __device__ auto jit_kernel_returning_void(void (*function)(Params...)) -> void (*)(Params...) {
  return function;
}

// For deducing template arguments: a parameter that takes anything, and a type that holds a kernel's address.
struct jit_kernel_any {
  jit_kernel_any() = default;
  template <class T>
  __device__ jit_kernel_any(T) {}
};
// Its type depends on `Late`, so that a call which does not fit is no error.
template <class Late, class T>
__device__ T* jit_kernel_null();
template <class Function, Function kFunction>
struct jit_kernel_pointer {
  static __device__ constexpr Function jit_kernel_get() { return kFunction; }
};

// ptxas makes longer and slower code for a kernel whose address is stored on the device. So NVRTC is asked for the
// symbol of `name::jit_kernel_get()` instead. nvcc cannot be asked, and shows it in a variable's initialiser.
#ifdef __CUDACC_RTC__
#define JIT_KERNEL_ADDRESS(name, ...)                                                          \
  struct name {                                                                                \
    static __device__ constexpr decltype(__VA_ARGS__) jit_kernel_get() { return __VA_ARGS__; } \
  }
#else
#define JIT_KERNEL_ADDRESS(name, ...) __device__ decltype(__VA_ARGS__) name = __VA_ARGS__
#endif
