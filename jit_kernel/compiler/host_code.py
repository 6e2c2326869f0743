"""Builds one unit of host code with the C++ compiler alone: a C++ file, or the host half of a CUDA file.

Objects and precompiled headers are kept in the cache. An object's key is its preprocessed text, in which kernels have
no bodies, so an edit to a kernel finds it again.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from ..cuda_source.host_half import STUB, HostHalf, host_half
from ..cuda_source.instances import address_of, bare_name, demangle, objection_to, without_anonymous
from ..specs import device_flags, folders
from ..specs.flags import MACRO_OPTIONS, SEARCH_OPTIONS, Option, Options, values_of
from ..specs.spec import HOST_HALF_DIR, LibrarySpec, Row
from . import diagnostics, precompiled, process
from .outcome import Compiled, Facts, Status
from .workspace import Workspace

T = TypeVar("T")

_FOR_HOST_HALF = (
    "-fpermissive",  # cub has names that only nvcc finds
    *(f"-Wno-{name}" for name in ("attributes", "unknown-pragmas", "unused", "psabi", "deprecated-declarations")),
)
# Each library keeps its own statics, though an earlier build of it is loaded. The tables refer to real symbols.
_FOR_GCC = ("-fno-gnu-unique", "-fno-lto", "-ftrack-macro-expansion=0")
_FASTER_GCC = ("--param=ggc-min-heapsize=1000000",)  # a garbage collection would read the whole precompiled header
_MAY_REACH_HEADERS = re.compile(r"_|NDEBUG|TORCH_API|C10_|USE_|WITH_")  # so a precompiled header is built with them
_MAY_BE_PRECOMPILED = re.compile(r"ambiguous|redefinition|redeclar|conflict|internal compiler|PCH|precompiled|\.gch")
_LABEL = re.compile(r"^([\w$]+):", re.MULTILINE)
_STUB = re.compile(rf"^(_ZZ(\w+)E{len(STUB)}{STUB}):.*((?:\n\s+\.(?:quad|xword)\s+\d+.*)+)", re.MULTILINE)
_DATA = re.compile(r"^\s+\.(?:type\s+([\w$]+),\s*[@%]object|comm\s+([\w$]+))", re.MULTILINE)
_CUDA_FUNCTION = re.compile(r"^\s+(?:[a-z]\w*|\.quad|\.xword)\s.*?\b(cu(?:da)?[A-Z]\w+)", re.MULTILINE)
_ALWAYS_THERE = re.compile(r"void cub::[\w:]*EmptyKernel<")  # with cub's headers; only its algorithms would use it
_TAKES_ADDRESS = re.compile(r"(<|, )&")  # as a template argument
_ONLY_UNDER_NVCC = re.compile(
    r"\b((thread|block)Idx|(block|grid)Dim|__syncthreads|(rcbrt|erfc?inv|normcdf(inv)?|erfcx|(sin|cos|sincos)pi)f?)@"
)


class Parts(Protocol):
    """The cache, as far as a build needs it. `make` is called on a miss, in one process at a time."""

    @property
    def jobs(self) -> int: ...

    def object(self, title: str, key: str, make: Callable[[], tuple[bytes, Facts]]) -> tuple[bytes, Facts]: ...

    def header(self, title: str, key: str, make: Callable[[], bytes]) -> Path | None: ...

    def run(self, what: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Runs them side by side, within the container's limits."""


class HostObject(NamedTuple):
    file: str
    rows: list[Row]
    cuda_functions: list[str]  # that it calls
    log: str


class HostFailure(Exception):
    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _macro_words(options: Iterable[Option]) -> list[str]:
    """A later definition replaces an earlier one, with no warning."""
    words: dict[str, str] = {}
    for option, value in options:
        if option in MACRO_OPTIONS:
            words[re.split("[=(]", value)[0]] = option + value
    return list(words.values())


def _table(name: str, assembly: str, variables: frozenset[str]) -> tuple[str, list[Row]]:
    """Returns the assembly that lists a unit's rows for registry.cc, and those rows."""
    labels, lines, rows = set(_LABEL.findall(assembly)), [], []
    for stub, encoding, numbers in _STUB.findall(assembly):
        # A function that was inlined everywhere has no address, so that of its stub stands for it.
        function = next((each for each in (f"_Z{encoding}", encoding.lstrip("0123456789")) if each in labels), stub)
        lines.append(f".quad {function}, {stub}\n")
        signature, sizes = demangle(f"_Z{encoding}"), list(map(int, re.findall(r"\.\w+\s+(\d+)", numbers)))[1:-1]
        rows.append(Row(signature, None if _ALWAYS_THERE.match(signature) else sizes))
    if len(rows) != sum(STUB in label for label in labels):
        raise HostFailure(Compiled(Status.REJECTED, "error: the C++ compiler wrote a kernel's stub in an unknown form"))
    for label in dict.fromkeys(map("".join, _DATA.findall(assembly) if variables else ())):
        spelled = without_anonymous(demangle(label))
        if spelled.partition("<")[0].rpartition("::")[2] in variables and "(" not in spelled:
            lines.append(f".quad {label}, 0\n")
            rows.append(Row(spelled))
    return f'\n.section .data.rel.ro,"aw"\n.balign 8\n.globl {name}\n.hidden {name}\n{name}:\n{"".join(lines)}', rows


class HostCompiler:
    """Its methods raise `HostFailure`, `NeedsNvcc` and `subprocess.TimeoutExpired`. Threads may share one."""

    def __init__(self, space: Workspace, parts: Parts, timeout: float) -> None:
        assert space.tools.cxx and isinstance(space.spec, LibrarySpec)
        self._space, self._spec, self._parts, self._timeout = space, space.spec, parts, timeout
        self._cxx, self._is_gcc = space.tools.cxx, "clang" not in space.tools.cxx.identity
        self._system = space.system_folders()
        marks = ("cuda_runtime_api.h", "crt/math_functions.h", "torch/all.h", "Python.h", "tvm/ffi/c_api.h")
        found = filter(None, (folders.find(mark, tuple(self._system)) for mark in marks))
        self._installed = [(path, os.stat(path).st_ctime_ns) for path in found]  # stands for all system headers

    def _run(self, words: Sequence[str], output: str) -> str:
        (self._space.folder / output).unlink(missing_ok=True)
        command = [*self._cxx.command, "-o", output, *words]
        status, log = process.run(command, self._timeout, cwd=self._space.folder)
        if status or not (self._space.folder / output).exists():  # the status is always 0 where SIGCHLD is ignored
            raise HostFailure(Compiled(diagnostics.status_of_failure(status, log), self._space.with_real_paths(log)))
        return log

    def _read(self, name: str) -> bytes:
        data = (self._space.folder / name).read_bytes()
        (self._space.folder / name).unlink()
        return data

    def _flags(self, is_cuda: bool) -> list[str]:
        """Returns those that are neither the user's macros nor the user's paths."""
        spec, nvrtc = self._spec, self._space.tools.nvrtc
        flags = [*spec.fixed_cxx_flags, *values_of(spec.cxx_options, "")]
        if is_cuda:
            assert nvrtc and spec.arch
            options = (*(Option("", flag) for flag in spec.fixed_nvcc_flags), *spec.cuda_options)
            given = device_flags.for_nvcc(options)
            macros = ["__CUDACC__", "__NVCC__", "__NVCC_DIAG_PRAGMA_SUPPORT__", "__CUDACC_VER_BUILD__=0"]
            macros += [f"__CUDA_ARCH_LIST__={spec.arch.rstrip('af')}0"]
            for part, number in zip(("MAJOR", "MINOR"), nvrtc.version, strict=True):
                macros += [f"__CUDACC_VER_{part}__={number}", f"__CUDA_API_VER_{part}__={number}"]
            macros += [macro for flag, macro in device_flags.MACROS_OF_BOTH_HALVES.items() if flag in given]
            flags = [*device_flags.for_host_compiler(options), *_FOR_HOST_HALF, *(f"-D{each}" for each in macros)]
        flags += _FOR_GCC + _FASTER_GCC if self._is_gcc else ()
        return flags + [word for folder in self._system for word in ("-isystem", folder)]

    def _own_folders(self, options: Options) -> Options:
        system = set(map(os.path.realpath, self._system))
        return tuple(
            each for each in options if each.name in SEARCH_OPTIONS and os.path.realpath(each.value) not in system
        )

    def _precompiled(self, unit: str, is_cuda: bool, options: Options, flags: list[str]) -> tuple[str, str] | None:
        """Returns the name of a header to include first and its key, if one means what the unit's own lines would."""
        space, text = self._space, "".join(f'#include "{each}"\n' for each in values_of(options, "-include"))
        search = values_of(self._own_folders(options), *SEARCH_OPTIONS)
        choice = precompiled.choose(f'{text}#include "{unit}"\n', str(space.folder), search)
        if not (self._is_gcc and choice.headers):
            return None
        text = (HOST_HALF_DIR / "prelude.h").read_text(encoding="utf-8").replace("#pragma once", "") if is_cuda else ""
        text += "".join(f"#include <{each}>\n" for each in choice.headers)
        words = [*flags, *_macro_words(each for each in options if _MAY_REACH_HEADERS.match(each.value))]
        key, name = _digest(self._cxx.identity, words, text, self._installed), f"{unit}.first.h"

        def make() -> bytes:
            try:
                self._run([*words, "-w", "-x", "c++-header", space.write(name, text)], f"{unit}.gch")
            except HostFailure as failure:
                if failure.compiled.status is Status.KILLED or "No space" in failure.compiled.log:
                    raise
                return b""  # which is stored too, so that no later build spends that time again
            return self._read(f"{unit}.gch")

        if not (path := self._parts.header(f"{choice.headers[0]}{' for CUDA' * is_cuda}", key, make)):
            return None
        if not path.stat().st_size:
            return None
        (space.folder / f"{name}.gch").symlink_to(path)
        space.write(name, "#error the precompiled header does not serve\n")  # which is read only in that case

        def require_unread(macros: Iterable[str]) -> None:
            """The compiler refuses the header if that has any of these words."""
            changes = [word for each in macros for word in (f"-U{each}", f"-D{each}=jit_kernel")]
            use = ["-E", "-fpch-preprocess", "-include", name, "-x", "c++", os.devnull]
            if changes:
                self._run([*words, *changes, *use], f"{unit}.ii")

        try:
            require_unread(choice.earlier_macros)
        except HostFailure:  # perhaps for a macro that only the branch for another compiler sets
            require_unread(choice.earlier_macros & self._macros_set_by(unit, is_cuda, options, flags))
        return name, key

    def _macros_set_by(self, unit: str, is_cuda: bool, options: Options, flags: list[str]) -> set[str]:
        """Names all that are really defined or undefined, after the compiler's own."""
        self._preprocess(unit, is_cuda, options, [*flags, "-fdirectives-only", "-dD"])
        text = os.fsdecode(self._read(f"{unit}.ii")).split('"<command-line>"', 1)[-1]
        return set(re.findall(r"#(?:define|undef) (\w+)", text))

    def build(self, unit: str, *, is_cuda: bool) -> HostObject:
        """`unit` is a file in the workspace."""
        options, flags = self._spec.cuda_options if is_cuda else self._spec.cxx_options, self._flags(is_cuda)
        is_preprocessed = False
        try:
            if header := self._precompiled(unit, is_cuda, options, flags):
                log = self._preprocess(unit, is_cuda, options, flags, header[0])
                is_preprocessed = True
                return self._compile(unit, is_cuda, flags, header[1], log)
        except HostFailure as failure:
            is_suspect = not is_preprocessed or _MAY_BE_PRECOMPILED.search(failure.compiled.log)
            if failure.compiled.status is Status.KILLED or not is_suspect:
                raise
        return self._compile(unit, is_cuda, flags, "", self._preprocess(unit, is_cuda, options, flags))

    def _preprocess(self, unit: str, is_cuda: bool, options: Options, flags: list[str], header: str = "") -> str:
        first = header or (str(HOST_HALF_DIR / "prelude.h") if is_cuda else None)
        forced = [first, str(HOST_HALF_DIR / "marks.h") if is_cuda else None, *values_of(options, "-include")]
        words = ["-I.", *(word for each in self._own_folders(options) for word in each), *_macro_words(options)]
        words += (word for each in filter(None, forced) for word in ("-include", each))
        words += ["-E", "-fpch-preprocess", "-MMD", "-MF", f"{unit}.d", "-x", "c++"]
        return self._run([*words, *flags, unit], f"{unit}.ii")

    def _compile(self, unit: str, is_cuda: bool, flags: list[str], header_key: str, log: str) -> HostObject:
        space, text = self._space, os.fsdecode(self._read(f"{unit}.ii"))
        half = host_half(text) if is_cuda else HostHalf(text)
        text = half.text
        needs_lines = any(flag.startswith("-g") for flag in flags) or re.search("source_location|__builtin_LINE", text)
        meaning = text if needs_lines else re.sub(r"(?m)^(# \d.*|[ \t]*)\n", "", text)
        key = _digest(self._cxx.identity, flags, header_key, unit, meaning, sorted(half.variables))

        def make() -> tuple[bytes, Facts]:
            warnings = self._run(["-S", *flags, space.write(f"{unit}.ii", text)], f"{unit}.s")
            assembly = os.fsdecode(self._read(f"{unit}.s"))
            if is_cuda and (found := _ONLY_UNDER_NVCC.search(assembly)):
                raise HostFailure(Compiled(Status.REJECTED, f"error: only nvcc gives host code {found[1]}"))
            table, rows = _table(table_of(unit), assembly, half.variables) if is_cuda else ("", [])
            self._require_same_overloads(unit, flags, half, rows)
            self._run(["-c", space.write(f"{unit}.s", assembly + table)], f"{unit}.o")
            facts = [rows, sorted(set(_CUDA_FUNCTION.findall(assembly))), warnings]
            return self._read(f"{unit}.o"), dict(zip(HostObject._fields[1:], facts, strict=True))

        data, facts = self._parts.object(f"{self._spec.markers[0]} {unit}", key, make)
        (space.folder / f"{unit}.o").write_bytes(data)
        rows = [Row(*each) for each in facts["rows"]]
        log += space.with_real_paths(facts["log"])
        return HostObject(f"{unit}.o", rows, facts["cuda_functions"], log)

    def _require_same_overloads(self, unit: str, flags: list[str], half: HostHalf, rows: Sequence[Row]) -> None:
        """NVRTC names an instance at the end of the file, where another overload with its signature may fit better.

        So the C++ compiler names there each instance that could have such a rival. That must give it no new one.
        """
        kernels = [row.name for row in rows if row.sizes is not None and not objection_to(row.name)]
        names = [name for name in kernels if bare_name(name) in half.overloaded or _TAKES_ADDRESS.search(name)]
        if not names:
            return
        addresses = "".join(f"(void*){address_of(name, is_overloaded=True)},\n" for name in names)
        text = f'{half.text}\n# 1 "its instances"\nvoid* jit_kernel_instances[] = {{{addresses}}};\n'
        self._run(["-S", "-w", *flags, self._space.write(f"{unit}.ii", text)], f"{unit}.s")
        _, with_those = _table("", os.fsdecode(self._read(f"{unit}.s")), half.variables)
        if len(with_those) > len({row.name for row in rows}):
            overloaded = ", ".join(sorted(set(map(bare_name, names))))
            reason = f"error: the host code launches {overloaded}, but outside its scope that name means an overload"
            raise HostFailure(Compiled(Status.REJECTED, reason))

    def joined(self, files: Sequence[str]) -> bytes:
        """Returns one object with all that these objects and assembly files have."""
        self._run(["-r", "-nostdlib", *files], "joined.o")
        return self._read("joined.o")

    def build_ours(self, name: str) -> str:
        """Compiles a file of include/jit_kernel/host_half, and returns the object's name."""
        words = ["-c", "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-w"]
        words += (word for folder in self._system for word in ("-isystem", folder))
        texts = [(HOST_HALF_DIR / each).read_text(encoding="utf-8") for each in (name, "loader.h")]

        def make() -> tuple[bytes, Facts]:
            self._run([*words, str(HOST_HALF_DIR / name)], f"{name}.o")
            return self._read(f"{name}.o"), {}

        data, _ = self._parts.object(name, _digest(self._cxx.identity, texts, self._installed[:1]), make)
        (self._space.folder / f"{name}.o").write_bytes(data)
        return f"{name}.o"


def table_of(unit: str) -> str:
    """Returns the symbol of a unit's rows."""
    return f"jit_kernel_rows_{unit.replace('.', '_')}"
