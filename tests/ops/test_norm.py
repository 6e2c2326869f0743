"""RMSNorm: random cases and float64 oracles for the common suite, and known answers."""

import pytest
import torch

import jit_kernel as jk

from ..slow import mostly_slow
from ..suite import draw, exact
from ..suite.draw import BF16, randn
from ..suite.harness import Call, assert_accurate, check, describe, expected
from ..suite.maker import identical


def gemma_rmsnorm_case(m, width=None):
    arguments, shape, dtype = draw.norm_input(m, width)
    return arguments | {"weight": m.pick(None, *[arguments["weight"]] * 4), "out": m.normal(shape, dtype)}


def rmsnorm_case(m, width=None):
    arguments = gemma_rmsnorm_case(m, width)
    x = arguments["input"]
    return arguments | draw.modulation(m, m.shape_of(x), x.dtype, *m.pick((), (), ("scale", "shift")))


def gemma_fused_add_rmsnorm_case(m, width=None):
    arguments = gemma_rmsnorm_case(m, width)
    residual = arguments.pop("out")
    outputs = {name: m.normal(m.shape_of(residual), residual.dtype) for name in m.pick((), (), ("out", "residual_out"))}
    return arguments | {"residual": residual} | outputs


def fused_add_rmsnorm_case(m, width=None):
    arguments = gemma_fused_add_rmsnorm_case(m, width)
    if m.pick(True, False):
        return arguments
    shape, dtype = m.shape_of(arguments["input"]), arguments["input"].dtype
    return arguments | draw.modulation(m, shape, dtype, "scale", "shift") | draw.gated_residual(m, shape, dtype)


def rmsnorm_oracle(input, weight, eps, offset=0, scale=None, shift=None, **_):
    return {"out": exact.modulate(exact.norm(input.double(), exact.gain(weight, offset), eps), scale, shift)}


def gemma_rmsnorm_oracle(**arguments):
    return rmsnorm_oracle(offset=1, **arguments)


def fused_add_rmsnorm_oracle(**arguments):
    return exact.after_add(rmsnorm_oracle, **arguments)


def gemma_fused_add_rmsnorm_oracle(**arguments):
    return fused_add_rmsnorm_oracle(offset=1, **arguments)


describe(
    "rmsnorm",
    rmsnorm_case,
    rmsnorm_oracle,
    bad=[
        ("weight", lambda a: a["weight"][1:]),
        ("out", lambda a: a["out"][..., 1:]),
        ("out", lambda a: a["out"].flatten()[:1].expand_as(a["out"])),
        ("input", lambda a: a["input"].flatten()[0]),
    ],
)
describe("gemma_rmsnorm", gemma_rmsnorm_case, gemma_rmsnorm_oracle)
describe(
    "fused_add_rmsnorm",
    fused_add_rmsnorm_case,
    fused_add_rmsnorm_oracle,
    bad=[("residual", lambda a: a["residual"][1:]), ("out", lambda a: a["input"].double())],
)
describe(
    "gemma_fused_add_rmsnorm",
    gemma_fused_add_rmsnorm_case,
    gemma_fused_add_rmsnorm_oracle,
    bad=[("residual_out", lambda a: a["input"])],
)


@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm"])
@pytest.mark.parametrize("width", mostly_slow(draw.NORM_WIDTHS, every=2))
def test_norm_widths(device, name, width):
    for seed, dtype in draw.seeds_and_floats(device, width):
        Call(name, seed, device, "sliced", {"width": width}, tokens=3, dtype=dtype).check()


def test_float16_rows_whose_squares_overflow_float16(device):
    x = torch.tensor([[300.0], [0.0]], device=device).expand(2, 1024).half()
    assert jk.rmsnorm(x, torch.ones_like(x[0])).tolist() == [[1.0] * 1024, [0.0] * 1024]


def test_gemma_adds_one_in_float32(device):
    x = torch.ones(2, 256, dtype=BF16, device=device)
    assert identical(jk.gemma_rmsnorm(x, torch.zeros(256, device=device)), x)


def test_fused_add_normalises_the_unrounded_sum(device):
    x, residual = randn(2, 4, 1024, device=device)
    weight = torch.ones(1024, device=device)
    from_rounded = jk.rmsnorm(x + residual, weight)
    check("fused_add_rmsnorm", input=x, residual=residual, weight=weight, eps=1e-6)
    assert (x != from_rounded).float().mean() > 0.05


@pytest.mark.parametrize("width", [128, 4096, 4099, 7168, 20000])
def test_options_that_change_nothing_give_the_same_values(kernel_device, width):
    (x, residual), weight = randn(2, 3, width, device=kernel_device), randn(width, device=kernel_device)
    out, total, zeros = torch.empty_like(x), torch.empty_like(x), torch.zeros_like(weight)
    jk.fused_add_rmsnorm(x, residual, weight, gate=zeros + 1, scale=zeros, shift=zeros, out=out, residual_out=total)
    jk.fused_add_rmsnorm(x, residual, weight)
    assert torch.equal(out, x) and torch.equal(total, residual)


@pytest.mark.parametrize("norm", [jk.rms_norm, jk.triton_one_pass_rms_norm])
def test_narrow_rows_of_a_packed_qkv(device, norm):
    k, weight = randn(2, 33, 3, 6, 64, device=device)[:, :, 1], randn(64, device=device)
    assert_accurate(norm(k, weight, 1e-5), expected("rmsnorm", {"input": k, "weight": weight, "eps": 1e-5})["out"])


@pytest.mark.gpu
def test_software_float8_matches_the_instruction_for_every_float(tmp_path):
    """GPUs before sm_89 convert in software."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs the float8 instruction of sm_89 to compare with")
    (tmp_path / "compare.cuh").write_text("""
        #include <jit_kernel/device/convert.cuh>
        extern "C" __global__ void compare(int* counts) {
          const float x = __uint_as_float(blockIdx.x * 1024 + threadIdx.x);
          if (jk::e4m3_in_software(x) != jk::pack_pair<jk::e4m3>(x, 0)) atomicAdd(counts, 1);
          if (threadIdx.x == 0) atomicAdd(counts + 1, 1);
        }""")
    (tmp_path / "compare.cc").write_text("""
        #include <jit_kernel/host/launch.h>
        jk::Entry entry{"compare"};
        void compare(const jk::Tensor& counts) { jk::launch(entry, counts.device, {1 << 22, 1024}, counts.data); }
        JK_EXPORT(compare, compare)""")
    counts = torch.zeros(2, dtype=torch.int32, device="cuda")
    jk.load_jit("float8", device_files=[tmp_path / "compare.cuh"], cpp_files=[tmp_path / "compare.cc"]).compare(counts)
    assert counts.tolist() == [0, 1 << 22]


def test_the_residual_may_not_be_the_input(device):
    x = randn(3, 64, device=device)
    with pytest.raises(ValueError, match="must not overlap"):
        jk.fused_add_rmsnorm(x, x)


@pytest.mark.parametrize("width", mostly_slow([8, 40, 136, 264, 504, 520, 1032, 4104, 16392], every=4))
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_misaligned_row_is_summed_in_the_same_order(kernel_device, width, dtype):
    """The scale of a float8 row shows every bit of its sum, and so does a float32 result."""
    shifted = torch.randn(5, width + 1, dtype=dtype, device=kernel_device)[:, 1:]
    results = [
        (jk.rmsnorm(x), jk.layernorm(x), jk.rmsnorm_quant(x, torch.ones_like(x[0]))[1])
        for x in (shifted, shifted.clone())
    ]
    assert all(map(identical, *results))
