"""`from jit_kernel.testing import kernel_device` in a conftest.py gives its tests this fixture."""

from collections.abc import Iterator

import pytest

from ..torch_bridge import gpu
from .emulation import emulate


@pytest.fixture
def kernel_device() -> Iterator[str]:
    """The device on which to test kernels: "cuda" if there is one, and else "cpu" under `emulate()`."""
    if gpu.available():
        yield "cuda"
        return
    with emulate():
        yield "cpu"
