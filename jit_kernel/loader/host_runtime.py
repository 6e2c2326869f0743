"""The host runtime: one C++ library that launches every cubin. A wheel brings it prebuilt, and a checkout builds it.

The wheel's build imports this module without torch.
"""

import contextlib
import shutil
import threading
from pathlib import Path
from typing import Any

from .. import settings
from ..cache.entry import entry_name
from ..cache.store import Cache
from ..once import cache_once, no_fork
from ..specs.spec import INCLUDE_DIR, RuntimeSpec, SourceCode
from .lookup import Resolved
from .resolve import resolve

_SOURCES = INCLUDE_DIR / "jit_kernel"


def spec() -> RuntimeSpec:
    launchers = sorted(_SOURCES.glob("ops/*/launch.cc"))
    return RuntimeSpec(("host_runtime",), cpp=SourceCode((_SOURCES / "runtime" / "module.cc", *launchers)))


@cache_once
def load() -> Any:
    """Returns its functions, which include/jit_kernel/runtime/module.cc lists."""
    with no_fork:
        from ..torch_bridge import native

    module = resolve(spec(), load=True).module
    assert module
    return native.bind(module.functions())


@cache_once
def load_meanwhile() -> None:
    """Start `load` in a thread, to overlap it with a compile. If that fails, `load` fails again for its caller."""

    def load_quietly() -> None:
        with contextlib.suppress(Exception):
            load()

    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, or is out of threads
        threading.Thread(target=load_quietly, name="jit-kernel host runtime").start()


def copy_into(cache: Cache, found: Resolved) -> None:
    """Stores the runtime there, so that the cache also serves an install that was made with no compiler."""
    store, name = cache.store(1), entry_name(found.manifest.title, found.manifest.key)
    if not (settings.no_compile() or store.entry(name).exists()):
        store.create()
        store.publish(name, found.manifest, found.binary, replace=False)


def prebuild(folder: Path) -> None:
    """Make `folder` a cache that holds the current runtime and nothing else."""
    with settings.empty_cache():
        found, cache = resolve(spec(), load=False), Cache(folder)
        if found.built or len(cache.entries()) != 1:
            shutil.rmtree(folder, ignore_errors=True)
            copy_into(cache, found)
