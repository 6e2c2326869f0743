"""Writes the ninja file that builds a shared library."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..specs import device_flags
from ..specs.flags import values_of
from ..specs.folders import torch_library
from ..specs.spec import CUBIN, LIBRARY, LINK_FLAGS, ExtensionSpec, LibrarySpec, RuntimeSpec
from .workspace import Workspace

_OF_TORCH = ("torch", "torch_python")
_BROUGHT_BY_THOSE = ("c10", "c10_cuda", "torch_cpu", "torch_cuda")
_EMBED_CUBIN = f"""\
.section .rodata
.balign 64
.globl jit_kernel_cubin
.hidden jit_kernel_cubin
jit_kernel_cubin:
.incbin "{CUBIN}"
.section .note.GNU-stack,"",%progbits
"""


class Prebuilt(NamedTuple):
    """What jit_kernel/compiler/halves.py has built."""

    objects: Mapping[str, str] = {}  # by unit
    link_words: Sequence[str] = ()


class NinjaFile:
    def __init__(self, space: Workspace, spec: LibrarySpec, prebuilt: Prebuilt) -> None:
        assert space.tools.cxx
        self._space, self._spec, self._prebuilt, self._cxx = space, spec, prebuilt, space.tools.cxx.command
        self._steps = ["rule run\n  command = $words\n  description = $out\n"]

    def write(self) -> None:
        """The spec's cubin must be there already."""
        space, spec, done = self._space, self._spec, self._prebuilt.objects
        objects = [done.get(unit) or self._with_cxx(unit) for unit in space.units(spec.cpp, "cc")]
        objects += (done.get(unit) or self._with_nvcc(unit) for unit in space.units(spec.cuda, "cu"))
        self._link(objects)
        space.write("build.ninja", "\n".join(self._steps))

    def _with_cxx(self, unit: str) -> str:
        words = self._space.compile_words(unit, self._spec.cxx_options, for_nvcc=False)
        return self._step(f"{unit}.o", [unit], [*self._cxx, "-c", *self._spec.fixed_cxx_flags, *words])

    def _with_nvcc(self, unit: str) -> str:
        space, nvcc = self._space, self._space.tools.nvcc
        assert nvcc
        options = space.cuda_options_for(nvcc)
        if isinstance(self._spec, ExtensionSpec):
            options = device_flags.without_targets(options)
        words = space.nvcc_command(nvcc, ["-c", *self._spec.fixed_nvcc_flags], values_of(options, ""))
        return self._step(f"{unit}.o", [unit], words + space.compile_words(unit, options, for_nvcc=True))

    def _step(self, output: str, inputs: Sequence[str], words: Sequence[str]) -> str:
        command = shlex.join(words).replace("$", "$$")
        self._steps.append(f"build {output}: run {' '.join(inputs)}\n  words = {command}\n")
        return output

    def _library_dirs(self) -> list[Path]:
        tools = self._space.tools
        beside = (folder for each in tools.cuda_include_dirs for folder in sorted(each.parent.glob("lib*")))
        own = tools.nvcc.library_dirs if tools.nvcc and not tools.nvrtc else ()
        return [folder for folder in dict.fromkeys([*own, *beside]) if folder.is_dir()]

    def _findable(self, word: str) -> str:
        """NVIDIA's wheels have their libraries only under versioned names."""
        for folder in self._library_dirs() if word.startswith("-lcu") else ():
            if found := sorted(folder.glob(f"lib{word[2:]}.so*")):
                return f"-l:{found[0].name}"
        return word

    def _torch_words(self) -> list[str]:
        """Two small libraries bring all the others, which would take the linker longer to read than all else."""
        is_strict = any(re.search(r"undefined|\bdefs\b|zdefs", value) for _, value in self._spec.link_flags)
        names = (*_BROUGHT_BY_THOSE * is_strict, *_OF_TORCH)
        found = {name: path.parent for name in names if (path := torch_library(name))}
        folders = (f"-L{self._space.spell(each)}" for each in dict.fromkeys(found.values()))
        return [*folders, "-Wl,--push-state,--no-as-needed", *(f"-l{name}" for name in found), "-Wl,--pop-state"]

    def _runtime_words(self) -> list[str]:
        """CUDA 12's wheel has only the shared runtime. A CUDA torch has loaded that, wherever it lies by then."""
        has_static = any((folder / "libcudart_static.a").is_file() for folder in self._library_dirs())
        shared = self._findable("-lcudart")
        return ["-lcudart_static", "-lrt"] if has_static or shared == "-lcudart" else [shared]

    def _link(self, objects: list[str]) -> None:
        # tvm-ffi's symbols stay undefined and cudart is static or torch's, so the library names no path.
        space, spec, inputs = self._space, self._spec, list(objects)
        words = [*self._cxx, *LINK_FLAGS, *objects, *self._prebuilt.link_words, "-o", LIBRARY]
        if spec.device:
            words.append(space.write("embed.s", _EMBED_CUBIN))
            inputs.append(CUBIN)
        for option, value in spec.link_flags:
            if spec.emulated and value in ("-lcuda", "-lcudart"):
                continue
            if (option, value) == ("", "-lcuda"):
                inputs.append("libcuda.so")
                words += ["-Wl,--push-state,--no-as-needed", "libcuda.so", "-Wl,--pop-state"]
            else:
                words.append(value if option == "file" else self._findable(option + value))
        if "libcuda.so" in inputs:  # an empty stand-in, since the machine that builds may have no driver
            empty = space.write("driver.cc", "")
            self._step(
                "libcuda.so", [empty], [*self._cxx, "-shared", "-Wl,-soname,libcuda.so.1", empty, "-o", "libcuda.so"]
            )
        words += (f"-L{space.spell(folder)}" for folder in self._library_dirs())
        if isinstance(spec, ExtensionSpec):  # it shares CUDA's runtime with torch, which then sees its errors
            words += self._torch_words()
            words += [self._findable("-lcudart")] if spec.calls_cuda and not spec.emulated else []
        elif spec.calls_cuda and not spec.emulated:
            words += self._runtime_words()
        if spec.arch or isinstance(spec, RuntimeSpec):
            words += ["-ldl", "-lpthread"]
        self._step(LIBRARY, inputs, words)
