"""What the machine offers: architectures and the driver's version."""

import ctypes
import re

import torch

from .errors import ToolchainError
from .once import cache_once
from .tracing import constant_when_traced

OLDEST_ARCH = 80


def parse_arch(arch: int | str) -> str:
    """Turn 90, "9.0", "sm_90" or "90a" into "90" or "90a"."""
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d[af]?)", str(arch))
    if not match:
        raise ValueError(f"arch must look like 90, 9.0, sm_90 or 90a, got {arch!r}")
    return match[1] + match[2]


def arch_number(arch: str) -> int:
    return int(arch.rstrip("af"))


def available() -> bool:
    return torch.version.hip is None and torch.cuda.is_available()


def device_index(device: torch.device | str | int | None = None) -> int:
    """The index of an NVIDIA device, by default the current one."""
    if not available():
        raise ToolchainError(
            f"torch {torch.__version__} sees no NVIDIA GPU; to build without one, name an architecture (arch=90)"
        )
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of the {torch.cuda.device_count()} visible NVIDIA GPUs, got {chosen}")
    return torch.cuda.current_device() if chosen.index is None else chosen.index


def device_arch(device: torch.device | str | int | None = None) -> str:
    major, minor = torch.cuda.get_device_capability(device_index(device))
    return f"{major}{minor}"


def visible_archs() -> list[str]:
    device_index()
    return sorted({device_arch(index) for index in range(torch.cuda.device_count())})


@cache_once
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs, or None without a driver. Creates no context."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


@constant_when_traced
def is_arch_support_pdl() -> bool:
    """Whether the current device has programmatic dependent launch (sm_90 and later)."""
    return available() and arch_number(device_arch()) >= 90
