"""Builds a library's units with no nvcc: host code by the C++ compiler, and kernels by NVRTC."""

import functools
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import settings
from ..cuda_source.instances import objection_to
from ..cuda_source.tokens import NeedsNvcc
from ..specs.flags import values_of
from ..specs.spec import HOST_HALF_DIR, ExtensionSpec, LibrarySpec, Row
from . import diagnostics, images
from .device import DeviceCompiler, Way
from .host_code import HostCompiler, HostFailure, HostObject, Parts, table_of
from .outcome import Compiled, Status
from .plan import Prebuilt
from .user_code import UserCode
from .workspace import Workspace

_NEEDS_NVCC = re.compile(
    r"-?-(default-stream|ccbin|compiler-bindir|dc$|device-c$|dlto)|-?-(rdc|relocatable\S*)[= ]true"
)
MAY_TAKE_KERNEL = re.compile(r"cuda(?!LaunchHostFunc)\w*(Kernel|Func|Symbol|Occupancy|AddNode|NodeSetParams)\w*")


@dataclass
class LibraryUnit:
    file: str  # in the workspace
    number: int | None  # among the CUDA units
    host: HostObject | None = None
    image: bytes | None = None  # None while it is lazy
    failure: Compiled | None = None
    reason: str | None = None  # the scanner's, if it has one for the failure
    headers: set[str] = field(default_factory=set)
    log: str = ""

    @property
    def doubtful_rows(self) -> list[Row]:
        """GCC leaves fields out of a struct that is a template argument. A build shows that in time for nvcc."""
        return [row for row in self.host.rows if "{" in row.name] if self.host else []

    def attempt(self, step: Callable[["LibraryUnit"], None]) -> None:
        try:
            step(self)
        except HostFailure as error:
            self.failure = error.compiled
        except NeedsNvcc as objection:
            self.failure, self.reason = Compiled(Status.REJECTED), str(objection)


@functools.cache
def _wrapped_functions() -> list[str]:
    return re.findall(r"(?m)^WRAP\((\w+)", (HOST_HALF_DIR / "registry.cc").read_text(encoding="utf-8"))


class Halves:
    """After `build`, each of `units` has either its object or a failure."""

    def __init__(self, space: Workspace, spec: LibrarySpec, parts: Parts) -> None:
        self._space, self._spec, self._parts = space, spec, parts
        self.compiler = HostCompiler(space, parts, settings.compile_timeout())
        self._is_lazy = isinstance(spec, ExtensionSpec) and not spec.eager
        self._ours: list[str] = []
        cuda = space.units(spec.cuda, "cu") if space.tools.nvrtc else []
        cpp = space.units(spec.cpp, "cc") if isinstance(spec, ExtensionSpec) else []
        self.units = [LibraryUnit(file, None) for file in cpp]
        self.units += (LibraryUnit(file, number) for number, file in enumerate(cuda))

    def build(self) -> None:
        """Raises `HostFailure` if our own files do not compile."""
        has_cuda = self._space.tools.nvrtc is not None
        names = ["registry.cc"] * has_cuda + ["emulated.cc"] * (has_cuda and self._spec.emulated)
        # The first unit of each language goes ahead, since the others would wait for the header that it precompiles.
        ordered = sorted(self.units, key=lambda unit: unit is not self.units[0] and unit.number != 0)
        tasks: list[Callable[[], Any]] = [functools.partial(unit.attempt, self._build_unit) for unit in ordered]
        tasks += (functools.partial(self.compiler.build_ours, name) for name in names)
        self._ours = self._parts.run("host code", tasks)[len(self.units) :]
        # Such a function would not wait for a lazy instance, and would say so only in its status.
        if self._is_lazy and any(map(MAY_TAKE_KERNEL.fullmatch, self._cuda_functions() - set(_wrapped_functions()))):
            tasks = [functools.partial(unit.attempt, self._embed_all) for unit in self._with_rows()]
            self._parts.run("kernels", tasks)

    def _cuda_functions(self) -> set[str]:
        return {name for unit in self.units if unit.host for name in unit.host.cuda_functions}

    def _with_rows(self) -> list[LibraryUnit]:
        return [unit for unit in self.units if unit.host and unit.host.rows and not unit.failure]

    def _build_unit(self, unit: LibraryUnit) -> None:
        self._build_host_code(unit)
        if unit.number is not None and (not self._is_lazy or unit.doubtful_rows):
            self._embed_all(unit)

    def check_lazily(self, unit: LibraryUnit) -> None:
        """Builds its host half, and its device code with hardly an instance, which tries its flags and its headers."""
        self._build_host_code(unit)
        if unit.host and unit.host.rows:
            self._embed(unit, unit.doubtful_rows)

    def _build_host_code(self, unit: LibraryUnit) -> None:
        is_cuda = unit.number is not None
        flags = " ".join(values_of(self._spec.cuda_flags, "")) if is_cuda else ""
        if found := next(filter(None, map(_NEEDS_NVCC.match, re.split(" (?=-)", flags))), None):
            raise NeedsNvcc(self._name_of(unit), f"only nvcc takes the flag {found.string}")
        unit.host = self.compiler.build(unit.file, is_cuda=is_cuda)
        unit.log = unit.host.log
        for reason in filter(None, (objection_to(row.name) for row in unit.host.rows if row.sizes is not None)):
            raise NeedsNvcc(self._name_of(unit), reason)

    def _name_of(self, unit: LibraryUnit) -> str:
        assert unit.number is not None
        files = self._spec.cuda_units[unit.number].files
        return str(files[0]) if files else self._spec.names_of_texts([""], "cu")[0]

    def _embed_all(self, unit: LibraryUnit) -> None:
        self._embed(unit, unit.host.rows if unit.host else [])

    def _embed(self, unit: LibraryUnit, rows: Sequence[Row]) -> None:
        """Builds these instances as one module, in which they share their variables."""
        outer = self._space
        assert outer.tools.nvrtc and unit.number is not None and self._spec.arch
        spec = self._spec.instances(unit.number, rows)
        (folder := outer.folder / f"{unit.file}.device").mkdir()
        space = Workspace(spec, outer.tools, folder, outer.keep_source)
        compiler = DeviceCompiler(space, outer.tools.nvrtc, time.monotonic() + settings.compile_timeout())
        build = UserCode(compiler, Way.REDUCED).build()
        compiled, log = build.compiled, space.with_real_paths(build.compiled.log)
        outer.kept_sources |= space.kept_sources
        unit.headers, unit.log = build.headers, unit.log + log
        if not build.interface:
            unit.failure, unit.reason = Compiled(compiled.status, log), build.reason
            return
        ptx, resources = compiled.ptx.decode(errors="replace"), diagnostics.resources(log)
        half = images.DeviceHalf(self._spec.arch, compiled.cubin, ptx, build.interface, resources)
        unit.image = images.image(rows, [half], emulated=self._spec.emulated)

    def prebuilt(self) -> Prebuilt:
        """Returns what the link needs, and writes the files that this names."""
        objects = {unit.file: unit.host.file for unit in self.units if unit.host and not unit.failure}
        if not self._ours:
            return Prebuilt(objects)
        words = [*self._ours, self._space.write("units.s", self._list_of_units(self._with_rows()))]
        words += (f"-Wl,--wrap={name}" for name in _wrapped_functions())
        if self._spec.emulated:
            names = sorted(self._cuda_functions() | set(_wrapped_functions()))
            words.append("-fPIC")
            words.append(self._space.write("refused.cc", _REFUSE + "".join(f"REFUSE({name})\n" for name in names)))
        return Prebuilt(objects, words)

    def _list_of_units(self, units: Sequence[LibraryUnit]) -> str:
        lines, data = ['.section jit_kernel_units,"aw"', ".balign 8"], [".section .rodata"]
        for at, unit in enumerate(units):
            assert unit.host
            image = f"image{at}" if unit.image else 0
            lines.append(f".quad {table_of(unit.file)}, {len(unit.host.rows)}, {image}, name{at}")
            data.append(f'name{at}: .asciz "{at}"')
            if unit.image:
                (self._space.folder / f"image{at}").write_bytes(unit.image)
                data += [".balign 64", f"image{at}:", f'.incbin "image{at}"']
        return "\n".join([*lines, *data, '.section .note.GNU-stack,"",%progbits\n'])

    def description(self) -> dict[str, Any]:
        """Returns what the loader must know of an extension. Its units are those of `jit_kernel_units`."""
        units = [(unit.number, [] if unit.image or not unit.host else unit.host.rows) for unit in self._with_rows()]
        return {"units": units}


# Each of these yields to a function of emulated.cc.
_REFUSE = """\
[[noreturn]] void jit_kernel_refuse(const char* name);
#define REFUSE(name) extern "C" __attribute__((weak, visibility("hidden"))) void name() { jit_kernel_refuse(#name); }
"""
