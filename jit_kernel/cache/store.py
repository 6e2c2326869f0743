"""The layout of a cache folder, and the renames that keep it whole."""

import contextlib
import errno
import os
import re
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from .. import settings
from ..errors import CacheError
from .entry import FOLDER_MODE, FORMATS, NAME, Manifest, digest, write_entry, write_file

_STAGING_NAME = re.compile(r"([0-9a-f]{12})-(\d+)-[0-9a-f]{12}")
_ABANDONED_AFTER_S = 24 * 3600


def _process_space() -> str:
    """Names the set of processes whose pids we can test: this host, this container."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return digest(os.fsencode(socket.gethostname() + namespace))[:12]


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.EPERM
    return True


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(FOLDER_MODE, exist_ok=True)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


class Store:
    """The entries of one format. Each has a folder of its own, which older releases leave alone."""

    def __init__(self, root: Path, format: int) -> None:
        self.root = root
        self._base = root / f"jit-kernel-v{format}"
        self._entries, self._staging = self._base / "entries", self._base / "staging"
        self._locks, self._logs = self._base / "locks", self._base / "logs"

    def entry(self, name: str) -> Path:
        return self._entries / name

    def exists(self) -> bool:
        return os.path.lexists(self._entries)

    def lock_file(self, name: str) -> Path:
        return self._locks / f"{name}.lock"

    def entries(self) -> list[Path]:
        return [path for path in _children(self._entries) if NAME.fullmatch(path.name)]

    def logs(self) -> list[Path]:
        return [path for path in _children(self._logs) if path.suffix == ".log" and NAME.fullmatch(path.stem)]

    def sources(self) -> list[Path]:
        return [path for path in _children(self._base / "sources") if re.match(r"[0-9a-f]{16}-", path.name)]

    def refuse_if_public(self, name: str = "") -> None:
        for folder in (self.root, self._base, self._staging, self._entries, self.entry(name)):
            try:
                status = folder.stat()
            except OSError:
                continue
            if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IWOTH:
                raise CacheError(
                    f"the cache folder {folder} is writable by everyone, and it holds code that this process runs; "
                    "`chmod o-w` it, or set JIT_KERNEL_CACHE_DIR to a folder of your own (a subfolder will do)"
                )

    def create(self) -> None:
        for folder in (self._entries, self._staging, self._locks, self._logs):
            _make_folder(folder)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A private folder on the cache's file system, removed afterwards."""
        folder = self._staging / f"{_process_space()}-{os.getpid()}-{os.urandom(6).hex()}"
        _make_folder(self._staging)
        folder.mkdir(0o770)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def abandoned_staging(self) -> Iterator[Path]:
        """Staging folders whose process is dead. For another host's only age can tell."""
        for folder in _children(self._staging):
            if owner := _STAGING_NAME.fullmatch(folder.name):
                with contextlib.suppress(FileNotFoundError):
                    dead = owner[1] == _process_space() and not _is_running(int(owner[2]))
                    if dead or time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                        yield folder

    def publish(self, name: str, manifest: Manifest, payload: bytes, *, replace: bool) -> None:
        """Make an entry appear whole or not at all. Of two racing builders either may win."""
        with self.staging() as folder:
            write_entry(folder / "new", manifest, payload)
            if replace:
                self.remove(name)
            try:
                (folder / "new").rename(self.entry(name))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def remove(self, name: str) -> None:
        """Rename first, so that no reader sees half an entry."""
        try:
            with self.staging() as folder, contextlib.suppress(FileNotFoundError):
                self.entry(name).rename(folder / "old")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # That needs room. Without it a reader may meet half an entry, which its checksums make a miss.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.entry(name))

    def _put(self, path: Path, data: bytes) -> Path:
        _make_folder(path.parent)
        with self.staging() as folder:
            write_file(folder / "new", data)
            return (folder / "new").replace(path)

    def write_log(self, name: str, text: str) -> Path:
        return self._put(self._logs / f"{name}.log", text.encode(errors="replace"))

    def keep_source(self, name: str, text: bytes) -> Path:
        return self._put(self._base / "sources" / f"{digest(text)[:16]}-{name}", text)


class Cache:
    """A cache folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def store(self, format: int) -> Store:
        return Store(self.root, format)

    def stores(self) -> list[Store]:
        return [self.store(format) for format in FORMATS]

    def entries(self) -> list[Path]:
        return [entry for store in self.stores() for entry in store.entries()]


# The wheel's build puts the host runtime here.
PREBUILT = Cache(Path(__file__).absolute().parents[1] / "prebuilt")

_added: dict[Path, Cache] = {}


def add_readonly_cache(path: str | os.PathLike[str]) -> None:
    """Adds a cache to look in and never to write, for a package that ships its kernels prebuilt.

    `JIT_KERNEL_CACHE_DIR=path jit-kernel prewarm ...` fills one. A folder that does not exist is an empty cache.

    Args:
        path: The cache folder.

    Example:
        >>> jk.add_readonly_cache(Path(__file__).with_name("prebuilt"))
    """
    root = Path(path).expanduser().absolute()
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"add_readonly_cache needs a cache folder, got the file {root}")
    _added.setdefault(root, Cache(root))


def readonly_caches() -> list[Cache]:
    return [*map(Cache, settings.readonly_cache_dirs()), *_added.values()]


def writable_cache() -> Cache:
    return Cache(settings.cache_dir())


def search_order() -> list[Cache]:
    return [*readonly_caches(), writable_cache()]
