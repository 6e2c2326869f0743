"""Declarations, probes, and that every built-in variant compiles."""

import itertools
import pickle
import random
import time

import pytest
import torch

import jit_kernel as jk
from jit_kernel.kernels.template import KERNELS
from jit_kernel.ops.machinery.builtin_kernel import OWNER
from jit_kernel.torch_bridge import gpu

BUILT_IN = {name: kernel for (name, owner), kernel in KERNELS.items() if owner == OWNER}


@pytest.fixture
def kernel(project):
    project.set_answer("JIT_KERNEL_ARCH * 1000 + JIT_SIZE * JIT_FAST + sizeof(JIT_DTYPE) + JIT_MODE")
    project.source.write_text(
        "#include <jit_kernel/types.h>\nenum { low = 0, high = 500 };" + project.source.read_text()
    )
    (project.folder / "k.cuh").write_text("static_assert(JIT_SIZE >= 64);")
    axes = {"size": [64, 128], "fast": [False, True], "dtype": [torch.float16, torch.float32], "mode": ["low", "high"]}
    return jk.Kernel("mine", device_files=[project.folder / "k.cuh"], cpp_files=[project.source], axes=axes)


VARIANT = {"size": 128, "fast": True, "dtype": torch.float16, "mode": "high"}


def test_axes_become_variants_flags_and_handles(kernel, compiler):
    assert len(kernel.variants()) == 16 and VARIANT in kernel.variants()
    module = kernel.load(arch=90, **VARIANT)
    assert module.answer() == 90000 + 128 + 2 + 500
    assert pickle.loads(pickle.dumps(kernel)).load(arch=90, **VARIANT) is module
    assert kernel.load(arch="sm_90", **VARIANT | {"fast": 1}) is module and compiler.compiles == 1
    with pytest.raises(ValueError, match="size must be one of 64, 128, got 96"):
        kernel.load(arch=90, **VARIANT | {"size": 96})
    with pytest.raises(TypeError, match="has the axes"):
        kernel.load(arch=90, size=64)


def test_gpus_of_two_architectures_get_a_module_each(kernel, pretend_gpus):
    pretend_gpus("80", "90", "90")
    modules = [kernel.load(device=index, **VARIANT) for index in range(3)]
    assert [module.answer() // 1000 for module in modules] == [80, 90, 90] and modules[1] is modules[2]


@pytest.mark.parametrize(
    ("name", "axes", "words"),
    [("a b", {}, "identifier"), ("mine", {}, "declared already"), ("x", {"arch": [1]}, "axis name"),
     ("x", {"n": []}, "must list"), ("x", {"n": "ab"}, "must list"), ("x", {"n": [torch.complex64]}, "must list")],
)  # fmt: skip
def test_bad_declarations(project, kernel, name, axes, words):
    with pytest.raises(ValueError, match=words):
        jk.Kernel(name, device_files=[project.inner], cpp_files=[project.source], axes=axes)
    assert all(name != "x" for name, _ in KERNELS)


def test_a_probe_is_remembered_and_warns_once(kernel, pretend_gpus, compiler, caplog):
    pretend_gpus("90")
    can_use = jk.probe(lambda size: kernel.load(**VARIANT | {"size": size}))
    assert [can_use(size) for size in (64, 96, 96, 64, [])] == [True, False, False, True, False]
    assert compiler.compiles == 1 and len(caplog.messages) == 2
    assert jk.why_not(can_use, 64) is None and "size must be one of" in jk.why_not(can_use, 96)


def test_a_probe_forgets_a_passing_failure(kernel, pretend_gpus, compiler, monkeypatch):
    pretend_gpus("90")
    can_use = jk.probe(lambda: kernel.load(**VARIANT))
    compiler.hook("before-compile", "kill -9 $$", once=True)
    assert not can_use() and not can_use() and compiler.compiles == 1
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 31)
    assert can_use()


def test_built_in_probes(real_device, monkeypatch):
    if real_device == "cpu" and gpu.available():
        monkeypatch.setattr(gpu, "available", lambda: False)
    by_name = {"head_dim": 128, "is_neox": True, "dtype": torch.bfloat16, "hidden_size": 4096}
    for name in (name for name in jk.__all__ if name.startswith("can_use_")):
        can_use = getattr(jk, name)
        arguments = {key: by_name[key] for key in can_use.__wrapped__.__annotations__ if key in by_name}
        assert can_use(**arguments) is (real_device == "cuda")
        assert real_device == "cuda" or "no NVIDIA GPU" in jk.why_not(can_use, **arguments)
    assert "head_dim must be one of 64, 80" in jk.why_not(jk.can_use_fused_qk_norm_rope, 72, True, torch.bfloat16)
    assert jk.is_arch_support_pdl() is (real_device == "cuda" and int(gpu.device_arch()) >= 90)


@pytest.mark.gpu
def test_after_a_true_probe_nothing_compiles(monkeypatch, cache):
    assert jk.can_use_fused_qk_norm_rope(96, False, torch.float16, yarn=True)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    for tokens, rotary_dim, dtype, index in (
        (1, 96, torch.float16, torch.int32),
        (5000, 34, torch.float32, torch.int64),
    ):
        qkv, weight = torch.ones(tokens, 960, device="cuda").half(), torch.full((96,), 2, device="cuda", dtype=dtype)
        positions = torch.zeros(tokens, dtype=index, device="cuda")
        jk.fused_qk_norm_rope(qkv, 7, 3, 0, 96, 0, weight, weight, 1e4, False, positions, 4, 1, 9, 1, rotary_dim)
        assert (qkv == 2).all()


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_variants_compile_for_sm_90(name, caplog):
    """Enough of them to have every pair of axis values. tools/gpu_check.py builds them all."""
    kernel = BUILT_IN[name]
    pairs = [
        (variant, set(itertools.combinations_with_replacement(variant.items(), 2))) for variant in kernel.variants()
    ]
    while pairs:
        variant, covered = max(pairs, key=lambda each: len(each[1]))
        assert len(jk.prewarm(kernel, arch=90, where=variant)) == 1
        pairs = [(other, left - covered) for other, left in pairs if left - covered]
    assert "warning" not in caplog.text


@pytest.mark.parametrize(
    "arch", [75, 120, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 86, 89, 90, 100, "nvcc"))]
)
def test_a_sample_compiles_for_other_architectures_and_with_nvcc(arch, cache, monkeypatch, request):
    rng = random.Random(arch)
    if arch == "nvcc":
        request.getfixturevalue("nvcc")
        monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvcc")
    for kernel in BUILT_IN.values():
        variant = rng.choice([each for each in kernel.variants() if each.get("quant", True)])  # float8 differs by GPU
        assert list(jk.prewarm(kernel, arch=90 if arch == "nvcc" else arch, where=variant).values()) == ["built"]
