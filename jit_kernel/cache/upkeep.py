"""Listing, verifying and pruning, all safe while others build and load."""

import contextlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from .entry import Damaged, read_library, read_manifest
from .store import Store


@dataclass(frozen=True)
class Usage:
    path: Path
    size: int
    last_used: float


def _usage(entry: Path) -> Usage:
    size, last_used = 0, 0.0
    with contextlib.suppress(OSError):
        for file in entry.iterdir():
            status = file.stat()
            size += status.st_size
            last_used = max(last_used, status.st_mtime, status.st_atime if file.suffix == ".so" else 0)
    return Usage(entry, size, last_used)


def usage(store: Store) -> list[Usage]:
    """Every entry, the most recently used first."""
    return sorted(map(_usage, store.entries()), key=lambda item: -item.last_used)


def damage(entry: Path) -> str | None:
    try:
        read_library(entry, read_manifest(entry), counts_as_use=False)
    except Damaged as error:
        return str(error) if entry.exists() else None
    return None


def prune(store: Store, *, max_bytes: float | None = None, max_age_s: float | None = None) -> list[Usage]:
    """Remove damaged entries, dead builders' folders, and what is past the limits. Returns the entries removed."""
    for folder in store.abandoned_staging():
        shutil.rmtree(folder, ignore_errors=True)
    oldest = time.time() - max_age_s if max_age_s is not None else -1.0
    removed, total = [], 0
    for item in usage(store):
        unwanted = item.last_used < oldest or damage(item.path)
        total += 0 if unwanted else item.size
        if unwanted or (max_bytes is not None and total > max_bytes):
            store.remove(item.path.name)
            removed.append(item)
    for log in store.logs():
        with contextlib.suppress(FileNotFoundError):
            if max_bytes == 0 or log.stat().st_mtime < oldest:
                log.unlink()
    return removed
