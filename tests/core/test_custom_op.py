import cloudpickle
import pytest
import torch
from torch import Tensor

import jit_kernel as jk

from .support import python


@jk.register_custom_op(out_shape="x")
def opaque_scale(factor: float, x: Tensor) -> Tensor:
    return torch.tensor([value * factor for value in x.tolist()])  # nothing that Dynamo could trace


@jk.register_custom_op(op_name="tests::count_up", mutates_args=["out"])
def count_up(out: Tensor, *, start: int = 0) -> None:
    out.copy_(torch.tensor(range(start, start + len(out.tolist()))))


@jk.register_custom_op(fake_impl=lambda x: x.new_empty(()))
def opaque_total(x: Tensor) -> Tensor:
    return torch.tensor(sum(x.tolist()))


def test_functions_are_opaque_to_compile():
    def model(x):
        count_up(x, start=1)
        return opaque_total(opaque_scale(2.0, x=x))

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.zeros(3)
    assert compiled(x) == model(torch.zeros(3)) == 12 and x.tolist() == [1, 2, 3]
    torch.library.opcheck(torch.ops.jit_kernel.opaque_scale, (2.0, x))
    torch.library.opcheck(torch.ops.tests.count_up, (x,))


def test_eager_calls_skip_the_dispatcher_and_meta_tensors_get_the_fake():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        opaque_scale(2.0, torch.ones(2))
        assert opaque_total(torch.ones(2, device="meta")).shape == ()
    names = {event.name for event in profile.events()}
    assert "jit_kernel::opaque_total" in names and "jit_kernel::opaque_scale" not in names


def test_defining_a_function_again_replaces_its_op():
    for amount in (1, 2):

        @jk.register_custom_op(out_shape="x")
        def shifted(x: Tensor, by: int = amount) -> Tensor:
            return x + by

        assert torch.ops.jit_kernel.shifted(torch.zeros(1)) == amount


def test_an_op_may_be_named_like_a_built_in_one():
    code = """if True:
        import torch, jit_kernel as jk
        for _ in range(2):
            @jk.register_custom_op(out_shape="x")
            def rmsnorm(x: torch.Tensor) -> torch.Tensor:
                return x + 1
        both = torch.compile(lambda x: rmsnorm(x) + jk.rmsnorm(x, x, 0), fullgraph=True, backend="aot_eager")
        print(both(torch.ones(1)).item(), torch.ops.jit_kernel.rmsnorm(torch.ones(1)).item())"""
    assert python(code) == "3.0 2.0"


def test_a_local_op_survives_cloudpickle():
    amount = 5

    @jk.register_custom_op(out_shape="x")
    def travelling(x: Tensor) -> Tensor:
        return x + amount

    pickled = cloudpickle.dumps(travelling)
    assert cloudpickle.loads(pickled)(torch.zeros(1)) == travelling(torch.zeros(1)) == 5
    code = """if True:
        import pickle, sys, torch
        op = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(op(torch.zeros(1)).item(), torch.compile(op, fullgraph=True, backend="eager")(torch.ones(1)).item())"""
    assert python(code, pickled.hex()) == "5.0 6.0"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs out_shape or fake_impl"),
        ({"out_shape": "y"}, "must name an argument"),
        ({"out_shape": "x", "fake_impl": torch.empty_like}, "not both"),
        ({"out_shape": "x", "op_name": "opaque_scale"}, "exists already"),
        ({"out_shape": "x", "op_name": "a b"}, "identifier"),
        ({"out_shape": "x", "mutates_args": ["y"]}, "mutates_args"),
    ],
)
def test_bad_registrations(options, words):
    def function(x: Tensor) -> Tensor:
        return x + 1

    with pytest.raises(ValueError, match=words):
        jk.register_custom_op(function, **options)


def times_six(name):
    @jk.register_custom_op(op_name=f"tests::{name}", out_shape="x")
    def op(x: Tensor) -> Tensor:
        return jk.gelu_quick(x).new_tensor([6 * value for value in x.tolist()])

    return op


WAYS = {
    "eager": lambda step: step,
    "compiled": lambda step: torch.compile(step, backend="aot_eager"),
    "whole graph": lambda step: torch.compile(step, backend="aot_eager", fullgraph=True),
    "torch.ops": lambda step: lambda x: torch.ops.tests.no_backward(x) + x,
}


@pytest.mark.parametrize("way", WAYS)
def test_with_no_backward_a_gradient_is_refused_not_dropped(way):
    torch.compiler.reset()
    op = times_six("no_backward")
    step = WAYS[way](lambda x: op(x) + x)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        step(torch.ones(1, requires_grad=True))
    with torch.no_grad():
        assert step(torch.ones(1, requires_grad=True)) == 7


@pytest.mark.parametrize("way", ["eager", "whole graph"])
def test_a_backward_that_torch_was_given_is_used(way):
    name = way.replace(" ", "_")
    op = times_six(name)
    torch.library.register_autograd(f"tests::{name}", lambda context, gradient: 6 * gradient)
    WAYS[way](lambda x: op(x) + x)(x := torch.ones(1, requires_grad=True)).backward()
    assert x.grad == 7


@jk.register_custom_op(
    out_shape="x",
    backward=lambda ctx, grad: (None, ctx.factor * grad),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[0]),
)
def trained_scale(factor: float, x: Tensor) -> Tensor:
    return torch.tensor([value * factor for value in x.tolist()])


@pytest.mark.parametrize("prepare", [lambda fn: fn, lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager")])
def test_a_backward_is_used(prepare):
    prepare(lambda x: (trained_scale(6.0, x) + x).sum())(x := torch.ones(2, requires_grad=True)).backward()
    assert x.grad.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backward": 1}, "backward must be a function"),
        ({"setup_context": print}, "give backward too"),
        ({"backward": print, "mutates_args": ["x"]}, "writes x"),
    ],
)
def test_a_wrong_backward(options, words):
    def nothing(x: Tensor) -> None:
        pass

    with pytest.raises((TypeError, ValueError), match=words):
        jk.register_custom_op(nothing, **options)
