"""Writes the #include lines that NVRTC gets, and leaves out the headers that the device code does not use."""

import re
from collections.abc import Iterable

from .preprocess import Include, LearnedMacros
from .tokens import Directive, Token, spelled

_LEARNED = re.compile(r'jit_kernel_learned (\d+) (\w+) = ([^"]*?) ;')  # in the message, not in its echo of the line

_FOR_THE_HOST = r"cub/device/.*|cutlass/util/.*"
# For a header, what a name from it looks like. Any other header is always read.
_IN_USE = {
    r"cuda_(fp|bf)\d+\.h": r"(?i:.*(half|bfloat|bf16|fp16|_fp[468]).*)",
    r"cuda\.h|cudaTypedefs\.h": r"CU[a-z_]\w+|cuuint\w+",
    r"cooperative_groups.*": "cooperative_groups",
    r"mma\.h": "nvcuda",
    r"curand.*": r"curand\w+",
    _FOR_THE_HOST: "",
    r"cub/.*": r"cub|CUB_\w+",
    r"thrust/iterator/.*": r"thrust|\w+_iterator",  # of which a symbol may name the class in libcu++
    r"thrust/.*": "thrust",
    r"(cutlass|cute)/.*": r"cutlass|cute|CUT(LASS|E)_\w+",
}
_LIGHT = re.compile(r"(cuda_(fp|bf)\d+|cuda|math_constants|mma)\.h")
_64_BIT_KINDS = ("64", "ptr", "max", "_least64", "_fast16", "_fast32", "_fast64")
_64_BIT_TYPES = [f"{sign}int{kind}_t" for sign in ("", "u") for kind in _64_BIT_KINDS]
_USE_OURS = " ".join(f"using ::{name};" for name in _64_BIT_TYPES)
_PREAMBLE = """
#define JIT_KERNEL_LONG_INT64
#define JIT_KERNEL_QUOTE(...) #__VA_ARGS__
#define JIT_KERNEL_VALUE(...) JIT_KERNEL_QUOTE(__VA_ARGS__)
"""
# The host makes each of those a long. Under NVRTC, libcu++ would make some a long long, and some narrower.
_WITH_THE_HOSTS_TYPES = "\n".join(
    [
        "#include <stdint.h>",
        *(f"typedef {'unsigned ' * name.startswith('u')}long {name};" for name in _64_BIT_TYPES),
        "#if __has_include(<cuda/std/cstdint>)",
        *(f"#define {name} jit_kernel_unused_{name}" for name in _64_BIT_TYPES),
        "#include <cuda/std/cstdint>",
        *(f"#undef {name}" for name in _64_BIT_TYPES),
        "#ifdef _CCCL_BEGIN_NAMESPACE_CUDA_STD",
        f"_CCCL_BEGIN_NAMESPACE_CUDA_STD {_USE_OURS} _CCCL_END_NAMESPACE_CUDA_STD",
        "#else",
        f"_LIBCUDACXX_BEGIN_NAMESPACE_STD {_USE_OURS} _LIBCUDACXX_END_NAMESPACE_STD",
        "#endif",
        "namespace jit_kernel_libcudacxx = ::cuda::std;",
        "#endif\n",
    ]
)


def _parts_of_cub(names: set[str]) -> list[str]:
    """cub/cub.cuh also has the algorithms for the host, which NVRTC refuses."""
    parts = ["util_type", "util_ptx", "thread/thread_operators"]
    for name in sorted(names):
        if found := re.fullmatch(r"(Block|Warp|Thread)[A-Z]\w+|\w+(Iterator)", name):
            snake_case = re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
            parts.append(f"{(found[1] or found[2]).lower()}/{snake_case}")
    return [f"#if __has_include(<cub/{part}.cuh>)\n#include <cub/{part}.cuh>\n#endif" for part in parts]


def _is_used(header: str, names: set[str]) -> bool:
    pattern = next((uses for headers, uses in _IN_USE.items() if re.fullmatch(headers, header)), None)
    return pattern is None or any(map(re.compile(pattern).fullmatch, filter(None, names)))


def _lines(include: Include, names: set[str]) -> str:
    """The user's macros hold only inside the header, since the code around it is expanded already."""
    lines = [f"#undef {macro.name}\n#define {spelled(macro.definition)}" for macro in include.macros]
    reading = ["#include <cub/version.cuh>", *_parts_of_cub(names)] if include.name == "cub/cub.cuh" else [include.text]
    reading = [f"#line {include.place.line}", *reading]
    # These declare 64-bit types of their own.
    is_clashing = re.match("cuda_(pipeline|awbarrier)|cooperative_groups/memcpy_async", include.name)
    if is_clashing and include.name.startswith("cooperative"):  # the rest of it must see ours
        lines.append("#include <cooperative_groups.h>")
    renamed = ("uint64_t", "uintptr_t") if is_clashing else ()
    lines += [*(f"#define {name} jit_kernel_its_{name}" for name in renamed), *reading]
    lines += [f"#undef {name}" for name in renamed]
    lines += [f"#undef {macro.name}" for macro in include.macros if not macro.name.startswith("_")]
    for name in sorted(include.assumed):
        report = f'static_assert(false, "jit_kernel_learned {include.number} {name} = " JIT_KERNEL_VALUE({name}) " ;");'
        lines += [f"#ifdef {name}", report, "#endif"]
    if include.assumed:  # a missing header ends the compile at once, which could else take as long as a real one
        is_wrong = " || ".join(f"defined({name})" for name in sorted(include.assumed))
        lines += [f"#if {is_wrong}", 'static_assert(true, "");', "#include <jit_kernel_stop>", "#endif"]
    return "\n".join(lines)


def with_first_learned(learned_macros: LearnedMacros, log: str) -> LearnedMacros | None:
    """Returns None if every guess was right. After the first wrong one may come code that nvcc would never see."""
    found = [(int(number), name, value) for number, name, value in _LEARNED.findall(log)]
    if not found:
        return None
    first = min(found)[0]
    macros = {name: value for number, name, value in found if number == first}
    earlier = {number: each for number, each in learned_macros.items() if number < first}
    return {**earlier, first: {**learned_macros.get(first, {}), **macros}}


def resolve(tokens: list[Token], names: set[str], more: Iterable[str]) -> tuple[str, list[Token], bool]:
    """Returns what must come first, the tokens with their includes written out, and whether all headers are light ones.

    `more` are headers that our stand-ins need.
    """
    includes, first = [token for token in tokens if isinstance(token, Include)], sorted(set(more))
    used = {name for name in {each.name for each in includes} if _is_used(name, names)}
    checked = [index for index, each in enumerate(includes) if each.is_tested]
    defining = includes[: max(checked, default=-1) + 1]  # any of them may define a macro that a condition tests
    used.update(each.name for each in defining if not re.fullmatch(_FOR_THE_HOST, each.name))
    is_light = not first and all(map(_LIGHT.fullmatch, used))
    if not is_light:  # libraries look for the half types
        used.update(each.name for each in includes if _LIGHT.fullmatch(each.name))
    written = [
        Directive(_lines(token, names), "", token.place) if isinstance(token, Include) else token
        for token in tokens
        if not isinstance(token, Include) or token.name in used or token.is_tested
    ]
    head = _PREAMBLE + ("" if is_light else _WITH_THE_HOSTS_TYPES) + "".join(f"#include <{name}>\n" for name in first)
    return head, written, is_light
