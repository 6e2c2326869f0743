"""Both overlap tests, in Python and in C++, against counting bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jit_kernel as jk
from jit_kernel.checks.overlap import overlap, overlaps_itself

MEMORY = torch.zeros(4096, dtype=torch.uint8)
views = st.builds(
    lambda dtype, dims, offset: MEMORY.view(dtype).as_strided([n for n, _ in dims], [s for _, s in dims], offset),
    st.sampled_from([torch.uint8, torch.int16, torch.int32]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 24)), max_size=3),
    st.integers(0, 24),
)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    source = tmp_path_factory.mktemp("overlap") / "overlap.cc"
    source.write_text("""
        #include <jit_kernel/host/export.h>
        #include <jit_kernel/host/overlap.h>
        void answer(const jk::Tensor& a, const jk::Tensor& b, const jk::Tensor& out) {
          out.data[0] = jk::overlap(a, b), out.data[1] = jk::overlaps_itself(a);
        }
        JK_EXPORT(answer, answer)""")
    return jk.load_jit("overlap", cpp_files=[source]).answer


def bytes_of(view):
    elements = torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist()
    return [element * view.element_size() + byte for element in elements for byte in range(view.element_size())]


@settings(max_examples=1000)
@given(a=views, b=views)
def test_overlap_is_exact_and_self_overlap_is_never_missed(native, a, b):
    answers = torch.zeros(2, dtype=torch.bool)
    native(a, b, answers)
    assert answers.tolist() == [overlap(a, b), overlaps_itself(a)]
    assert overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
    assert overlaps_itself(a) or len(set(bytes_of(a))) == len(bytes_of(a))
