"""Every op behaves like one of torch's own, also once native code knows the call. So does a user's op."""

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS

from .harness import NAMES, Call, assert_accurate, describe, expected
from .maker import bits, identical

SCALE = r"""
__global__ void scaled(const float* x, float* out, float by, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = by * x[i];
}"""
describe(
    "scaled",
    lambda m: {key: m.place(torch.randn(m.tokens, 8, generator=m.generator), (m.tokens, 8)) for key in ("x", "out")},
    lambda x, out: {"out": 3 * x.double()},
)


@pytest.fixture(params=[*NAMES, "scaled"])
def make(request, kernel_device):
    """Makes calls that are like one which has run. "scaled" is a user's kernel in a custom op."""
    name, options = request.param, {"tokens": 3, "dtype": torch.bfloat16}
    if name == "scaled":
        kernel = jk.Kernel("scaled", source=SCALE)

        @jk.register_custom_op(op_name="tests::scaled", mutates_args=["out"])
        def scaled(x: Tensor, out: Tensor) -> None:
            kernel[1, 256](x, out, 3.0, x.numel())

        options |= {"function": scaled, "writes": ["out"]}
    # The seed whose case has the most tensors.
    seed = max(range(12), key=lambda seed: len(tensors(Call(name, seed, "cpu", **options))))
    Call(name, seed, kernel_device, **options).check()
    return lambda: Call(name, seed, kernel_device, **options)


def tensors(call, floating=False):
    found = {key: value for key, value in call.arguments.items() if torch.is_tensor(value)}
    return {
        key: value for key, value in found.items() if not floating or value.dtype in (torch.bfloat16, torch.float32)
    }


def refused(call, changes, error=(RuntimeError, TypeError, ValueError), match=None):
    with pytest.raises(error, match=match):
        call.function(**call.arguments | changes)
    assert call.maker.unchanged_except()


def test_a_second_call_skips_python(make, monkeypatch):
    wanted, call = make().run(), make()
    monkeypatch.delattr("jit_kernel.torch_bridge.native.refuse_gradients")
    assert call.run().same_as(wanted)


def test_the_result_of_a_collective_is_awaited(make):
    for key in tensors(make()):
        call = make()
        pending = AsyncCollectiveTensor(call.arguments[key])
        call.check(lambda call=call, key=key, pending=pending: call.function(**call.arguments | {key: pending}))
        assert pending.completed


@pytest.fixture
def mesh(kernel_device):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh(kernel_device, (1,))
    dist.destroy_process_group()


def test_a_dtensor_is_refused(make, mesh):
    call = make()
    for key, value in tensors(call).items():
        refused(call, {key: DTensor.from_local(value, mesh, [Replicate()])})


@pytest.mark.parametrize("offset", [0, 256])
def test_a_freed_storage_is_refused(make, offset):
    call = make()
    for key, value in tensors(call).items():
        view = value.new_empty(offset + value.numel())[offset:].view(value.shape)
        view.untyped_storage().resize_(0)
        refused(call, {key: view}, ValueError, f"{key} lies outside its storage")


@pytest.mark.parametrize("transform", ["vmap", "grad", "functionalize"])
def test_under_a_func_transform_its_tensors_are_refused_and_others_are_right(make, transform):
    def transformed(call, value, key=None):
        def function(value):
            call.function(**call.arguments | ({key: value} if key else {}))
            return value.sum()

        getattr(torch.func, transform)(function)(value[None] if transform == "vmap" else value)

    for key in tensors(make(), floating=True):
        with pytest.raises(RuntimeError):
            transformed(call := make(), call.arguments[key], key)
        assert call.maker.unchanged_except()
    if transform == "vmap":  # the others let nothing from outside be written
        exact = expected((call := make()).name, call.arguments)
        transformed(call, torch.ones(1))
        for name, wanted in exact.items():
            assert_accurate(call.written[name], wanted)


def test_writes_and_only_writes_bump_versions(make):
    call = make()
    before = {key: value._version for key, value in tensors(call).items()}
    call.run()
    assert {key for key, value in tensors(call).items() if value._version != before[key]} == call.written.keys()


def test_autograd_notices_that_a_saved_tensor_was_written(make):
    call = make()
    written = bits(next(iter(call.written.values())))
    loss = (torch.ones(written.shape, device=written.device, requires_grad=True) * written).sum()
    call.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_work(make):
    wanted = make().run()
    with torch.inference_mode():
        call = make().run()
    assert call.same_as(wanted)


def test_a_tangent_is_refused(make):
    call = make()
    with forward_ad.dual_level():
        for key, value in tensors(call, floating=True).items():
            refused(call, {key: forward_ad.make_dual(value, torch.ones_like(value))}, RuntimeError, "tangent")
        call.check()


@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre_dispatch"])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_has_the_op(make, tracer):
    first, call = make(), make()
    keys = list(tensors(first))

    def function(*values):
        first.function(**first.arguments | dict(zip(keys, values, strict=True)))
        return values[keys.index(next(iter(first.written)))]

    if tracer != "jit":
        traced = make_fx(function, pre_dispatch=tracer == "pre_dispatch")(*tensors(first).values())
    elif not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    else:
        traced = torch.jit.trace(function, tuple(tensors(first).values()), check_trace=False)
    call.check(lambda: traced(*tensors(call).values()))


def test_modes_and_subclasses_see_the_op(make):
    seen = []

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    for key in tensors(make()):
        call, _ = make(), seen.clear()
        changed = {key: call.arguments[key].as_subclass(Watched)}
        call.check(lambda call=call, changed=changed: call.function(**call.arguments | changed))
        assert any(call.name in func for func in seen)
    call = make()
    with FlopCounterMode(display=False), torch.device("meta"):
        call.run()
    assert call.same_as(make().run())


def test_a_negative_view_is_read_rightly_and_not_written(make):
    wanted = make().run()
    for key in tensors(wanted, floating=True):
        call = make()
        view = torch._neg_view(-call.arguments[key])
        if key in call.written:
            refused(call, {key: view}, ValueError, "negative or conjugate")
        else:
            call.function(**call.arguments | {key: view})
            assert call.same_as(wanted)


def test_a_conjugate_view_is_read_rightly(kernel_device):
    a = torch.randn(3, 4, dtype=torch.complex64, device=kernel_device)
    for b in (a, a.conj()):
        assert torch.equal(jk.concat_mla_absorb_q(a, b), torch.cat([a, b], -1))


@pytest.mark.parametrize("name", NAMES)
def test_a_written_tensor_with_gaps_in_its_rows_is_refused(name, device):
    calls = (Call(name, seed, device, tokens=3) for seed in range(20))
    call = next(call for call in calls if all(value.shape[-1] > 1 for value in call.written.values()))
    for key, value in call.written.items():
        if key in OPS[name]._arguments.any_stride:
            continue
        gaps = torch.stack([bits(value)] * 2, dim=-1)[..., 0].view(value.dtype)
        refused(call, {key: gaps}, ValueError, f"{key} must (have stride 1|be contiguous)")
        assert identical(gaps, value)
