from collections import Counter

import pytest
import torch

from jit_kernel.integrations import fused


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts the ops that patched modules run, by name."""
    counts, attempt = Counter(), fused.attempt

    def counted(op, *args, **kwargs):
        if done := attempt(op, *args, **kwargs):
            counts[op.__name__] += 1
        return done

    monkeypatch.setattr(fused, "attempt", counted)
    monkeypatch.setattr(fused, "_missing_until", {})
    return counts
