import pytest
import torch

import jit_kernel as jk
from jit_kernel.patching.steps import launch, norms


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.setattr(norms, "TORCHS_NORMS", ())  # which a GPU would leave to torch
    with torch.no_grad():
        yield


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(launch, "_missing_until", {})
    with jk.explain() as seen:
        yield seen


@pytest.fixture
def calls(seen):
    """The ops that patched modules run, by name."""
    return seen.ran
