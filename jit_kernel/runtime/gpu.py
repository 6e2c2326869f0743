"""The GPUs that torch sees."""

import torch

from ..arch import arch_number
from ..errors import ToolchainError
from .torch_internals import constant_when_traced

Device = torch.device | str | int | None

DLPACK_DEVICE_TYPE = 2  # kDLCUDA


def available() -> bool:
    return torch.version.hip is None and torch.cuda.is_available()


def index_of(tensor: torch.Tensor) -> int | None:
    """The NVIDIA GPU that a tensor is on, or None."""
    return tensor.get_device() if tensor.is_cuda and torch.version.hip is None else None


def device_index(device: Device = None) -> int:
    """The index of an NVIDIA device, by default the current one."""
    if not available():
        raise ToolchainError(
            f"torch {torch.__version__} sees no NVIDIA GPU; to build without one, name an architecture (arch=90)"
        )
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of the {torch.cuda.device_count()} visible NVIDIA GPUs, got {chosen}")
    return torch.cuda.current_device() if chosen.index is None else chosen.index


def device_arch(device: Device = None) -> str:
    major, minor = torch.cuda.get_device_capability(device_index(device))
    return f"{major}{minor}"


def visible_archs() -> list[str]:
    device_index()
    return sorted({device_arch(index) for index in range(torch.cuda.device_count())})


@constant_when_traced
def is_arch_support_pdl() -> bool:
    """Whether the current device has programmatic dependent launch, PDL (sm_90 and later)."""
    return available() and arch_number(device_arch()) >= 90
