"""Builds a user's device code in one of the ways that there are."""

import functools
import os
import re
from collections.abc import Callable

from ..cuda_source import entries, includes, sources
from ..cuda_source.entries import ENTRY_FILE
from ..cuda_source.instances import are_one_instance, demangle
from ..cuda_source.preprocess import LearnedMacros
from ..cuda_source.program import Program
from ..cuda_source.tokens import ErrorDirective, NeedsNvcc, UnknownHostMacro
from ..once import no_fork
from ..specs import folders
from ..specs.spec import PRELUDE, SIGNATURE, InstancesSpec, KernelSpec, ModuleSpec
from . import diagnostics, signatures
from .device import DeviceBuild, DeviceCompiler, Way
from .host_macros import host_macros
from .outcome import Compiled, Status

_SHOW_LAYOUTS = "#undef __CUDACC_DEBUG__\n#define JIT_KERNEL_LAYOUTS\n"
_MOST_COMPILES = 8  # all but the last only show which macros a library defines
_NO_KERNEL = re.compile(r"address of a non-__global__.*jit_kernel_entry_(\d+)")


def _no_kernel(label: str) -> DeviceBuild:
    reason = f"error: {label} is no kernel. {entries.BAD_ENTRY}"
    return DeviceBuild(Compiled(Status.REJECTED), reason=reason, is_final=True)


class UserCode:
    def __init__(self, compiler: DeviceCompiler, way: Way) -> None:
        self._compiler, self._spec = compiler, compiler.space.spec
        self._compile = self._reduced if way is Way.REDUCED else self._as_it_is
        self._way = way
        self._program: Program | None = None
        has_interface = isinstance(self._spec, (KernelSpec, ModuleSpec))
        self._tail = entries.unread_tail(self._spec.entries) if has_interface else None
        if isinstance(self._spec, InstancesSpec):
            self._tail = entries.tail_of_instances(self._spec.signatures, lambda name: False, [])
        self._objection: NeedsNvcc | None = None  # why the scanner gave up
        self._is_entry_at_fault = False
        self._learned_macros: LearnedMacros = {}
        self._ask_host: Callable[[str], dict[str, str] | None] | None = None

    def build(self) -> DeviceBuild:
        self._read()
        if self._is_entry_at_fault:
            return DeviceBuild(Compiled(Status.REJECTED), reason=str(self._objection), is_final=True)
        build = DeviceBuild(self._compile(shows_layouts=False))
        program, objection = self._program, self._objection
        if program:
            version = [folders.torch_version_header() or ""] if program.uses_torch else []
            build.headers = set(filter(os.path.isabs, [*program.preprocessor.read, *version]))
        if build.compiled.status is Status.BUILT:
            return self._with_interface(build)
        if self._tail and (other := _NO_KERNEL.search(build.compiled.log)):
            return _no_kernel(list(self._tail.entries)[int(other[1])].label)
        build.reason = str(objection) if objection else None
        # Plain NVRTC does not say which header it read behind `#include MACRO`.
        is_plain_safe = not program or not program.preprocessor.has_computed_include
        is_plain_safe = is_plain_safe and not isinstance(self._spec, InstancesSpec)  # its host half was read as nvcc's
        build.may_be_plain = is_plain_safe and (objection is None or isinstance(objection, ErrorDirective))
        error = diagnostics.first_error(build.compiled.log)
        is_in_our_code = error.startswith((ENTRY_FILE, str(SIGNATURE)))
        if program and isinstance(self._spec, KernelSpec) and not objection and is_in_our_code:
            build.reason, build.is_final = program.objection(self._spec.entry, error)
        return build

    def _read(self) -> None:
        spec, compiler = self._spec, self._compiler
        self._program = None
        try:
            self._program = sources.read(
                spec,
                compiler.version,
                names=compiler.space.source_files(spec.device.texts, "cu"),
                cuda_folders=compiler.header_folders,
                learned_macros=self._learned_macros,
                ask_host=self._ask_host,
            )
            if isinstance(spec, InstancesSpec):
                self._tail = self._program.tail_of_instances(spec.signatures, has_variables=spec.has_variables)
            elif self._tail:
                self._tail = self._program.tail(spec.entries, whole=isinstance(spec, ModuleSpec))
        except NeedsNvcc as objection:
            self._objection = objection
            self._is_entry_at_fault = self._program is not None and self._program.is_certain

    def _with_interface(self, build: DeviceBuild) -> DeviceBuild:
        if self._tail:
            ptx = build.compiled.ptx.decode(errors="replace")
            try:
                build.interface = signatures.read(build.compiled.cubin, ptx, self._tail, self._layouts)
            except signatures.NotAKernel as error:
                return _no_kernel(str(error))
            for wanted, entry in build.interface.entries.items() if self._tail.is_literal else ():
                if not are_one_instance(found := demangle(entry.symbol), wanted):
                    reason = f"error: the host code launches {wanted}, but outside its scope that name means {found}"
                    return DeviceBuild(Compiled(Status.REJECTED), reason=reason, is_final=True)
        return build

    def _layouts(self) -> signatures.Layouts:
        """If that build fails, a struct can still be given as bytes."""
        if isinstance(self._spec, InstancesSpec):  # which Python never launches
            return {}
        with no_fork:
            from . import layouts  # pyelftools takes a while to import

        cubin = self._compile(shows_layouts=True).cubin
        return layouts.read(cubin) if cubin else {}

    def _start(self, shows_layouts: bool) -> tuple[str, list[str]]:
        """Returns a unit's first lines, and its flags."""
        signature = self._compiler.include(SIGNATURE) if self._tail else ""
        return (_SHOW_LAYOUTS + signature, ["-G"]) if shows_layouts else (signature, [])

    def _reduced(self, *, shows_layouts: bool) -> Compiled:
        """Reads the source again whenever a compiler has told it more of the macros that its conditions test."""
        compiler = self._compiler
        for _ in range(_MOST_COMPILES):
            if self._program and not self._objection:
                try:
                    code = self._program.device_code(self._tail, kernel_bodies=not shows_layouts)
                except NeedsNvcc as objection:
                    self._objection = objection
            if isinstance(self._objection, UnknownHostMacro) and not self._ask_host:
                self._ask_host = functools.cache(functools.partial(host_macros, compiler.space, compiler.deadline))
                self._objection = None
                self._read()
                continue
            if self._objection or not self._program:
                return Compiled(Status.REJECTED)
            text, flags = self._start(shows_layouts)
            flags += ["-default-device", "--device-int128"]
            flags += ["--minimal"] if code.is_minimal and compiler.version >= (12, 4) else []
            compiled = compiler.with_nvrtc(text + code.text, flags, self._program.preprocessor.library_folders)
            learned = includes.with_first_learned(self._learned_macros, compiled.log)
            if not learned:
                return compiled
            self._learned_macros = learned
            self._read()
        names = ", ".join(name for macros in self._learned_macros.values() for name in macros)
        self._objection = NeedsNvcc(self._spec.markers[0], f"too many conditions depend on libraries' macros: {names}")
        return Compiled(Status.REJECTED)

    def _as_it_is(self, *, shows_layouts: bool) -> Compiled:
        compiler = self._compiler
        text, flags = self._start(shows_layouts)
        early, late = sources.macros(self._spec)
        text += (
            early
            + (compiler.include(PRELUDE) if self._tail and not self._tail.is_literal else "")
            + late
            + compiler.sources()
        )
        text += f'\n#line 1 "{ENTRY_FILE}"\n{self._tail.code}' if self._tail else ""
        if self._way is Way.PLAIN:
            return compiler.with_nvrtc(text, flags)
        return compiler.with_nvcc(text, flags, with_torch=not self._program or self._program.uses_torch)
