"""GPU architectures and the driver's version. Needs no torch, so that the wheel's build can use it."""

import ctypes
import re

from .once import cache_once

OLDEST_ARCH = 75  # of the built-in kernels


def parse_arch(arch: int | str) -> str:
    """Turn 90, "9.0", "sm_90" or "90a" into "90" or "90a"."""
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d[af]?)", str(arch))
    if not match:
        raise ValueError(f"arch must look like 90, 9.0, sm_90 or 90a, got {arch!r}")
    return match[1] + match[2]


def arch_number(arch: str) -> int:
    return int(arch.rstrip("af"))


def specific_arch(arch: str) -> str:
    """The target that has this architecture's own instructions. Those before sm_90 have no such target."""
    number = arch_number(arch)
    return str(number) if number < 90 else arch if arch.endswith("f") else f"{number}a"


def compatible_archs(arch: str) -> list[str]:
    """The other targets whose cubins run on a GPU of this architecture, best first."""
    if not arch.isdigit():
        return []
    number = int(arch)
    # Tegra chips run only what was built for them, and the reverse.
    earlier = [] if number in (87, 101) else range(number - 1, number - number % 10 - 1, -1)
    return [f"{arch}a", *(str(other) for other in earlier if other not in (87, 101))]


@cache_once
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs, or None without a driver. Creates no context."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)
