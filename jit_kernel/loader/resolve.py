"""Gives the build of a spec: work out its key, look it up, and on a miss compile it and store it."""

import contextlib
import logging
from dataclasses import replace

from .. import settings
from ..arch import compatible_archs
from ..compiler.toolchain import buildable_arch, find_toolchain
from ..errors import CacheError, ToolchainError
from ..specs.spec import CubinSpec, Spec
from . import record
from .lookup import Lookup, Resolved
from .miss import HeaderStamps, InputsChanged, build_and_store

log = logging.getLogger("jit_kernel")

_ATTEMPTS = 4
_EMULATED_ARCHS = ("90", "90a", "89", "86", "80", "75")
_PREWARM_HINT = (
    "build it ahead with `jit-kernel prewarm --arch ...`, adding `--from FILE` for all that a run with "
    "JIT_KERNEL_RECORD=FILE loaded, and name that cache in JIT_KERNEL_CACHE_DIR"
)


def resolve(spec: Spec, *, load: bool, match_toolchain: bool = False, split_compile: bool = True) -> Resolved:
    """Finds or builds `spec`.

    Args:
        load: Load it, if it is a library, and count it as used.
        match_toolchain: Build it again if other compilers made its entry.
        split_compile: Let the compiler use several threads. That costs CPU time, so it is for when cores are idle.
    """
    earlier: HeaderStamps = {}
    for _ in range(_ATTEMPTS):
        lookup = Lookup(spec, load=load)
        if match_toolchain and not settings.no_compile():
            with contextlib.suppress(ToolchainError):  # with nothing to rebuild with, any entry will do
                lookup.wanted_compilers = find_toolchain(spec).identity

        if found := lookup.find():
            lookup.warn_of_faults()
            return found

        if settings.no_compile():
            message = f"{lookup.describe_miss()}, and JIT_KERNEL_NO_COMPILE is set; {_PREWARM_HINT}"
            return _outdated_or_raise(lookup, CacheError(message, transient=True))

        try:
            tools = replace(find_toolchain(spec), split_compile=split_compile)
        except ToolchainError as error:
            if arch := buildable_arch(spec):
                log.info("building %s for sm_%s: %s", spec.title, arch, error)
                earlier_target = replace(spec, arch=arch)
                return resolve(earlier_target, load=load, match_toolchain=match_toolchain, split_compile=split_compile)
            message = f"{lookup.describe_miss()} and cannot be compiled: {error}. Or {_PREWARM_HINT}"
            return _outdated_or_raise(lookup, ToolchainError(message, transient=error.transient))

        tools.start()  # NVRTC loads while we import filelock and take the lock
        try:
            return build_and_store(lookup, tools, earlier)
        except InputsChanged as change:
            reason = str(change)
        except FileNotFoundError as error:
            reason = f"{error.filename} kept disappearing"
        except OSError as error:
            message = (
                f"{lookup.describe_miss()} and cannot be built there: {error}. Make room or set JIT_KERNEL_CACHE_DIR "
                f"to a writable folder, or {_PREWARM_HINT}"
            )
            return _outdated_or_raise(lookup, CacheError(message, transient=True))
    raise CacheError(f"could not build {spec.title} in {_ATTEMPTS} attempts: {reason}", transient=True)


def _outdated_or_raise(lookup: Lookup, error: Exception) -> Resolved:
    if found := lookup.find_outdated():
        log.info("%s serves as an earlier release built it, since it cannot be built again here", lookup.spec.title)
        return found
    raise error from None


def _stand_ins(spec: Spec) -> list[Spec]:
    """Only the emulator asks for line tables in a spec. It can do without them, and runs an older card's PTX too."""
    assert spec.arch
    others = [replace(spec, arch=arch) for arch in compatible_archs(spec.arch)]
    if spec.lineinfo and isinstance(spec, CubinSpec):
        others += (replace(spec, arch=arch, lineinfo=False) for arch in dict.fromkeys([spec.arch, *_EMULATED_ARCHS]))
    return others


def load(spec: Spec, *, or_compatible: bool = False) -> Resolved:
    """Resolves `spec` for use, and notes it in the record file.

    With `or_compatible`, if it can neither be found nor built, a cached build that runs on the same GPU serves.
    """
    try:
        found = resolve(spec, load=True)
    except (CacheError, ToolchainError):
        for other in _stand_ins(spec) if or_compatible and spec.arch else ():
            stand_in = Lookup(other, load=True).find_outdated()
            if stand_in and (stand_in.ptx or not spec.lineinfo):
                log.info("%s serves for %s", stand_in.manifest.title, spec.title)
                found = stand_in
                break
        else:
            raise
    record.note(spec)
    return found


def load_if_cached(spec: Spec) -> Resolved | None:
    """Is like `load`, but gives None where that would compile."""
    lookup = Lookup(spec, load=True)
    if found := lookup.find():
        lookup.warn_of_faults()
        record.note(spec)
    return found


def is_cached(spec: Spec) -> bool:
    return Lookup(spec, load=False).find() is not None


def expect_build(spec: Spec) -> None:
    """Has NVRTC load while the caller works out what to build."""
    with contextlib.suppress(ToolchainError):
        if not settings.no_compile():
            find_toolchain(spec).start()


def find_without_building(spec: Spec) -> tuple[Resolved | None, str]:
    """Returns the entry that would serve with no compiler, or else what is wrong with the entries that there are."""
    lookup = Lookup(spec, load=False)
    if found := lookup.find_outdated():
        return found, ""
    arch = buildable_arch(spec)
    return find_without_building(replace(spec, arch=arch)) if arch else (None, "; ".join(lookup.unusable()))
