"""Builds the kernels that calls will probably need, side by side. The first call would build them one by one."""

import contextlib
from collections.abc import Iterable

from ..errors import JitKernelError
from ..loader.jobs import side_by_side
from ..loader.resolve import resolve
from ..specs.spec import Spec
from .template import Need


def _build_quietly(spec: Spec) -> None:
    with contextlib.suppress(JitKernelError, OSError, ValueError):
        resolve(spec, load=False)


def build_guesses(needs: Iterable[Need], device: int) -> None:
    """A wrong guess costs only time, and a failure is left to the call that needs the kernel."""
    specs = []
    for kernel, variant in {(kernel, tuple(variant.items())) for kernel, variant in needs}:
        with contextlib.suppress(ValueError, JitKernelError):  # a dtype, a head size or a GPU that we lack
            specs.append(kernel._spec_on(device, dict(variant)))
    list(side_by_side(_build_quietly, specs))
