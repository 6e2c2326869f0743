"""A probe that is given what the manual says loads the very variant that the call needs."""

import inspect
from unittest import mock

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS

from .harness import NAMES, Call, positional


def _is_extended(name, a):
    def any_of(*keys):
        return any(a.get(key) is not None for key in keys)

    if name == "qk_norm_rope":
        has_smaller_v = any_of("v") and a["v"].numel() < a["k"].numel()
        return any_of("q_out", "k_out") or a["positions"] is None or has_smaller_v
    if a["weight"] is None or a.get("residual", a["input"]).dtype != a["input"].dtype:
        return True
    if "quant" not in name:
        return any_of("gate", "scale", "shift", "residual_out")
    has_exponents = any_of("scale_out") and a["scale_out"].dtype == torch.int32
    return any_of("group_size", "norm_out") or bool(a.get("weight_offset")) or has_exponents


@pytest.mark.parametrize("name", [name for name in NAMES if OPS[name].kernel.axes])
def test_the_probe_loads_the_calls_variant(name):
    op, load = OPS[name], getattr(jk, f"can_use_{name}").__wrapped__
    for seed in range(30):
        a = Call(name, seed, "cpu", tokens=1).arguments
        first = next(value for value in a.values() if torch.is_tensor(value) and value.is_floating_point())
        cache = a.get("k_cache", a.get("cache"))
        facts = {"dtype": first.dtype, "hidden_size": first.shape[-1], "yarn": a.get("factor", 1) != 1}
        facts |= {"head_dim": a.get("head_dim") or first.shape[-1], "cache_dtype": getattr(cache, "dtype", None)}
        wanted = inspect.signature(load).parameters
        facts |= {"extended": _is_extended(name, a)} if "extended" in wanted else {}
        with mock.patch.object(op.kernel, "load") as spy:
            load(**{key: (a | facts)[key] for key in wanted})
        assert spy.call_args.kwargs == op.checked(positional(name, a)).variant()
