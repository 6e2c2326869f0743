"""What to build."""

import os
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent.parent
# Inside the package in a wheel, beside it in a checkout.
INCLUDE_DIR = _PACKAGE / "include" if (_PACKAGE / "include").is_dir() else _PACKAGE.parent / "include"

# Hidden visibility keeps each module's statics its own; the dynamic loader would merge them.
CXX_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden")
NVCC_FLAGS = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
DEVICE_FLAGS = ("-std=c++20",)
LINK_FLAGS = ("-shared",)

_PATH_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter", "-include", "-L")
_LONG_OPTIONS = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": "-include"}

Option = tuple[str, str]


def parse_options(flags: tuple[str, ...]) -> list[Option]:
    """Split flags into (option, value): macros, paths made absolute, and ("", flag) for the rest."""
    options = []
    words = iter(flags)
    for word in words:
        long, equals, value = word.partition("=")
        if long in _LONG_OPTIONS:
            word = _LONG_OPTIONS[long] + (value if equals else "")
        option = next((o for o in ("-D", "-U", *_PATH_OPTIONS) if word.startswith(o)), "")
        value = word[len(option) :].removeprefix("=") or next(words, "")
        if not value:
            raise ValueError(f"the flag {word!r} needs a value")
        options.append((option, str(Path(value).absolute()) if option in _PATH_OPTIONS else value))
    return options


@dataclass(frozen=True)
class Spec:
    markers: tuple[str, ...]
    arch: str | None = None  # None for a module with no CUDA in it
    cpp_files: tuple[Path, ...] = ()
    cuda_files: tuple[Path, ...] = ()
    device_files: tuple[Path, ...] = ()
    cpp_wrappers: tuple[tuple[str, str], ...] = ()
    cuda_wrappers: tuple[tuple[str, str], ...] = ()
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    include_paths: tuple[Path, ...] = ()
    header_only: bool = True
    crowded: bool = False  # other builds fill the cores; no part of the key

    @property
    def title(self) -> str:
        return " ".join([*self.markers, *([f"sm_{self.arch}"] if self.arch else [])])

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.cpp_files, *self.cuda_files, *self.device_files)

    def options(self, *, cuda: bool) -> list[Option]:
        """Everything that the C++ or the CUDA compiler is told beyond the fixed flags."""
        arch = [("-D", f"JIT_KERNEL_ARCH={self.arch.rstrip('af')}")] if self.arch else []
        folders = [("-I", str(folder)) for folder in (*self.include_paths, INCLUDE_DIR)]
        return [*arch, *folders, *parse_options(self.cuda_cflags if cuda else self.cflags)]

    def link_options(self) -> list[Option]:
        """Link flags, with ("file", absolute path) for each object or archive named."""
        return [
            ("file", os.path.abspath(value)) if not option and os.path.isfile(value) else (option, value)
            for option, value in parse_options(self.ldflags)
        ]
