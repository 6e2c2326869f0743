"""Generated programs give nvcc's values, or are refused. `python -m tools.awkward` runs thousands."""

import pytest

from tools.awkward.programs import compare


@pytest.mark.parametrize("seeds", [range(25), range(5000, 5025)], ids=str)
def test_generated_programs(seeds, nvcc, cccl):
    verdicts = list(compare(seeds))
    assert [each for each in verdicts if each.differs] == []
    assert sum(each.refusal is None for each in verdicts) > len(seeds) / 2
