"""What every declared op promises about its results."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS
from jit_kernel.torch_bridge import gpu

from .harness import NAMES, Call, assert_accurate, assert_ends_match, description, expected, runs_kernels
from .maker import LAYOUTS, bits, identical

every_op = pytest.mark.parametrize("name", NAMES)
RETURNING = [name for name in NAMES if inspect.signature(getattr(jk, name)).return_annotation is not None]
BATCHED = [name for name in NAMES if name != "copy_to_gpu_no_ce"]  # its size is limited
seeds = st.integers(0, 2**30)


@every_op
def test_op_is_complete(name):
    assert callable(description(name).case) and callable(description(name).oracle)
    assert name in jk.__all__ and f"can_use_{name}" in jk.__all__


@pytest.mark.parametrize("name", jk.reference.__all__)
def test_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(jk.reference, name)) == inspect.signature(getattr(jk, name))


@every_op
@settings(max_examples=25 if gpu.available() else 12)
@given(seed=seeds)
def test_accurate_in_every_layout_and_neighbours_untouched(name, device, seed):
    dense, *others = (Call(name, seed, device, layout).check() for layout in LAYOUTS)
    if runs_kernels(device):
        assert all(call.same_as(dense) for call in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BATCHED)
@given(seed=seeds)
def test_rows_do_not_depend_on_a_long_batch(name, seed):
    call = Call(name, seed, "cuda")
    for elements in (2**21, 2**24):  # enough for each of the kernels' prefill entry points
        assert_ends_match(call, elements // call.size() + 2)


@pytest.mark.parametrize("name", BATCHED)
@settings(max_examples=10 if gpu.available() else 5)
@given(seed=seeds)
def test_a_row_alone_comes_out_as_in_its_batch(name, kernel_device, seed):
    whole, alone = Call(name, seed, kernel_device).run(), Call(name, seed, kernel_device, "odd")
    last = {
        key: (dim, alone.maker.tokens - 1, 1) for key in alone.arguments if (dim := alone.token_dim(key)) is not None
    }
    alone.function(
        **{key: value.narrow(*last[key]) if key in last else value for key, value in alone.arguments.items()}
    )
    for key in alone.written.keys() & last.keys():
        assert identical(alone.written[key].narrow(*last[key]), whole.written[key].narrow(*last[key]))


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("name", BATCHED)
def test_past_two_billion_elements(name):
    for seed in range(3):
        call = Call(name, seed, "cuda", tokens=3, dtype=torch.bfloat16)
        if call.size() >= 3 * 32:  # else per-row tensors of wider types would not fit
            assert_ends_match(call, 2**31 // call.size() + 2)
            torch.cuda.empty_cache()
            return
    pytest.fail("no case is wide enough")


@every_op
def test_zero_tokens(name, device):
    for seed in range(6):
        call = Call(name, seed, device, "sliced", tokens=0).run()
        assert call.maker.unchanged_except()
    Call(name, 0, device).check()


@pytest.mark.parametrize("name", RETURNING)
@pytest.mark.parametrize("tokens", [0, 5])
def test_new_outputs_are_contiguous(name, device, tokens):
    for seed in range(6):
        given_out = Call(name, seed, device, tokens=tokens).run()
        call = Call(name, seed, device, "permuted", tokens=tokens)
        result = call.function(**{key: value for key, value in call.arguments.items() if not key.endswith("out")})
        out, *scale = result if isinstance(result, tuple) else [result]
        assert out.is_contiguous() and out.dtype == given_out.written["out"].dtype
        arguments = Call(name, seed, device, tokens=tokens).arguments
        exact = expected(name, arguments | ({"scale_out": scale[0]} if "scale_out" in arguments else {}))
        assert_accurate(out, exact["out"])
        if "scale_out" in exact:
            assert_accurate(scale[0], exact["scale_out"])
        elif scale:
            assert scale[0] is call.arguments["scale"]


@pytest.mark.parametrize(
    "name", ["rmsnorm", "gemma_rmsnorm", "layernorm", "gelu_quick", "apply_rotary_embedding", "apply_rotary_emb"]
)
def test_out_may_be_the_input(name, device):
    for seed in range(8):
        arguments = Call(name, seed, device, "sliced").arguments
        exact, source = expected(name, arguments)["out"], next(iter(arguments.values()))
        assert getattr(jk, name)(**arguments | {"out": source}) is source
        assert_accurate(source, exact)


def with_gaps(tensor):
    return torch.stack([bits(tensor)] * 2, dim=-1)[..., 0].view(tensor.dtype)


@every_op
def test_gaps_in_a_row_are_copied_or_refused(name, device):
    calls = (Call(name, seed, device, tokens=3).run() for seed in range(10))  # warm: the launcher sees it first
    call = next(call for call in calls if all(value.shape[-1] > 1 for value in call.written.values()))
    first = next(key for key in call.arguments if key != "positions")
    arguments = call.arguments | {first: with_gaps(call.arguments[first])}
    if OPS[name].copies_inputs:
        exact = expected(name, call.arguments)["out"]
        bits(arguments["out"]).zero_()
        call.function(**arguments)
        assert_accurate(arguments["out"], exact)
    else:
        with pytest.raises(ValueError, match=f"{name}: {first} must (have stride 1|be contiguous)"):
            call.function(**arguments)


@every_op
def test_says_when_a_gradient_would_be_lost(name, device):
    call = Call(name, 0, device, dtype=torch.bfloat16)
    key = next(key for key, value in call.arguments.items() if value.is_floating_point())
    call.arguments[key].requires_grad_()
    with torch.no_grad():
        call.check()
    with pytest.raises(RuntimeError, match=f"{name}: .*gradient"):
        call.run()


@every_op
def test_meta_tensors_pass_through(name):
    arguments = Call(name, 0, "cpu").arguments
    keep = "input" if name == "copy_to_gpu_no_ce" else None
    meta = {
        key: value.to("meta") if torch.is_tensor(value) and key != keep else value for key, value in arguments.items()
    }
    result = getattr(jk, name)(**meta)
    assert (result is None) == (name not in RETURNING)
