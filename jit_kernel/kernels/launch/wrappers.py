"""Arguments that say how a kernel takes a tensor: `strided` and `TensorMap`."""

import functools
from collections.abc import Sequence

from torch import Tensor

from .numbers import describe, integer


class Strided:
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __repr__(self) -> str:
        return f"strided({describe(self.tensor)})"


def strided(tensor: Tensor) -> Strided:
    """Passes a tensor that may not be contiguous for a plain pointer.

    Args:
        tensor: The kernel must get its strides some other way.

    Example:
        >>> kernel[rows, 128](jk.strided(x), x.stride(0))
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"strided takes a tensor, got {describe(tensor)}")
    return Strided(tensor)


@functools.lru_cache(1024)
def _check_layout(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, box: Sequence[int], swizzle: int
) -> None:
    if not 1 <= len(shape) <= 5 or not all(1 <= size <= 2**32 for size in shape):
        raise ValueError(f"the tensor must have one to five dimensions of 1 to 2^32 elements, got shape {list(shape)}")
    if itemsize > 8:
        raise ValueError(f"the tensor's elements must have at most 8 bytes, got {itemsize}")
    if shape[-1] > 1 and strides[-1] != 1:
        raise ValueError(f"the tensor's last dimension must have stride 1, got strides {list(strides)}")
    for dim, (size, stride) in enumerate(zip(shape[:-1], strides, strict=False)):
        if size > 1 and (stride * itemsize % 16 or stride * itemsize >= 2**40):
            raise ValueError(
                f"the stride of dimension {dim} must be a multiple of 16 bytes under 2^40, got {stride * itemsize}; "
                "pad the rows"
            )
    if len(box) != len(shape):
        raise ValueError(f"box must have a size for each of the tensor's {len(shape)} dimensions, got {list(box)}")
    for dim, size in enumerate(box):
        integer(f"box[{dim}]", size, 1, 256)
    if (row := box[-1] * itemsize) % 16:
        raise ValueError(f"the box's last dimension must span a multiple of 16 bytes, got {row}")
    if swizzle not in (0, 32, 64, 128):
        raise ValueError(f"swizzle must be 0, 32, 64 or 128 bytes, got {swizzle}")
    if swizzle and row > swizzle:
        raise ValueError(
            f"with swizzle={swizzle}, the box's last dimension must span at most {swizzle} bytes, got {row}"
        )


class TensorMap:
    """A `CUtensorMap` argument, by which the tensor memory accelerator (TMA) copies tiles of `tensor`.

    Args:
        tensor: Up to five dimensions, the last of them dense.
        box: A tile's shape, in the order of the tensor's dimensions. The kernel's coordinates run the other way.
        swizzle: The pattern of a tile in shared memory: 0, 32, 64 or 128 bytes.

    Example:
        >>> kernel[tiles, 128](jk.TensorMap(a, box=(64, 64), swizzle=128), out)
    """

    __slots__ = ("box", "swizzle", "tensor")

    def __init__(self, tensor: Tensor, box: Sequence[int], swizzle: int = 0) -> None:
        try:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensor must be a tensor, got {describe(tensor)}")
            if not isinstance(box, (tuple, list)):
                raise TypeError(f"box must be a tuple of ints, got {describe(box)}")
            self.tensor = tensor
            self.box = tuple([size if type(size) is int else integer("each size of box", size, 1, 256) for size in box])
            self.swizzle = swizzle if type(swizzle) is int else integer("swizzle", swizzle, 0, 128)
            self._check()
        except (TypeError, ValueError) as error:
            raise type(error)(f"TensorMap: {error}") from None

    def _check(self) -> None:
        tensor = self.tensor
        _check_layout(tensor.shape, tensor.stride(), tensor.itemsize, self.box, self.swizzle)
        if tensor.data_ptr() % 16:
            raise ValueError(f"the tensor must be aligned to 16 bytes, got {tensor.data_ptr():#x}")

    def __repr__(self) -> str:
        return f"TensorMap({describe(self.tensor)}, box={self.box}, swizzle={self.swizzle})"
