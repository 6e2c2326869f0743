"""Inputs on which other libraries' kernels have gone wrong."""

import pytest
import torch

import jit_kernel as jk
from jit_kernel.checks.heads import HEAD_DIMS

from .harness import Call, assert_accurate, check, expected
from .maker import identical

BF16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn


def randn(*shape, device, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def fused_arguments(device, tokens, dtype=BF16, **changes):
    weights = randn(2, 128, device=device, dtype=dtype)
    return {
        "qkv": randn(tokens, 8 * 128, device=device, dtype=dtype),
        **{"num_heads_q": 4, "num_heads_k": 2, "num_heads_v": 2, "head_dim": 128, "eps": 1e-6},
        **{"q_weight": weights[0], "k_weight": weights[1], "base": 1e6, "is_neox": True},
        "position_ids": torch.arange(tokens, device=device) * 37,
        **{"factor": 1.0, "low": 0, "high": 0, "attention_factor": 1.0, "rotary_dim": None},
    } | changes


@pytest.mark.parametrize(("position", "turned"), [(131071, (-0.817983, -0.575242)), (1048575, (0.788042, -0.615621))])
def test_a_unit_vector_at_far_positions(device, position, turned):
    qkv = torch.zeros(1, 64, dtype=torch.float16, device=device)
    qkv[0, 0] = 1
    weight, positions = torch.full((64,), 1 / 8, device=device), torch.tensor([position], device=device)
    jk.fused_qk_norm_rope(qkv, 1, 0, 0, 64, 0, weight, weight, 10000, False, positions, 1, 0, 0, 1)
    assert qkv[0, :2].tolist() == torch.tensor(turned).half().tolist()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("last", [2**17, 2**20, 2**24 + 1, 2**31 - 1])
def test_angles_are_exact_at_any_position(device, dtype, last):
    positions = (last - torch.arange(64, device=device)).int()
    check("fused_qk_norm_rope", **fused_arguments(device, 64, dtype, position_ids=positions))


@pytest.mark.parametrize("rotary_dim", [32, 96, 128])
@pytest.mark.parametrize("tokens", [1, 8192])
def test_yarn_with_partial_rotary_leaves_v_alone(device, tokens, rotary_dim):
    yarn = {"factor": 4, "low": 5, "high": 12, "attention_factor": 1.138629}
    arguments = fused_arguments(device, tokens, rotary_dim=rotary_dim, **yarn)
    before = arguments["qkv"].clone()
    check("fused_qk_norm_rope", **arguments)
    assert identical(arguments["qkv"][:, 768:], before[:, 768:])
    jk.fused_qk_norm_rope_out(**arguments | {"qkv": before})
    assert identical(arguments["qkv"], before)


def test_position_zero_is_the_plain_norm_whatever_the_factor(device):
    arguments = fused_arguments(device, 1, factor=16, low=3, high=20)
    q = arguments["qkv"][:, :512].view(4, 128)
    exact = expected("rmsnorm", {"input": q, "weight": arguments["q_weight"], "eps": 1e-6})["out"]
    jk.fused_qk_norm_rope(**arguments)
    assert_accurate(q, exact)


def test_layers_may_alternate_between_many_bases(device):
    for base in [1e4, 1e5, 1e6, 2e6, 3e6, 4e6, 1e4, 4e6, 0.5]:
        check("fused_qk_norm_rope", **fused_arguments(device, 5, base=base))


@pytest.mark.parametrize("name", ["fused_qk_norm_rope", "qk_norm_rope"])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_every_head_size(device, name, head_dim):
    for seed in range(16):
        Call(name, seed, device, "sliced", {"head_dim": head_dim}, tokens=300 if seed % 4 == 0 else None).check()


def test_silu_with_a_second_half_that_is_not_aligned(device):
    x = torch.ones(2, 6840, dtype=BF16, device=device)
    x[:, 3420:] = 2
    assert identical(jk.silu_and_mul(x), torch.full((2, 3420), 1.462, dtype=BF16))


@pytest.mark.gpu
@pytest.mark.big
def test_silu_on_a_huge_batch():
    x = torch.randn(65536, 34816, dtype=BF16, device="cuda")
    assert_accurate(jk.silu_and_mul(x)[[0, -1]], expected("silu_and_mul", {"input": x[[0, -1]]})["out"])
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_activations_in_the_tails(device, name, dtype):
    for gate in (torch.linspace(-4, -3, 256), torch.linspace(-1e-3, 1e-3, 256), torch.linspace(-6e4, 6e4, 256)):
        x = torch.cat([gate, torch.ones(256)]).to(device, dtype)
        check(name, input=x, out=x.new_empty(256))


def test_a_gated_activation_may_overwrite_its_gates(device):
    x = randn(5, 128, device=device)
    check("silu_and_mul", input=x, out=x[:, :64])


@pytest.mark.parametrize("name", ["rmsnorm", "fused_add_rmsnorm", "rmsnorm_quant", "fused_add_rmsnorm_quant"])
@pytest.mark.parametrize("width", [111, 769, 2047, 2048, 3584, 4095, 4097, 8192, 16383, 16384, 16392, 131072, 131075])
def test_norm_widths(device, name, width):
    for seed, dtype in enumerate([BF16, torch.float16, torch.float32]):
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


def test_a_row_of_zeros_quantises_to_zeros(device):
    out, scale = jk.rmsnorm_quant(torch.zeros(2, 64, dtype=BF16, device=device), torch.ones(64, device=device))
    assert not out.float().any() and (scale > 0).all()


@pytest.mark.parametrize("norm", [jk.rms_norm, jk.triton_one_pass_rms_norm])
def test_narrow_rows_of_a_packed_qkv(device, norm):
    k, weight = randn(2, 33, 3, 6, 64, device=device)[:, :, 1], randn(64, device=device)
    assert_accurate(norm(k, weight, 1e-5), expected("rmsnorm", {"input": k, "weight": weight, "eps": 1e-5})["out"])


@pytest.mark.parametrize("name", ["rotary_embedding", "qk_norm_rope"])
def test_a_position_outside_the_table_gives_nan(device, name):
    q, table = randn(4, 2, 64, device=device), randn(10, 32, device=device)
    before, positions = q.clone(), torch.tensor([9, 10, -1, 2**32], device=device)
    if name == "rotary_embedding":
        jk.rotary_embedding(positions, q, None, 64, table)
    else:
        jk.qk_norm_rope(q, q[:, :0], positions, table, norm=False)
    assert q[1:, :, :32].isnan().all() and not q[0].isnan().any()
    assert identical(q[..., 32:], before[..., 32:])


def test_an_axis_that_does_not_exist_gives_nan(device):
    q, axis_map = randn(3, 2, 64, device=device), torch.tensor([0, 1, 2, -1] * 8, device=device)
    positions = torch.ones(2, 3, dtype=torch.int32, device=device)
    jk.qk_norm_rope(q, q[:, :0], positions, randn(4, 64, device=device), axis_map=axis_map)
    assert q.isnan().all(dim=0).all(dim=0).tolist() == [False, False, True, True] * 16


@pytest.mark.parametrize("cache_dtype", [BF16, FLOAT8])
def test_packed_qkv_into_a_cache_with_heads_before_slots(device, cache_dtype):
    q, k, v = randn(5, 12, 128, device=device).split([8, 2, 2], dim=1)
    k_cache, v_cache = randn(3, 2, 2, 4, 128, device=device, dtype=cache_dtype).transpose(2, 3).unbind(1)
    slots = torch.tensor([11, -1, 0, 12, 2**32 + 1], device=device)
    tensors = {"positions": torch.arange(5, device=device), "cos_sin_cache": randn(5, 128, device=device)}
    check("qk_norm_rope", q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, **tensors)


def test_apply_rotary_emb_takes_a_longer_table(device):
    x, (cos, sin) = randn(2, 5, 3, 4, 64, device=device)[:, :, 0], randn(2, 1, 9, 1, 64, device=device)
    check("apply_rotary_emb", x=x, cos=cos, sin=sin, out=torch.empty_like(x))


def test_upload_limit(device):
    with pytest.raises(ValueError, match="at most 65536 bytes"):
        jk.copy_to_gpu_no_ce(torch.zeros(16385), torch.zeros(16385, device=device))


@pytest.mark.gpu
def test_uploads_on_both_sides_of_each_payload_size():
    source = torch.randint(1, 256, (8200,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for size in (edge + step for edge in (256, 512, 1024, 4032, 4032 + 256, 8064) for step in (-1, 0, 1)):
        out = torch.zeros_like(source, device="cuda")
        jk.copy_to_gpu_no_ce(source[:size], out[:size])
        assert torch.equal(out[:size].cpu(), source[:size]) and not out[size:].any()


@pytest.mark.gpu
def test_a_graph_replays_the_uploaded_values_of_its_capture():
    counts, out = torch.arange(72, dtype=torch.int32), torch.zeros(72, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        jk.copy_to_gpu_no_ce(counts, out)
    counts.zero_()
    graph.replay()
    assert out.tolist() == list(range(72))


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
