"""`explain`: what patched models ran, and why they fell back to their stock code."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

from ..once import no_fork

log = logging.getLogger("jit_kernel")


class Explanation:
    """`ran` counts calls by op, `graph_steps` replayed decode steps, and `stock` fallbacks by reason."""

    def __init__(self) -> None:
        self.ran: Counter[str] = Counter()
        self.stock: Counter[str] = Counter()
        self.graph_steps = 0

    def __repr__(self) -> str:
        lines = []
        for title, counts in (("Our ops", self.ran), ("Stock code", self.stock)):
            lines += [f"{title}:{'' if counts else ' none'}", *(f"{n:>6} x {what}" for what, n in counts.most_common())]
        return "\n".join([*lines, f"Graph steps: {self.graph_steps}"])


watching: list[Explanation] = []
_logged: set[str] = set()


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Count what patched models do inside this block, in any thread. Print the result for a summary.

    Example:
        >>> with jk.explain() as seen:
        ...     model.generate(**inputs)
        >>> print(seen)
    """
    watching.append(seen := Explanation())
    try:
        yield seen
    finally:
        watching.remove(seen)


def ran(op: str) -> None:
    with no_fork:
        for seen in list(watching):
            seen.ran[op.lstrip("_")] += 1


def replayed(ops: Counter[str]) -> None:
    with no_fork:
        for seen in list(watching):
            seen.graph_steps += 1
            seen.ran.update({op.lstrip("_"): count for op, count in ops.items()})


def fell_back(reason: object) -> None:
    if watching:
        with no_fork:
            for seen in list(watching):
                seen.stock[str(reason)] += 1


def warn_once(reason: str) -> str:
    """For a reason that holds for a whole call of a model. Each is logged once after each `patch`."""
    if reason not in _logged:
        _logged.add(reason)
        log.warning("the patched model runs its stock code, since %s", reason)
    return reason


forget_warnings = _logged.clear
