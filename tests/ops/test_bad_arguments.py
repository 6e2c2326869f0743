"""Bad arguments get the same clear error everywhere, nothing is written, and the launchers refuse them too."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jit_kernel.checks.expect import has_dense_rows
from jit_kernel.ops.dispatch import OPS

from .harness import NAMES, Call, positional

every_op = pytest.mark.parametrize("name", NAMES)
NAN = float("nan")

# Changes to a valid call, by the argument that the error must name.
SPECIFIC = {
    "fused_qk_norm_rope": [
        ("position_ids", lambda a: a["position_ids"].float()),
        ("position_ids", lambda a: a["position_ids"][1:]),
        ("q_weight", lambda a: a["q_weight"][1:]),
        ("k_weight", lambda a: a["qkv"][0, : a["head_dim"]]),
        ("qkv", lambda a: a["qkv"][:, 1:]),
        ("qkv", lambda a: a["qkv"].float()),
        ("qkv", lambda a: a["qkv"][:1].expand_as(a["qkv"])),
        *(("rotary_dim", lambda a, size=size: size) for size in (0, -2, 31, 514, 2**32 + 32, 32.0)),
        *(("num_heads_q", lambda a, count=count: a["num_heads_q"] + count) for count in (-100, 2**32)),
        ("head_dim", lambda a: 72),
        ("base", lambda a: 0),
        ("factor", lambda a: -1.0),
        ("eps", lambda a: -1e-6),
    ],
    "qk_norm_rope": [
        ("k", lambda a: a["q"]),
        ("k", lambda a: a["k"][1:]),
        ("cos_sin_cache", lambda a: a["cos_sin_cache"][:, 1:]),
        ("cos_sin_cache", lambda a: a["cos_sin_cache"].new_zeros(4, 514)),
        ("k_scale", lambda a: a["q"].new_ones(7, dtype=torch.float32)),
    ],
    "rmsnorm": [
        ("weight", lambda a: a["weight"][1:]),
        ("out", lambda a: a["out"][..., 1:]),
        ("out", lambda a: a["out"].flatten()[:1].expand_as(a["out"])),
        ("input", lambda a: a["input"].flatten()[0]),
    ],
    "fused_add_rmsnorm": [("residual", lambda a: a["input"]), ("residual", lambda a: a["residual"][1:])],
    "rmsnorm_quant": [("out", lambda a: a["input"].clone()), ("scale", lambda a: a["input"].new_ones(2).float())],
    "silu_and_mul": [
        ("input", lambda a: a["input"][..., 1:]),
        ("out", lambda a: a["input"].chunk(2, -1)[1]),
        ("out", lambda a: a["input"].clone()),
    ],
    "rotary_embedding": [
        ("key", lambda a: a["query"]),
        ("head_size", lambda a: 0),
        ("positions", lambda a: a["positions"][None, None]),
    ],
    "apply_rotary_embedding": [("cos", lambda a: a["cos"][1:]), ("x", lambda a: a["x"][..., 1:])],
    "apply_rotary_emb": [("cos", lambda a: a["cos"].flatten(0, -2)[1:]), ("sin", lambda a: a["sin"][..., 1:])],
    "concat_mla_k": [("k_rope", lambda a: a["k_rope"].expand(-1, 2, -1)), ("k", lambda a: a["k"][..., 1:])],
    "concat_mla_absorb_q": [("b", lambda a: a["b"][1:])],
    "copy_to_gpu_no_ce": [("output", lambda a: a["output"][None])],
}


def general(name, arguments):
    for key, value in {**arguments, "enable_pdl": False}.items():
        if torch.is_tensor(value):
            yield key, "text"
            yield key, torch.zeros(value.shape, dtype=torch.complex64, device=value.device)
            yield key, value.new_empty((2, 2, 2, 2, 2, *value.shape))
        elif value is not None:
            yield from ((key, wrong) for wrong in ("text", 2**70, NAN))
    yield from ((key, change(arguments)) for key, change in SPECIFIC.get(name, ()))


def launcher_of(name, arguments):
    op = OPS[name]
    module = op.kernel.load(arch=90, **op.variant_for(positional(name, arguments)))
    return getattr(module, op.export or name)


def launcher_accepts(launcher, args):
    """On CPU tensors a launcher makes every check, and stops only at the launch."""
    try:
        launcher(*args)
    except (TypeError, ValueError, OverflowError):
        return False
    except RuntimeError as error:
        assert "needs tensors on an NVIDIA GPU" in str(error)
    return True


def errors_of(name, device):
    Call(name, 1, device, tokens=3).run()  # so that the launcher sees the bad calls first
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


@every_op
def test_the_launcher_refuses_them_too(name):
    arguments = Call(name, 1, "cpu", tokens=3).arguments
    launcher = launcher_of(name, arguments)
    assert launcher_accepts(launcher, positional(name, arguments))
    for key, wrong in general(name, arguments):
        assert not launcher_accepts(launcher, positional(name, arguments | {key: wrong})), key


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
@settings(max_examples=300)
@given(seed=st.integers(0, 2), changes=st.integers(0, 2**30))
def test_launcher_and_check_accept_the_same_calls(name, seed, changes):
    op, rng = OPS[name], random.Random(changes)
    arguments = Call(name, seed, "cpu", tokens=2).arguments
    launcher, valid = launcher_of(name, arguments), positional(name, arguments)
    args = list(valid)
    for index in rng.sample(range(len(args)), rng.choice([1, 1, 2])):
        args[index] = mutated(rng, args[index], [value for value in valid if torch.is_tensor(value)])
    try:
        op.check(*args)
    except (TypeError, ValueError):
        assert not launcher_accepts(launcher, args)
    else:
        needs_copy = op.writes[0] == "out" and not all(has_dense_rows(arg) for arg in args if torch.is_tensor(arg))
        if not needs_copy and op.variant_for(args) == op.variant_for(valid):
            assert launcher_accepts(launcher, args)
