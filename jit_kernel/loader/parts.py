"""Keeps the objects and the precompiled headers of builds in the cache, and runs a build's compilers side by side."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ..cache.entry import Damaged, Manifest, Origin, digest, entry_name, format_of, read_manifest, read_payload
from ..cache.lock import build_lock
from ..cache.store import search_order, writable_cache
from ..compiler.outcome import Facts
from ..once import cache_once
from ..specs.spec import ExtensionSpec, LibrarySpec, SourceCode, Spec
from .jobs import default_jobs, side_by_side

log = logging.getLogger("jit_kernel")

T = TypeVar("T")


@cache_once
def _slots(_process: int) -> tuple[int, threading.Semaphore]:
    """All builds of a process share them, since a prewarm runs several at once."""
    heavy = LibrarySpec(("unit",), cuda=SourceCode(texts=("",)))
    jobs = default_jobs(specs=[heavy] * (os.cpu_count() or 1))
    return jobs, threading.Semaphore(jobs)


class CachedParts:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    @property
    def jobs(self) -> int:
        return _slots(os.getpid())[0]

    def _find(self, kind: str, name: str, read: Callable[[Path, Manifest], T]) -> T | None:
        for store in (cache.store(format_of(kind)) for cache in search_order()):
            store.refuse_if_public(name)
            with contextlib.suppress(Damaged, OSError):  # it is then built again
                return read(store.entry(name), read_manifest(store.entry(name)))
        return None

    def _get(
        self,
        kind: str,
        title: str,
        key: str,
        read: Callable[[Path, Manifest], T],
        make: Callable[[], tuple[bytes, Facts]],
    ) -> T | tuple[bytes, Facts]:
        """Returns what `read` gives for an entry, or else what `make` has just made."""
        name, store = entry_name(title, key), writable_cache().store(format_of(kind))
        if found := self._find(kind, name, read):
            return found
        store.create()
        with build_lock(store.lock_file(name), title):
            if found := self._find(kind, name, read):
                return found
            log.info("compiling the %s %s", kind, title)
            payload, facts = make()
            interface = facts | {"bytes": len(payload)}
            manifest = Manifest(key, title, None, digest(payload), Origin(), 0, {}, kind, interface=interface)
            try:
                store.publish(name, manifest, payload, replace=True)
            except OSError as error:
                log.warning("the %s %s could not be stored: %s", kind, title, error)
            return payload, facts

    def object(self, title: str, key: str, make: Callable[[], tuple[bytes, Facts]]) -> tuple[bytes, Facts]:
        def read(folder: Path, manifest: Manifest) -> tuple[bytes, Facts]:
            facts = {name: value for name, value in (manifest.interface or {}).items() if name != "bytes"}
            return read_payload(folder, manifest), facts

        return self._get("object", title, key, read, make)

    def header(self, title: str, key: str, make: Callable[[], bytes]) -> Path | None:
        """It has hundreds of megabytes, so a use checks only its size. The compiler checks that it fits."""

        def read(folder: Path, manifest: Manifest) -> Path:
            if {"bytes": (folder / manifest.payload).stat().st_size} != manifest.interface:
                raise Damaged("it is cut short")
            return folder / manifest.payload

        found = self._get("header", title, key, read, lambda: (make(), {}))
        return found if isinstance(found, Path) else self._find("header", entry_name(title, key), read)

    def run(self, what: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
        jobs, slots = _slots(os.getpid())

        def run_one(index: int) -> tuple[int, T]:
            with slots:
                return index, tasks[index]()

        spec, results = self._spec, {}
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        is_shown = isinstance(spec, ExtensionSpec) and (spec.verbose or (is_terminal and len(spec.files) > 1))
        for index, result in side_by_side(run_one, range(len(tasks)), jobs):
            results[index] = result
            if is_shown:
                end = "\r" if is_terminal and len(results) < len(tasks) else "\n"
                print(f"{spec.markers[0]}: {what} {len(results)}/{len(tasks)}", end=end, file=sys.stderr, flush=True)
        return [results[index] for index in range(len(tasks))]
