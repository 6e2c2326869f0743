"""Finds or builds the instances of an extension's kernels, from the sources that its host code was built with."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..arch import specific_arch
from ..cache.entry import entry_name, format_of
from ..cache.key import fingerprint
from ..cache.store import search_order
from ..compiler.images import DeviceHalf, image
from ..cuda_source.tokens import NeedsNvcc
from ..errors import CompileError, JitKernelError, ToolchainError
from ..specs.spec import ExtensionSpec, InstancesSpec, Row
from . import embedded, record, resolve
from .archive import description_in, unpack
from .lookup import Resolved

Find = Callable[[InstancesSpec], Resolved | None]


class InstanceRequest(NamedTuple):
    unit: str
    index_of_row: int  # or -1 for all of them
    is_first: bool  # of this library in this process
    archs: tuple[str, ...]  # of the visible GPUs


@dataclass(frozen=True)
class _LazyUnit:
    name: str
    rows: Sequence[Row]
    instances: Callable[[Sequence[Row]], InstancesSpec]
    archs: Sequence[str]
    emulated: bool
    is_recorded: bool = True

    def _image(self, row: Row | None, find: Find) -> bytes | None:
        """Returns the image of one row, or of all if `row` is None or must share something with the others."""
        wanted = [row] if row and row.sizes is not None else self.rows
        halves = []
        for arch in self.archs:
            if not (found := find(spec := replace(self.instances(wanted), arch=arch))):
                return None
            if found.interface.state and len(wanted) < len(self.rows):
                return self._image(None, find)
            if self.is_recorded:
                record.note(spec)
            built_for = found.manifest.arch or arch
            halves.append(DeviceHalf(built_for, found.binary, found.ptx, found.interface, found.manifest.resources))
        return image(self.rows, halves, emulated=self.emulated)

    def build(self, index: int) -> bytes:
        """Returns an image that serves this row."""

        def find(spec: InstancesSpec) -> Resolved:
            found = resolve.resolve(spec, load=True)
            if self.is_recorded:  # even if the whole unit must follow, since the next run asks for this one first
                record.note(spec)
            return found

        return self._image(self.rows[index] if index >= 0 else None, find) or b""

    def cached_images(self, find: Find) -> list[bytes]:
        with contextlib.suppress(JitKernelError, NeedsNvcc, OSError):  # a launch then says what is wrong
            whole = self._image(None, find) if self.rows else None
            singles = (self._image(row, find) for row in self.rows if row.sizes is not None)
            return [whole] if whole else list(filter(None, singles))
        return []


def _cached_images(units: Iterable[_LazyUnit], name: str) -> Iterator[tuple[str, bytes]]:
    stores = (cache.store(format_of("kernel")) for cache in search_order())
    labels = {entry.name.rpartition("-")[0] for store in stores for entry in store.entries()}
    start = entry_name(name, "").removesuffix("-")

    def find(spec: InstancesSpec) -> Resolved | None:
        is_listed = entry_name(spec.title, "").removesuffix("-") in labels
        return resolve.load_if_cached(spec) if is_listed else None

    for unit in units if any(each.startswith(start) for each in labels) else ():
        yield from ((unit.name, each) for each in unit.cached_images(find))


@dataclass(frozen=True)
class LazyKernels:
    """The kernels of an extension that this process has loaded from its sources."""

    spec: ExtensionSpec
    key: str  # of the library, so of the sources at the load
    archs: tuple[str, ...]
    zipped: bytes

    def units(self, spec: ExtensionSpec) -> Iterator[_LazyUnit]:
        for index, (number, rows) in enumerate(description_in(self.zipped)["units"]):
            instances, known = functools.partial(spec.instances, number), [Row(*row) for row in rows]
            yield _LazyUnit(str(index), known, instances, self.archs, spec.emulated, is_recorded=spec is self.spec)

    def cached_images(self) -> Iterator[tuple[str, bytes]]:
        """Gives each with the name of its unit, so that a warm start needs no other process."""
        yield from _cached_images(self.units(self.spec), self.spec.markers[0])
        if not self._are_sources_unchanged():
            raise CompileError(f"the sources of {self.spec.markers[0]} changed while it was loaded", transient=True)

    def _are_sources_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            return fingerprint(self.spec).key == self.key
        return False

    def serve(self, request: InstanceRequest) -> Iterator[tuple[str, bytes]]:
        yield request.unit, self._build(int(request.unit), request.index_of_row)

    def _build(self, unit: int, index: int) -> bytes:
        if self._are_sources_unchanged():
            try:
                found = list(self.units(self.spec))[unit].build(index)
            except (JitKernelError, NeedsNvcc, OSError):
                if self._are_sources_unchanged():
                    raise
            if self._are_sources_unchanged():
                return found
        with tempfile.TemporaryDirectory(prefix="jit-kernel-") as root:
            try:
                return list(self.units(unpack(self.zipped, self.spec, root)))[unit].build(index)
            except CompileError as error:
                raise CompileError(str(error).replace(root, "")) from None


@dataclass(frozen=True)
class PackagedKernels:
    """The kernels of an installed library, which holds their sources."""

    library: Path
    emulated: bool

    def serve(self, request: InstanceRequest) -> Iterator[tuple[str, bytes]]:
        """The first answer also has all that the cache holds, so that a warm start needs this process only once."""
        if not request.archs:
            raise ToolchainError(f"{self.library.name} sees no NVIDIA GPU; without one, call it inside emulate()")
        wanted = embedded.unit_named(self.library, request.unit)

        def lazy(unit: embedded.EmbeddedUnit) -> _LazyUnit:
            archs = [specific_arch(each) if unit.spec.arch_specific else each for each in request.archs]
            return _LazyUnit(unit.digest, unit.rows, unit.instances, archs, self.emulated)

        yield request.unit, lazy(wanted).build(request.index_of_row)
        if request.is_first:
            yield from _cached_images(map(lazy, embedded.units_in(self.library)), wanted.spec.markers[0])
