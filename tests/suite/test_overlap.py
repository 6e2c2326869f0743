"""The overlap tests against counting bytes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jit_kernel.ops.machinery.overlap import overlap, overlaps_itself

MEMORY = torch.zeros(4096, dtype=torch.uint8)
views = st.builds(
    lambda dtype, dims, offset: MEMORY.view(dtype).as_strided([n for n, _ in dims], [s for _, s in dims], offset),
    st.sampled_from([torch.uint8, torch.int16, torch.int32]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 24)), max_size=3),
    st.integers(0, 24),
)


def bytes_of(view):
    elements = torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist()
    return [element * view.element_size() + byte for element in elements for byte in range(view.element_size())]


@settings(max_examples=1000)
@given(a=views, b=views)
def test_overlap_is_exact_and_self_overlap_is_never_missed(a, b):
    assert overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
    assert overlaps_itself(a) or len(set(bytes_of(a))) == len(bytes_of(a))
