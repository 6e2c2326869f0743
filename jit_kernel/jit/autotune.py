"""`autotune`: times a function's configs on the GPU once, and keeps the winner in the cache."""

import contextlib
import functools
import inspect
import json
import logging
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import settings
from ..once import cache_once
from ..runtime import gpu, torch_internals
from .cache.entry import Damaged, Manifest, digest, entry_name, format_of, read_manifest, read_payload
from .cache.lock import build_lock
from .cache.store import search_order, writable_cache

log = logging.getLogger("jit_kernel")

FORMAT = 1  # of a tuning result's JSON

_ROUNDS, _CALLS_PER_ROUND = 3, 5
_HEAD_START_CYCLES = 1_000_000  # lets the host queue a round's calls, so that its own time does not count

Config = Mapping[str, Any]


class _Results:
    """The tuning result of one function, key and GPU model, which is a cache entry like any other."""

    def __init__(self, title: str, identity: str, configs: Sequence[str]) -> None:
        self.title, self._configs = title, configs
        self._key = digest(json.dumps([identity, configs]).encode())
        self._name = entry_name(title, self._key)

    def winner(self) -> int | None:
        for store in (cache.store(format_of("tuning")) for cache in search_order()):
            store.refuse_if_public(self._name)
            try:
                if (folder := store.entry(self._name)).exists():
                    result = json.loads(read_payload(folder, read_manifest(folder)))
                    if result["format"] != FORMAT:
                        raise ValueError(f"it has format {result['format']!r}")
                    return self._configs.index(result["winner"])
            except (Damaged, OSError, ValueError, TypeError, KeyError) as error:
                log.warning("ignoring the tuning result %s: %s", folder, error)
        return None

    def lock(self) -> contextlib.AbstractContextManager[None]:
        store = writable_cache().store(format_of("tuning"))
        with contextlib.suppress(OSError):  # the lock is then skipped, and saving says what is wrong
            store.create()
        return build_lock(store.lock_file(self._name), self.title)

    def save(self, winner: int, times: Mapping[int, float]) -> None:
        microseconds = {self._configs[index]: round(time, 2) for index, time in times.items()}
        payload = json.dumps({"format": FORMAT, "winner": self._configs[winner], "microseconds": microseconds}).encode()
        manifest = Manifest(self._key, self.title, None, digest(payload), "", 0, {}, "tuning")
        try:
            writable_cache().store(format_of("tuning")).publish(self._name, manifest, payload, replace=True)
        except OSError as error:
            log.warning("the tuning result of %s could not be stored: %s", self.title, error)


def _stable(what: str, value: object) -> str:
    """A text for `value` that another process arrives at too."""
    if re.search(r" at 0x|^tensor\(|[(\[ ]tensor\(", text := repr(value)):
        raise TypeError(f"{what} must be made of numbers, strings, dtypes and tuples, got {text[:200]}")
    return re.sub(r"(device\(type='cuda'), index=\d+", r"\1", text)


def _microseconds(call: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch_internals.sleep_on_gpu(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_CALLS_PER_ROUND):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / _CALLS_PER_ROUND


def _time_configs(title: str, calls: Sequence[Callable[[], object]], restored: Sequence[Tensor]) -> dict[int, float]:
    """Microseconds by config, without those that fail. `restored` come out as they went in."""
    saved = [tensor.detach().clone() for tensor in restored]

    def restore() -> None:
        for tensor, before in zip(restored, saved, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(before)

    times: dict[int, list[float]] = {}
    errors = []
    try:
        for index, call in enumerate(calls):
            try:
                call()
                times[index] = []
            except Exception as error:
                log.info("%s: config %d fails: %s", title, index, error)
                errors.append(error)
            restore()
        if not times:
            raise errors[0]
        for _ in range(_ROUNDS):  # configs take turns, so that drift falls on all alike
            for index, rounds in times.items():
                rounds.append(_microseconds(calls[index]))
                restore()
    finally:
        restore()
    return {index: statistics.median(rounds) for index, rounds in times.items()}


def autotune(
    *, configs: Iterable[Config], key: Callable[..., Any], restore: Iterable[str] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Call a function with the config that is fastest for its arguments.

    The first call for a key times each config on the GPU, and passes over those that raise. The winner is kept
    in the cache by GPU model. During graph capture, or with JIT_KERNEL_NO_COMPILE=1, nothing is timed: the
    stored winner serves, or else the first config.

    Args:
        configs: Keywords to add to the call.
        key: Takes the call's arguments, and returns what the choice depends on, such as a dtype and a size class.
        restore: The tensors that the function both reads and writes. They come out as after one call.
    """
    choices = [dict(config) for config in configs]
    if not choices:
        raise ValueError("autotune needs at least one config")
    if isinstance(restore, str):
        raise TypeError(f"restore must be a list of names, got {restore!r}")
    names, texts = tuple(restore), [_stable("a config", sorted(config.items())) for config in choices]

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(fn)
        if unknown := [name for name in names if name not in signature.parameters]:
            raise ValueError(f"restore must name arguments of {fn.__name__}, got {unknown[0]!r}")
        bound = [functools.partial(fn, **config) for config in choices]
        winners: dict[Any, Callable[..., Any]] = {}

        def choose(value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
            tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
            device = next((index for index in map(gpu.index_of, tensors) if index is not None), None)
            if not gpu.available() or (tensors and device is None) or torch_internals.needs_dispatcher(tensors):
                return bound[0]  # there is nothing to time
            with torch.cuda.device(device):
                gpu_model, text = torch.cuda.get_device_name(), _stable("the key", value)
                results = _Results(f"{fn.__name__} tuning", f"{_identity(fn)} {text} {gpu_model}", texts)
                if (winner := results.winner()) is None:
                    if torch.cuda.is_current_stream_capturing():
                        return bound[0]  # and a later call may still tune
                    winner = 0 if settings.no_compile() else tune(results, args, kwargs)
            return winners.setdefault(value, bound[winner])

        def tune(results: _Results, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
            given = signature.bind_partial(*args, **kwargs).arguments
            restored = [given[name] for name in names if given.get(name) is not None]
            with results.lock():
                if (winner := results.winner()) is None:
                    calls = [functools.partial(call, *args, **kwargs) for call in bound]
                    times = _time_configs(results.title, calls, restored)
                    results.save(winner := min(times, key=times.__getitem__), times)
                    log.info("%s: %s wins with %.1f µs", results.title, choices[winner], times[winner])
            return winner

        @functools.wraps(fn)
        def tuned(*args: Any, **kwargs: Any) -> Any:
            value = key(*args, **kwargs)
            return (winners.get(value) or choose(value, args, kwargs))(*args, **kwargs)

        # Its callers do not pass the config, and `register_custom_op` reads the signature.
        kept = [parameter for name, parameter in signature.parameters.items() if name not in choices[0]]
        tuned.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
        return tuned

    return decorate


@cache_once
def _identity(fn: Callable[..., Any]) -> str:
    """The function's name and source, so that an edit tunes again."""
    try:
        return f"{fn.__qualname__} {inspect.getsource(fn)}"
    except (OSError, TypeError):
        return f"{fn.__module__}.{fn.__qualname__}"
