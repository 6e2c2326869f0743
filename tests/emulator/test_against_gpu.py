"""The GPU is the emulator's oracle. Without one, exact arithmetic on fractions checks the rounding."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch

from jit_kernel import testing
from jit_kernel.testing.emulator.decoder import HANDLERS

from . import forms

every_family = pytest.mark.parametrize("family", forms.FAMILIES, ids=lambda family: family.__name__)
# test_programs.py runs these on the GPU too, inside whole kernels.
IN_PROGRAMS = "bra brx ret exit call trap cvta isspacep barrier mbarrier fence wmma activemask nanosleep"
WITHOUT_EFFECT = "prefetch prefetchu griddepcontrol createpolicy"


@pytest.mark.gpu
@pytest.mark.from_arch(90)
@every_family
def test_each_form_gives_the_gpus_bits(family):
    with testing.emulate():
        ours = forms.results(family, "cpu")
    assert list(forms.disagreements(family, ours, forms.results(family, "cuda"))) == []


def test_every_instruction_has_a_form():
    words = {word.partition(".")[0] for family in forms.FAMILIES for form in family() for word in form.code.split()}
    assert set(HANDLERS) - words - {*IN_PROGRAMS.split(), *WITHOUT_EFFECT.split()} == set()


@every_family
def test_each_form_is_implemented(family, emulated):
    assert forms.results(family, "cpu").any(axis=1).mean() > 0.9


def rounded(exact, mode, info):
    """Of a result in the normal range."""
    step = Fraction(2) ** (exact.numerator.bit_length() - exact.denominator.bit_length())
    step = (step if step <= abs(exact) else step / 2) * Fraction(info.eps)
    return {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step


def test_arithmetic_is_rounded_as_fractions_are(emulated):
    exact = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
    exact["fma"] = lambda a, b, c: a * b + c
    checked = 0
    for form, row in zip(forms.float_forms(), forms.results(forms.float_forms, "cpu"), strict=True):
        op, *rest = form.code.split()[0].split(".")
        if op not in exact or len(rest) != 2 or rest[0] not in forms.MODES or rest[1].endswith("x2"):
            continue
        dtype = forms._FLOAT_TYPES[rest[1]]
        info, columns = torch.finfo(dtype), np.stack([row, *forms.tables()[rest[1]][: len(form.operands)]])[:, ::7]
        values = torch.from_numpy(columns.astype(f"u{dtype.itemsize}")).view(dtype).double().T.tolist()
        for got, *operands in (each for each in values if all(map(math.isfinite, each[1:])) and each[2]):
            if info.tiny <= abs(result := exact[op](*map(Fraction, operands))) <= info.max:
                assert got == rounded(result, rest[0], info), (form.code, operands)
                checked += 1
    assert checked > 5000
