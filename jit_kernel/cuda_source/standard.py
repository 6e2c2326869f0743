"""What device code has under nvcc without reading a header of the user's: macros, C's types, <cmath> and std."""

import platform
import re
from collections.abc import Iterable, Sequence

from ..specs.device_flags import MACROS_OF_BOTH_HALVES
from .tokens import Token

# By the macro of include/jit_kernel/standard/c.h that completes their overloads.
_MATH = {
    "JIT_PROMOTE_1": """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 fabs floor ilogb
        lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint rint round sin sinh sqrt tan tanh tgamma
        trunc""",
    "JIT_PROMOTE_2": "atan2 copysign fdim fmax fmin fmod hypot nextafter remainder",
    "JIT_PROMOTE_3": "fma",
    "JIT_SCALE": "ldexp scalbn",
    "JIT_POWER": "pow",
    "JIT_CLASSIFY": "isfinite isinf isnan signbit",
    "": "frexp modf remquo labs llabs",
}
_PDL = "cudaGridDependencySynchronize cudaTriggerProgrammaticLaunchCompletion"
_RENAMED = f"{_MATH['JIT_POWER']} {_MATH['JIT_CLASSIFY']} {_PDL}".split()
_NAMES = {name: f"jit_kernel_{name}" for name in _RENAMED} | {f"jit_kernel_builtin_{name}": name for name in _RENAMED}
_IN_LIBRARY = re.compile(r"\b(cuda|cute|cutlass|thrust|cub) ::( \w+ ::)?$")
# The rest of namespace std that device code may use, by the header of libcu++ that has it.
# It lays out optional and tuple otherwise than libstdc++ does. So one is left to nvcc, and see tuples.py for the other.
_FROM_LIBCUDACXX = {
    "array": "array",
    "concepts": "((un)?signed_)?integral floating_point same_as convertible_to derived_from",
    "numeric": "gcd lcm",
    "cstddef": "byte to_integer",
    "tuple": "get apply tuple make_tuple",
    "functional": "plus minus multiplies divides less greater less_equal greater_equal equal_to",
    "utility": "pair make_pair (make_)?(index|integer)_sequence exchange",
    "bit": "popcount count[lr]_(zero|one) has_single_bit bit_(ceil|floor|width) rot[lr]",
    "type_traits": """(add_(const|pointer|[lr]value_reference)|remove_(pointer|extent|all_extents)|decay|common_type
        |make_(un)?signed|underlying_type|type_identity|invoke_result)(_t)?
        (conjunction|disjunction|negation|alignment_of|extent|rank|is_(pointer|array|reference|base_of|convertible|empty
        |standard_layout|trivial|(default_|copy_)?constructible|invocable))(_v)?""",
}
_PATTERNS = {header: "|".join(re.sub(r"\s+\|", "|", names).split()) for header, names in _FROM_LIBCUDACXX.items()}
# An array of no elements has another size in libstdc++.
_ARRAY = """
template <size_t N> struct jit_kernel_size { static_assert(N > 0, "an empty std::array"); using type = void; };
template <class T, size_t N, class = typename jit_kernel_size<N>::type>
using array = jit_kernel_libcudacxx::array<T, N>;"""
_YEARS = {"03": "199711", "11": "201103", "14": "201402", "17": "201703", "20": "202002", "23": "202302"}


def compiler_macros(arch: str, version: tuple[int, int], flags: Sequence[str]) -> str:
    """Returns the macros that follow from the target and the flags, as source text."""
    number, (major, minor) = int(arch.rstrip("af")), version
    standard = next((flag[-2:] for flag in reversed(flags) if flag.startswith("-std=")), "20")
    macros: dict[str, object] = {
        "__CUDA_ARCH__": number * 10,
        "__CUDA_ARCH_LIST__": number * 10,
        "__CUDACC_VER_MAJOR__": major,
        "__CUDACC_VER_MINOR__": minor,
        "CUDART_VERSION": major * 1000 + minor * 10,
        "__cplusplus": f"{_YEARS.get(standard, _YEARS['20'])}L",
    }
    is_arm = platform.machine() == "aarch64"
    names = ["__aarch64__", "__CHAR_UNSIGNED__"] if is_arm else ["__x86_64__", "__x86_64", "__amd64__"]
    if arch.endswith("a"):
        names.append(f"__CUDA_ARCH_FEAT_SM{number}_ALL")
    if not arch.isdigit() and version >= (12, 9):
        macros["__CUDA_ARCH_FAMILY_SPECIFIC__"] = number * 10
        macros |= {"__CUDA_ARCH_SPECIFIC__": number * 10} if arch.endswith("a") else {}
    macros |= dict.fromkeys([*names, *(name for flag, name in MACROS_OF_BOTH_HALVES.items() if flag in flags)], 1)
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def overloads(words: set[str]) -> str:
    """Returns the lines that follow c.h, for the math functions among these words."""
    found = [(macro, name) for macro, names in _MATH.items() for name in names.split() if name in words]
    lines = [f"{macro}({name})" for macro, name in found if macro]
    floats = [f"{name}f" for names in _MATH.values() for name in names.split() if f"{name}f" in words]
    usings = (f"using ::{name};" for name in (*(name for _, name in found), *floats) if "std" in words)
    return "\n".join([*lines, "namespace std {", *usings, "}"])


def opens_std(texts: list[str]) -> bool:
    return any(texts[index + 1 : index + 3] == ["std", ";"] for index, text in enumerate(texts) if text == "namespace")


def from_libcudacxx(texts: list[str]) -> str:
    """Declares those names in std that the code has and libcu++ alone supplies. Reaching one brings its header."""
    is_open = opens_std(texts)
    qualified = {texts[at + 2] for at, text in enumerate(texts[:-2]) if text == "std" and texts[at - 1] != "::"}
    candidates = qualified | {text for index, text in enumerate(texts[:-1]) if is_open and texts[index + 1] == "<"}
    supplied = sorted(filter(header_of, candidates))
    usings = (_ARRAY if name == "array" else f"using jit_kernel_libcudacxx::{name};" for name in supplied)
    return "".join(f"namespace std {{ {using} }}\n" for using in usings)


def header_of(name: str) -> str | None:
    return next((f"cuda/std/{header}" for header, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), None)


def adapted(tokens: Iterable[Token]) -> list[Token]:
    """Renames the functions that c.h replaces, unless they are a library's own."""
    result: list[Token] = []
    for token in tokens:
        if token.text == "register":  # which nvcc only warns of
            continue
        if token.text in _NAMES and not _IN_LIBRARY.search(" ".join(each.text for each in result[-4:])):
            token = Token(_NAMES[token.text], token.space, token.place)
        result.append(token)
    return result
