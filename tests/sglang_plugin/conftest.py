import pytest
import torch

from .stand_ins import plugin  # noqa: F401


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
