"""A build folder, and the compilers' words for a spec.

nvcc hands its arguments to a shell and splits them at commas, and ninja cannot spell every path.
So an awkward folder appears only as a symlink with a plain name, and macros only in a header.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..ffi import tvm_ffi
from ..specs.spec import SEARCH_OPTIONS, Option, Spec
from .toolchain import Cuda, Toolchain

SHELL_SPECIAL = re.compile(r"""[$`"'\\;&|<>()*?\s]""")

PLAIN = re.compile(r"[\w./+-]+", re.ASCII)
_ALIAS = re.compile(r"(?<![\w/])(?:\./)?(in\d+)(?=/)")

KeepSource = Callable[[str, bytes], Path]


def macro_lines(options: Iterable[Option]) -> str:
    """The -D and -U among them, as source text."""
    lines = []
    for option, value in options:
        if option in ("-D", "-U"):
            name, equals, body = value.partition("=")
            lines.append(f"#undef {name.partition('(')[0]}\n")
            if option == "-D":
                lines.append(f"#define {name} {body if equals else 1}\n\n")
    return "".join(lines)


def source_names(spec: Spec, sources: Sequence[str], suffix: str) -> list[str]:
    """A source in a string becomes a file named after the module, which diagnostics then name."""
    stem = re.sub(r"\W+", "_", spec.markers[0], flags=re.ASCII)[:60]
    return [f"{stem}.source{index or ''}.{suffix}" for index in range(len(sources))]


class Workspace:
    def __init__(self, spec: Spec, tools: Toolchain, folder: Path, keep_source: KeepSource | None = None) -> None:
        """`keep_source(name, text)` gives a source a file that outlives the build, for line tables to point at."""
        self.spec, self.tools, self.folder = spec, tools, folder
        self.kept_sources: set[str] = set()
        self._keep_source = keep_source
        self._aliases: dict[str, str] = {}

    def with_real_paths(self, text: str) -> str:
        """Undo the aliases in a path or in compiler output."""
        folders = {alias: folder for folder, alias in self._aliases.items()}
        return _ALIAS.sub(lambda match: folders.get(match[1], match[0]), text)

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_bytes(os.fsencode(text))
        return name

    def spell(self, folder: str | Path, plain: re.Pattern[str] = PLAIN) -> str:
        """The folder as it is if `plain` matches it, and else its alias."""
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
        for name, text in zip(source_names(self.spec, sources, suffix), sources, strict=True):
            if self._keep_source:
                files.append(str(self._keep_source(name, text.encode())))
                self.kept_sources.add(os.path.realpath(files[-1]))
            else:
                (self.folder / name).write_bytes(text.encode())
                files.append(name)
        return files

    def includes(
        self, files: Sequence[Path], sources: Sequence[str], suffix: str, plain: re.Pattern[str] = PLAIN
    ) -> list[str]:
        """An #include line for each."""
        paths = [*files, *map(Path, self.source_files(sources, suffix))]
        return [self.include(path, plain) if path.is_absolute() else f'#include "{path}"\n' for path in paths]

    def preamble(self, *, cuda: bool) -> str:
        """The macros and forced includes among the flags, as source text."""
        options = self.spec.options(cuda=cuda)
        return macro_lines(options) + "".join(self.include(Path(path)) for flag, path in options if flag == "-include")

    def folder_flags(self, *, cuda: bool, system: Sequence[str] = ()) -> list[str]:
        """The search path of g++ or nvcc: the user's folders, then tvm-ffi's, the toolkit's and `system`."""
        words = ["-I."]
        for option, value in self.spec.options(cuda=cuda):
            if option in SEARCH_OPTIONS and system and os.path.realpath(value) in system:
                continue
            if option == "-I" or (cuda and option in SEARCH_OPTIONS):
                words.append(f"-I{self.spell(value)}")
            elif option not in ("", "-D", "-U", "-include"):
                words += [option, self.spell(value)]
        toolkit = self.tools.nvcc.include_dirs if self.tools.nvcc else ()
        folders = (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path(), *toolkit, *system)
        return words + [
            word for folder in dict.fromkeys(map(str, folders)) for word in ("-isystem", self.spell(folder))
        ]

    def other_flags(self, compiler: Cuda | None = None) -> list[str]:
        """The flags that are neither macros nor paths, for a CUDA compiler or else for the C++ one."""
        flags = [value for option, value in self.spec.options(cuda=bool(compiler)) if not option]
        if not compiler:
            return flags
        # These only save time, so they are left out where they would fail or cost some.
        helps = {
            "--minimal": compiler.kind == "NVRTC" and compiler.version >= (12, 4),
            "--split-compile=4": compiler.version >= (12, 8) and not self.spec.no_split_compile,
        }
        return [flag for flag in flags if helps.get(flag, True)]

    def compile_words(self, unit: str, output: str, nvcc: Cuda | None = None) -> list[str]:
        """The unit comes last: a flag that lacks its value then swallows it and fails, rather than one of ours."""
        cuda = bool(nvcc)
        macros = self.write(f"{unit}.macros.h", self.preamble(cuda=cuda))
        ours = ["-include", macros, "-MMD", "-MF", f"{unit}.d", "-o", output]
        return [*self.folder_flags(cuda=cuda), *ours, *self.other_flags(nvcc), unit]

    def nvcc_command(self, nvcc: Cuda, fixed: Sequence[str], flags: Sequence[str]) -> list[str]:
        """Its start, up to the user's `flags`, which are checked here."""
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
