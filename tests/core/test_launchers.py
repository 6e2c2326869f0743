"""The native call path, on CPU tensors and a launcher that records what it gets."""

import contextlib
import enum
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import jit_kernel as jk
from jit_kernel.launchers import Launchers


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    source = tmp_path_factory.mktemp("launchers") / "record.cc"
    source.write_text("""
        #include <jit_kernel/host/export.h>
        #include <jit_kernel/host/python.h>
        using namespace jk;
        template <int kName>
        void record(const Tensor& out, const OptionalTensor& x, i64 count, double scale, bool flag) {
          JK_REQUIRE(scale != 13);
          const double seen[] = {kName, double(count), scale, double(flag), x ? double(x.stride(0)) : -1};
          __builtin_memcpy(out.data, seen, sizeof seen);
        }
        JK_EXPORT(first, record<1>)
        JK_EXPORT(second, record<2>)""")
    return jk.load_jit("record", cpp_files=[source])


def seen(launchers, *args):
    out = torch.zeros(7, dtype=torch.float64)
    ran = launchers.run(out[2:], *args)
    assert ran == bool(out.any())
    return out[2:].tolist() if ran else None


def launchers_for(module, deciding, otherwise=None, **calls):
    launchers = Launchers(deciding, 0, otherwise)
    for name, args in calls.items():
        launchers.add(module, module.get_function(name), (torch.zeros(5), *args))
    return launchers


class Size(enum.IntEnum):
    LARGE = 2**40


class Ratio(float):
    pass


class Marked(torch.Tensor):
    pass


def test_arguments_arrive_as_given(module):
    launchers = launchers_for(module, [], first=(None, 0, 0.0, False))
    assert seen(launchers, None, -1, -1.0, True) == [1, -1, -1, 1, -1]
    assert seen(launchers, torch.zeros(4, 6)[::2], 3, 2, False) == [1, 3, 2, 0, 48]
    assert seen(launchers, torch.nn.Parameter(torch.zeros(2)), Size.LARGE, Ratio(0.5), 1) == [1, 2**40, 0.5, 1, 4]


def test_only_the_deciding_arguments_choose_the_launcher(module):
    x = torch.zeros(2, 8)
    launchers = launchers_for(module, [1, 2], first=(x, 4, 0.0, False), second=(x.half(), 4, 0.0, False))
    assert seen(launchers, torch.zeros(5, 3, 8), 4, 1.0, True)[0] == 1
    assert seen(launchers, x.half(), 4, 1.0, True)[0] == 2
    for other, count in [(x, 5), (x[:, 1:], 4), (x.bfloat16(), 4), (x.int(), 4), (x[0, 0], 4), (None, 4)]:
        assert seen(launchers, other, count, 0.0, False) is None


@pytest.mark.parametrize(
    "args",
    [
        (None, 1, 13.0, False),
        (None, 2**70, 1.0, False),
        (None, 1.5, 1.0, False),
        (None, "text", 1.0, False),
        (torch.zeros(2, device="meta"), 1, 1.0, False),
        (torch.eye(2).to_sparse(), 1, 1.0, False),
        (None, 1, 1.0),
        (None,) * 100,
    ],
    ids=["refused", "huge", "float", "text", "meta", "sparse", "too few", "too many"],
)
def test_a_bad_call_is_declined_and_leaves_no_error_behind(module, args):
    launchers = launchers_for(module, [], first=(None, 0, 0.0, False))
    assert seen(launchers, *args) is None
    assert seen(launchers, None, -1, 1.0, False) == [1, -1, 1, 0, -1]


@pytest.mark.parametrize(
    ("context", "lead_type", "needs_gradient", "scale", "launches"),
    [
        (contextlib.nullcontext, torch.Tensor, False, 1.0, True),
        (torch.no_grad, torch.Tensor, True, 1.0, True),
        (contextlib.nullcontext, torch.Tensor, True, 1.0, False),
        (lambda: FlopCounterMode(display=False), torch.Tensor, False, 1.0, False),
        (torch.no_grad, Marked, False, 1.0, False),
        (torch.no_grad, torch.Tensor, False, 13.0, False),
    ],
    ids=["plain", "gradients off", "gradient", "dispatch mode", "subclass", "refused"],
)
def test_call_launches_a_plain_call_and_hands_on_any_other(module, context, lead_type, needs_gradient, scale, launches):
    handed_on = []
    launchers = launchers_for(module, [], lambda *args: handed_on.append(args), first=(None, 0, 0.0, False))
    out = torch.zeros(5, dtype=torch.float64).as_subclass(lead_type)
    args = out, torch.nn.Parameter(torch.zeros(2), needs_gradient), 1, scale, False
    with context():
        assert launchers.call(*args) is None
    assert bool(out.any()) == launches
    assert [list(map(id, each)) for each in handed_on] == ([] if launches else [list(map(id, args))])


def test_call_lets_errors_through(module):
    class Broken(torch.Tensor):
        @property
        def requires_grad(self):
            raise OSError("from a subclass")

    launchers = launchers_for(module, [], lambda *args: 1 / 0, first=(None, 0, 0.0, False))
    with pytest.raises(ZeroDivisionError):
        launchers.call()
    with pytest.raises(OSError, match="from a subclass"):
        launchers.call(torch.zeros(10), torch.zeros(2).as_subclass(Broken), 1, 1.0, False)


def test_arguments_are_not_kept(module):
    launchers = launchers_for(module, [], lambda *args: None, first=(None, 0, 0.0, False))
    x = torch.zeros(2)
    before = sys.getrefcount(x), x._use_count()
    for scale in (1.0, 13.0):
        assert bool(seen(launchers, x, 1, scale, False)) == (scale == 1)
        launchers.call(torch.zeros(10), x, 1, scale, False)
    assert (sys.getrefcount(x), x._use_count()) == before


def test_every_call_is_declined_if_torch_cannot_lend_tensors(module, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    assert seen(launchers_for(module, [], first=(None, 0, 0.0, False)), None, 1, 1.0, False) is None
