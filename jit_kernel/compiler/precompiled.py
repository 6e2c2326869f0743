"""Chooses the headers to precompile for a unit. All units that choose alike share one precompiled header."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..specs import folders

# All that it takes to bind functions of tensors. It compiles in a quarter of the time of torch/extension.h.
FOR_BINDINGS = ("ATen/core/Tensor.h", "torch/csrc/Exceptions.h", "torch/csrc/utils/pybind.h")
# What is precompiled for a source that includes one of these. Of torch's rows, only the first that applies counts.
_OF_TORCH: dict[str, tuple[str, ...]] = {
    r"torch/(extension|all|torch|python)\.h": ("torch/extension.h",),
    r"torch/script\.h": ("torch/script.h",),
    r"torch/types\.h": ("torch/types.h",),
    r"ATen/ATen\.h": ("ATen/ATen.h",),
    r"ATen/Functions\.h": ("ATen/Functions.h",),
    r"torch/csrc/utils/pybind\.h": FOR_BINDINGS,
    r"ATen/core/Tensor\.h": ("ATen/core/Tensor.h",),
    r"ATen/cuda/CUDAContext\.h": ("ATen/cuda/CUDAContext.h",),
}
_OF_TVM_FFI = ("tvm/ffi/container/tensor.h", "tvm/ffi/extra/c_env_api.h", "tvm/ffi/function.h")
_WITH_TVM_FFI = ("cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h", "algorithm", "ranges", "sstream")
# A folder of the user's with one of these could hide a header that is precompiled.
_TOP_NAMES = (
    "torch", "ATen", "c10", "pybind11", "Python.h", "tvm", "dlpack", "crt", "cuda/std", "cuda_fp16.h", "thrust",
)  # fmt: skip

_DIRECTIVE = re.compile(
    r'^[ \t]*#[ \t]*(?:include[ \t]*(?P<quote>[<"])(?P<header>[^>"\n]+)|(?:define|undef)[ \t]+(?P<macro>\w+)'
    r"|(?P<unknown>include|pragma[ \t]+(?:pack|GCC[ \t]+(?:visibility|target|optimize))))",
    re.MULTILINE,
)


class Choice(NamedTuple):
    headers: tuple[str, ...] = ()
    earlier_macros: frozenset[str] = frozenset()  # that the source may set before it includes the last of them


def _directives(text: str, folder: str, search: tuple[str, ...], seen: set[str]) -> Iterator[re.Match[str]]:
    """Gives them in order, through the user's headers and through every branch of a condition."""
    for found in _DIRECTIVE.finditer(text.replace("\\\n", "").removeprefix("\ufeff")):
        name = found["header"]
        path = folders.find(name, (folder, *search) if found["quote"] == '"' else search) if name else None
        if not path:
            yield found
        elif os.path.realpath(path) not in seen and not folders.LIBRARY.fullmatch(name):
            seen.add(os.path.realpath(path))
            with open(path, encoding="utf-8", errors="replace") as file:
                inner = file.read()
            yield from _directives(inner, os.path.dirname(path), search, seen)


def choose(unit: str, folder: str, search: Sequence[str]) -> Choice:
    """`unit` is the text that lies in `folder`, and `search` has the user's own include paths."""
    if any(os.path.exists(os.path.join(each, name)) for each in search for name in _TOP_NAMES):
        return Choice()
    directives = list(_directives(unit, folder, tuple(search), set()))
    included = [found["header"] or "" for found in directives]
    for pattern, headers in _OF_TORCH.items():
        if places := [at for at, name in enumerate(included) if re.fullmatch(pattern, name)][:1]:
            chosen = headers
            break
    else:
        places = [at for at, name in enumerate(included) if name.startswith("tvm/ffi/")][:1]
        if not places or not set(included) & {_OF_TVM_FFI[0], _OF_TVM_FFI[2]}:
            return Choice()
        extras = [name for name in _WITH_TVM_FFI if name in included]
        chosen, places = (*_OF_TVM_FFI, *extras), places + list(map(included.index, extras))
    earlier = directives[: max(places)]
    if any(found["unknown"] for found in earlier):
        return Choice()
    return Choice(chosen, frozenset(found["macro"] for found in earlier if found["macro"]))
