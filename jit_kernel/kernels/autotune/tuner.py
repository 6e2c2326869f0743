"""`autotune`: times a function's configs on the GPU once, and keeps the winner in the cache."""

import functools
import inspect
import logging
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import settings
from ...errors import is_transient
from ...torch_bridge import gpu, torch_internals
from ..probes import RETRY_AFTER_S
from .checking import Check, WrongResult
from .journal import Journal, NoRoom, tensors_in
from .results import Results

log = logging.getLogger("jit_kernel")

_ROUNDS = 11
_HEAD_START_CYCLES = 1_000_000  # lets the host queue a call, so that its own time does not count

Call = Callable[[], object]
Config = Mapping[str, Any]


def _stable(what: str, value: object) -> str:
    """A text for `value` that another process arrives at too."""
    if re.search(r" at 0x|^tensor\(|[(\[ ]tensor\(", text := repr(value)):
        raise TypeError(f"{what} must be made of numbers, strings, dtypes and tuples, got {text[:200]}")
    return re.sub(r"(device\(type='cuda'), index=\d+", r"\1", text)


def _identity(fn: Callable[..., Any]) -> str:
    """The function's name and source, so that an edit tunes again."""
    try:
        return f"{fn.__qualname__} {inspect.getsource(fn)}"
    except (OSError, TypeError):
        return f"{fn.__module__}.{fn.__qualname__}"


def _microseconds(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch_internals.sleep_on_gpu(_HEAD_START_CYCLES)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _time_configs(
    calls: Sequence[Call], journal: Journal, check: Check | None
) -> tuple[dict[int, float], dict[int, Exception]]:
    """Microseconds by config, and the errors of the others. Every trial starts from the caller's own values."""
    times: dict[int, list[float]] = {index: [] for index in range(len(calls))}
    errors = {}
    for turn in range(1 + _ROUNDS):  # configs take turns, so that drift falls on all alike
        for index in list(times):
            try:
                if turn == 0:
                    journal.rehearse(calls[index])
                    if check:
                        check(calls[index])
                else:
                    times[index].append(_microseconds(calls[index]))
            except NoRoom:
                raise
            except Exception as error:
                errors[index] = error
                del times[index]
            finally:
                journal.undo()
    return {index: statistics.median(rounds) for index, rounds in times.items()}, errors


class _Tuner:
    def __init__(
        self,
        fn: Callable[..., Any],
        configs: list[dict[str, Any]],
        restore: tuple[str, ...],
        reference: Callable[..., Any] | None,
    ) -> None:
        self.signature = inspect.signature(fn)
        if unknown := [name for name in restore if name not in self.signature.parameters]:
            raise ValueError(f"restore must name arguments of {fn.__name__}, got {unknown[0]!r}")
        self._fn, self._restore, self._title = fn, restore, f"{fn.__name__} tuning"
        self._reference = reference
        self._untimed: dict[Any, int] = {}  # the first config that passed the check, where nothing can be timed
        self._texts = [_stable("a config", sorted(config.items())) for config in configs]
        self._bound = [functools.partial(fn, **config) for config in configs]
        self.winners: dict[Any, Callable[..., Any]] = {}
        self._makeshifts: dict[Any, tuple[int, float]] = {}  # the best of a tuning that was cut short, and until when

    @functools.cached_property
    def _identity(self) -> str:
        return _identity(self._fn) + (f" checked by {_identity(self._reference)}" if self._reference else "")

    def call_new(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call whose key has no winner in this process yet."""
        calls = [functools.partial(bound, *args, **kwargs) for bound in self._bound]
        makeshift, until = self._makeshifts.get(key, (0, 0.0))
        if time.monotonic() < until:
            return calls[makeshift]()
        given = self.signature.bind_partial(*args, **kwargs)
        given.apply_defaults()
        named = list(tensors_in([given.arguments.get(name) for name in self._restore], attributes=True))
        tensors = [*tensors_in(given.arguments, attributes=False), *named]
        device = next((index for index in map(gpu.index_of, tensors) if index is not None), None)
        reference = functools.partial(self._reference, *args, **kwargs) if self._reference else None
        is_elsewhere = tensors and (device is None or device in gpu.EMULATED)
        if not gpu.available() or is_elsewhere or torch_internals.needs_dispatcher(tensors):  # there is nothing to time
            has_values = all(map(torch_internals.has_own_memory, tensors)) and not torch_internals.is_traced()
            return calls[self._first_right(key, calls, reference, named, tensors) if reference and has_values else 0]()
        with torch.cuda.device(device):
            results = Results(
                self._title, f"{self._identity} {_stable('the key', key)} {torch.cuda.get_device_name()}", self._texts
            )
            is_capturing = torch.cuda.is_current_stream_capturing()
            may_tune, stored = not (is_capturing or settings.no_compile()), results.winners()
            if reference and not (may_tune or stored):
                if is_capturing and key not in self._untimed:
                    raise RuntimeError(
                        f"{self._title}: no config can be checked under graph capture; call it once before"
                    )
                return calls[self._first_right(key, calls, reference, named, tensors)]()
            errors = []
            for index in dict.fromkeys(stored if may_tune or reference else [*stored, *range(len(calls))]):
                journal = Journal(must_undo=False, copies=not is_capturing)
                journal.expect(named, tensors)
                try:
                    result = journal.run(calls[index])
                except Exception as error:
                    if not journal.is_whole:
                        raise
                    journal.undo()
                    self._note(index, error)
                    errors.append(error)
                    continue
                if index in stored or not is_capturing:  # else a later call may still tune
                    self.winners[key] = self._bound[index]
                return result
            if not may_tune:
                raise errors[0]
            winner = self._tune(key, results, stored, calls, reference, named, tensors)
        return calls[winner]()

    def _note(self, index: int, error: Exception) -> None:
        if isinstance(error, WrongResult):
            log.warning("%s: config %s is passed over, since %s", self._title, self._texts[index], error)
        else:
            log.info("%s: config %s fails: %s", self._title, self._texts[index], error)

    def _none_works(self, errors: Sequence[Exception]) -> Exception:
        wrong = next((each for each in errors if isinstance(each, WrongResult)), None)
        return RuntimeError(f"{self._title}: no config agrees with the check; of one, {wrong}") if wrong else errors[0]

    def _first_right(
        self, key: Any, calls: Sequence[Call], reference: Call, named: list[Tensor], tensors: list[Tensor]
    ) -> int:
        if key in self._untimed:
            return self._untimed[key]
        errors = []
        with torch.no_grad():
            (journal := Journal(must_undo=True)).expect(named, tensors)
            check = Check(reference, tensors, journal)
            for index, call in enumerate(calls):
                try:
                    check(call)
                except Exception as error:
                    self._note(index, error)
                    errors.append(error)
                else:
                    return self._untimed.setdefault(key, index)
        raise self._none_works(errors)

    def _tune(
        self,
        key: Any,
        results: Results,
        failed: list[int],
        calls: Sequence[Call],
        reference: Call | None,
        named: list[Tensor],
        tensors: list[Tensor],
    ) -> int:
        with results.lock(), torch.no_grad():
            if of_another_rank := [index for index in results.winners() if index not in failed]:
                self.winners[key] = self._bound[of_another_rank[0]]
                return of_another_rank[0]
            try:
                (journal := Journal(must_undo=True)).expect(named, tensors)
                times, errors = _time_configs(calls, journal, Check(reference, tensors, journal) if reference else None)
            except NoRoom as error:
                if reference:
                    raise RuntimeError(f"{self._title}: no config can be checked, since {error}") from None
                log.warning("%s: the first config serves untimed, since %s", self._title, error)
                self.winners[key] = self._bound[0]
                return 0
            for index, failure in errors.items():
                self._note(index, failure)
            if not times:
                raise self._none_works(list(errors.values()))
            winner = min(times, key=times.__getitem__)
            log.info("%s: %s wins with %.1f µs", self._title, self._texts[winner], times[winner])
            if any(map(is_transient, errors.values())):
                # The next call tunes again. If that is cut short too, the calls after it wait.
                self._makeshifts[key] = winner, time.monotonic() + RETRY_AFTER_S if key in self._makeshifts else 0.0
            else:
                results.save(winner, times)
                self.winners[key] = self._bound[winner]
            return winner


def autotune(
    *,
    configs: Iterable[Config],
    key: Callable[..., Any],
    restore: Iterable[str] = (),
    check: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Call a function with the config that is fastest for its arguments.

    The first call for a key times each config on the GPU, and passes over those that raise. Every tensor comes out as
    after one call. The winner is kept in the cache by GPU model. During graph capture, or with
    JIT_KERNEL_NO_COMPILE=1, nothing is timed: the stored winner serves, or else the first config that runs.

    Args:
        configs: Keywords to add to the call.
        key: Takes the call's arguments, and returns what the choice depends on, such as a dtype and a size class.
        restore: Arguments that another library's kernel writes, if they are large or lie inside an object.
        check: Takes the call's arguments, and returns the right result or writes it as the function does. A config
            that differs by more than rounding is passed over, with a warning.
    """
    choices = [dict(config) for config in configs]
    if not choices:
        raise ValueError("autotune needs at least one config")
    if isinstance(restore, str):
        raise TypeError(f"restore must be a list of names, got {restore!r}")
    if check is not None and not callable(check):
        raise TypeError(f"check must be a function, got {check!r}")
    names = tuple(restore)

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        tuner = _Tuner(fn, choices, names, check)
        winners = tuner.winners

        @functools.wraps(fn)
        def tuned(*args: Any, **kwargs: Any) -> Any:
            value = key(*args, **kwargs)
            winner = winners.get(value)
            return winner(*args, **kwargs) if winner else tuner.call_new(value, args, kwargs)

        # Its callers do not pass the config, and `register_custom_op` reads the signature.
        kept = [parameter for name, parameter in tuner.signature.parameters.items() if name not in choices[0]]
        tuned.__signature__ = tuner.signature.replace(parameters=kept)  # type: ignore[attr-defined]
        return tuned

    return decorate
