"""Writes a build folder: generated sources and the ninja file.

nvcc hands its arguments to a shell and splits them at commas, and ninja cannot spell every path.
So users' folders appear only as symlinks with plain names, and their macros only in a header.
"""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..ffi import tvm_ffi
from .spec import CXX_FLAGS, DEVICE_FLAGS, LINK_FLAGS, NVCC_FLAGS, Option, Spec
from .toolchain import Cuda, Toolchain

LIBRARY = "module.so"
SHELL_SPECIAL = re.compile(r"""[$`"'\\;&|<>()*?\s]""")

_NVRTC_MAIN = Path(__file__).absolute().with_name("nvrtc_main.py")
_ALIAS = re.compile(r"(?<![\w/])(?:\./)?(in\d+)(?=/)")
_EMBED_CUBIN = """\
.section .rodata
.balign 64
.globl jit_kernel_cubin
.hidden jit_kernel_cubin
jit_kernel_cubin:
.incbin "device.cubin"
.section .note.GNU-stack,"",%progbits
"""


class Plan:
    def __init__(self, spec: Spec, tools: Toolchain, folder: Path) -> None:
        self._spec, self._tools, self._folder = spec, tools, folder
        self._aliases: dict[str, str] = {}
        self._steps = ["rule run\n  command = $words\n  description = $out\n"]
        self._gencode = f"-gencode=arch=compute_{spec.arch},code=sm_{spec.arch}"

    def write(self) -> None:
        spec = self._spec
        embedded = [self._compile_device(self._tools.device)] if self._tools.device else []
        objects = [self._compile_cpp(unit) for unit in self._units(spec.cpp_files, spec.cpp_wrappers, "cc")]
        if nvcc := self._tools.nvcc:
            units = self._units(spec.cuda_files, spec.cuda_wrappers, "cu")
            objects += [self._run_nvcc(nvcc, unit, f"{unit}.o", ["-c", *NVCC_FLAGS]) for unit in units]
        self._link(objects, embedded)
        self._file("build.ninja", "\n".join(self._steps))

    def with_real_paths(self, text: str) -> str:
        """Undo the aliases in a path or in compiler output."""
        folders = {alias: folder for folder, alias in self._aliases.items()}
        return _ALIAS.sub(lambda match: folders.get(match[1], match[0]), text)

    def _file(self, name: str, text: str) -> str:
        (self._folder / name).write_bytes(os.fsencode(text))
        return name

    def _alias(self, folder: str | Path) -> str:
        folder = os.fspath(folder)
        if folder not in self._aliases:
            self._aliases[folder] = f"in{len(self._aliases)}"
            (self._folder / self._aliases[folder]).symlink_to(folder)
        return self._aliases[folder]

    def _include(self, file: Path) -> str:
        name = f"{self._alias(file.parent)}/{file.name}"
        return f"#include <{name}>\n" if '"' in name else f'#include "{name}"\n'

    def _step(self, output: str, inputs: Sequence[str], words: Sequence[str]) -> str:
        command = shlex.join(words).replace("$", "$$")
        self._steps.append(f"build {output}: run {' '.join(inputs)}\n  words = {command}\n")
        return output

    def _preamble(self, *, cuda: bool) -> str:
        lines = []
        options = self._spec.options(cuda=cuda)
        for option, value in options:
            if option in ("-D", "-U"):
                name, equals, body = value.partition("=")
                lines.append(f"#undef {name.partition('(')[0]}\n")
                if option == "-D":
                    lines.append(f"#define {name} {body if equals else 1}\n\n")
        return "".join(lines + [self._include(Path(value)) for option, value in options if option == "-include"])

    def _units(self, files: Sequence[Path], wrappers: Sequence[tuple[str, str]], suffix: str) -> list[str]:
        """One translation unit for all files if they are headers, else one for each."""
        bodies = [self._include(file) for file in files]
        if files and self._spec.header_only:
            exports = [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({code}));\n" for name, code in wrappers]
            ffi = ["#include <tvm/ffi/container/tensor.h>\n#include <tvm/ffi/function.h>\n"] if wrappers else []
            bodies = ["".join(ffi + bodies + exports)]
        return [self._file(f"unit{index}.{suffix}", body) for index, body in enumerate(bodies)]

    def _flags(self, options: list[Option], *, cuda: bool) -> list[str]:
        words = ["-I."]
        for option, value in options:
            if not option:
                words.append(value)
            elif option == "-I" or (cuda and option in ("-isystem", "-iquote", "-idirafter")):
                words.append(f"-I{self._alias(value)}")
            elif option not in ("-D", "-U", "-include"):
                words += [option, self._alias(value)]
        return words

    def _cuda_flags(self, compiler: Cuda) -> list[str]:
        # These only save time, so they are left out where they would fail or cost some.
        helps = {
            "--minimal": compiler.kind == "NVRTC" and compiler.version >= (12, 4),
            "--split-compile=4": compiler.version >= (12, 8) and not self._spec.crowded,
        }
        return [flag for flag in self._flags(self._spec.options(cuda=True), cuda=True) if helps.get(flag, True)]

    def _system_includes(self) -> list[str]:
        toolkit = self._tools.nvcc.include_dirs if self._tools.nvcc else ()
        folders = (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path(), *toolkit)
        return [word for folder in dict.fromkeys(map(str, folders)) for word in ("-isystem", self._alias(folder))]

    def _files(self, unit: str, output: str, *, cuda: bool) -> list[str]:
        macros = self._file(f"{unit}.macros.h", self._preamble(cuda=cuda))
        return ["-include", macros, "-MMD", "-MF", f"{unit}.d", unit, "-o", output]

    def _compile_cpp(self, unit: str) -> str:
        flags = [*CXX_FLAGS, *self._flags(self._spec.options(cuda=False), cuda=False), *self._system_includes()]
        words = [*self._tools.cxx.command, "-c", *flags, *self._files(unit, f"{unit}.o", cuda=False)]
        return self._step(f"{unit}.o", [unit], words)

    def _run_nvcc(self, nvcc: Cuda, unit: str, output: str, fixed: list[str]) -> str:
        flags = self._cuda_flags(nvcc)
        if unsafe := [flag for flag in flags if SHELL_SPECIAL.search(flag)]:
            raise ValueError(
                f"nvcc would hand the flag {unsafe[0]!r} to a shell; give one word per flag, and paths as -I, "
                "macros as -D"
            )
        host = []
        if len(self._tools.cxx.command) == 1 and not any(f.startswith(("-ccbin", "--compiler-bindir")) for f in flags):
            compiler = Path(self._tools.cxx.command[0])
            host = ["-ccbin", f"./{self._alias(compiler.parent)}/{compiler.name}"]
        files = self._files(unit, output, cuda=True)
        words = [str(nvcc.path), *fixed, self._gencode, *host, *flags, *self._system_includes(), *files]
        return self._step(output, [unit], words)

    def _compile_device(self, compiler: Cuda) -> str:
        body = "".join(map(self._include, self._spec.device_files))
        if compiler.kind == "nvcc":
            return self._run_nvcc(compiler, self._file("device.cu", body), "device.cubin", ["-cubin", *DEVICE_FLAGS])
        unit = self._file("device.cu", self._preamble(cuda=True) + body)
        flags = self._cuda_flags(compiler) + [f"-I{self._alias(folder)}" for folder in compiler.include_dirs]
        if compiler.version >= (12, 9):
            flags.append("--no-cache")  # for a cache of its own it would start the CUDA driver
        driver = [sys.executable, "-I", "-S", "-B", str(_NVRTC_MAIN), str(compiler.path), unit, "device.cubin"]
        return self._step("device.cubin", [unit], [*driver, f"-arch=sm_{self._spec.arch}", *DEVICE_FLAGS, *flags])

    def _link(self, objects: list[str], embedded: list[str]) -> None:
        # tvm-ffi's symbols stay undefined and cudart is static, so the library names no path.
        words = [*self._tools.cxx.command, *LINK_FLAGS, *objects, "-o", LIBRARY]
        if embedded:
            words.append(self._file("embed.s", _EMBED_CUBIN))
        words += [value if option == "file" else option + value for option, value in self._spec.link_options()]
        if nvcc := self._tools.nvcc:
            words += [*(f"-L{self._alias(folder)}" for folder in nvcc.library_dirs), "-lcudart_static", "-lrt"]
        self._step(LIBRARY, objects + embedded, [*words, *(["-ldl", "-lpthread"] if self._spec.arch else [])])
