"""The benchmark's cases are valid calls, and its torch peers compute the same as we do."""

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.op import OPS
from tools.bench import peers, speed
from tools.bench.cases import CASES


def test_every_op_has_a_case():
    assert {case.op for case in CASES.values()} == OPS.keys() - {"fused_qk_norm_rope_out"}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@torch.inference_mode()
def test_ours_and_torch_pass_the_check(case):
    case.bind(arguments := speed.seeded(case, 3), jk.reference)()
    assert speed.objection(peers.OURS, case, 3, case.results(arguments)) is None
    assert not speed.objection("torch", case, 3, case.results(arguments))
