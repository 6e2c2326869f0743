"""Generated kernels against the ops of torch's that they stand for, on random programs of small ops."""

import random

import pytest
import torch
from torch.nn import functional

from jit_kernel.generate.glue.runs import with_generated_kernels
from jit_kernel.generate.tape import GeneratedCall, Recorder, memory_of, replay
from jit_kernel.torch_bridge import torch_internals

from ..slow import mostly_slow


def rotated(x, given):
    first, second = x.chunk(2, -1)
    return x * given.weight.cos() + torch.cat([-second, first], -1) * given.weight.sin()


def routed(x, given):
    """Its scores are far apart, so that no rounding changes a choice."""
    scores, places = given.scores.topk(3)
    is_chosen = torch.zeros_like(given.scores).scatter_(-1, places, 1).bool()
    shares = scores.softmax(-1) + given.scores.masked_fill(~is_chosen, -torch.inf).amax(-1, keepdim=True)
    return x + (x.gather(-1, places) * shares).sum(-1, keepdim=True).to(x.dtype) / 8


def convolved(x, given):
    window = torch.cat([given.state, x.flatten(1)[..., None]], -1)
    given.state.copy_(window[..., 1:])
    return functional.conv1d(window, given.taps, groups=len(given.taps))[..., -1].view_as(x)


def interleaved(x, given):
    """As positions with several axes are: the batch is not the first dimension, and views are written in place."""
    both = torch.stack([x, x.tanh()])
    both[0][..., 1::3] = both[1, ..., 1::3]
    return both[0]


STEPS = [
    rotated,
    routed,
    convolved,
    interleaved,
    lambda x, given: (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + 0.1).rsqrt()).to(x.dtype),
    lambda x, given: functional.embedding(given.ids, given.table).view_as(x) + x,
    lambda x, given: functional.softplus(x).clamp(max=1.5) - functional.gelu(x, approximate="tanh"),
    lambda x, given: torch.where(given.ids[:, None, None] > 2, functional.silu(x), functional.gelu(x)),
    lambda x, given: (x.transpose(1, 2).contiguous() * 0.5).transpose(1, 2).contiguous(),
    lambda x, given: x.clone().mul_(given.weight).add_(1).sigmoid(),
    lambda x, given: x - x.transpose(0, 2).mean(-1, keepdim=True).transpose(0, 2),  # across the batch
    lambda x, given: x.flip(0) + x[:1],  # with an op that stays torch's
    lambda x, given: (x.view(-1, x.shape[-1]) / (2 + given.weight.abs())).view_as(x),
    lambda x, given: (
        (x.float()[..., None].flatten(0, 1) @ given.weight.float()[None, None, :2])[..., 1].view_as(x).to(x)
    ),
]


class Given:
    def __init__(self, draw, device):
        batch, heads, width = draw.choice([1, 1, 2, 4, 5]), draw.choice([1, 2, 4]), draw.choice([4, 6, 64, 300, 1024])
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])

        def normal(*shape):
            return torch.randn(shape).to(device, dtype)

        self.x, self.weight, self.table = normal(batch, heads, width), normal(width), normal(7, heads * width)
        self.state, self.taps = normal(batch, heads * width, 2), normal(heads * width, 1, 3)
        self.scores = (torch.rand(batch, heads, width).argsort() / width).to(device)
        self.ids = torch.randint(7, [batch]).to(device)


def check_case(seed, device, layout=None):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    given, steps = Given(draw, device), [STEPS[seed % len(STEPS)], *draw.choices(STEPS, k=4)]
    first_state, recorder = given.state.clone(), Recorder(given.x.device, vars(given).values())
    recorder.give(given.state, writable=True)
    with torch_internals.intercepting(recorder.run_aten_op):
        wanted = given.x
        for step in steps:
            wanted = step(wanted, given)
    last_state, inputs = (
        given.state.clone(),
        {memory_of(each) for each in (given.x, given.state, given.scores, given.ids)},
    )
    calls = with_generated_kernels(
        recorder.calls_for(wanted), {memory_of(wanted), memory_of(given.state)}, inputs, wanted
    )
    given.state.copy_(first_state)
    got = replay(calls, wanted, [given.state], None)
    tolerance = 8 * torch.finfo(wanted.dtype).eps * max(1, wanted.abs().max().item())
    torch.testing.assert_close((got, given.state), (wanted, last_state), atol=tolerance, rtol=0)
    return recorder.calls, calls


@pytest.mark.parametrize("seed", mostly_slow(range(len(STEPS)), every=2))
def test_random_programs(kernel_device, seed):
    before, after = check_case(seed, kernel_device)
    left = {call.op.name() for call in after if not isinstance(call, GeneratedCall)}
    assert len(after) < len(before) and left <= {"aten::flip", "aten::mm", "aten::mean.dim"}


@pytest.mark.gpu
def test_many_more_programs():
    for seed in range(100, 140):
        check_case(seed, "cuda")


def test_with_no_compiler_torchs_ops_stay(kernel_device, cache, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    _, after = check_case(1000, kernel_device)
    assert not any(isinstance(call, GeneratedCall) for call in after)
