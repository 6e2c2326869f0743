"""Writes the ninja file that builds a shared library."""

import shlex
from collections.abc import Sequence

from ..specs.flags import values_of
from ..specs.spec import CUBIN, CXX_FLAGS, LIBRARY, LINK_FLAGS, NVCC_FLAGS, LibrarySpec, RuntimeSpec, SourceCode
from .workspace import Workspace

_WRAPPER_HEADERS = ("container/tensor.h", "extra/c_env_api.h", "function.h")
_EMBED_CUBIN = f"""\
.section .rodata
.balign 64
.globl jit_kernel_cubin
.hidden jit_kernel_cubin
jit_kernel_cubin:
.incbin "{CUBIN}"
.section .note.GNU-stack,"",%progbits
"""


class NinjaFile:
    def __init__(self, space: Workspace, spec: LibrarySpec) -> None:
        assert space.tools.cxx
        self._space, self._spec, self._cxx = space, spec, space.tools.cxx.command
        self._steps = ["rule run\n  command = $words\n  description = $out\n"]

    def write(self) -> None:
        """The spec's cubin must be there already."""
        space, spec = self._space, self._spec
        objects = []
        for unit in self._units(spec.cpp, "cc"):
            words = [*self._cxx, "-c", *CXX_FLAGS, *space.compile_words(unit, spec.cxx_options, for_nvcc=False)]
            objects.append(self._step(f"{unit}.o", [unit], words))
        if nvcc := space.tools.nvcc:
            options = space.cuda_options_for(nvcc)
            for unit in self._units(spec.cuda, "cu"):
                words = space.nvcc_command(nvcc, ["-c", *NVCC_FLAGS], values_of(options, ""))
                words += space.compile_words(unit, options, for_nvcc=True)
                objects.append(self._step(f"{unit}.o", [unit], words))
        self._link(objects)
        space.write("build.ninja", "\n".join(self._steps))

    def _step(self, output: str, inputs: Sequence[str], words: Sequence[str]) -> str:
        command = shlex.join(words).replace("$", "$$")
        self._steps.append(f"build {output}: run {' '.join(inputs)}\n  words = {command}\n")
        return output

    def _units(self, code: SourceCode, suffix: str) -> list[str]:
        """Writes one translation unit for all the sources if they are headers, and else one for each."""
        bodies = self._space.includes(code.files, code.texts, suffix)
        if bodies and self._spec.header_only:
            exports = [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({function}));\n" for name, function in code.wrappers]
            headers = [f"#include <tvm/ffi/{header}>\n" for header in _WRAPPER_HEADERS if exports]
            bodies = ["".join(headers + bodies + exports)]
        return [self._space.write(f"unit{index}.{suffix}", body) for index, body in enumerate(bodies)]

    def _link(self, objects: list[str]) -> None:
        # tvm-ffi's symbols stay undefined and cudart is static, so the library names no path.
        space, spec, inputs = self._space, self._spec, list(objects)
        words = [*self._cxx, *LINK_FLAGS, *objects, "-o", LIBRARY]
        if spec.device:
            words.append(space.write("embed.s", _EMBED_CUBIN))
            inputs.append(CUBIN)
        for option, value in spec.link_flags:
            if (option, value) == ("", "-lcuda"):
                inputs.append("libcuda.so")
                words += ["-Wl,--push-state,--no-as-needed", "libcuda.so", "-Wl,--pop-state"]
            else:
                words.append(value if option == "file" else option + value)
        if "libcuda.so" in inputs:  # an empty stand-in, since the machine that builds may have no driver
            empty = space.write("driver.cc", "")
            self._step(
                "libcuda.so", [empty], [*self._cxx, "-shared", "-Wl,-soname,libcuda.so.1", empty, "-o", "libcuda.so"]
            )
        if nvcc := space.tools.nvcc:
            words += [*(f"-L{space.spell(folder)}" for folder in nvcc.library_dirs), "-lcudart_static", "-lrt"]
        if spec.arch or isinstance(spec, RuntimeSpec):
            words += ["-ldl", "-lpthread"]
        self._step(LIBRARY, inputs, words)
