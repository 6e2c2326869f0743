"""A first call spreads its compile over threads, a large prewarm does not, and both fill the same cache entry."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import jit_kernel as jk
from jit_kernel import settings
from jit_kernel.compiler import nvrtc, toolchain
from jit_kernel.compiler.workspace import Workspace
from jit_kernel.loader.resolve import is_cached, resolve
from jit_kernel.ops import norm_kernel as norm

FLAG = "--split-compile=4"
VARIANT = {"row_size": "medium", "add": True, "quant": True, "stages": "basic", "dtype": torch.bfloat16}


@pytest.fixture
def spec():
    return norm.KERNEL._spec("90", VARIANT)


@pytest.fixture
def builds(monkeypatch, spec):
    if toolchain.find_toolchain(spec).device.version < (12, 8):
        pytest.skip("needs CUDA 12.8")
    seen, compile_unit = [], nvrtc.compile_unit

    def record(library, folder, unit, options, *rest):
        result = compile_unit(library, folder, unit, options, *rest)
        seen.append(SimpleNamespace(split=FLAG in options, output=result.log))
        return result

    monkeypatch.setattr(nvrtc, "compile_unit", record)
    return seen


def test_splitting_changes_neither_the_entry_nor_its_entry_points(builds, spec):
    found = []
    for splits in (True, False):
        with settings.empty_cache():
            found.append(resolve(spec, load=False, split_compile=splits).manifest)
            assert is_cached(spec) and not resolve(spec, load=False, split_compile=not splits).built
    assert [build.split for build in builds] == [True, False]
    assert found[0].key == found[1].key and found[0].resources.keys() == found[1].resources.keys() != set()
    assert not any("warning" in build.output for build in builds)


@pytest.mark.parametrize("cores", [1, 2])
def test_prewarm_splits_only_with_a_core_for_each_variant(builds, cache, monkeypatch, cores):
    monkeypatch.setattr("jit_kernel.prewarming.prewarm.default_jobs", lambda: cores)
    jk.prewarm("activation", arch=90, where={"function": "silu", "dtype": [torch.bfloat16, torch.float16]})
    assert [build.split for build in builds] == [cores == 2] * 2


@pytest.mark.parametrize("version", [(12, 4), (12, 8)])
def test_older_compilers_are_not_asked_to_split(spec, tmp_path, version):
    tools = toolchain.find_toolchain(spec)
    flags = Workspace(spec, tools, tmp_path).cuda_options_for(replace(tools.device, version=version))
    assert (("", FLAG) in flags) == (version == (12, 8))
