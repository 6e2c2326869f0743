"""`make test` must fit in CI's time, so on the CPU it runs only a sample of some long lists of cases."""

import pytest


def mostly_slow(cases, *, every):
    """Marks all cases as slow, but for each `every`th one."""
    return [pytest.param(case, marks=[pytest.mark.slow] * bool(at % every)) for at, case in enumerate(cases)]
