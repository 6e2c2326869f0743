"""Takes a spec through the cache, and through the compilers on a miss."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import settings
from ..arch import compatible_archs
from ..cache import format2
from ..cache.entry import Damaged, Manifest, digest, entry_name, format_of, read_manifest, read_payload
from ..cache.headers import SETTLED_NS, Stamp, stamp
from ..cache.key import Inputs, fingerprint
from ..cache.lock import build_lock
from ..cache.store import PREBUILT, Cache, Store, readonly_caches, writable_cache
from ..compiler import diagnostics, nvrtc
from ..compiler.run import BuildFailure, build
from ..compiler.toolchain import Toolchain, buildable_arch, driver_objection, find_toolchain
from ..errors import CacheError, CompileError, ToolchainError
from ..ffi import tvm_ffi
from ..specs.folders import torch_folders
from ..specs.spec import INCLUDE_DIR, LIBRARY, Spec
from . import record
from .dynlib import load_library

log = logging.getLogger("jit_kernel")

_ATTEMPTS = 4
_TORCH = "$TORCH/"  # starts the name of a header of torch's in a manifest
_THEN = "; then "  # in a manifest's toolchain, before the one that took over
_REMEMBER_FAILURE_S = 60.0
_PREWARM_HINT = (
    "build it ahead with `jit-kernel prewarm --arch ...`, adding `--from FILE` for all that a run with "
    "JIT_KERNEL_RECORD=FILE loaded, and name that cache in JIT_KERNEL_CACHE_DIR"
)

_failures: dict[tuple[str, str, Path], tuple[float, str]] = {}


@dataclass(frozen=True)
class Resolved:
    manifest: Manifest
    payload: bytes
    module: tvm_ffi.Module | None  # of a library, if loading was asked for
    built: bool

    @property
    def binary(self) -> bytes:
        return self.payload[: len(self.payload) - self.manifest.ptx_bytes]

    @property
    def ptx(self) -> str:
        return self.payload[len(self.payload) - self.manifest.ptx_bytes :].decode(errors="replace")


class _Retry(Exception):
    """The sources or the cache changed under a build."""


class _Request:
    """One attempt at a spec, with its sources as they are now."""

    def __init__(self, spec: Spec, *, load: bool, hidden: dict[str, Stamp | None] | None = None) -> None:
        settings.validate()
        self.spec, self.load = replace(spec, lineinfo=True) if spec.arch and settings.lineinfo() else spec, load
        self.kind = "kernel" if spec.is_cubin else "library"
        self.inputs: Inputs = fingerprint(self.spec)
        self.name = entry_name(spec.title, self.inputs.key)
        self.hidden = {} if hidden is None else hidden  # headers that only a compiler found, kept across attempts
        self.faults: dict[Path, str] = {}
        self.wanted_toolchain: str | None = None

    def store_in(self, cache: Cache) -> Store:
        return cache.store(format_of(self.kind))

    def look(self, cache: Cache, *, read_only: bool, in_format_2: str | None = None) -> Resolved | None:
        """`in_format_2` is the entry's name there."""
        store, name = (cache.store(2), in_format_2) if in_format_2 else (self.store_in(cache), self.name)
        if cache is not PREBUILT:  # whoever can write that can write the package's code
            store.refuse_if_public(name)
        folder = store.entry(name)
        self.faults.pop(folder, None)
        try:
            os.lstat(folder)
            manifest = read_manifest(folder)
            if objection := driver_objection(f"its compiler {manifest.toolchain}", manifest.cuda_major):
                raise Damaged(objection)
            other_tools = not read_only and self.wanted_toolchain not in (None, manifest.toolchain.partition(_THEN)[0])
            other_libraries = manifest.kind == "kernel" and self.inputs.libraries not in ("", manifest.libraries)
            if other_tools or other_libraries or not self._hidden_inputs_match(manifest):
                return None
            binary = read_payload(folder, manifest, counts_as_use=self.load)
            loads = self.load and self.kind == "library"
            module = load_library(binary, manifest.sha256, folder / manifest.payload) if loads else None
        except PermissionError:
            self.faults[folder] = (
                f"permission is denied to user {os.geteuid()}; its owner can `chmod -R a+rX` the cache"
            )
        except (Damaged, OSError) as error:
            if os.path.lexists(folder):  # else it is missing, or was pruned just now
                self.faults[folder] = str(error)
        else:
            return Resolved(manifest, binary, module, built=False)
        return None

    def caches(self) -> Iterator[tuple[Cache, bool]]:
        """With whether each is read-only. The writable one may be unknown, which matters only on a miss."""
        if self.spec.builtin and self.kind == "library":
            yield PREBUILT, True
        yield from ((cache, True) for cache in readonly_caches())
        yield writable_cache(), False

    def _first(self, in_format_2: str | None = None) -> Resolved | None:
        found = (self.look(cache, read_only=read_only, in_format_2=in_format_2) for cache, read_only in self.caches())
        return next(filter(None, found), None)

    def search(self, *, in_need: bool = False) -> Resolved | None:
        """Format 2 has no layouts of structs, so a kernel that takes one serves from there only `in_need`."""
        found, spec = self._first(), self.spec
        if found or not spec.is_cubin or spec.is_module or spec.needs_ptx:
            return found
        if any(cache.store(2).exists() for cache, _ in self.caches()):
            found = self._first(entry_name(spec.title, format2.key(spec)))
        parameters = format2.entry_point(found.binary).parameters if found and spec.entry and not in_need else ()
        return None if any(each.kind == "opaque" for each in parameters) else found

    def warn_of_faults(self) -> None:
        for folder, fault in self.faults.items():
            log.warning("ignoring the cache entry %s: %s", folder, fault)

    def unusable(self) -> list[str]:
        return [f"{folder} is unusable: {fault}" for folder, fault in self.faults.items()]

    def not_cached(self) -> str:
        folders = ", ".join(str(cache.root) for cache, _ in self.caches())
        return "; ".join([f"{self.spec.title} is not in the cache ({folders})", *self.unusable()])

    def _anchor(self) -> str:
        spec = self.spec
        return os.path.realpath(spec.files[0].parent if spec.files else (*spec.include_paths, INCLUDE_DIR)[0])

    def _hidden_inputs_match(self, manifest: Manifest) -> bool:
        """Like a library's, torch's headers may be absent where a cache is used."""
        for name, sha256 in manifest.hidden_inputs.items():
            is_torchs = name.startswith(_TORCH)
            root = "".join(torch_folders()[:1]) if is_torchs else self._anchor()
            found = stamp(os.path.join(root, name.removeprefix(_TORCH)))
            if (found.sha256 if found else None) != sha256 and not (is_torchs and not os.path.isdir(f"{root}/c10")):
                return False
        return True

    def _portable(self, path: str) -> str:
        root = next((f"{root}/" for root in torch_folders() if path.startswith(f"{root}/")), None)
        return _TORCH + path.removeprefix(root) if root else os.path.relpath(path, self._anchor())

    def _hidden_inputs(self, headers: set[str], started_ns: int) -> dict[str, str]:
        """Digests of the headers that the scan missed, provided they held still during the build."""
        scanned = set(map(os.path.realpath, self.inputs.stamps)) if headers else set()
        before = dict(self.hidden)
        self.hidden.update(after := {path: stamp(path) for path in headers - scanned})
        digests = {}
        for path, found in after.items():
            if not found or (found != before.get(path) and found.changed_ns > started_ns - SETTLED_NS):
                raise _Retry(f"{path} kept changing")
            digests[self._portable(path)] = found.sha256
        return digests

    def compile(self, store: Store, tools: Toolchain) -> Resolved:
        """Build, unless these very sources failed a moment ago: a server would try again on every request."""
        failure_key = (self.inputs.key, tools.identity, store.root)
        until, message = _failures.get(failure_key, (0.0, ""))
        if time.monotonic() < until:
            raise CompileError(message)
        self.warn_of_faults()
        replaces = os.path.lexists(store.entry(self.name))
        try:
            found = self._build(store, tools)
        except CompileError as error:
            if not error.transient:
                _failures[failure_key] = (time.monotonic() + _REMEMBER_FAILURE_S, str(error))
            raise
        try:
            store.publish(self.name, found.manifest, found.payload, replace=replaces)
        except OSError as error:
            if not self.load:
                raise
            log.warning("%s is in use, but could not be stored in %s: %s", self.spec.title, store.root, error)
        return found

    def _build(self, store: Store, tools: Toolchain) -> Resolved:
        spec = self.spec
        log.info("compiling %s with %s", spec.title, tools.identity)
        started_ns = time.time_ns()
        with store.staging() as scratch:
            try:
                built = build(spec, tools, scratch, store.keep_source if spec.lineinfo else None)
            except BuildFailure as failure:
                self._require_unchanged()
                message = f"{failure}{_keep_log(store, self.name, failure.output)}"
                raise CompileError(message, transient=failure.transient) from None
            self._require_unchanged()
            payload = built.binary + built.ptx
            manifest = Manifest(
                key=self.inputs.key,
                title=spec.title,
                arch=spec.arch,
                sha256=digest(payload),
                toolchain=_THEN.join(dict.fromkeys([tools.identity, built.tools.identity])),
                cuda_major=built.tools.cuda_major,
                hidden_inputs=self._hidden_inputs(built.headers, started_ns),
                kind=self.kind,
                resources=diagnostics.resources(built.output),
                ptx_bytes=len(built.ptx),
                libraries=self.inputs.libraries,
                interface=built.interface.to_json() if built.interface else None,
            )
            module = _load_new(built.binary, manifest, scratch) if self.load and not spec.is_cubin else None
        if built.warnings:
            log.warning("while building %s:\n%s", spec.title, "\n".join(built.warnings))
        log.info("compiled %s in %.2f s", spec.title, (time.time_ns() - started_ns) / 1e9)
        return Resolved(manifest, payload, module, built=True)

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


def _start_compiler(tools: Toolchain) -> None:
    if tools.device and tools.device.kind == "NVRTC":
        nvrtc.start(tools.device.path)


def _attempt(request: _Request, *, match_toolchain: bool) -> Resolved:
    if match_toolchain and not settings.no_compile():
        with contextlib.suppress(ToolchainError):  # with nothing to rebuild with, any entry will do
            request.wanted_toolchain = find_toolchain(request.spec).identity
    if found := request.search(in_need=settings.no_compile()):
        request.warn_of_faults()
        return found
    if settings.no_compile():
        raise CacheError(f"{request.not_cached()}, and JIT_KERNEL_NO_COMPILE is set; {_PREWARM_HINT}", transient=True)
    try:
        tools = find_toolchain(request.spec)
    except ToolchainError as error:
        if arch := buildable_arch(request.spec):
            log.info("building %s for sm_%s: %s", request.spec.title, arch, error)
            return resolve(replace(request.spec, arch=arch), load=request.load, match_toolchain=match_toolchain)
        message = f"{request.not_cached()} and cannot be compiled: {error}. Or {_PREWARM_HINT}"
        raise ToolchainError(message, transient=error.transient) from None
    _start_compiler(tools)  # it loads while we import filelock and take the lock
    cache = writable_cache()
    store = request.store_in(cache)
    try:
        store.create()
        with build_lock(store.lock_file(request.name), request.spec.title):
            return request.look(cache, read_only=False) or request.compile(store, tools)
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


def load(spec: Spec, *, or_compatible: bool = False) -> Resolved:
    """Resolve `spec` for use, and note it in the record file.

    With `or_compatible`, if it can neither be found nor built, a cached build that runs on the same GPU serves.
    """
    try:
        found = resolve(spec, load=True)
    except (CacheError, ToolchainError):
        others = compatible_archs(spec.arch) if or_compatible and spec.arch else []
        requests = (_Request(replace(spec, arch=arch), load=True) for arch in (spec.arch, *others))
        stand_in = next(filter(None, (request.search(in_need=True) for request in requests)), None)
        if not stand_in:
            raise
        log.info("%s serves for %s", stand_in.manifest.title, spec.title)
        found = stand_in
    record.note(replace(spec, lineinfo=False, needs_ptx=False, ptx_only=False))
    return found


def is_cached(spec: Spec) -> bool:
    return _Request(spec, load=False).search() is not None


def expect_build(spec: Spec) -> None:
    """Have NVRTC load while the caller works out what to build."""
    with contextlib.suppress(ToolchainError):
        if not settings.no_compile():
            _start_compiler(find_toolchain(spec))


def why_not_cached(spec: Spec) -> str | None:
    """None if a sound entry exists, "" if there is none, or else what is wrong. Builds, loads and writes nothing."""
    request = _Request(spec, load=False)
    if request.search(in_need=True):
        return None
    arch = buildable_arch(spec)
    return why_not_cached(replace(spec, arch=arch)) if arch else "; ".join(request.unusable())
