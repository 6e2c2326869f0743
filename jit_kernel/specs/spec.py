"""What to build."""

import os
from dataclasses import dataclass
from pathlib import Path

PACKAGE_DIR = Path(__file__).absolute().parents[1]
# Inside the package in a wheel, beside it in a checkout.
INCLUDE_DIR = PACKAGE_DIR / "include" if (PACKAGE_DIR / "include").is_dir() else PACKAGE_DIR.parent / "include"
PRELUDE = INCLUDE_DIR / "jit_kernel" / "device" / "prelude.cuh"
SIGNATURE = INCLUDE_DIR / "jit_kernel" / "device" / "signature.cuh"

# Hidden visibility keeps each module's statics its own; the dynamic loader would merge them.
CXX_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden")
NVCC_FLAGS = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
DEVICE_FLAGS = ("-std=c++20",)
LINK_FLAGS = ("-shared",)
CUBIN, LIBRARY = "device.cubin", "module.so"  # in a build's folder

SEARCH_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
PATH_OPTIONS = (*SEARCH_OPTIONS, "-include", "-L")
_LONG_OPTIONS = {"--include-path": "-I", "--system-include": "-isystem", "--pre-include": "-include"}
# The word after one of these is for another tool, whatever it looks like.
_FORWARDING = ("-Xpreprocessor", "-Xcompiler", "--compiler-options", "-Xclang", "-Xassembler", "-Xptxas", "-Xcudafe")

Option = tuple[str, str]


def parse_options(flags: tuple[str, ...]) -> list[Option]:
    """Split flags into (option, value): macros, paths made absolute, and ("", flag) for the rest."""
    options: list[Option] = []
    words = iter(flags)
    for word in words:
        long, equals, value = word.partition("=")
        if long in _LONG_OPTIONS:
            word = _LONG_OPTIONS[long] + (value if equals else "")
        option = next((o for o in ("-D", "-U", *PATH_OPTIONS) if word.startswith(o)), "")
        if word in _FORWARDING:
            options.append(("", word))
            value = next(words, "")
        else:
            value = word[len(option) :].removeprefix("=") or next(words, "")
        if not value:
            raise ValueError(f"the flag {word!r} needs a value")
        options.append((option, str(Path(value).absolute()) if option in PATH_OPTIONS else value))
    return options


@dataclass(frozen=True)
class Spec:
    """A shared library, or a bare cubin if there is only device code. Sources are texts that follow the files."""

    markers: tuple[str, ...]
    arch: str | None = None  # None for a module with no CUDA in it
    cpp_files: tuple[Path, ...] = ()
    cuda_files: tuple[Path, ...] = ()
    device_files: tuple[Path, ...] = ()
    cpp_sources: tuple[str, ...] = ()
    cuda_sources: tuple[str, ...] = ()
    device_sources: tuple[str, ...] = ()
    cpp_wrappers: tuple[tuple[str, str], ...] = ()
    cuda_wrappers: tuple[tuple[str, str], ...] = ()
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    include_paths: tuple[Path, ...] = ()
    header_only: bool = True
    entry: str | None = None  # the label of the __global__ function to build, as cuda_source/entries.py has it
    is_module: bool = False  # of a `Module`. With no entry, it has the variables and every plain kernel.
    group: tuple[str, ...] = ()  # and then these entries too
    compiler: str | None = None  # of device code, if it is not left to JIT_KERNEL_COMPILER
    lineinfo: bool = False
    ptx_only: bool = False  # NVRTC then makes no cubin, which takes half of its time
    # The rest is no part of the key.
    no_split_compile: bool = False  # other builds fill the cores
    arch_specific: bool = False  # asks for sm_90a and the like where there is such a target
    builtin: bool = False
    needs_ptx: bool = False  # which a cubin of cache format 2 lacks

    @property
    def title(self) -> str:
        of_module = [self.entry or "with its variables"] if self.is_module else []
        return " ".join([*self.markers, *of_module, *([f"sm_{self.arch}"] if self.arch else [])])

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.cpp_files, *self.cuda_files, *self.device_files)

    @property
    def has_cuda_code(self) -> bool:
        return bool(self.cuda_files or self.cuda_sources)

    @property
    def has_device_code(self) -> bool:
        return bool(self.device_files or self.device_sources)

    @property
    def is_cubin(self) -> bool:
        return not (self.cpp_files or self.cpp_sources or self.has_cuda_code)

    @property
    def has_interface(self) -> bool:
        """Whether Python launches it, and so needs its signatures."""
        return bool(self.entry or self.is_module)

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.entry,) if self.entry else self.group

    def options(self, *, cuda: bool) -> list[Option]:
        """Everything that the C++ or the CUDA compiler is told beyond the fixed flags."""
        options = [("-D", f"JIT_KERNEL_ARCH={self.arch.rstrip('af')}")] if self.arch else []
        options += [("-I", str(folder)) for folder in (*self.include_paths, INCLUDE_DIR)]
        options += parse_options(self.cuda_cflags if cuda else self.cflags)
        return [*options, ("", "-lineinfo")] if cuda and self.lineinfo else options

    def link_options(self) -> list[Option]:
        """Link flags, with ("file", absolute path) for each object or archive named."""
        return [
            ("file", os.path.abspath(value)) if not option and os.path.isfile(value) else (option, value)
            for option, value in parse_options(self.ldflags)
        ]
