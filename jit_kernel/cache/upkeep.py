"""Listing, verifying and pruning, all safe while others build and load."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from .entry import MANIFEST, Damaged, read_manifest, read_payload
from .store import Cache, Store


@dataclass(frozen=True)
class Usage:
    store: Store
    path: Path
    size: int
    last_used: float


def _usage(store: Store, entry: Path) -> Usage:
    size, last_used = 0, 0.0
    with contextlib.suppress(OSError):
        for file in entry.iterdir():
            status = file.stat()
            size += status.st_size
            last_used = max(last_used, status.st_mtime, status.st_atime if file.name != MANIFEST else 0)
    return Usage(store, entry, size, last_used)


def usage(cache: Cache) -> list[Usage]:
    """Every entry, the most recently used first."""
    items = (_usage(store, entry) for store in cache.stores() for entry in store.entries())
    return sorted(items, key=lambda item: -item.last_used)


def damage(entry: Path) -> str | None:
    try:
        read_payload(entry, read_manifest(entry), counts_as_use=False)
    except Damaged as error:
        return str(error) if entry.exists() else None
    return None


def unwanted(cache: Cache, *, max_bytes: float | None = None, max_age_s: float | None = None) -> list[Usage]:
    """The entries that are damaged or past the limits."""
    oldest = time.time() - max_age_s if max_age_s is not None else -1.0
    found, total = [], 0
    for item in usage(cache):
        useless = item.last_used < oldest or damage(item.path)
        total += 0 if useless else item.size
        if useless or (max_bytes is not None and total > max_bytes):
            found.append(item)
    return found


def prune(cache: Cache, *, max_bytes: float | None = None, max_age_s: float | None = None) -> list[Usage]:
    """Remove the unwanted entries, which it returns, and dead builders' folders."""
    removed = unwanted(cache, max_bytes=max_bytes, max_age_s=max_age_s)
    for store in cache.stores():
        for folder in store.abandoned_staging():
            shutil.rmtree(folder, ignore_errors=True)
        for log in store.logs():
            with contextlib.suppress(FileNotFoundError):
                if max_bytes == 0 or (max_age_s is not None and log.stat().st_mtime < time.time() - max_age_s):
                    log.unlink()
        for source in store.sources() if max_bytes == 0 else ():
            source.unlink(missing_ok=True)
    for item in removed:
        item.store.remove(item.path.name)
    return removed
