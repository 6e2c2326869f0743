"""A launch's shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arch import arch_number
from ...torch_bridge import native
from .numbers import boolean, integer

Dims = int | Sequence[int]


class Launch(NamedTuple):
    """A launch's shape, for what `kernel[grid, block, shared_bytes]` cannot say.

    Args:
        grid, block, cluster: An int, or up to three.
        shared_bytes: The dynamic shared memory of each block.
        pdl: Only for a kernel that waits for the one before it, as `jk::wait_for_inputs()` does.
        cooperative: Allows `grid.sync()`, for a grid that fits on the GPU at once.

    Example:
        >>> kernel[jk.Launch(132, 256, cooperative=True)](x)
    """

    grid: Dims
    block: Dims
    shared_bytes: int = 0
    cluster: Dims = 1
    pdl: bool = False
    cooperative: bool = False


def _dims(name: str, value: Any, low: int, limits: tuple[int, int, int]) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return integer(name, value, low, limits[0]), 1, 1
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{name} must have one to three dimensions, got {value!r}")
    sizes = (*value, 1, 1)[:3]
    return tuple(
        integer(f"{name}.{axis}", size, low, high) for axis, size, high in zip("xyz", sizes, limits, strict=True)
    )


def checked_shape(shape: object, arch: str) -> Launch:
    if not isinstance(shape, Launch):
        if not (isinstance(shape, tuple) and len(shape) in (2, 3)):
            raise TypeError(
                f"a launch is kernel[grid, block], with shared bytes too, or kernel[jk.Launch(...)], got [{shape!r}]"
            )
        shape = Launch(*shape)
    grid = _dims("grid", shape.grid, 0, (2**31 - 1, 65535, 65535))
    block, cluster = _dims("block", shape.block, 1, (1024, 1024, 64)), _dims("cluster", shape.cluster, 1, (16, 16, 16))
    if math.prod(block) > 1024:
        raise ValueError(f"block must have at most 1024 threads, got {shape.block}")
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        raise ValueError(f"grid must be a multiple of cluster {shape.cluster}, got {shape.grid}")
    if math.prod(cluster) > 1 and arch_number(arch) < 90:
        raise ValueError(f"cluster needs sm_90 or later, got sm_{arch}")
    pdl = native.as_python(shape.pdl)
    if pdl not in (False, True):
        raise TypeError(f"pdl must be True or False, got {pdl!r}")
    shared_bytes = integer("shared_bytes", shape.shared_bytes, 0, 2**31 - 1)
    return Launch(grid, block, shared_bytes, cluster, bool(pdl), boolean("cooperative", shape.cooperative))
