"""What happens on a miss: take the lock, look again, build in a private folder, and publish by a rename."""

import contextlib
import logging
import os
import time
from pathlib import Path

from ..cache.entry import Manifest, Origin, digest
from ..cache.headers import SETTLED_NS, Stamp, stamp
from ..cache.key import fingerprint
from ..cache.lock import build_lock
from ..cache.store import Store, writable_cache
from ..compiler import diagnostics
from ..compiler.build import BuildFailure, build
from ..compiler.toolchain import Toolchain
from ..errors import CompileError
from ..ffi import tvm_ffi
from ..specs.spec import LIBRARY, ExtensionSpec, PackagedSpec
from . import embedded
from .archive import archive
from .dynlib import load_library
from .lookup import SCANNER_VERSION, Lookup, Resolved
from .parts import CachedParts

log = logging.getLogger("jit_kernel")

_REMEMBER_FAILURE_S = 60.0
_failures: dict[tuple[str, str, Path], tuple[float, str]] = {}

HeaderStamps = dict[str, Stamp | None]  # of the headers that only a compiler found, as the last attempt left them


class InputsChanged(Exception):
    """The sources or the cache changed under a build, which must start over."""


def build_and_store(lookup: Lookup, tools: Toolchain, earlier: HeaderStamps) -> Resolved:
    """Raises `OSError` if the cache cannot be written."""
    cache = writable_cache()
    store = lookup.store_in(cache)
    store.create()
    with build_lock(store.lock_file(lookup.name), lookup.spec.title):
        if found := lookup.find_in(cache, is_readonly=False):
            return found
        # A server would try sources that have just failed again on every request.
        failure_key = (lookup.inputs.key, tools.identity, store.root)
        until, message = _failures.get(failure_key, (0.0, ""))
        if time.monotonic() < until:
            raise CompileError(message)
        lookup.warn_of_faults()
        replaces = os.path.lexists(store.entry(lookup.name))
        try:
            found = _build(lookup, store, tools, earlier)
        except CompileError as error:
            if not error.transient:
                _failures[failure_key] = (time.monotonic() + _REMEMBER_FAILURE_S, str(error))
            raise
        try:
            store.publish(lookup.name, found.manifest, found.payload, replace=replaces)
        except OSError as error:
            if not lookup.load:
                raise
            log.warning("%s is in use, but could not be stored in %s: %s", lookup.spec.title, store.root, error)
        else:
            with contextlib.suppress(OSError):  # whoever waits for the lock, or comes later, finds the entry
                store.lock_file(lookup.name).unlink()
        return found


def _build(lookup: Lookup, store: Store, tools: Toolchain, earlier: HeaderStamps) -> Resolved:
    spec, started_ns = lookup.spec, time.time_ns()
    log.info("compiling %s with %s", spec.title, tools.identity)
    with store.staging() as scratch:
        copy = os.path.realpath(scratch / "sources")
        present = embedded.unpack(spec, Path(copy)) if isinstance(spec, PackagedSpec) else spec
        try:
            built = build(present, tools, scratch, CachedParts(spec), store.keep_source if spec.lineinfo else None)
        except BuildFailure as failure:
            _require_unchanged(lookup)
            message = f"{str(failure).replace(copy, '')}{_keep_log(store, lookup.name, failure.output)}"
            raise CompileError(message, transient=failure.transient) from None
        trailer = built.ptx
        if isinstance(spec, ExtensionSpec) and built.description:
            trailer = archive(spec, built.description, {*lookup.inputs.stamps, *built.headers})
        _require_unchanged(lookup)
        payload = built.binary + trailer
        fallback = "" if built.tools.identity == tools.identity else built.tools.identity
        lasting = {path for path in built.headers if not path.startswith(copy)}
        is_scanned = spec.has_users_device_code or tools.nvrtc
        manifest = Manifest(
            key=lookup.inputs.key,
            title=spec.title,
            arch=spec.arch,
            sha256=digest(payload),
            toolchain=Origin(tools.identity, fallback, SCANNER_VERSION if is_scanned else 1),
            cuda_major=built.tools.cuda_major,
            hidden_inputs=_hidden_inputs(lookup, lasting, earlier, started_ns),
            kind=lookup.kind,
            resources=diagnostics.resources(built.output),
            ptx_bytes=len(trailer),
            libraries=lookup.inputs.libraries,
            interface=built.interface.to_json() if built.interface else None,
        )
        module = _load_new(built.binary, manifest, scratch) if lookup.opens else None
    if built.warnings:
        level = logging.INFO if isinstance(spec, PackagedSpec) else logging.WARNING  # its user cannot mend them
        log.log(level, "while building %s:\n%s", spec.title, "\n".join(built.warnings).replace(copy, ""))
    log.info("compiled %s in %.2f s", spec.title, (time.time_ns() - started_ns) / 1e9)
    return Resolved(manifest, payload, module, built=True)


def _require_unchanged(lookup: Lookup) -> None:
    if fingerprint(lookup.spec) != lookup.inputs:
        raise InputsChanged("its sources kept changing")


def _hidden_inputs(lookup: Lookup, headers: set[str], earlier: HeaderStamps, started_ns: int) -> dict[str, str]:
    """Returns the digests of the headers that the key missed, provided that they held still during the build."""
    in_key = set(map(os.path.realpath, lookup.inputs.stamps)) if headers else set()
    before, after = dict(earlier), {path: stamp(path) for path in headers - in_key}
    earlier.update(after)
    digests = {}
    for path, found in after.items():
        if not found or (found != before.get(path) and found.changed_ns > started_ns - SETTLED_NS):
            raise InputsChanged(f"{path} kept changing")
        digests[lookup.name_in_manifest(path)] = found.sha256
    return digests


def _keep_log(store: Store, name: str, output: str) -> str:
    try:
        return f"\nfull log: {store.write_log(name, output)}"
    except OSError:
        return f"\n{output[-2000:]}"


def _load_new(library: bytes, manifest: Manifest, scratch: Path) -> tvm_ffi.Module:
    file = scratch / LIBRARY
    file.write_bytes(library)
    try:
        return load_library(library, manifest.sha256, file)
    except OSError as error:
        noexec = os.statvfs(scratch).f_flag & getattr(os, "ST_NOEXEC", 0)
        hint = f" (note that {scratch} is mounted noexec)" if noexec else ""
        raise CompileError(f"{manifest.title} was built but does not load: {error}{hint}") from None
