"""Takes a spec through the cache, and through the compilers on a miss."""

import contextlib
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

from . import settings
from .build.inputs import Inputs, Stamp, fingerprint, stamp
from .build.plan import LIBRARY
from .build.run import BuildFailure, build
from .build.spec import Spec
from .build.toolchain import Toolchain, driver_objection, find_toolchain
from .cache.entry import Damaged, Manifest, digest, entry_name, read_library, read_manifest
from .cache.lock import build_lock
from .cache.store import Store, search_order, writable_store
from .dynlib import load_library
from .errors import CacheError, CompileError, ToolchainError
from .ffi import tvm_ffi

log = logging.getLogger("jit_kernel")

_ATTEMPTS = 4
_REMEMBER_FAILURE_S = 60.0
_SETTLED_NS = 2 * 10**9  # covers file systems with coarse clocks
_PREWARM_HINT = "build it ahead with `jit-kernel prewarm --arch ...`, and name that cache in JIT_KERNEL_CACHE_DIR"

_failures: dict[tuple[str, str, Path], tuple[float, str]] = {}


@dataclass(frozen=True)
class Resolved:
    module: tvm_ffi.Module | None  # None unless loading was asked for
    built: bool


class _Retry(Exception):
    """The sources or the cache changed under a build."""


class _Request:
    """One attempt at a spec, with its sources as they are now."""

    def __init__(self, spec: Spec, *, load: bool, hidden: dict[str, Stamp | None] | None = None) -> None:
        settings.validate()
        self.spec, self.load = spec, load
        self.inputs: Inputs = fingerprint(spec)
        self.name = entry_name(spec.title, self.inputs.key)
        self.hidden = {} if hidden is None else hidden  # headers that only a compiler found, kept across attempts
        self.faults: dict[Path, str] = {}
        self.wanted_toolchain: str | None = None

    def find_tools(self) -> Toolchain:
        return find_toolchain(self.spec, computed_device_include=self.inputs.computed_device_include)

    def look(self, store: Store, *, read_only: bool) -> Resolved | None:
        store.refuse_if_public(self.name)
        folder = store.entry(self.name)
        self.faults.pop(folder, None)
        if not os.path.lexists(folder):
            return None
        try:
            manifest = read_manifest(folder)
            if objection := driver_objection(f"its compiler {manifest.toolchain}", manifest.cuda_major):
                raise Damaged(objection)
            other_tools = not read_only and self.wanted_toolchain not in (None, manifest.toolchain)
            if other_tools or not self._hidden_inputs_match(manifest):
                return None
            library = read_library(folder, manifest, counts_as_use=self.load)
            module = load_library(library, manifest.sha256, folder / manifest.library) if self.load else None
        except (Damaged, OSError) as error:
            if os.path.lexists(folder):  # else it was pruned just now
                self.faults[folder] = str(error)
            return None
        return Resolved(module, built=False)

    def search(self) -> Resolved | None:
        *read_only, writable = search_order()
        for store in read_only:
            if found := self.look(store, read_only=True):
                return found
        return self.look(writable, read_only=False)

    def warn_of_faults(self) -> None:
        for folder, fault in self.faults.items():
            log.warning("ignoring the cache entry %s: %s", folder, fault)

    def not_cached(self) -> str:
        faults = "".join(f"; {folder} is unusable: {fault}" for folder, fault in self.faults.items())
        return f"{self.spec.title} is not in the cache ({', '.join(str(s.root) for s in search_order())}){faults}"

    def _anchor(self) -> str:
        return os.path.realpath(self.spec.files[0].parent)

    def _hidden_inputs_match(self, manifest: Manifest) -> bool:
        stamps = ((stamp(os.path.join(self._anchor(), path)), sha) for path, sha in manifest.hidden_inputs.items())
        return all(found and found.sha256 == sha for found, sha in stamps)

    def _hidden_inputs(self, headers: set[str], started_ns: int) -> dict[str, str]:
        """Digests of the headers that the scan missed, provided they held still during the build."""
        scanned = set(map(os.path.realpath, self.inputs.stamps))
        before = dict(self.hidden)
        self.hidden.update(after := {path: stamp(path) for path in headers - scanned})
        digests = {}
        for path, found in after.items():
            if not found or (found != before.get(path) and found.changed_ns > started_ns - _SETTLED_NS):
                raise _Retry(f"{path} kept changing")
            digests[os.path.relpath(path, self._anchor())] = found.sha256
        return digests

    def compile(self, store: Store, tools: Toolchain) -> Resolved:
        """Build, unless these very sources failed a moment ago: a server would try again on every request."""
        failure_key = (self.inputs.key, tools.identity, store.root)
        until, message = _failures.get(failure_key, (0.0, ""))
        if time.monotonic() < until:
            raise CompileError(message)
        try:
            return self._build_and_publish(store, tools)
        except CompileError as error:
            if not error.transient:
                _failures[failure_key] = (time.monotonic() + _REMEMBER_FAILURE_S, str(error))
            raise

    def _build_and_publish(self, store: Store, tools: Toolchain) -> Resolved:
        spec = self.spec
        self.warn_of_faults()
        replace = os.path.lexists(store.entry(self.name))
        log.info("compiling %s with %s", spec.title, tools.identity)
        started_ns = time.time_ns()
        with store.staging() as scratch:
            try:
                built = build(spec, tools, scratch)
            except BuildFailure as failure:
                self._require_unchanged()
                message = f"{failure}{_keep_log(store, self.name, failure.output)}"
                raise CompileError(message, transient=failure.transient) from None
            self._require_unchanged()
            hidden = self._hidden_inputs(built.headers, started_ns)
            manifest = Manifest(
                self.inputs.key, spec.title, spec.arch, digest(built.library), tools.identity, tools.cuda_major, hidden
            )
            module = _load_new(built.library, manifest, scratch) if self.load else None
        store.publish(self.name, manifest, built.library, replace=replace)
        log.info("compiled %s in %.2f s", spec.title, (time.time_ns() - started_ns) / 1e9)
        return Resolved(module, built=True)

    def _require_unchanged(self) -> None:
        if fingerprint(self.spec) != self.inputs:
            raise _Retry("its sources kept changing")


def _keep_log(store: Store, name: str, output: str) -> str:
    try:
        return f"\nfull log: {store.write_log(name, output)}"
    except OSError:
        return f"\n{output[-2000:]}"


def _load_new(library: bytes, manifest: Manifest, scratch: Path) -> tvm_ffi.Module:
    file = scratch / LIBRARY
    if not file.exists():  # built elsewhere, for nvcc's sake
        file.write_bytes(library)
    try:
        return load_library(library, manifest.sha256, file)
    except OSError as error:
        noexec = os.statvfs(scratch).f_flag & getattr(os, "ST_NOEXEC", 0)
        hint = f" (note that {scratch} is mounted noexec)" if noexec else ""
        raise CompileError(f"{manifest.title} was built but does not load: {error}{hint}") from None


def _attempt(request: _Request, *, match_toolchain: bool) -> Resolved:
    if match_toolchain and not settings.no_compile():
        with contextlib.suppress(ToolchainError):  # with nothing to rebuild with, any entry will do
            request.wanted_toolchain = request.find_tools().identity
    if found := request.search():
        request.warn_of_faults()
        return found
    if settings.no_compile():
        raise CacheError(f"{request.not_cached()}, and JIT_KERNEL_NO_COMPILE is set; {_PREWARM_HINT}", transient=True)
    try:
        tools = request.find_tools()
    except ToolchainError as error:
        message = f"{request.not_cached()} and cannot be compiled: {error}. Or {_PREWARM_HINT}"
        raise ToolchainError(message, transient=error.transient) from None
    store = writable_store()
    try:
        store.create()
        with build_lock(store.lock_file(request.name), request.spec.title):
            return request.look(store, read_only=False) or request.compile(store, tools)
    except FileNotFoundError as error:
        raise _Retry(f"{error.filename} kept disappearing") from None
    except OSError as error:
        raise CacheError(
            f"{request.not_cached()} and cannot be built there: {error}. Make room or set JIT_KERNEL_CACHE_DIR to "
            f"a writable folder, or {_PREWARM_HINT}",
            transient=True,
        ) from None


def resolve(spec: Spec, *, load: bool, match_toolchain: bool = False) -> Resolved:
    """Find or build `spec`. With `match_toolchain`, an entry made by other compilers is built again."""
    hidden: dict[str, Stamp | None] = {}
    for _ in range(_ATTEMPTS):
        try:
            return _attempt(_Request(spec, load=load, hidden=hidden), match_toolchain=match_toolchain)
        except _Retry as retry:
            reason = str(retry)
    raise CacheError(f"could not build {spec.title} in {_ATTEMPTS} attempts: {reason}", transient=True)


def is_cached(spec: Spec) -> bool:
    """Whether a sound entry exists. Builds, loads and writes nothing."""
    return _Request(spec, load=False).search() is not None
