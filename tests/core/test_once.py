import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jit_kernel import cache_once, once


def test_runs_once_per_argument_list_however_many_threads_ask():
    calls = []

    @cache_once
    def slow(*args, **kwargs):
        calls.append((args, kwargs))
        time.sleep(0.05)
        return object()

    with ThreadPoolExecutor(32) as pool:
        assert len(set(pool.map(slow, [1, 2] * 16))) == 2
    assert slow(a=1, b=2) is slow(b=2, a=1) is not slow(("a", 1), ("b", 2))
    assert len(calls) == 4


def test_different_arguments_run_side_by_side():
    meet = cache_once(lambda _, barrier: barrier.wait(10))
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(meet, "ab", [threading.Barrier(2)] * 2)) == [0, 1]


def test_remembers_none_but_no_exception():
    outcomes = iter([KeyError("first"), None, "third"])

    @cache_once
    def flaky():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    with pytest.raises(KeyError, match="first"):
        flaky()
    assert flaky() is None and flaky() is None


def test_a_hit_takes_no_lock(monkeypatch):
    double = cache_once(lambda x: 2 * x)
    double(1)
    monkeypatch.setattr(once, "_running", None)
    assert double(1) == 2
