"""Whether strided tensors share memory."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

_MAX_STEPS = 10000


def _terms(tensor: Tensor) -> list[tuple[int, int]]:
    """Lists (stride in bytes, largest index) for each dimension, and for the bytes of one element."""
    size = tensor.element_size()
    dims = [(1, size), *((stride * size, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True))]
    return [(stride, count - 1) for stride, count in dims if count > 1]


def _as_array(tensor: Tensor) -> np.ndarray:
    """Describes its memory to NumPy, which never reads it."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel()):
        return False
    try:
        return np.shares_memory(_as_array(a), _as_array(b), max_work=_MAX_STEPS)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    """Is False if each stride steps over all that the smaller ones span, as in any view short of expand and unfold."""
    if tensor.is_contiguous():
        return False
    span = 0
    for stride, last in sorted(_terms(tensor)):
        if stride <= span:
            return True
        span += stride * last
    return False


def same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, _terms(a)) == (b.data_ptr(), b.dtype, b.shape, _terms(b))
