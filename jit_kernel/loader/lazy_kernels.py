"""Finds or builds the instances of an extension's kernels, from the sources as they were when it was loaded."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..cache.entry import entry_name, format_of
from ..cache.key import fingerprint
from ..cache.store import search_order
from ..compiler.host_code import Row
from ..compiler.images import DeviceHalf, image
from ..cuda_source.tokens import NeedsNvcc
from ..errors import CompileError, JitKernelError
from ..specs.spec import ExtensionSpec, InstancesSpec
from . import record, resolve
from .archive import description_in, unpack
from .lookup import Resolved

Find = Callable[[InstancesSpec], Resolved | None]


@dataclass(frozen=True)
class LazyKernels:
    """It is pickled for the process that builds an instance."""

    spec: ExtensionSpec
    key: str  # of the library, so of the sources at the load
    archs: tuple[str, ...]
    zipped: bytes

    def _units(self) -> list[tuple[int, list[Row]]]:
        return [(number, [Row(*row) for row in rows]) for number, rows in description_in(self.zipped)["units"]]

    def _image(
        self, spec: ExtensionSpec, number: int, rows: Sequence[Row], row: Row | None, find: Find
    ) -> bytes | None:
        """Returns the image of one row, or of all if `row` is None or must share something with the others."""
        wanted = [row] if row and row.sizes is not None else rows
        halves = []
        for arch in self.archs:
            if not (found := find(replace(spec.instances(number, wanted), arch=arch))):
                return None
            if found.interface.state and len(wanted) < len(rows):
                return self._image(spec, number, rows, None, find)
            record.note(replace(self.spec.instances(number, wanted), arch=arch))
            built_for = found.manifest.arch or arch
            halves.append(DeviceHalf(built_for, found.binary, found.ptx, found.interface, found.manifest.resources))
        return image(rows, halves, emulated=spec.emulated)

    def cached_images(self) -> Iterator[tuple[int, bytes]]:
        """Gives each with the index of its unit, so that a warm start needs no other process."""
        stores = (cache.store(format_of("kernel")) for cache in search_order())
        labels = {entry.name.rpartition("-")[0] for store in stores for entry in store.entries()}
        start = entry_name(self.spec.markers[0], "").removesuffix("-")

        def find(spec: InstancesSpec) -> Resolved | None:
            is_listed = entry_name(spec.title, "").removesuffix("-") in labels
            return resolve.load_if_cached(spec) if is_listed else None

        for index, (number, rows) in enumerate(self._units() if any(each.startswith(start) for each in labels) else ()):
            with contextlib.suppress(JitKernelError, NeedsNvcc, OSError):  # a launch then says what is wrong
                whole = self._image(self.spec, number, rows, None, find) if rows else None
                singles = (self._image(self.spec, number, rows, row, find) for row in rows if row.sizes is not None)
                yield from ((index, each) for each in ([whole] if whole else singles) if each)
        if not self._are_sources_unchanged():
            raise CompileError(f"the sources of {self.spec.markers[0]} changed while it was loaded", transient=True)

    def _are_sources_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            return fingerprint(self.spec).key == self.key
        return False

    def build(self, unit: int, index: int) -> bytes:
        """Returns an image that serves this row of this unit."""
        number, rows = self._units()[unit]

        def build_from(spec: ExtensionSpec) -> bytes:
            return self._image(spec, number, rows, rows[index], lambda each: resolve.resolve(each, load=True)) or b""

        if self._are_sources_unchanged():
            try:
                found = build_from(self.spec)
            except (JitKernelError, NeedsNvcc, OSError):
                if self._are_sources_unchanged():
                    raise
            if self._are_sources_unchanged():
                return found
        with tempfile.TemporaryDirectory(prefix="jit-kernel-") as root:
            try:
                return build_from(unpack(self.zipped, self.spec, root))
            except CompileError as error:
                raise CompileError(str(error).replace(root, "")) from None
