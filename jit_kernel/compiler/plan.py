"""Writes the ninja file that builds a shared library."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..specs.spec import CUBIN, CXX_FLAGS, LIBRARY, LINK_FLAGS, NVCC_FLAGS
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


class Plan:
    def __init__(self, space: Workspace) -> None:
        assert space.tools.cxx
        self._space, self._cxx = space, space.tools.cxx.command
        self._steps = ["rule run\n  command = $words\n  description = $out\n"]

    def write(self) -> None:
        """A spec's cubin is there already."""
        space, spec = self._space, self._space.spec
        objects = []
        for unit in self._units(spec.cpp_files, spec.cpp_sources, spec.cpp_wrappers, "cc"):
            words = [*self._cxx, "-c", *CXX_FLAGS, *space.compile_words(unit, f"{unit}.o")]
            objects.append(self._step(f"{unit}.o", [unit], words))
        if nvcc := space.tools.nvcc:
            for unit in self._units(spec.cuda_files, spec.cuda_sources, spec.cuda_wrappers, "cu"):
                words = space.nvcc_command(nvcc, ["-c", *NVCC_FLAGS], space.other_flags(nvcc))
                words += space.compile_words(unit, f"{unit}.o", nvcc)
                objects.append(self._step(f"{unit}.o", [unit], words))
        self._link(objects)
        space.write("build.ninja", "\n".join(self._steps))

    def _step(self, output: str, inputs: Sequence[str], words: Sequence[str]) -> str:
        command = shlex.join(words).replace("$", "$$")
        self._steps.append(f"build {output}: run {' '.join(inputs)}\n  words = {command}\n")
        return output

    def _units(
        self, files: Sequence[Path], sources: Sequence[str], wrappers: Sequence[tuple[str, str]], suffix: str
    ) -> list[str]:
        """One translation unit for them all if they are headers, else one for each."""
        bodies = self._space.includes(files, sources, suffix)
        if bodies and self._space.spec.header_only:
            exports = [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({code}));\n" for name, code in wrappers]
            headers = [f"#include <tvm/ffi/{header}>\n" for header in _WRAPPER_HEADERS if wrappers]
            bodies = ["".join(headers + bodies + exports)]
        return [self._space.write(f"unit{index}.{suffix}", body) for index, body in enumerate(bodies)]

    def _link(self, objects: list[str]) -> None:
        # tvm-ffi's symbols stay undefined and cudart is static, so the library names no path.
        space, spec, inputs = self._space, self._space.spec, list(objects)
        words = [*self._cxx, *LINK_FLAGS, *objects, "-o", LIBRARY]
        if spec.has_device_code:
            words.append(space.write("embed.s", _EMBED_CUBIN))
            inputs.append(CUBIN)
        for option, value in spec.link_options():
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
        self._step(LIBRARY, inputs, [*words, *(["-ldl", "-lpthread"] if spec.arch or spec.builtin else [])])
