"""What to build. Each kind of build has a class, whose fields go into the cache key unless they say otherwise."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from .flags import Option, Options

PACKAGE_DIR = Path(__file__).absolute().parents[1]
# Inside the package in a wheel, beside it in a checkout.
INCLUDE_DIR = PACKAGE_DIR / "include" if (PACKAGE_DIR / "include").is_dir() else PACKAGE_DIR.parent / "include"
PRELUDE = INCLUDE_DIR / "jit_kernel" / "device" / "prelude.cuh"
SIGNATURE = INCLUDE_DIR / "jit_kernel" / "device" / "signature.cuh"
HOST_HALF_DIR = INCLUDE_DIR / "jit_kernel" / "host_half"

# Hidden visibility keeps each module's statics its own; the dynamic loader would merge them.
CXX_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden")
NVCC_FLAGS = ("-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
DEVICE_FLAGS = ("-std=c++20",)
LINK_FLAGS = ("-shared",)
CUBIN, LIBRARY = "device.cubin", "module.so"  # in a build's folder


@dataclass(frozen=True)
class SourceCode:
    """The sources of one language. The texts follow the files."""

    files: tuple[Path, ...] = ()
    texts: tuple[str, ...] = ()
    wrappers: tuple[tuple[str, str], ...] = ()  # (exported name, C++ expression)

    def __len__(self) -> int:
        return len(self.files) + len(self.texts)


class Row(NamedTuple):
    """A kernel's instance or a device variable, whose address host code may hand to CUDA."""

    name: str  # demangled
    sizes: list[int] | None = None  # of a kernel's parameters


class EntryName(NamedTuple):
    """Names one __global__ function."""

    expression: str
    # The types of a call's arguments, such as "float32*" or "int", if the compiler is to choose the function by them.
    types: tuple[str, ...] | None = None

    @property
    def label(self) -> str:
        """The form in which keys, manifests and records store it."""
        return self.expression if self.types is None else f"{self.expression} @ {','.join(self.types)}"

    @classmethod
    def from_label(cls, label: str) -> "EntryName":
        expression, is_deduced, types = label.partition(" @ ")
        return cls(expression, tuple(filter(None, types.split(","))) if is_deduced else None)


@dataclass(frozen=True)
class Spec:
    markers: tuple[str, ...]
    arch: str | None = None  # None for a module with no CUDA in it
    device: SourceCode = SourceCode()
    cuda_flags: Options = ()
    include_paths: tuple[Path, ...] = ()
    compiler: str | None = None  # of device code, if it is not left to JIT_KERNEL_COMPILER
    lineinfo: bool = False
    arch_specific: bool = False  # only decides `arch`: it asks for sm_90a and the like where there is such a target

    @property
    def title(self) -> str:
        return " ".join([*self._name, *([f"sm_{self.arch}"] if self.arch else [])])

    @property
    def _name(self) -> tuple[str, ...]:
        return self.markers

    @property
    def files(self) -> tuple[Path, ...]:
        return self.device.files

    @property
    def entries(self) -> tuple[EntryName, ...]:
        """The functions that Python will launch, whose signatures the build must therefore report."""
        return ()

    @property
    def has_users_device_code(self) -> bool:
        return bool(self.device)

    @property
    def cuda_options(self) -> Options:
        """Everything that a CUDA compiler is told beyond the fixed flags."""
        return (*self._common_options, *self.cuda_flags, *([Option("", "-lineinfo")] if self.lineinfo else []))

    @property
    def _common_options(self) -> Options:
        arch = [Option("-D", f"JIT_KERNEL_ARCH={self.arch.rstrip('af')}")] if self.arch else []
        return (*arch, *(Option("-I", str(folder)) for folder in (*self.include_paths, INCLUDE_DIR)))

    def names_of_texts(self, texts: Sequence[str], suffix: str) -> list[str]:
        """A source in a string becomes a file named after the module, which diagnostics then name."""
        stem = re.sub(r"\W+", "_", self.markers[0], flags=re.ASCII)[:60]
        return [f"{stem}.source{index or ''}.{suffix}" for index in range(len(texts))]

    def _common_fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Spec)}

    def device_code_alone(self) -> "CubinSpec":
        return CubinSpec(**self._common_fields())

    def for_entry(self, entry: EntryName, *, of_module: bool) -> "KernelSpec":
        return KernelSpec(**self._common_fields(), entry=entry, of_module=of_module)

    def with_variables(self, instances: Iterable[EntryName]) -> "ModuleSpec":
        return ModuleSpec(**self._common_fields(), instances=tuple(sorted(set(instances), key=lambda each: each.label)))


@dataclass(frozen=True)
class CubinSpec(Spec):
    """Device code with all of its kernels."""


@dataclass(frozen=True)
class BuiltinSpec(CubinSpec):
    """One variant of a built-in kernel."""

    ptx_only: bool = False  # NVRTC then makes no cubin, which takes half of its time

    @property
    def has_users_device_code(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class ModuleSpec(CubinSpec):
    """A module's variables, with its plain kernels and these instances of its templates."""

    instances: tuple[EntryName, ...] = ()

    @property
    def _name(self) -> tuple[str, ...]:
        return (*self.markers, "with its variables")

    @property
    def entries(self) -> tuple[EntryName, ...]:
        return self.instances


@dataclass(frozen=True, kw_only=True)
class KernelSpec(CubinSpec):
    """One entry point of a user's."""

    entry: EntryName
    of_module: bool = False  # as opposed to a `Kernel`, whose markers name the entry point already
    # What a prewarm must build as well, should the entry point turn out to use variables. It is no part of the key.
    shared: ModuleSpec | None = field(default=None, compare=False)

    @property
    def _name(self) -> tuple[str, ...]:
        return (*self.markers, self.entry.label) if self.of_module or self.entry.types is not None else self.markers

    @property
    def entries(self) -> tuple[EntryName, ...]:
        return (self.entry,)


@dataclass(frozen=True, kw_only=True)
class InstancesSpec(CubinSpec):
    """The device half of a CUDA file: kernels that its host half launches."""

    signatures: tuple[str, ...]  # as their symbols demangle
    has_variables: bool = False

    @property
    def _name(self) -> tuple[str, ...]:
        first = re.search(r"\w+(?=[<(]|$)", self.signatures[0]) if len(self.signatures) == 1 else None
        return (*self.markers, f"{zlib.crc32(str(self.signatures).encode()):08x}", first[0] if first else "kernels")

    @property
    def entries(self) -> tuple[EntryName, ...]:
        return tuple(map(EntryName, self.signatures))

    def narrowed_to(self: "AnyInstances", rows: Iterable[Row]) -> "AnyInstances":
        sizes = {row.name: row.sizes for row in rows}
        signatures = tuple(name for name, each in sizes.items() if each is not None)
        return replace(self, signatures=signatures, has_variables=len(signatures) < len(sizes))


AnyInstances = TypeVar("AnyInstances", bound=InstancesSpec)


@dataclass(frozen=True, kw_only=True)
class PackagedSpec(InstancesSpec):
    """Instances whose sources an installed library holds. Its paths are those of that library's build."""

    library: Path  # no part of the key
    unit: str  # the digest that stands for its sources and flags


@dataclass(frozen=True)
class LibrarySpec(Spec):
    """A shared library. Its device code, if any, is embedded as a cubin."""

    fixed_cxx_flags: ClassVar[tuple[str, ...]] = CXX_FLAGS
    fixed_nvcc_flags: ClassVar[tuple[str, ...]] = NVCC_FLAGS

    cpp: SourceCode = SourceCode()
    cuda: SourceCode = SourceCode()
    cxx_flags: Options = ()
    link_flags: Options = ()
    header_only: bool = True
    emulated: bool = False  # whether a stand-in takes the place of CUDA's runtime
    prefers_nvcc: bool = field(default=False, compare=False)  # wherever there is one; no part of the key

    @property
    def calls_cuda(self) -> bool:
        """Whether its host code gets CUDA's headers and runtime."""
        return bool(self.cuda)

    @property
    def cuda_units(self) -> list[SourceCode]:
        if self.header_only:
            return [SourceCode(self.cuda.files, self.cuda.texts)]
        return [*(SourceCode((file,)) for file in self.cuda.files), *(SourceCode((), (t,)) for t in self.cuda.texts)]

    def instances(self, unit: int, rows: Iterable[Row]) -> InstancesSpec:
        """Returns the device half of a CUDA unit, for these kernels and variables."""
        fields = self._common_fields()
        fields["device"] = self.cuda_units[unit]
        fields["cuda_flags"] = (Option("", "--expt-relaxed-constexpr"), *self.cuda_flags)
        return InstancesSpec(**fields, signatures=()).narrowed_to(rows)

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.cpp.files, *self.cuda.files, *self.device.files)

    @property
    def cxx_options(self) -> Options:
        """Everything that the C++ compiler is told beyond the fixed flags."""
        return (*self._common_options, *self.cxx_flags)


@dataclass(frozen=True)
class ExtensionSpec(LibrarySpec):
    """A torch extension. Its flags include torch's defaults."""

    fixed_cxx_flags: ClassVar[tuple[str, ...]] = ("-fPIC",)
    fixed_nvcc_flags: ClassVar[tuple[str, ...]] = ("-Xcompiler=-fPIC",)

    header_only: bool = False
    eager: bool = False  # whether its kernels are embedded, rather than built at their first launch
    verbose: bool = field(default=False, compare=False)  # no part of the key

    @property
    def calls_cuda(self) -> bool:
        return self.arch is not None


@dataclass(frozen=True)
class ObjectSpec(ExtensionSpec):
    """One CUDA file of a package, which someone else links. It is never in the cache."""

    system_paths: tuple[str, ...] = ()  # those of the build's torch, Python and CUDA, which may not be ours


@dataclass(frozen=True)
class RuntimeSpec(LibrarySpec):
    """Our own host runtime."""
