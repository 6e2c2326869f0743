"""Runs an op on a random case and judges the result."""

import torch

import jit_kernel as jk
from jit_kernel.ops.dispatch import OPS

from . import cases, oracles
from .maker import Maker, bits, identical

NAMES = sorted(OPS)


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
    return getattr(oracles, name)(**on_cpu)


def check(name, **arguments):
    """Call the op, and compare what it wrote with the oracle."""
    exact = expected(name, arguments)
    getattr(jk, name)(**arguments)
    for key, value in exact.items():
        assert_accurate(arguments[key], value)


class Call:
    def __init__(self, name, seed, device, layout="dense", case=None, **options):
        self.name, self.function, self.seed, self.options = name, getattr(jk, name), seed, options
        self.maker = Maker(seed, device, layout, **options)
        self.arguments = getattr(cases, name)(self.maker, **(case or {}))
        self.written = {key: self.arguments[key] for key in OPS[name].writes if self.arguments.get(key) is not None}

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
    """The arguments in the order of the launcher and the registered op."""
    defaults = {"enable_pdl": None, **(getattr(jk, name).__kwdefaults__ or {})}
    return [(defaults | arguments)[key] for key in OPS[name].parameters]
