"""The copies: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch

import jit_kernel as jk

from ..suite import draw
from ..suite.draw import ANY
from ..suite.harness import describe
from ..suite.maker import Tokens


def concat_mla_k_case(m):
    dtype, heads, (nope, rope) = m.dtype(*ANY), m.pick(1, 8, 13), m.pick((128, 64), (128, 64), (5, 3), (6, 10))
    shapes = {"k": (heads, nope + rope), "k_nope": (heads, nope), "k_rope": (1, rope)}
    return {name: m.raw((m.tokens, *shape), dtype) for name, shape in shapes.items()}


def concat_mla_absorb_q_case(m):
    dtype, leading, (a, b) = m.dtype(*ANY), draw.leading(m), m.pick((512, 64), (512, 64), (5, 3), (6, 10))
    return {name: m.raw((*leading, width), dtype) for name, width in (("a", a), ("b", b), ("out", a + b))}


def copy_to_gpu_no_ce_case(m):
    dtype, count = m.dtype(torch.int32, *ANY), m.pick(1, 63, 64, 256, 1009, 8192)
    shape = (Tokens(count if m.tokens else 0),)
    return {"input": m.raw(shape, dtype, contiguous=True, device="cpu"), "output": m.raw(shape, dtype, contiguous=True)}


def _joined(left, right):
    return torch.cat([left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8)], -1).view(left.dtype)


def concat_mla_k_oracle(k_nope, k_rope, **_):
    return {"k": _joined(k_nope, k_rope.expand(-1, k_nope.shape[1], -1))}


def concat_mla_absorb_q_oracle(a, b, **_):
    return {"out": _joined(a, b)}


def copy_to_gpu_no_ce_oracle(input, **_):
    return {"output": input.clone()}


describe(
    "concat_mla_k",
    concat_mla_k_case,
    concat_mla_k_oracle,
    bad=[("k_rope", lambda a: a["k_rope"].expand(-1, 2, -1)), ("k", lambda a: a["k"][..., 1:])],
)
describe("concat_mla_absorb_q", concat_mla_absorb_q_case, concat_mla_absorb_q_oracle, bad=[("b", lambda a: a["b"][1:])])
describe(
    "copy_to_gpu_no_ce", copy_to_gpu_no_ce_case, copy_to_gpu_no_ce_oracle, bad=[("output", lambda a: a["output"][None])]
)


def test_upload_limit(device):
    with pytest.raises(ValueError, match="at most 65536 bytes"):
        jk.copy_to_gpu_no_ce(torch.zeros(16385), torch.zeros(16385, device=device))


def test_uploads_on_both_sides_of_each_payload_size(device):
    source = torch.randint(1, 256, (8200,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for size in (edge + step for edge in (256, 512, 1024, 4032, 4032 + 256, 8064) for step in (-1, 0, 1)):
        out = torch.zeros_like(source, device=device)
        jk.copy_to_gpu_no_ce(source[:size], out[:size])
        assert torch.equal(out[:size].cpu(), source[:size]) and not out[size:].any()


@pytest.mark.gpu
def test_a_graph_replays_the_uploaded_values_of_its_capture():
    counts, out = torch.arange(72, dtype=torch.int32), torch.zeros(72, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jk.copy_to_gpu_no_ce(counts, out)
    counts.zero_()
    graph.replay()
    assert out.tolist() == list(range(72))
