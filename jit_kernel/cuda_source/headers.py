"""What is known of the headers and macros that are not the user's own."""

import functools
import re
from pathlib import Path

from ..specs.folders import find, torch_folders


class _Pattern(str):
    """Compiled at its first use, since a plain kernel's first call needs few of these."""

    def fullmatch(self, name: str) -> bool:
        return bool(re.fullmatch(self, name))


# These build under NVRTC as they are, like the libraries.
TOOLKIT = _Pattern(
    r"(cuda|cuda_(fp|bf|tf)\d+|cuda_(pipeline|awbarrier)\w*|cooperative_groups(/\w+)?|mma|math_constants|cuComplex"
    r"|curand_(kernel|normal|uniform|philox4x32_x)|cudaTypedefs)\.h"
)
# Headers that give device code nothing but macros and types, or what NVRTC has built in. They are left out. These
# are exact names, so that a header of the user's whose folder was forgotten is never taken for one of them.
CUDA_HOST = _Pattern(
    r"(cuda_(runtime|runtime_api|device_runtime_api|profiler_api|occupancy|(gl|egl)_interop|(texture|surface)_types)"
    r"|cudaProfiler|cublas(_v2|_api|Lt|Xt)?|cudnn(_v\d|_backend)?|cufft(Xt|w)?|curand|cusolver(Dn|Sp|_common)"
    r"|cusparse(_v2|Lt)?|cutensor|cupti|cufile|nccl|nvml|nvrtc|nvToolsExt(Cuda|CudaRt)?|nvtx3/\w+|crt/\w+"
    r"|device_(launch_parameters|types|(atomic_|double_)?functions)|(driver|vector)_(types|functions)|builtin_types"
    r"|library_types|math_functions|host_(config|defines)|sm_\d+_(intrinsics|atomic_functions|rt)|channel_descriptor"
    r"|(texture|surface)_(types|(fetch_|indirect_)?functions)|Python|pybind11/.+|numpy/.+)\.h(pp)?"
    r"|cuda_(fp|bf)\d+\.hpp"
)
SYSTEM = _Pattern(
    r"(omp|(x86|[a-z]mm)intrin|arm_neon|(sys|bits|linux|arpa|netinet)/.+|assert|ctype|dirent|dlfcn|errno|execinfo|fcntl"
    r"|fenv|float|getopt|inttypes|limits|locale|malloc|math|memory|pthread|sched|semaphore|setjmp|signal"
    r"|std(arg|bool|def|int|io|lib)|strings?|time|unistd|wchar|wctype)\.h"
    r"|c(assert|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|std(arg|def|int|io|lib)|string|time|wchar)"
    r"|algorithm|any|array|atomic|barrier|bit|bitset|charconv|chrono|codecvt|compare|complex|concepts|condition_variable"
    r"|deque|exception|execution|filesystem|format|forward_list|functional|future|initializer_list|iomanip|ios|iosfwd"
    r"|(f|i|o|io|s)stream|iterator|limits|list|locale|(unordered_)?(map|set)|memory|(shared_)?mutex|new|numbers|numeric"
    r"|optional|queue|random|ranges|ratio|regex|source_location|span|stack|stdexcept|streambuf|string|string_view"
    r"|system_error|thread|tuple|type_traits|typeindex|typeinfo|utility|valarray|variant|vector|version"
)
TORCH = _Pattern(r"(torch|ATen|c10|THC|TH|caffe2)/.+")
# Of torch's headers, those with device code are read and cut down like the user's. The others are left out.
# With each release torch moves more of them to torch/headeronly, and leaves an include in their place.
_TORCH_UTILS = r"Half|BFloat16|Float8_\w+|bit_cast|floating_point_utils|complex|TypeSafeSignMath|Deprecated"
_ATEN_UTILS = r"AccumulateType|OpMathType|NumericUtils|ceil_div"
TORCH_DEVICE = _Pattern(
    rf".+\.cuh|(c10/(macros/\w+|util/({_TORCH_UTILS})|cuda/CUDAMathCompat|core/DeviceType)|torch/version"
    rf"|ATen/({_ATEN_UTILS}|core/(TensorAccessor|Array)|cuda/(detail/KernelUtils|PhiloxCudaState))"
    rf"|torch/headeronly/((macros|cuda)/.+|version|util/complex_(utils|math)"
    rf"|(core|util)/({_TORCH_UTILS}|{_ATEN_UTILS}|TensorAccessor|DeviceType)))\.h"
)

# Only a flag or the target defines these.
NEVER_DEFINED = _Pattern(
    r"__CUDACC_(RTC|RDC|DEBUG|EWP|RELAXED|EXTENDED)\w*|__CUDA_(NO|ARCH_(FEAT|SPECIFIC|FAMILY))_\w+|__CUDA__"
    r"|__USE_FAST_MATH__|__(CHAR_UNSIGNED|BIG_ENDIAN|LITTLE_ENDIAN|ILP32|SSE[34]\w*|AVX\w*)__|__NVCOMPILER\w*"
    r"|\w*(ROCM|_HIP|SYCL|MUSA)\w*|_+(WIN\d\d|MSC_VER|APPLE|MACH|ANDROID|CYGWIN|MINGW\d\d|INTELLISENSE|DEBUG|clang|ICC)_*"
)
# A header that NVRTC reads may define these, which the compile then checks.
OF_LIBRARIES = _Pattern(r"CU\w+|NV\w+|THRUST\w+|CCCL\w+|_+(CU|NV|CG_|CCCL|LIBCUDACXX|cccl|nv_)\w*")
# nvcc may define these, or CUDA's headers for the host, which are left out.
OF_NVCC = _Pattern(
    r"__CUDACC_(VER_|DEVICE_)\w*|__CUDA(RT)?_(API|AND|HAS|ARCH_HAS|DEVICE_RUNTIME|MATH)_?\w*|__NV_(ATOMIC|GLIBC|SILENCE)\w+"
    r"|__(cuda|tile|nv_pure|device_builtin|builtin_align|cluster_dims|block_size|(local_)?maxnreg|location)\w*|cuda[A-Z]\w+"
    r"|CUDART(API\w*|_CB|_DEVICE)|CUDA_IPC_\w+|CU_UUID_\w+|(CU(BLAS|DNN|FFT|FILE|PTI|RAND|SOLVER|SPARSE|TENSOR)|NCCL|NVML|NVTX)\w*"
)
# The host's compiler, its C library or Python may define these.
_OF_THE_HOST = _Pattern(
    r"_\w+_H(_INCLUDED|PP)?_*|_(GLIBCXX|GNU|GCC|POSIX|XOPEN|ISOC|DEFAULT|BSD|LARGEFILE|PSTL|MM|CMP|SC|SIZE|VA|FORTIFY)\w*"
    r"|__(GLIBC|GNUC?_|GCC|GXX|USE_|STDC|STRICT|cpp_|glibc|has_|attribute|always|extern|nonnull|restrict|bswap|inline)\w*"
    r"|__(FLT|DBL|LDBL|DEC|U?INT(?!EL)|LONG|SHRT|S?CHAR|WCHAR|WINT|SIZE|PTRDIFF|WORD|FLOAT|HAVE|BIGGEST|ATOMIC|SSE|MMX)\w*"
    r"|__(OPTIMIZE|NO_INLINE|FINITE|EXCEPTIONS|DEPRECATED|VERSION|DATE|TIME|PIC|PIE|pic|pie|THROW|CONCAT|STRING)\w*"
    r"|__(BYTE_ORDER|BIG_ENDIAN|LITTLE_ENDIAN|PDP_ENDIAN|BEGIN_DECLS|END_DECLS|ASSERT\w+|ARM_\w+|FP_\w+|k8_*|cdecl)"
    r"|_?P(y[A-Z_]|Y_|YBIND11|YTHON_)\w*|M_[12A-Z]\w*|(FLT|DBL|LDBL|FP|FE|CLOCK|SEEK|EXIT|PTHREAD|SIG|O|HAVE|SIZEOF|NPY)_\w+"
    r"|\w*(INT\d*|LONG|CHAR|SHRT|SIZE|PTR|PTRDIFF|PATH|NAME|RAND|LINE|BOOL)_(MAX|MIN|WIDTH|BIT)|U?INT_(LEAST|FAST)\w+"
    r"|PRI[diouxX]\w+|(BIG|LITTLE|PDP)_ENDIAN|BYTE_ORDER|HUGE_VAL\w*|SNAN\w*|MAXFLOAT|EOF|BUFSIZ|PIPE_BUF|WORD_BIT"
    r"|alloca|errno|std(in|out|err)|va_\w+|[bl]e\d\dtoh|hto[bl]e\d\d|math_errhandling|E(DOM|RANGE|INVAL|NOMEM)"
    r"|(SYS|__NR)_[_a-z]\w+|SCN[dioux]\w+|_(CS|PC)_\w+|_\w+_TCC|__\w+_(T_TYPE|defined)|__(LC|GTHREAD|SI?|O|FD?)_\w+"
)
# These may define any macro, since host_macros.txt does not cover them.
UNCHARTED = _Pattern(
    r"(linux|arpa|netinet)/.+|bits/(?!stdc\+\+).+|sys/(?!(mman|resource|stat|syscall|time|types|wait)\.h).+"
)
_DIRECTIVE = re.compile(rb"#[ \t]*(?:include[ \t]*[<\"]([^>\"\n]+)|define[ \t]+(\w+))")


@functools.cache
def _listed_macros() -> frozenset[str]:
    text = Path(__file__).with_name("host_macros.txt").read_text(encoding="utf-8")
    return frozenset(text.partition("\n")[2].split())


def is_host_macro(macro: str) -> bool:
    return macro in _listed_macros() or _OF_THE_HOST.fullmatch(macro)


def half_types_of(name: str) -> str:
    """Returns the #include lines for the half types that this header of the host's brings."""
    if re.fullmatch(r"(cublas(_v2|_api|Lt|Xt)?|cusolver(Dn|Sp)|nccl)\.h", name):
        return "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
    return "#include <cuda_fp16.h>" if re.fullmatch(r"cusparse(_v2)?\.h", name) else ""


def is_toolkit_header(name: str, path: str) -> bool:
    """Whether a header in the user's folders is the toolkit's own, as opposed to one with the same name."""
    if not (TOOLKIT.fullmatch(name) or CUDA_HOST.fullmatch(name)):
        return False
    with open(path, "rb") as file:
        start = file.read(600)
    return b"NVIDIA Corporation" in start and (TOOLKIT.fullmatch(name) or b"NOTICE TO LICENSEE" in start)


@functools.cache
def _directives(name: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns what one of torch's headers includes, and what it defines. The headers of single ops define nothing."""
    if name.startswith("ATen/ops/") or not (path := find(name, torch_folders())):
        return (), ()
    with open(path, "rb") as file:
        found = _DIRECTIVE.findall(file.read())
    return tuple(each[0].decode() for each in found if each[0]), tuple(each[1].decode() for each in found if each[1])


@functools.lru_cache(32)
def brought_by(names: frozenset[str]) -> frozenset[str]:
    """Names every header and macro that these headers of torch's may bring, whatever their conditions."""
    found, waiting = set(names), list(names)
    while waiting:
        includes, macros = _directives(waiting.pop())
        waiting += (name for name in includes if name not in found)
        found.update(includes, macros)
    return frozenset(found)
