"""Runs an op on a random case and judges the result."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

import jit_kernel as jk
from jit_kernel.ops.machinery.op import OPS
from jit_kernel.torch_bridge import gpu

from .. import ops
from .maker import Maker, bits, identical

NAMES = sorted(OPS)


class Description(NamedTuple):
    case: Callable  # from a Maker to random valid arguments
    oracle: Callable  # from the arguments to the new value, in float64, of each one that is written
    bad: list  # (the argument that the error must name, a function from valid arguments to a wrong value of it)


_described = {}


def describe(name, case, oracle, bad=()):
    """An op's file in tests/ops calls this, and the op then gets the whole common suite."""
    _described[name] = Description(case, oracle, list(bad))


def description(name):
    for module in pkgutil.iter_modules(ops.__path__) if name not in _described else ():
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return _described[name]


def runs_kernels(device):
    """On a GPU, or under emulation."""
    return gpu.index_of(torch.empty(0, device=device)) is not None


def assert_accurate(got, exact):
    """Within 1.1 times the error of rounding `exact`, and no single value far off."""
    if exact.dtype != torch.float64:
        assert identical(got, exact)
        return
    dtype, got = got.dtype, got.cpu().double()
    assert got.shape == exact.shape
    if exact.numel():
        rounding = (exact.to(dtype).double() - exact).norm()
        assert (got - exact).norm() <= max(1.1 * rounding, 2e-6 * exact.norm())
        step = torch.finfo(dtype).eps * exact.abs().clamp(min=torch.finfo(dtype).tiny)
        assert ((got - exact).abs() <= step + 1e-5 * exact.abs().max()).all()


def expected(name, arguments):
    on_cpu = {key: value.cpu() if torch.is_tensor(value) else value for key, value in arguments.items()}
    return description(name).oracle(**on_cpu)


def check(name, **arguments):
    """Call the op, and compare what it wrote with the oracle."""
    exact = expected(name, arguments)
    getattr(jk, name)(**arguments)
    for key, value in exact.items():
        assert_accurate(arguments[key], value)


def written_by(name, arguments):
    op = OPS[name]
    given = [arguments.get(key) for key in op.parameters]
    return [
        key
        for key, written in zip(op.parameters, op.is_written(given), strict=True)
        if written and arguments.get(key) is not None
    ]


class Call:
    def __init__(self, name, seed, device, layout="dense", case=None, function=None, writes=None, **options):
        self.name, self.function, self.seed, self.options = name, function or getattr(jk, name), seed, options
        self.maker = Maker(seed, device, layout, **options)
        self.arguments = description(name).case(self.maker, **(case or {}))
        self.written = {key: self.arguments[key] for key in writes or written_by(name, self.arguments)}

    def run(self, **extra):
        self.function(**self.arguments, **extra)
        return self

    def check(self, run=None):
        exact = expected(self.name, self.arguments)
        (run or self.run)()
        assert exact.keys() == self.written.keys()
        for key, value in exact.items():
            assert_accurate(self.written[key], value)
        assert self.maker.unchanged_except(self.written.values())
        return self

    def same_as(self, other):
        return all(identical(value, other.written[key]) for key, value in self.written.items())

    def token_dim(self, key):
        return self.maker.token_dims.get(id(self.arguments[key]))

    def repeated(self, times):
        """The arguments with all tokens repeated."""
        arguments = dict(self.arguments)
        for key, value in self.arguments.items():
            if (dim := self.token_dim(key)) is not None:
                counts = [times if d == dim else 1 for d in range(value.dim())]
                arguments[key] = bits(value).repeat(counts).view(value.dtype)
        return arguments

    def size(self):
        """Elements in the largest tensor that grows with the tokens."""
        return max(value.numel() for key, value in self.arguments.items() if self.token_dim(key) is not None)


def positional(name, arguments):
    """The arguments as the registered op gets them."""
    with mock.patch.dict(OPS[name].routes, {False: (route := mock.Mock())}):
        getattr(jk, name)(**arguments)
    return list(route.call_args.args)


def assert_ends_match(call, times):
    """The first and last copies of the tokens in a long batch come out as in the short one."""
    long = call.repeated(times)
    call.function(**long)
    short = Call(call.name, call.seed, call.maker.device, **call.options).check()
    for key, value in short.written.items():
        dim = short.token_dim(key)
        for end in (0, times - 1):
            part = long[key] if dim is None else long[key].narrow(dim, end * value.shape[dim], value.shape[dim])
            assert identical(part, value), key


def names_op(entry, name):
    """Whether an entry point's name says which op it is. Ops that run the same code share a name."""
    op = name.removeprefix("gemma_").replace("apply_", "").removesuffix("_k").removesuffix("_absorb_q")
    return entry.startswith(f"jk_{op}")
