"""Answers an installed library as it is imported. Libraries name this module and `attach`, so both must stay."""

import ctypes
import os
import re
import sys
from pathlib import Path

from ..loader import embedded, host_halves, resolve
from ..loader.lazy_kernels import PackagedKernels
from ..once import cache_once
from ..specs.spec import LibrarySpec, SourceCode
from ..torch_bridge import gpu

_Configure = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
# The emulator's runtime has these beside the public functions. nvcc's objects call others, which then fail.
_INTERNAL = re.compile(r"__cuda(Register(FatBinary(End)?|Function|Var)|(Push|Pop)CallConfiguration)")
_FINDER = """\
#define DECLARE(name) void stand_in_##name() asm(#name);
#define FIND(name) if (!strcmp(wanted, #name)) return (void*)stand_in_##name;
FUNCTIONS(DECLARE)
extern "C" __attribute__((visibility("default"))) void* find(const char* wanted) {
  FUNCTIONS(FIND)
  return nullptr;
}
"""

_not_emulated: list[tuple[Path, int, str]] = []


@cache_once
def _emulated_runtime(names: str) -> int | None:
    """Returns the address of a function that looks up the emulator's stand-in for a function of CUDA's."""
    wanted = [each for each in names.split() if each.startswith("cuda") or _INTERNAL.fullmatch(each)]
    text = f"#define FUNCTIONS(X) {' '.join(f'X({name})' for name in wanted)}\n{_FINDER}"
    spec = LibrarySpec(("emulated runtime",), "90", cuda=SourceCode(texts=(text,)), header_only=False, emulated=True)
    library = host_halves.open_with_loader(resolve.resolve(spec, load=True).binary)[0]
    return ctypes.cast(library.find, ctypes.c_void_p).value


def _emulate(library: Path, configure: int, names: str) -> None:
    _Configure(configure)(host_halves.loader_for(PackagedKernels(library, emulated=True)), _emulated_runtime(names))
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(library):
            host_halves.watch_functions(module)


def attach(version: int, path: bytes, configure: int, names: str) -> None:
    """Tells a library how to have its kernels built. It asks CUDA nothing, since the process may yet fork.

    Args:
        version: The library's package format.
        configure: The address of its function that takes a `Loader`, and a way to find CUDA's functions.
        names: The functions of CUDA's runtime that it may call.
    """
    library = Path(os.fsdecode(path)).absolute()
    embedded.require_known_format(library, version)
    if gpu.is_emulating():
        _emulate(library, configure, names)
    else:
        _Configure(configure)(host_halves.loader_for(PackagedKernels(library, emulated=False)), None)
        _not_emulated.append((library, configure, names))


def emulate_all() -> None:
    """Hands the libraries that are loaded to the emulator, for good, unless there is a GPU for them."""
    while _not_emulated and not gpu.available():
        _emulate(*_not_emulated[-1])
        _not_emulated.pop()
