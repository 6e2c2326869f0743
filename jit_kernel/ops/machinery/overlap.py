"""Whether strided tensors share memory."""

from collections import Counter

from torch import Tensor

_MAX_STEPS = 10000


def _terms(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, largest index) for each dimension, and for the bytes of one element."""
    size = tensor.element_size()
    dims = [(1, size), *((stride * size, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True))]
    return [(stride, count - 1) for stride, count in dims if count > 1]


def _span(terms: list[tuple[int, int]]) -> int:
    return sum(stride * last for stride, last in terms)


def overlap(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel()):
        return False
    # They meet where an offset into a, plus an offset back from b's end, covers the distance.
    distance = b.data_ptr() + _span(_terms(b)) - a.data_ptr()
    merged: Counter[int] = Counter()
    for stride, last in _terms(a) + _terms(b):
        merged[stride] += last
    terms = sorted((term for term in merged.items() if term[0]), reverse=True)
    steps = 0

    def reach(target: int, index: int) -> bool:
        nonlocal steps
        if index == len(terms):
            return target == 0
        (stride, last), rest = terms[index], _span(terms[index + 1 :])
        for count in range(min(target // stride, last), -1, -1):
            if target - count * stride > rest:
                break
            steps += 1
            if steps > _MAX_STEPS or reach(target - count * stride, index + 1):  # says yes rather than search for long
                return True
        return False

    return reach(distance, 0)


def overlaps_itself(tensor: Tensor) -> bool:
    """False if each stride steps over all that the smaller ones span, as in any view short of expand and unfold."""
    if tensor.is_contiguous():
        return False
    terms = sorted(_terms(tensor))
    return any(stride <= _span(terms[:index]) for index, (stride, _) in enumerate(terms))


def same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, _terms(a)) == (b.data_ptr(), b.dtype, b.shape, _terms(b))
