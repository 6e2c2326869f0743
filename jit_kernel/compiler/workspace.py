"""A build folder, and the compilers' words for a spec.

nvcc hands its arguments to a shell and splits them at commas, and ninja cannot spell every path.
So an awkward folder appears only as a symlink with a plain name, and macros only in a header.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..ffi import tvm_ffi
from ..specs.flags import MACRO_OPTIONS, SEARCH_OPTIONS, Options, macro_lines, values_of
from ..specs.folders import python_folder, torch_folders
from ..specs.spec import ExtensionSpec, LibrarySpec, ObjectSpec, SourceCode, Spec
from .toolchain import Cuda, Toolchain

SHELL_SPECIAL = re.compile(r"""[$`"'\\;&|<>()*?\s]""")

PLAIN = re.compile(r"[\w./+-]+", re.ASCII)
_ALIAS = re.compile(r"(?<![\w/])(?:\./)?(in\d+)(?=/)")

_WRAPPER_HEADERS = ("container/tensor.h", "extra/c_env_api.h", "function.h")

KeepSource = Callable[[str, bytes], Path]


class Workspace:
    def __init__(self, spec: Spec, tools: Toolchain, folder: Path, keep_source: KeepSource | None = None) -> None:
        """`keep_source(name, text)` gives a source a file that outlives the build, for line tables to point at."""
        self.spec, self.tools, self.folder = spec, tools, folder
        self.kept_sources: set[str] = set()
        self.keep_source = keep_source
        self._aliases: dict[str, str] = {}

    def with_real_paths(self, text: str) -> str:
        """Undo the aliases in a path or in compiler output."""
        folders = {alias: folder for folder, alias in self._aliases.items()}
        return _ALIAS.sub(lambda match: folders.get(match[1], match[0]), text)

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_bytes(os.fsencode(text))
        return name

    def spell(self, folder: str | Path, plain: re.Pattern[str] = PLAIN) -> str:
        """Returns the folder as it is if `plain` matches it, and else its alias."""
        folder = os.fspath(folder)
        if plain.fullmatch(folder):
            return folder
        if folder not in self._aliases:
            self._aliases[folder] = f"in{len(self._aliases)}"
            (self.folder / self._aliases[folder]).symlink_to(folder)
        return self._aliases[folder]

    def include(self, file: Path, plain: re.Pattern[str] = PLAIN) -> str:
        name = f"{self.spell(file.parent, plain)}/{file.name}"
        return f"#include <{name}>\n" if '"' in name else f'#include "{name}"\n'

    def source_files(self, sources: Sequence[str], suffix: str) -> list[str]:
        """Writes them, and returns their names in the folder, or the paths at which they are kept."""
        files = []
        for name, text in zip(self.spec.names_of_texts(sources, suffix), sources, strict=True):
            if self.keep_source:
                files.append(str(self.keep_source(name, text.encode())))
                self.kept_sources.add(os.path.realpath(files[-1]))
            else:
                (self.folder / name).write_bytes(text.encode())
                files.append(name)
        return files

    def includes(
        self, files: Sequence[Path], sources: Sequence[str], suffix: str, plain: re.Pattern[str] = PLAIN
    ) -> list[str]:
        """Returns an #include line for each file and source."""
        paths = [*files, *map(Path, self.source_files(sources, suffix))]
        return [self.include(path, plain) if path.is_absolute() else f'#include "{path}"\n' for path in paths]

    def units(self, code: SourceCode, suffix: str) -> list[str]:
        """Writes one translation unit for all of a library's sources if they are headers, and else one for each."""
        assert isinstance(self.spec, LibrarySpec)
        bodies = self.includes(code.files, code.texts, suffix)
        if bodies and self.spec.header_only:
            exports = [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({function}));\n" for name, function in code.wrappers]
            headers = [f"#include <tvm/ffi/{header}>\n" for header in _WRAPPER_HEADERS if exports]
            bodies = ["".join(headers + bodies + exports)]
        return [self.write(f"unit{index}.{suffix}", body) for index, body in enumerate(bodies)]

    def system_folders(self) -> list[str]:
        """Lists the folders whose headers count as a part of the toolchain."""
        if isinstance(self.spec, ObjectSpec):
            own = list(self.spec.system_paths)
        elif isinstance(self.spec, ExtensionSpec):
            own = [*torch_folders(), python_folder()]
        else:
            own = [tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()]
        return list(dict.fromkeys(map(str, [*own, *self.tools.cuda_include_dirs])))

    def preamble(self, options: Options) -> str:
        """Returns the macros and forced includes among the flags, as source text."""
        return macro_lines(options) + "".join(self.include(Path(path)) for path in values_of(options, "-include"))

    def folder_flags(self, options: Options, *, for_nvcc: bool, system: Sequence[str] = ()) -> list[str]:
        """Returns the search path of g++ or nvcc: the user's folders, then tvm-ffi's, the toolkit's and `system`."""
        words = ["-I."]
        for option, value in options:
            if option in SEARCH_OPTIONS and system and os.path.realpath(value) in system:
                continue
            if option == "-I" or (for_nvcc and option in SEARCH_OPTIONS):
                words.append(f"-I{self.spell(value)}")
            elif option not in ("", *MACRO_OPTIONS, "-include"):
                words += [option, self.spell(value)]
        toolkit = map(str, self.tools.nvcc.include_dirs if for_nvcc and self.tools.nvcc else ())  # nvcc needs its own
        folders = dict.fromkeys([*toolkit, *self.system_folders(), *system])
        return words + [word for folder in folders for word in ("-isystem", self.spell(folder))]

    def cuda_options_for(self, compiler: Cuda) -> Options:
        """Leaves out the flags that only save time, where they would fail or cost some."""
        helps = {
            "--minimal": compiler.kind == "NVRTC" and compiler.version >= (12, 4),
            "--split-compile=4": compiler.version >= (12, 8) and self.tools.split_compile,
        }
        return tuple(option for option in self.spec.cuda_options if helps.get(option.value, True))

    def compile_words(self, unit: str, options: Options, *, for_nvcc: bool) -> list[str]:
        """The unit comes last: a flag that lacks its value then swallows it and fails, rather than one of ours."""
        macros = self.write(f"{unit}.macros.h", self.preamble(options))
        ours = ["-include", macros, "-MMD", "-MF", f"{unit}.d", "-o", f"{unit}.o"]
        return [*self.folder_flags(options, for_nvcc=for_nvcc), *ours, *values_of(options, ""), unit]

    def nvcc_command(self, nvcc: Cuda, fixed: Sequence[str], flags: Sequence[str]) -> list[str]:
        """Returns the command's start, up to the user's `flags`, which are checked here."""
        if unsafe := [flag for flag in flags if SHELL_SPECIAL.search(flag)]:
            raise ValueError(
                f"nvcc would hand the flag {unsafe[0]!r} to a shell; give one word per flag, and paths as -I, "
                "macros as -D"
            )
        host, cxx = [], self.tools.cxx
        names_host = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in flags)
        if cxx and len(cxx.command) == 1 and not names_host:
            compiler = Path(cxx.command[0])
            host = ["-ccbin", os.path.join(".", self.spell(compiler.parent), compiler.name)]
        target = f"-gencode=arch=compute_{self.spec.arch},code=sm_{self.spec.arch}"
        return [str(nvcc.path), *fixed, target, *host]
