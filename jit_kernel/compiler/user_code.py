"""Builds a user's device code with one compiler: cut down by the scanner for NVRTC, or else as it is."""

import functools
import os
from collections.abc import Callable

from ..cache.key import has_computed_include
from ..cuda_source import entries, includes, sources
from ..cuda_source.entries import ENTRY_FILE
from ..cuda_source.preprocess import Lessons
from ..cuda_source.program import Program
from ..cuda_source.tokens import Doubt
from ..specs import folders
from ..specs.spec import PRELUDE, SIGNATURE
from . import diagnostics, signatures
from .device import DeviceBuild, DeviceCompiler
from .nvrtc import Compiled

_SHOW_LAYOUTS = "#undef __CUDACC_DEBUG__\n#define JIT_KERNEL_LAYOUTS\n"
_MOST_COMPILES = 8  # all but the last only show which macros a library defines

Way = Callable[[bool], Compiled]  # compiles the device code, or with True only the layouts of its parameters


class UserCode:
    def __init__(self, compiler: DeviceCompiler) -> None:
        self._compiler, self._spec = compiler, compiler.space.spec
        self._program: Program | None = None
        self._tail = entries.unread_tail(self._spec.labels) if self._spec.has_interface else None
        self._reason: str | None = None  # why the scanner gave up
        self._is_final = False
        self._lessons: Lessons = {}

    def build(self) -> DeviceBuild:
        self._read({})
        if self._is_final:
            return DeviceBuild("", reason=self._reason, is_final=True)
        if not self._compiler.is_nvrtc:
            return self._built(self._as_it_is)
        build = self._built(self._cut_down)
        is_settled = build.cubin is not None or build.is_final or diagnostics.is_crash(build.log)
        # What NVRTC takes whole builds so, but for a Module. It does not say what it read behind `#include MACRO`.
        if is_settled or self._spec.is_module or has_computed_include(self._spec):
            return build
        whole = self._built(self._as_it_is)
        return whole if whole.cubin is not None or diagnostics.is_crash(whole.log) else build

    def _read(self, lessons: Lessons) -> None:
        spec, self._lessons = self._spec, lessons
        try:
            names = self._compiler.space.source_files(spec.device_sources, "cu")
            self._program = sources.read(spec, self._compiler.version, lessons, names)
            if spec.has_interface:
                self._tail = self._program.tail(spec.labels, whole=spec.entry is None)
        except Doubt as doubt:
            self._is_final = spec.is_module and self._program is not None  # the entry is at fault
            self._reason = str(doubt)

    def _built(self, way: Way) -> DeviceBuild:
        build = DeviceBuild(*way(False), reason=self._reason)
        if program := self._program:
            version = [folders.torch_version_header() or ""] if program.uses_torch else []
            build.headers = set(filter(os.path.isabs, [*program.preprocessor.read, *version]))
        if build.cubin is None:
            error = diagnostics.first_error(build.log)
            if program and self._spec.entry and not build.reason and error.startswith((ENTRY_FILE, str(SIGNATURE))):
                build.reason, build.is_final = program.objection(self._spec.entry, error)
        elif self._tail:
            try:
                ptx = build.ptx.decode(errors="replace")
                build.interface = signatures.read(build.cubin, ptx, self._tail, functools.partial(self._layouts, way))
            except signatures.NotAKernel as error:
                return DeviceBuild("", reason=f"error: {error} is no kernel. {entries.BAD_ENTRY}", is_final=True)
        return build

    def _layouts(self, way: Way) -> signatures.Layouts:
        """If that build fails, a struct can still be given as bytes."""
        from . import layouts  # pyelftools takes a while to import

        cubin = way(True).cubin
        return layouts.read(cubin) if cubin else {}

    def _start(self, shows_layouts: bool) -> tuple[str, list[str]]:
        """A unit's first lines, and its flags."""
        signature = self._compiler.include(SIGNATURE) if self._tail else ""
        return (_SHOW_LAYOUTS + signature, ["-G"]) if shows_layouts else (signature, [])

    def _cut_down(self, shows_layouts: bool) -> Compiled:
        for _ in range(_MOST_COMPILES):
            if self._reason or not self._program:
                return Compiled("")
            try:
                code = self._program.device_code(self._tail, kernel_bodies=not shows_layouts)
            except Doubt as doubt:
                self._reason = str(doubt)
                continue
            text, flags = self._start(shows_layouts)
            flags += ["-default-device", "--device-int128"]
            flags += ["--minimal"] if code.is_minimal and self._compiler.version >= (12, 4) else []
            result = self._compiler.with_nvrtc(text + code.text, flags, self._program.preprocessor.library_folders)
            if not (lessons := includes.with_first_lesson(self._lessons, result.log)):
                return result
            self._read(lessons)
        names = ", ".join(name for macros in self._lessons.values() for name in macros)
        self._reason = self._reason or f"error: too many conditions depend on libraries' macros: {names}"
        return Compiled("")

    def _as_it_is(self, shows_layouts: bool) -> Compiled:
        compiler, (text, flags) = self._compiler, self._start(shows_layouts)
        early, late = sources.macros(self._spec)
        text += early + (compiler.include(PRELUDE) if self._tail else "") + late + compiler.sources()
        text += f'\n#line 1 "{ENTRY_FILE}"\n{self._tail.code}' if self._tail else ""
        if compiler.is_nvrtc:
            return compiler.with_nvrtc(text, flags)
        return compiler.with_nvcc(text, flags, with_torch=not self._program or self._program.uses_torch)
