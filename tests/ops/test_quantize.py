"""Float8 quantisation: random cases and float64 oracles for the common suite, the layouts, and a real GEMM."""

import math

import pytest
import torch

import jit_kernel as jk
from jit_kernel.ops.machinery.op import Op

from ..suite import draw, exact
from ..suite.draw import FLOAT8, FLOATS, randn
from ..suite.harness import Call, assert_accurate, describe, expected
from ..suite.maker import identical

OPS = {"quantize_fp8": 1, "silu_and_mul_quant": 2}  # how many input values make an output value


def quantize_fp8_case(m, halves=1, width=None):
    dtype, leading = m.dtype(*FLOATS), draw.leading(m)
    group_size = None if width else m.pick(None, None, 32, 64, 128)
    width = width or (group_size * m.pick(1, 2, 3, 4, 5, 14) if group_size else m.pick(1, 8, 24, 257, 1000, 2048))
    case = {"input": m.normal((*leading, halves * width), dtype, std=2), "out": m.normal((*leading, width), FLOAT8)}
    return case | draw.float8_scales(m, (*leading, width), group_size)


def silu_and_mul_quant_case(m, width=None):
    return quantize_fp8_case(m, 2, width)


def quantize_fp8_oracle(input, **arguments):
    return exact.quantize(input.double(), **arguments)


def silu_and_mul_quant_oracle(input, **arguments):
    gate, up = input.double().chunk(2, dim=-1)
    return quantize_fp8_oracle(gate / (1 + (-gate).exp()) * up, **arguments)


BAD = [
    ("group_size", lambda a: 48),
    ("out", lambda a: a["input"].clone()),
    ("scale", lambda a: a["input"].new_ones(2).float()),
    ("scale_out", lambda a: a["input"].new_ones(2, 99).float()),
]
describe("quantize_fp8", quantize_fp8_case, quantize_fp8_oracle, bad=BAD)
describe("silu_and_mul_quant", silu_and_mul_quant_case, silu_and_mul_quant_oracle, bad=BAD)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("width", [8200, 16387])
def test_wide_rows(device, name, width):
    for seed in range(4):
        Call(name, seed, device, "sliced", {"width": width}, tokens=2).check()


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("group_size", [32, 128])
def test_a_full_decode_batch_has_the_bits_of_a_small_one(kernel_device, name, group_size):
    x = randn(70, OPS[name] * 1152, device=kernel_device)
    out, scales = getattr(jk, name)(x, group_size=group_size)
    wanted = expected(name, {"input": x, "scale_out": scales, "group_size": group_size})
    assert_accurate(out, wanted["out"])
    assert all(map(identical, getattr(jk, name)(x[-2:], group_size=group_size), (out[-2:], scales[-2:])))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
@pytest.mark.parametrize("layout", ["row", "column", "column_packed", "ue8m0"])
def test_scale_layouts(device, name, leading, layout):
    x, rows = randn(*leading, OPS[name] * 640, device=device), math.prod(leading)
    out, scales = getattr(jk, name)(x, group_size=128, scale_layout=layout)
    if layout == "row":
        assert scales.shape == (*leading, 5) and scales.is_contiguous()
    else:
        assert scales.shape == (rows, 2 if layout == "ue8m0" else 5)
        assert scales.stride() == (1, rows if layout == "column_packed" else math.ceil(rows / 4) * 4)
    assert scales.dtype == (torch.int32 if layout == "ue8m0" else torch.float32)
    wanted = expected(name, {"input": x, "scale_out": scales.reshape(*leading, -1), "group_size": 128})
    assert_accurate(out, wanted["out"])
    assert_accurate(scales.reshape(*leading, -1), wanted["scale_out"])
    again = torch.zeros_like(scales)
    assert getattr(jk, name)(x, scale_out=again, group_size=128)[1] is again and identical(again, scales)


@pytest.mark.parametrize("layout", ["column", "column_packed", "ue8m0"])
def test_column_layouts_compile_for_any_token_count(device, layout):
    def quantize(x):
        return jk.silu_and_mul_quant(x, group_size=64, scale_layout=layout)

    compiled = torch.compile(quantize, fullgraph=True, dynamic=True)
    for tokens in (3, 8):
        x = randn(2, tokens, 640, device=device)
        for got, wanted in zip(compiled(x), quantize(x), strict=True):
            assert identical(got, wanted) and got.stride() == wanted.stride()


def test_a_scale_that_is_a_power_of_two_is_not_rounded_up(device):
    peaks = torch.tensor([448.0, 448.00003, 447.99997, 0.0, 7.0], device=device)
    scales = jk.quantize_fp8(peaks.repeat_interleave(32), group_size=32, scale_layout="ue8m0")[1]
    assert list(scales.cpu().flatten().numpy().tobytes()) == [127, 128, 127, 88, 121, 0, 0, 0]


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows_in_its_group_alone(device, poison):
    x = randn(1, 96, device=device)
    x[0, 40] = poison
    out, scales = jk.quantize_fp8(x, group_size=32)
    assert scales.isnan().tolist() == out.float().view(1, 3, 32).isnan().all(-1).tolist() == [[False, True, False]]
    out, packed = jk.quantize_fp8(x, group_size=32, scale_layout="ue8m0")
    assert packed.item() >> 8 & 255 == 255 and out[0, 32:64].float().isnan().all()
    assert jk.quantize_fp8(x)[1].isnan().all()


def test_rows_of_no_width_get_a_valid_scale(device):
    scales = jk.quantize_fp8(randn(3, 0, device=device))[1]
    assert torch.equal(scales, torch.full((3, 1), 1e-12, device=device))


@pytest.mark.parametrize(
    ("static", "options", "words"),
    [
        (False, {"scale_layout": "col"}, "scale_layout must be"),
        (False, {"group_size": 128}, "must divide"),
        (False, {"group_size": 0}, "group_size must be"),
        (True, {"group_size": 32}, "group_size is for computed"),
        (True, {"scale_layout": "ue8m0"}, "scale_layout is for computed"),
    ],
)
def test_options_that_do_not_fit(device, static, options, words):
    with pytest.raises(ValueError, match=f"quantize_fp8: .*{words}"):
        jk.quantize_fp8(randn(2, 64, device=device), torch.ones(1, device=device) if static else None, **options)


@pytest.mark.parametrize("name", [*OPS, "rmsnorm_quant"])
@pytest.mark.parametrize("leading", [lambda n: (n,), lambda n: (1, n), lambda n: (n, 3)])
@pytest.mark.parametrize("layout", ["column", "column_packed", "ue8m0"])
def test_column_layouts_stay_native_at_a_new_token_count(kernel_device, monkeypatch, name, leading, layout):
    inputs = [randn(*leading(tokens), 1280, device=kernel_device) for tokens in (6, 2, 7, 9, 64)]
    wanted = [getattr(jk, name)(x.flatten(0, -2)[-1], group_size=32, scale_layout=layout)[1] for x in inputs]
    for x, last_row in zip(inputs, wanted, strict=True):
        assert identical(getattr(jk, name)(x, group_size=32, scale_layout=layout)[1][-1:], last_row)
        monkeypatch.setattr(Op, "checked", None)


def test_columns_that_overlap_at_a_new_token_count_are_refused(kernel_device):
    def quantize(tokens):
        scales = torch.empty(64, device=kernel_device).as_strided((tokens, 4), (1, 8))
        jk.quantize_fp8(randn(tokens, 128, device=kernel_device), scale_out=scales, group_size=32)

    quantize(5), quantize(8)
    with pytest.raises(ValueError, match="scale_out is written, so it must not overlap itself"):
        quantize(9)


def operands(rows):
    """An input whose groups differ in size, a weight, and their product."""
    x, weight = randn(rows, 512, device="cuda"), randn(256, 512, device="cuda")
    x *= 2.0 ** torch.randint(-4, 5, (rows, 4), device="cuda").repeat_interleave(128, 1)
    return x, weight, x.double() @ weight.double().T


def assert_is_product(got, product):
    assert ((got - product).norm(dim=1) < 0.06 * product.norm(dim=1)).all()  # each operand's rounding is about 2.6%


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "rows"), [("column", 64), *(("column_packed", rows) for rows in (1, 3, 64, 77))])
def test_column_scales_feed_torchs_block_scaled_gemm(layout, rows):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch has this GEMM only on Hopper")
    x, weight, product = operands(rows)
    (a, a_scales), (b, b_scales) = (jk.quantize_fp8(t, group_size=128, scale_layout=layout) for t in (x, weight))
    try:
        got = torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)
    except RuntimeError as error:
        # torch has taken the layout, but cuBLAS 13.0 has kernels only for one row or a multiple of 4.
        assert rows in (3, 77) and "CUBLAS_STATUS_NOT_SUPPORTED" in str(error)
        a, a_scales = torch.cat([a.view(torch.uint8)] * 4).view(FLOAT8), a_scales.T.repeat(1, 4).T
        got = torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)[:rows]
    assert_is_product(got, product)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3, 77])
def test_row_scales_feed_torchs_row_scaled_gemm(rows):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 matrix units")
    x, weight, product = operands(rows)
    (a, a_scales), (b, b_scales) = map(jk.quantize_fp8, (x, weight))
    assert_is_product(torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16), product)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3, 77])
def test_padded_column_scales_feed_deep_gemm(rows):
    deep_gemm = pytest.importorskip("deep_gemm", reason="needs DeepGEMM")
    layout = "column" if torch.cuda.get_device_capability() == (9, 0) else "ue8m0"
    x, weight, product = operands(rows)
    b = (64 * weight).to(FLOAT8), torch.full((2, 4), 1 / 64, device="cuda")
    got = torch.empty(rows, 256, dtype=torch.bfloat16, device="cuda")
    deep_gemm.fp8_gemm_nt(jk.quantize_fp8(x, group_size=128, scale_layout=layout), b, got)
    assert_is_product(got, product)
