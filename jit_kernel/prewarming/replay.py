"""Turns a record file into the specs to build."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..arch import arch_number, specific_arch
from ..kernels.template import KERNELS
from ..loader import record
from ..ops.machinery.builtin_kernel import OWNER
from ..specs.spec import BuiltinSpec, LibrarySpec, Spec
from .selection import select


def _builtin_specs(recorded: Spec, arch: str) -> list[Spec]:
    name, *axes = recorded.markers
    if (name, OWNER) not in KERNELS:
        raise ValueError(f"there is no built-in kernel named {name!r}")
    where = dict(axis.partition("=")[::2] for axis in axes)
    return [kernel._spec(arch, variant) for kernel, variant in select([KERNELS[name, OWNER]], where)]


def _retargeted(recorded: Spec, archs: Sequence[str]) -> Iterator[Spec]:
    if not recorded.arch:
        yield recorded
        return
    if isinstance(recorded, LibrarySpec) and recorded.emulated:  # the same program may next run on a GPU
        yield recorded
        recorded = replace(recorded, emulated=False)
    for arch in archs or [str(recorded.arch)]:
        if isinstance(recorded, BuiltinSpec):
            yield from _builtin_specs(recorded, arch)
        else:  # as the program will ask for it there
            number, suffix = arch_number(arch), str(recorded.arch).lstrip("0123456789")
            wanted = f"{number}f" if suffix == "f" and number >= 100 else str(number)
            yield replace(recorded, arch=specific_arch(wanted) if suffix or recorded.arch_specific else wanted)


def recorded_specs(path: Path, archs: Sequence[str]) -> list[Spec]:
    """Lists the specs for these architectures, or else for those that were recorded."""
    recorded = record.read(path)
    try:
        return [spec for each in recorded for spec in _retargeted(each, archs)]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
