"""Whether a hook takes a call, or leaves it to SGLang."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch.compiler import is_compiling

log = logging.getLogger("jit_kernel")

Original = Callable[..., Any]

_said: set[tuple[str, str | None]] = set()


def takes(what: str, obstacles: Mapping[str, object], probe: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Whether none of the obstacles is true and the probe passes. Each outcome is logged once."""
    why = next((reason for reason, is_there in obstacles.items() if is_there), None)
    if why is None and not probe(*args, **kwargs):
        why = "its kernel is unavailable"
    if not is_compiling() and (what, why) not in _said:
        _said.add((what, why))
        log.info("%s", f"{what} is left to SGLang: {why}" if why else f"jit-kernel takes over {what}")
    return why is None


def must_repeat_sglangs_bits() -> bool:
    from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
    from sglang.srt.runtime_context import get_exec

    mode = get_exec().deterministic
    return (
        mode.enable_deterministic_inference or mode.rl_on_policy_target is not None or is_batch_invariant_mode_enabled()
    )
