"""`autotune`: times a function's configs on the GPU once, and keeps the winner in the cache."""

import functools
import inspect
import logging
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import settings
from ...errors import is_transient
from ...torch_bridge import gpu, torch_internals
from ...torch_bridge.timer import gpu_microseconds
from ...torch_bridge.walk import items_and_attributes_of, tensors_in
from ..probes import RETRY_AFTER_S
from .checking import Check, WrongResult
from .journal import Call, CalledOnce, Journal, NoRoom
from .results import Results, Winner

log = logging.getLogger("jit_kernel")

_ROUNDS = 11

Config = Mapping[str, Any]


def _stable(what: str, value: object) -> str:
    """Returns a text for `value` that another process arrives at too."""
    text = repr(value)
    if re.search(r" at 0x|^tensor\(|[(\[ ]tensor\(", text):
        raise TypeError(f"{what} must be made of numbers, strings, dtypes and tuples, got {text[:200]}")
    return re.sub(r"(device\(type='cuda'), index=\d+", r"\1", text)


def _identity(fn: Callable[..., Any]) -> str:
    """Returns the function's name and source, so that an edit tunes again."""
    try:
        return f"{fn.__qualname__} {inspect.getsource(fn)}"
    except (OSError, TypeError):
        return f"{fn.__module__}.{fn.__qualname__}"


@dataclass
class _Request:
    """One call, with each config and with the reference."""

    key: Any
    calls: Sequence[Call]
    reference: Call | None
    tensors: list[Tensor]  # among its arguments
    written: list[Tensor] | None  # as `restore` names them

    def journal(self, *, must_undo: bool, copies: bool = True) -> Journal:
        journal = Journal(must_undo=must_undo, copies=copies)
        journal.expect([self.calls, self.reference], self.written)
        return journal


def _time_configs(request: _Request, journal: Journal) -> tuple[dict[int, float], dict[int, Exception]]:
    """Returns the microseconds of some configs and the errors of the others. Each trial starts from the same values."""
    check = Check(request.reference, request.tensors, journal) if request.reference else None
    times: dict[int, list[float]] = {index: [] for index in range(len(request.calls))}
    errors = {}
    for turn in range(1 + _ROUNDS):  # configs take turns, so that drift falls on all alike
        for index in list(times):
            try:
                if turn == 0:
                    journal.rehearse(request.calls[index])
                    if check:
                        check(request.calls[index])
                else:
                    times[index].append(gpu_microseconds(request.calls[index]))
            except (NoRoom, CalledOnce):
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
        restore: tuple[str, ...] | None,
        reference: Callable[..., Any] | None,
    ) -> None:
        self.signature = inspect.signature(fn)
        if unknown := [name for name in restore or () if name not in self.signature.parameters]:
            raise ValueError(f"restore must name arguments of {fn.__name__}, got {unknown[0]!r}")
        self._fn, self._restore, self._reference, self._title = fn, restore, reference, f"{fn.__name__} tuning"
        self._texts = [_stable("a config", sorted(config.items())) for config in configs]
        self._bound = [functools.partial(fn, **config) for config in configs]
        self.winners: dict[Any, Callable[..., Any]] = {}
        self._untimed: dict[Any, int] = {}  # the first config that passed the check, where nothing can be timed
        self._provisional_winners: dict[Any, tuple[int, float]] = {}  # of a tuning that was cut short, and until when
        self._rejected: dict[Any, list[Winner]] = {}  # stored winners that failed, or whose kernels were edited

    @functools.cached_property
    def _identity(self) -> str:
        return _identity(self._fn) + (f" checked by {_identity(self._reference)}" if self._reference else "")

    def _request(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Request:
        given = self.signature.bind_partial(*args, **kwargs)
        given.apply_defaults()
        named = tensors_in([given.arguments.get(name) for name in self._restore or ()], items_and_attributes_of)
        return _Request(
            key,
            calls=[functools.partial(bound, *args, **kwargs) for bound in self._bound],
            reference=functools.partial(self._reference, *args, **kwargs) if self._reference else None,
            tensors=tensors_in(given.arguments, items_and_attributes_of),
            written=None if self._restore is None else named,
        )

    def call_new(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes a call whose key has no winner in this process yet."""
        index, until = self._provisional_winners.get(key, (0, 0.0))
        if time.monotonic() < until:
            return self._bound[index](*args, **kwargs)
        request = self._request(key, args, kwargs)
        tensors = request.tensors
        device = next((index for index in map(gpu.index_of, tensors) if index is not None), None)
        is_elsewhere = tensors and (device is None or device in gpu.EMULATED)
        if not gpu.available() or is_elsewhere or torch_internals.needs_dispatcher(tensors):  # there is nothing to time
            has_values = all(map(torch_internals.has_own_memory, tensors)) and not torch_internals.is_traced()
            return request.calls[self._first_right(request) if request.reference and has_values else 0]()
        with torch.cuda.device(device):
            identity = f"{self._identity} {_stable('the key', key)} {torch.cuda.get_device_name()}"
            return self._call_on_gpu(request, Results(self._title, identity, self._texts))

    def _call_on_gpu(self, request: _Request, results: Results) -> Any:
        is_capturing = torch.cuda.is_current_stream_capturing()
        may_tune = not (is_capturing or settings.no_compile())
        rejected = self._rejected.setdefault(request.key, [])
        errors: list[Exception] = []
        for winner in (each for each in results.winners() if each not in rejected):
            journal = request.journal(must_undo=False, copies=not is_capturing)
            call = request.calls[winner.config]
            try:
                if (
                    request.reference and journal.is_whole and not is_capturing
                ):  # a kernel that we cannot see may differ
                    with torch.no_grad():
                        Check(request.reference, request.tensors, journal)(call)
                result = journal.run(call)
            except Exception as error:
                self._pass_over(winner.config, error, journal, errors)
                rejected.append(winner)
                continue
            if not winner.is_outdated_by(journal.launched) or not (may_tune or is_capturing):
                self.winners[request.key] = self._bound[winner.config]
                return result
            rejected.append(winner)
            if request.reference and (is_capturing or not journal.is_whole):
                raise RuntimeError(f"{self._title}: a kernel was edited, and its stored config could not be checked")
            if is_capturing or not journal.is_whole:  # the next call tunes
                return result
            journal.undo()
        if may_tune:
            try:
                return request.calls[self._tune(request, results)]()
            except CalledOnce as called:  # the next call finds that state, and tunes
                if request.reference:
                    raise RuntimeError(f"{self._title}: it keeps a new tensor, so no config can be checked") from None
                return called.args[0]
        if request.reference:
            if is_capturing and request.key not in self._untimed:
                raise RuntimeError(f"{self._title}: no config can be checked under graph capture; call it once before")
            return request.calls[self._first_right(request)]()
        for index, call in enumerate(request.calls):
            journal = request.journal(must_undo=False, copies=not is_capturing)
            try:
                result = journal.run(call)
            except Exception as error:
                self._pass_over(index, error, journal, errors)
                continue
            if not is_capturing:  # else a later call may still tune
                self.winners[request.key] = self._bound[index]
            return result
        raise errors[0]

    def _pass_over(self, index: int, error: Exception, journal: Journal, errors: list[Exception]) -> None:
        if not journal.is_whole:
            raise error
        journal.undo()
        self._note(index, error)
        errors.append(error)

    def _note(self, index: int, error: Exception) -> None:
        if isinstance(error, WrongResult):
            log.warning("%s: config %s is passed over, since %s", self._title, self._texts[index], error)
        else:
            log.info("%s: config %s fails: %s", self._title, self._texts[index], error)

    def _none_works(self, errors: Sequence[Exception]) -> Exception:
        wrong = next((each for each in errors if isinstance(each, WrongResult)), None)
        return RuntimeError(f"{self._title}: no config agrees with the check; of one, {wrong}") if wrong else errors[0]

    def _first_right(self, request: _Request) -> int:
        if request.key in self._untimed:
            return self._untimed[request.key]
        assert request.reference
        errors: list[Exception] = []
        with torch.no_grad():
            try:
                journal = request.journal(must_undo=True)
            except NoRoom as error:
                raise RuntimeError(f"{self._title}: no config can be checked, since {error}") from None
            check = Check(request.reference, request.tensors, journal)
            for index, call in enumerate(request.calls):
                try:
                    check(call)
                except Exception as error:
                    self._pass_over(index, error, journal, errors)
                else:
                    return self._untimed.setdefault(request.key, index)
        raise self._none_works(errors)

    def _tune(self, request: _Request, results: Results) -> int:
        key = request.key
        with results.lock(), torch.no_grad():
            if of_another_rank := [each.config for each in results.winners() if each not in self._rejected[key]]:
                self.winners[key] = self._bound[of_another_rank[0]]
                return of_another_rank[0]
            try:
                journal = request.journal(must_undo=True)
                times, errors = _time_configs(request, journal)
            except NoRoom as error:
                if request.reference:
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
                is_again = key in self._provisional_winners
                self._provisional_winners[key] = winner, time.monotonic() + RETRY_AFTER_S if is_again else 0.0
            else:
                results.save(winner, times, journal.launched)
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
        restore: The arguments that are written, among those too large to copy as a precaution. Without it, a function
            that reaches more than there is room to copy runs untimed.
        check: Takes the call's arguments, and returns the right result or writes it as the function does. A config
            that differs by more than rounding is passed over, with a warning.

    Example:
        >>> @jk.autotune(configs=[{"block": 64}, {"block": 256}], key=lambda x: x.numel())
        ... def fill_(x, *, block):
        ...     FILL[x.numel() // block, block](x)
    """
    choices = [dict(config) for config in configs]
    if not choices:
        raise ValueError("autotune needs at least one config")
    if isinstance(restore, str):
        raise TypeError(f"restore must be a list of names, got {restore!r}")
    if check is not None and not callable(check):
        raise TypeError(f"check must be a function, got {check!r}")
    names = None if restore == () else tuple(restore)  # an empty list says that no large tensor is written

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
