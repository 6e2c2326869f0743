"""Bad arguments get the same clear error everywhere, nothing is written."""

import random
import re

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS
from jit_kernel.torch_bridge import gpu

from .harness import NAMES, Call, check, description, positional

every_op = pytest.mark.parametrize("name", NAMES)
NAN = float("nan")


def general(name, arguments):
    for key, value in {**arguments, "enable_pdl": False}.items():
        if torch.is_tensor(value):
            yield key, "text"
            yield key, torch.zeros(value.shape, dtype=torch.complex64, device=value.device)
            yield key, value.new_empty((2, 2, 2, 2, 2, *value.shape))
        elif value is not None:
            yield from ((key, wrong) for wrong in ("text", 2**70, NAN))
    yield from ((key, change(arguments)) for key, change in description(name).bad)


def errors_of(name, device):
    Call(name, 1, device, tokens=3).run()  # so that native code sees the bad calls first
    call = Call(name, 1, device, tokens=3)
    for key, wrong in general(name, call.arguments):
        with pytest.raises((TypeError, ValueError), match=rf"^{name}: ") as caught:
            call.function(**call.arguments | {key: wrong})
        # If the first tensor changes shape or type, another may be the one that no longer matches.
        assert key in str(caught.value) or key == next(iter(call.arguments)) or key == "positions", caught.value
        yield caught.type, str(caught.value)
    assert call.maker.unchanged_except()


@every_op
def test_errors_name_the_argument_and_are_the_same_on_every_device(name, device):
    assert list(errors_of(name, device)) == list(errors_of(name, "cpu"))


@every_op
def test_a_tensor_on_another_device(name, device):
    Call(name, 1, device).run()
    call = Call(name, 1, device)
    tensors = [key for key, value in call.arguments.items() if torch.is_tensor(value)]
    key, other = (
        (tensors[0], "meta") if name == "copy_to_gpu_no_ce" else (tensors[-1], {"cpu": "meta", "cuda": "cpu"}[device])
    )
    with pytest.raises(ValueError, match=rf"^{name}: .* must be on"):
        call.function(**call.arguments | {key: call.arguments[key].to(other)})
    assert call.maker.unchanged_except()


def mutated(rng, value, others):
    if not torch.is_tensor(value):
        return rng.choice([None, 0, 1, 2, 64, -1, 0.5, True, rng.choice(others)])
    dim = rng.randrange(value.dim()) if value.dim() else None
    changes = [
        lambda: None,
        lambda: rng.choice(others),
        lambda: value[None],
        lambda: value.flatten(),
        lambda: torch.zeros(value.shape, dtype=rng.choice([torch.float32, torch.float16, torch.int32, torch.uint8])),
    ]
    if dim is not None and value.numel():
        changes += [
            lambda: value.narrow(dim, 0, rng.randint(0, value.shape[dim])),
            lambda: value.narrow(dim, 0, 1).expand_as(value),
            lambda: value.select(dim, 0),
            lambda: value.transpose(0, dim),
        ]
    return rng.choice(changes)()


@every_op
@settings(max_examples=150 if gpu.available() else 60)
@given(seed=st.integers(0, 2), changes=st.integers(0, 2**30))
def test_a_known_call_lets_no_bad_one_through(name, kernel_device, seed, changes):
    """Native code launches a call that is like one which passed the check. It must not overlook a difference."""
    op, rng, call = OPS[name], random.Random(changes), Call(name, seed, kernel_device, tokens=2).run()
    args = positional(name, call.arguments)
    tensors = [value for value in args if torch.is_tensor(value)]
    for index in rng.sample(range(len(args)), rng.choice([1, 1, 2])):
        args[index] = mutated(rng, args[index], tensors)
    try:
        op.checked(args)
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            op.routes[False](*args)


@every_op
def test_a_known_call_whose_tensors_have_come_to_overlap(name, kernel_device):
    call = Call(
        name, 1, kernel_device, tokens=3, arena=torch.zeros(1 << 22, dtype=torch.uint8, device=kernel_device)
    ).run()
    key, written = next(iter(call.written.items()))
    for other_key, other in call.arguments.items():
        if (
            torch.is_tensor(other)
            and other_key != key
            and other.device == written.device
            and name != "copy_to_gpu_no_ce"
        ):
            # The same shapes and strides, but one element into the written tensor.
            start = (written.storage_offset() + 1) * written.itemsize // other.itemsize
            with pytest.raises(ValueError, match="must not overlap"):
                call.function(**call.arguments | {other_key: other.as_strided(other.shape, other.stride(), start)})


@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm_quant", "silu_and_mul", "qk_norm_rope"])
def test_a_new_token_count_skips_python_but_is_still_checked(name, kernel_device, monkeypatch):
    def call(tokens):
        if name != "qk_norm_rope":
            calls = (Call(name, seed, kernel_device, tokens=tokens) for seed in range(20))
            return next(call for call in calls if call.token_dim("input") == 0).arguments
        q, k, v = torch.randn(tokens, 12, 64, device=kernel_device).half().split([8, 2, 2], 1)  # interleaved in memory
        positions = torch.arange(tokens, device=kernel_device)
        return dict(
            q=q,
            k=k,
            v=v,
            positions=positions,
            cos_sin_cache=table,
            k_cache=caches[0],
            v_cache=caches[1],
            slots=positions,
        )

    table, caches = torch.randn(64, 64, device=kernel_device), torch.zeros(2, 64, 2, 64, device=kernel_device).half()
    for tokens in (64, 5):  # the first only happens to equal other sizes
        check(name, **call(tokens))
    for key, value in call(11).items():
        if torch.is_tensor(value) and value.shape != call(13)[key].shape:
            with pytest.raises(ValueError, match="must have shape"):
                getattr(jk, name)(**call(13) | {key: value})
    monkeypatch.delattr("jit_kernel.torch_bridge.native.refuse_gradients")
    for tokens in (2, 37):
        check(name, **call(tokens))


@settings(max_examples=150)
@given(
    step=st.sampled_from([8, 16, 24]),
    other_step=st.sampled_from([16, 24, 48]),
    offset=st.integers(0, 12),
    inner=st.sampled_from([8, 40]),
)
def test_more_tokens_hide_no_overlap(kernel_device, step, other_step, offset, inner):
    memory, weight = torch.zeros(4096, device=kernel_device), torch.ones(8, device=kernel_device)
    for tokens in (2, 3, 7, 20):
        x, out = (
            memory.as_strided((tokens, 2, 8), (other_step, 8, 1), 8 * offset),
            memory.as_strided((tokens, 2, 8), (step, inner, 1)),
        )
        try:
            OPS["rmsnorm"].checked([x, weight, 1e-6, out, None, None, None])
        except ValueError:
            with pytest.raises(ValueError, match="overlap"):
                jk.rmsnorm(x, weight, out=out)
        else:
            jk.rmsnorm(x, weight, out=out)


@every_op
def test_bad_shapes_are_refused_on_fake_tensors_too(name):
    arguments = Call(name, 1, "cpu", tokens=3).arguments
    key = OPS[name].writes[0]
    with FakeTensorMode() as mode:
        fakes = {key: mode.from_tensor(value) if torch.is_tensor(value) else value for key, value in arguments.items()}
        getattr(jk, name)(**fakes)
        with pytest.raises(ValueError, match=rf"^{name}: "):
            getattr(jk, name)(**fakes | {key: fakes[key].new_empty((2, 2, 2, 2, 2, *fakes[key].shape))})


@every_op
def test_numpy_scalars_stand_for_python_ones(name, device):
    wanted, call = Call(name, 1, device).run(), Call(name, 1, device)
    as_numpy = {bool: numpy.bool_, int: numpy.int64, float: numpy.float64}
    scalars = {key: as_numpy[type(value)](value) for key, value in call.arguments.items() if type(value) in as_numpy}
    call.function(**call.arguments | scalars, enable_pdl=numpy.bool_(True))
    assert call.same_as(wanted)
