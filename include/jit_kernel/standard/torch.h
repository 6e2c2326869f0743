// What any of torch's main headers gives to device code. It is read before the first of them.
// clang-format off
#include <c10/macros/Macros.h>

// The accessors name these in their host functions only.
namespace c10 {
template <class T> class ArrayRef;
using IntArrayRef = ArrayRef<int64_t>;
template <class T> class HeaderOnlyArrayRef;
using IntHeaderOnlyArrayRef = HeaderOnlyArrayRef<int64_t>;
}
namespace at { using namespace c10; }
namespace torch { using namespace at; namespace headeronly { using c10::IntHeaderOnlyArrayRef; } }

#include <c10/util/Half.h>
#include <c10/util/BFloat16.h>
#if JIT_KERNEL_MENTIONS_Float8
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#endif
#if JIT_KERNEL_MENTIONS_Accessor
#include <ATen/core/TensorAccessor.h>
#endif
#if JIT_KERNEL_MENTIONS_opmath
#include <ATen/OpMathType.h>
#endif
#if JIT_KERNEL_MENTIONS_complex
#include <c10/util/complex.h>
#endif
