"""The tuning result of one function, key and GPU model, which is a cache entry like any other."""

import contextlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...cache.entry import Damaged, Manifest, Origin, digest, entry_name, format_of, read_manifest, read_payload
from ...cache.lock import build_lock
from ...cache.store import search_order, writable_cache

log = logging.getLogger("jit_kernel")

FORMAT = 1  # of a tuning result's JSON


class Winner(NamedTuple):
    config: int
    kernels: dict[str, list[str]]  # the digests of the users' kernels that were timed, by name

    def is_outdated_by(self, launched: Mapping[str, set[str]]) -> bool:
        return any(not digests <= set(self.kernels.get(name, digests)) for name, digests in launched.items())


class Results:
    def __init__(self, title: str, identity: str, configs: Sequence[str]) -> None:
        self.title, self._configs = title, configs
        self._key = digest(json.dumps([identity, configs]).encode())
        self._name = entry_name(title, self._key)

    def winners(self) -> list[Winner]:
        """Returns one from each cache that has a result, since the first may have stopped working."""
        found = []
        for store in (cache.store(format_of("tuning")) for cache in search_order()):
            store.refuse_if_public(self._name)
            try:
                folder = store.entry(self._name)
                if folder.exists():
                    result = json.loads(read_payload(folder, read_manifest(folder)))
                    if result["format"] != FORMAT:
                        raise ValueError(f"it has format {result['format']!r}")
                    found.append(Winner(self._configs.index(result["winner"]), dict(result.get("kernels", {}))))
            except (Damaged, OSError, ValueError, TypeError, KeyError) as error:
                log.warning("ignoring the tuning result %s: %s", folder, error)
        return found

    def lock(self) -> contextlib.AbstractContextManager[None]:
        store = writable_cache().store(format_of("tuning"))
        with contextlib.suppress(OSError):  # the lock is then skipped, and saving says what is wrong
            store.create()
        return build_lock(store.lock_file(self._name), self.title)

    def save(self, winner: int, times: Mapping[int, float], launched: Mapping[str, set[str]]) -> None:
        microseconds = {self._configs[index]: round(time, 2) for index, time in times.items()}
        result = {"format": FORMAT, "winner": self._configs[winner], "microseconds": microseconds}
        kernels = {name: sorted(digests) for name, digests in launched.items()}
        payload = json.dumps(result | ({"kernels": kernels} if kernels else {})).encode()
        manifest = Manifest(self._key, self.title, None, digest(payload), Origin(), 0, {}, "tuning")
        try:
            writable_cache().store(format_of("tuning")).publish(self._name, manifest, payload, replace=True)
        except OSError as error:
            log.warning("the tuning result of %s could not be stored: %s", self.title, error)
