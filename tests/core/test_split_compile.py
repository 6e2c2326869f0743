"""A first call spreads its compile over threads, a large prewarm does not, and for sm_90 both give the same code."""

import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import jit_kernel as jk
from jit_kernel import settings
from jit_kernel.compiler import nvrtc, toolchain
from jit_kernel.compiler.workspace import Workspace
from jit_kernel.loader.resolve import resolve, why_not_cached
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

    def record(library, folder, unit, options, timeout):
        result = compile_unit(library, folder, unit, options, timeout)
        seen.append(SimpleNamespace(split=FLAG in options, cubin=result.cubin, output=result.log))
        return result

    monkeypatch.setattr(nvrtc, "compile_unit", record)
    return seen


def machine_code(elf):
    [table] = struct.unpack_from("<Q", elf, 0x28)
    header_size, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", elf, table + index * header_size) for index in range(count)]
    named = {elf[sections[names][1] + name :].partition(b"\0")[0]: elf[at : at + size] for name, at, size in sections}
    return {name: code for name, code in named.items() if name.startswith(b".text.")}


def test_splitting_changes_neither_the_code_nor_the_entry(builds, spec):
    for crowded in (False, True):
        with settings.empty_cache():
            resolve(replace(spec, no_split_compile=crowded), load=False)
            assert why_not_cached(replace(spec, no_split_compile=not crowded)) is None
    split, whole = builds
    assert split.split and not whole.split
    assert machine_code(split.cubin) == machine_code(whole.cubin) != {}
    assert "warning" not in split.output + whole.output


@pytest.mark.parametrize("cores", [1, 2])
def test_prewarm_splits_only_with_a_core_for_each_variant(builds, cache, monkeypatch, cores):
    monkeypatch.setattr("jit_kernel.prewarming.prewarm.default_jobs", lambda: cores)
    jk.prewarm("activation", arch=90, where={"function": "silu", "dtype": [torch.bfloat16, torch.float16]})
    assert [build.split for build in builds] == [cores == 2] * 2


@pytest.mark.parametrize("version", [(12, 4), (12, 8)])
def test_older_compilers_are_not_asked_to_split(spec, tmp_path, version):
    tools = toolchain.find_toolchain(spec)
    flags = Workspace(spec, tools, tmp_path).other_flags(replace(tools.device, version=version))
    assert (FLAG in flags) == (version == (12, 8))
