"""Every op under torch.compile, fake tensors and CUDA graph capture."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import jit_kernel as jk
from jit_kernel.ops import activation

from .harness import NAMES, Call, positional, runs_kernels
from .maker import identical

every_op = pytest.mark.parametrize("name", NAMES)


def first_calls(mode, device, names):
    command = [sys.executable, "-m", "tests.suite.first_calls", mode, device, *names]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert result.stdout.split() == [word for name in names for word in (name, "ok")]


def test_fullgraph_compile_on_the_cpu():
    first_calls("aot_eager", "cpu", NAMES)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["capture", "inductor"])
@pytest.mark.parametrize("share", range(4))
def test_as_the_first_call_ever(mode, share, cache):
    first_calls(mode, "cuda", NAMES[share::4])


@every_op
def test_opcheck(name, real_device):
    calls = (Call(name, seed, real_device, dtype=torch.bfloat16) for seed in range(20))
    has_float8 = lambda call: any(value.dtype == torch.float8_e4m3fn for value in call.written.values())  # noqa: E731
    call = next(call for call in calls if "quant" in name or not has_float8(call))
    for value in call.arguments.values():  # opcheck compares with allclose, which NaN fails
        if torch.is_tensor(value) and value.dtype == torch.bfloat16:
            value.nan_to_num_(0, 0, 0)
    # The schema test needs arithmetic that torch lacks for float8.
    tests = ["test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic"]
    tests += [] if has_float8(call) else ["test_schema"]
    result = torch.library.opcheck(
        getattr(torch.ops.jit_kernel, name), positional(name, call.arguments), test_utils=tests
    )
    assert set(result.values()) == {"SUCCESS"}


def layer(hidden, residual, weight, qkv, head_weight, positions, table):
    """Ops on views of one tensor, between ordinary ones, behind a probe."""
    jk.fused_add_rmsnorm(hidden, residual, weight)
    q, k, _ = qkv.unflatten(1, (-1, 64)).split([4, 2, 2], dim=1)
    jk.qk_norm_rope(q, k, positions, table, q_weight=head_weight, k_weight=head_weight)
    jk.fused_qk_norm_rope_out(qkv, head_weight, head_weight, positions, 4, 2, 2, 64, 1e-6, 1e4, True, 1, 0, 0, 1, 64)
    norm = jk.rmsnorm if jk.can_use_rmsnorm(hidden.shape[-1], hidden.dtype) else jk.reference.rmsnorm
    return jk.silu_and_mul(qkv * 2), norm(hidden, weight), *jk.rmsnorm_quant(hidden, weight)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_layer_compiles_whole_for_any_token_count(device, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=dynamic, backend="inductor" if runs_kernels(device) else "aot_eager"
    )
    for tokens in (3, 9, 17):
        shapes = [(tokens, 256), (tokens, 256), (256,), (tokens, 512), (64,)]
        inputs = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
        inputs += [torch.arange(tokens, device=device), torch.randn(32, 64, device=device)]
        copies = [value.clone() for value in inputs]
        pairs = zip([*compiled(*inputs), *inputs], [*layer(*copies), *copies], strict=True)
        assert all(identical(got, wanted) for got, wanted in pairs)


def test_fake_tensors_and_make_fx_see_the_registered_op():
    with FakeTensorMode():
        out = jk.silu_and_mul(torch.empty(4, 64))
    assert out.shape == (4, 32)
    assert "jit_kernel.silu_and_mul" in make_fx(lambda x: jk.silu_and_mul(x))(torch.randn(4, 64)).code


def test_tracers_see_an_op_that_has_run_eagerly(device):
    x = torch.randn(4, 64, device=device)
    wanted = jk.silu_and_mul(x)
    assert "jit_kernel.silu_and_mul" in make_fx(lambda x: jk.silu_and_mul(x))(x).code
    assert torch.equal(torch.compile(lambda x: jk.silu_and_mul(x), backend="aot_eager", fullgraph=True)(x), wanted)


def test_a_new_eager_route_causes_no_recompile():
    routes = activation._gelu_quick
    compiled, x = torch.compile(lambda x: jk.gelu_quick(x), backend="eager", fullgraph=True), torch.randn(4, 64)
    wanted = compiled(x)
    eager, routes[False] = routes[False], divmod  # a built-in, like the native route
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(compiled(x), wanted)
    finally:
        routes[False] = eager
