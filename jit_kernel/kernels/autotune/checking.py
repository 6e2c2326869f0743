"""Compares what a config gives with what a reference gives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...torch_bridge.walk import tensors_in
from .journal import Journal


class WrongResult(RuntimeError):
    pass


def difference(got: Tensor, wanted: Tensor) -> str | None:
    """Two sound kernels may sum in other orders, so a float is allowed many roundings of a typical value."""
    if got.shape != wanted.shape:
        return f"shape {list(got.shape)} for {list(wanted.shape)}"
    wanted = wanted.to(got.device)
    if not (got.is_floating_point() or got.is_complex()):
        return None if torch.equal(got, wanted.to(got.dtype)) else f"{int((got != wanted).sum())} wrong values"
    coarsest = max(
        torch.finfo(each.dtype).eps for each in (got, wanted) if each.is_floating_point() or each.is_complex()
    )
    tolerance = 2 * coarsest if coarsest > 1e-4 else 1000 * coarsest
    got, wanted = (each.to(torch.complex128 if got.is_complex() else torch.float64) for each in (got, wanted))
    typical = float(wanted.abs().nan_to_num(0, 0, 0).square().mean().sqrt()) if wanted.numel() else 0
    is_wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    count = int(is_wrong.sum())
    if not count:
        return None
    return f"{count} wrong values, such as {got[is_wrong][0].item():.6g} for {wanted[is_wrong][0].item():.6g}"


def _results(value: Any) -> list[Tensor]:
    return [torch.tensor(value)] if isinstance(value, (int, float)) else tensors_in(value)


class Check:
    """Holds what `reference()` returns, and what it leaves in the arguments."""

    def __init__(self, reference: Callable[[], Any], tensors: Sequence[Tensor], journal: Journal) -> None:
        self._tensors, self._journal = tensors, journal
        try:
            self._results = [each.clone() for each in _results(journal.run(reference))]
            self._written = {id(each): each.clone() for each in tensors if journal.has_written(each)}
        finally:
            journal.undo()
        if not (self._results or self._written):
            raise ValueError("autotune: the function given as check returns nothing and writes no argument")

    def __call__(self, call: Callable[[], Any]) -> None:
        """Raises `WrongResult`. A call that returns nothing must leave the reference's results in its arguments."""
        journal = self._journal
        try:
            results = _results(journal.run(call, poisons=True))
            faults = [difference(each, self._written[id(each)]) for each in self._tensors if id(each) in self._written]
            if len(results) == len(self._results):
                faults += map(difference, results, self._results)
            elif results and self._results:
                faults.append(f"{len(results)} tensors for {len(self._results)}")
            else:
                outputs = [each for each in self._tensors if journal.has_changed(each)]
                outputs = outputs or list(filter(journal.has_written, self._tensors))
                for wanted in self._results:
                    found = [difference(each, wanted) for each in outputs if each.shape == wanted.shape]
                    faults.append(
                        None if None in found else next(iter(found), f"nothing of shape {list(wanted.shape)}")
                    )
        finally:
            journal.undo()
        if fault := next(filter(None, faults), None):
            raise WrongResult(f"it gives {fault}")
