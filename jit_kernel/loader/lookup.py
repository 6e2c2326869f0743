"""Finds a spec's entry in the caches, and checks that it is sound and still serves."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import settings
from ..cache import format2
from ..cache.entry import Damaged, Manifest, entry_name, format_of, read_manifest, read_payload
from ..cache.headers import stamp
from ..cache.key import fingerprint
from ..cache.store import PREBUILT, Cache, Store, readonly_caches, writable_cache
from ..compiler.toolchain import driver_objection
from ..ffi import tvm_ffi
from ..specs.folders import torch_folders
from ..specs.interface import Interface
from ..specs.spec import (
    INCLUDE_DIR,
    CubinSpec,
    ExtensionSpec,
    InstancesSpec,
    KernelSpec,
    LibrarySpec,
    PackagedSpec,
    RuntimeSpec,
    Spec,
)
from .dynlib import load_library

log = logging.getLogger("jit_kernel")

# Raise it when a change to the scanner mends wrong device code. What an earlier one built is then built again.
SCANNER_VERSION = 2

_TORCH = "$TORCH/"  # starts the name of a header of torch's in a manifest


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

    @functools.cached_property
    def interface(self) -> Interface:
        if self.manifest.interface:
            return Interface.from_json(self.manifest.interface)
        return format2.interface(self.manifest.title, self.binary)


class Lookup:
    """The place in the caches of one spec, with its sources as they are now."""

    def __init__(self, spec: Spec, *, load: bool) -> None:
        settings.validate()
        self.spec = replace(spec, lineinfo=True) if spec.arch and settings.lineinfo() else spec
        self.load = load
        self.kind = "extension" if isinstance(spec, ExtensionSpec) else "library"
        self.kind = self.kind if isinstance(spec, LibrarySpec) else "kernel"
        # jit_kernel/loader/host_halves.py opens the other libraries.
        self.opens = load and self.kind == "library" and not (isinstance(spec, LibrarySpec) and spec.emulated)
        self.inputs = fingerprint(self.spec)
        self.name = entry_name(spec.title, self.inputs.key)
        self.wanted_compilers: str | None = None  # if set, an entry by others in the writable cache is a miss
        self._faults: dict[Path, str] = {}

    def store_in(self, cache: Cache) -> Store:
        return cache.store(format_of(self.kind))

    def _caches(self) -> Iterator[tuple[Cache, bool]]:
        """Gives each with whether it is read-only. The writable one may be unknown, which matters only on a miss."""
        if isinstance(self.spec, RuntimeSpec):
            yield PREBUILT, True
        yield from ((cache, True) for cache in readonly_caches())
        yield writable_cache(), False

    def find(self) -> Resolved | None:
        for cache, is_readonly in self._caches():
            if found := self.find_in(cache, is_readonly=is_readonly):
                return found
        return None

    def find_in(self, cache: Cache, *, is_readonly: bool) -> Resolved | None:
        def is_wanted(manifest: Manifest) -> bool:
            if self.spec.has_users_device_code and manifest.toolchain.scanner < SCANNER_VERSION:
                return False
            return is_readonly or self.wanted_compilers in (None, manifest.toolchain.compilers)

        return self._read(self.store_in(cache), self.name, is_wanted)

    def find_outdated(self) -> Resolved | None:
        """Also accepts what an earlier release built. That is for when nothing can be built."""
        for cache, _ in self._caches():
            if found := self._read(self.store_in(cache), self.name):
                return found
        for cache, _ in (
            self._caches() if isinstance(self.spec, CubinSpec) and not isinstance(self.spec, InstancesSpec) else ()
        ):
            is_in_format_2 = cache.store(2).exists() and not (isinstance(self.spec, KernelSpec) and self.spec.of_module)
            if is_in_format_2 and (
                found := self._read(cache.store(2), entry_name(self.spec.title, format2.key(self.spec)))
            ):
                return found
        return None

    def _read(self, store: Store, name: str, is_wanted: Callable[[Manifest], bool] = bool) -> Resolved | None:
        if store.root != PREBUILT.root:  # whoever can write that can write the package's code
            store.refuse_if_public(name)
        folder = store.entry(name)
        self._faults.pop(folder, None)
        try:
            os.lstat(folder)
            manifest = read_manifest(folder)
            if objection := driver_objection(f"its compiler {manifest.toolchain.compilers}", manifest.cuda_major):
                raise Damaged(objection)
            if not (is_wanted(manifest) and self._has_same_headers(manifest)):
                return None
            payload = read_payload(folder, manifest, counts_as_use=self.load)
            module = load_library(payload, manifest.sha256, folder / manifest.payload) if self.opens else None
        except PermissionError:
            user = os.geteuid()
            self._faults[folder] = f"permission is denied to user {user}; its owner can `chmod -R a+rX` the cache"
        except (Damaged, OSError) as error:
            if os.path.lexists(folder):  # else it is missing, or was pruned just now
                self._faults[folder] = str(error)
        else:
            return Resolved(manifest, payload, module, built=False)
        return None

    def _has_same_headers(self, manifest: Manifest) -> bool:
        """Compares those that the key does not cover. A library's and torch's may be absent where a cache is used."""
        if manifest.kind == "kernel" and self.inputs.libraries not in ("", manifest.libraries):
            return False
        for name, sha256 in manifest.hidden_inputs.items():
            is_torchs = name.startswith(_TORCH)
            root = "".join(torch_folders()[:1]) if is_torchs else self._anchor()
            found = stamp(os.path.join(root, name.removeprefix(_TORCH)))
            is_excused = is_torchs and not found and not os.path.isdir(f"{root}/c10")
            if not (is_excused or (found and found.sha256 == sha256)):
                return False
        return True

    def _anchor(self) -> str:
        spec = self.spec
        if isinstance(spec, PackagedSpec):
            return "/"
        return os.path.realpath(spec.files[0].parent if spec.files else (*spec.include_paths, INCLUDE_DIR)[0])

    def name_in_manifest(self, header: str) -> str:
        root = next((f"{root}/" for root in torch_folders() if header.startswith(f"{root}/")), None)
        return _TORCH + header.removeprefix(root) if root else os.path.relpath(header, self._anchor())

    def warn_of_faults(self) -> None:
        for folder, fault in self._faults.items():
            log.warning("ignoring the cache entry %s: %s", folder, fault)

    def unusable(self) -> list[str]:
        return [f"{folder} is unusable: {fault}" for folder, fault in self._faults.items()]

    def describe_miss(self) -> str:
        folders = ", ".join(str(cache.root) for cache, _ in self._caches())
        return "; ".join([f"{self.spec.title} is not in the cache ({folders})", *self.unusable()])
