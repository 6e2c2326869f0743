"""`prewarm`: builds kernel variants ahead of their first use."""

import contextlib
import errno
import functools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .. import settings
from ..cache.store import readonly_caches, writable_cache
from ..errors import JitKernelError
from ..loader import host_runtime
from ..loader.jobs import default_jobs, side_by_side
from ..loader.lookup import Lookup, Resolved
from ..loader.resolve import find_without_building, resolve
from ..ops.machinery import expect
from ..specs.spec import CubinSpec, KernelSpec, RuntimeSpec, Spec
from .selection import Filters, Named, specs_for


@dataclass(frozen=True)
class Outcome:
    variant: str
    status: Literal["built", "cached", "missing", "failed"]
    seconds: float
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.status in ("built", "cached")


def _copy_into_writable_cache(spec: Spec, found: Resolved) -> None:
    """A folder that is prewarmed must hold all that was asked for, also what a read-only cache has already."""
    lookup, cache = Lookup(replace(spec, arch=found.manifest.arch), load=False), writable_cache()
    if found.manifest.key != lookup.inputs.key or lookup.find_in(cache, is_readonly=True):
        return
    try:
        lookup.store_in(cache).create()
        lookup.store_in(cache).publish(lookup.name, found.manifest, found.payload, replace=True)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES):  # nothing was to be filled then
            raise


def _warm(spec: Spec, *, check: bool, split_compile: bool) -> tuple[Outcome, Spec | None]:
    """Also returns what else a launch would need: the module's variables, if the kernel turns out to use any."""
    start = time.monotonic()
    try:
        if check:
            found, fault = find_without_building(spec)
        else:
            is_runtime = isinstance(spec, RuntimeSpec)
            found = resolve(spec, load=False, match_toolchain=not is_runtime, split_compile=split_compile)
            if is_runtime:
                with contextlib.suppress(OSError):  # a read-only cache that has all it needs is no failure
                    host_runtime.copy_into(writable_cache(), found)
            elif readonly_caches() and not (found.built or settings.no_compile()):
                _copy_into_writable_cache(spec, found)
    except (JitKernelError, OSError, ValueError) as error:
        return Outcome(spec.title, "failed", time.monotonic() - start, str(error)), None
    if not found:
        return Outcome(spec.title, "missing", time.monotonic() - start, fault or None), None
    outcome = Outcome(spec.title, "built" if found.built else "cached", time.monotonic() - start)
    return outcome, spec.shared if isinstance(spec, KernelSpec) and spec.shared and found.interface.state else None


def warm_all(specs: list[Spec], jobs: int | None, check: bool, *, builtin: bool = True) -> Iterator[Outcome]:
    """Gives the outcomes as they finish."""
    settings.validate()
    if jobs is not None:
        expect.integer("jobs", jobs, 1, 4096)
    warm = functools.partial(_warm, check=check, split_compile=len(specs) <= default_jobs())
    # Cubins need the host runtime. It is no variant, so it shows only if it fails.
    has_cubins = any(isinstance(spec, CubinSpec) for spec in specs)
    runtime: list[Spec] = [host_runtime.spec()] if builtin and has_cubins else []
    further: dict[Spec, None] = {}
    for spec, (outcome, needed) in side_by_side(lambda spec: (spec, warm(spec)), runtime + specs, jobs):
        if needed and needed not in specs:
            further[needed] = None
        if spec not in runtime or not outcome.ok:
            yield outcome
    yield from (outcome for outcome, _ in side_by_side(warm, list(further), jobs))


def prewarm(
    *kernels: Named,
    arch: int | str | Iterable[int | str] | None = None,
    where: Filters | None = None,
    model: object = None,
    jobs: int | None = None,
    check: bool = False,
    builtin: bool = True,
) -> dict[str, str]:
    """Build variants into the cache, and return "built" or "cached" for each by name.

    Tries them all, then raises one `JitKernelError` that lists every failure.

    Args:
        kernels: Each a `Kernel`, a `Module`, or the name of a kernel or an op; by default every declared kernel.
        arch: One or several architectures; by default those of the visible GPUs.
        where: Axis values to keep, such as `{"head_dim": [64, 128], "dtype": torch.bfloat16}`.
        model: A transformers config, a dict or a path. Keeps of the built-in kernels only what that model needs.
        jobs: Builds at a time; by default what the CPU and memory limits allow.
        check: Build nothing, and count what is missing as failed.
        builtin: If false, leave out the built-in kernels and the host runtime, as a package's own folder should.

    Example:
        >>> jk.prewarm("rmsnorm", arch=[80, 90], where={"dtype": torch.bfloat16})
    """
    outcomes = list(warm_all(specs_for(kernels, arch, where, model, builtin=builtin), jobs, check, builtin=builtin))
    if failed := [f"{outcome.variant}: {outcome.error or outcome.status}" for outcome in outcomes if not outcome.ok]:
        raise JitKernelError("\n".join([f"{len(failed)} of {len(outcomes)} kernel variants are not ready:", *failed]))
    return {outcome.variant: outcome.status for outcome in outcomes}
