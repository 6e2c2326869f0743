"""Carries what is known of a pair of cosines and sines from the module that made them to the layers that use them.

The libraries' RoPEs take two angles for a pair of values, and ours one. That those are equal shows only in the code
that makes them, so it holds only for these very tensors, and until one of them is written.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..runtime.torch_internals import version_of


def copies(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Outside inference mode, in which they would not count their writes."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        return cos.to(dtype, copy=True), sin.to(dtype, copy=True)


def noted(cos: Tensor, sin: Tensor, note: object) -> tuple[Tensor, Tensor]:
    """Takes a pair of `copies`, for which `note_on` then gives the note."""
    vars(cos)["_jit_kernel_note"] = (sin, version_of(cos), version_of(sin), note)
    return cos, sin


def note_on(cos: Tensor, sin: Tensor) -> Any:
    """None if they are not the pair that `noted` returned, or have been written since."""
    partner, *versions, note = vars(cos).get("_jit_kernel_note", (None, None))
    return note if note is not None and partner is sin and versions == [version_of(cos), version_of(sin)] else None
