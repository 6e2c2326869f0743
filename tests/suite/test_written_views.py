"""Under Inductor an op writes a view where it lies, also if its offset is symbolic."""

import pytest
import torch
from torch import Tensor

import jit_kernel as jk

from .harness import NAMES, Call
from .maker import bits, identical


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def assert_as_eager(function, make_inputs, sizes, *, dynamic=True, compiles=1):
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for index, size in enumerate(sizes):
        torch.manual_seed(0)
        inputs = make_inputs(size)
        copies = [value.clone() if torch.is_tensor(value) else value for value in inputs]
        function(*copies)
        with torch.compiler.set_stance("fail_on_recompile" if index >= compiles else "default"):
            compiled(*inputs)
        assert all(identical(got, wanted) for got, wanted in zip(inputs, copies, strict=True) if torch.is_tensor(got))


@pytest.mark.parametrize("name", NAMES)
def test_every_op_writes_the_second_of_a_stack(name, real_device):
    first = Call(name, 0, real_device, dtype=torch.bfloat16)
    written = list(first.written)

    def function(arguments):
        first.function(**{key: value[1] if key in written else value for key, value in arguments.items()})

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for index, tokens in enumerate((11, 23)):
        call = Call(name, 0, real_device, dtype=torch.bfloat16, tokens=tokens)
        stacks = {key: torch.stack([bits(value)] * 2).view(value.dtype) for key, value in call.written.items()}
        before = {key: stack[0].clone() for key, stack in stacks.items()}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            compiled(
                {
                    key: stacks.get(key, value.clone() if torch.is_tensor(value) else value)
                    for key, value in call.arguments.items()
                }
            )
        call.run()
        assert all(
            identical(stacks[key][1], call.written[key]) and identical(stacks[key][0], before[key]) for key in written
        )


@pytest.mark.parametrize("how", ["constant", "argument", "one tensor"])
def test_the_kv_store_writes_its_own_layer(real_device, how):
    def store(qkv, table, positions, caches, other_caches, layer):
        q, k, v = qkv.unbind(0)
        k_cache, v_cache = {
            "constant": (caches[2], other_caches[2]),
            "argument": (caches[layer], other_caches[layer]),
            "one tensor": (caches[0], caches[1]),
        }[how]
        jk.qk_norm_rope(q, k, positions, table, v=v, k_cache=k_cache, v_cache=v_cache, slots=positions)

    def inputs(size):
        qkv, *caches = (
            torch.randn(shape, device=real_device).bfloat16()
            for shape in [(3, size, 2, 64), *[(8, 5 * size, 2, 64)] * 2]
        )
        return qkv, torch.randn(32, 64, device=real_device), torch.arange(size, device=real_device), *caches, size // 2

    assert_as_eager(store, inputs, (7, 9, 13))


@jk.register_custom_op(op_name="tests::fill", mutates_args=["out"])
def fill(out: Tensor) -> None:
    out.fill_(7)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("op", ["silu_and_mul", "a user's"])
def test_a_view_that_is_sliced_in_two_dimensions(real_device, op, dynamic):
    def function(x, h):
        out = h[:, h.shape[1] - x.shape[1] :, 384:]
        jk.silu_and_mul(x, out=out) if op == "silu_and_mul" else fill(out)

    def inputs(size):
        return torch.randn(2, size, 256, device=real_device), torch.randn(2, 3 * size, 512, device=real_device)

    assert_as_eager(function, inputs, (5, 7, 11), dynamic=dynamic, compiles=1 if dynamic else 2)
