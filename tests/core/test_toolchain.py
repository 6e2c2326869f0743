"""Finding compilers, and judging whether they fit."""

import shlex
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import pytest
import torch

import jit_kernel as jk
from jit_kernel.cache.entry import read_manifest
from jit_kernel.compiler import toolchain
from jit_kernel.loader.jobs import default_jobs
from jit_kernel.specs.spec import CubinSpec, LibrarySpec, SourceCode

from .support import only_entry, script


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no CUDA compiler and no driver."""
    monkeypatch.setattr(toolchain, "SYSTEM_TOOLKIT", tmp_path / "none")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "none"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr("jit_kernel.arch.driver_version", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    (tmp_path / "bin").mkdir()
    return tmp_path


def fake_toolkit(root, version):
    """Like nvcc, it takes the folder that it is called from for its home."""
    (root / "include").mkdir(parents=True)
    (root / "lib").mkdir()
    return script(root / "bin" / "nvcc", f'echo "release {version}, V{version}.1"; echo "#\\$ _HERE_=${{0%/*}}"')


def fake_nvrtc(root, version):
    (root / "lib").mkdir(parents=True)
    (root / "lib" / f"libnvrtc-builtins.so.{version}").touch()
    (root / "lib" / f"libnvrtc.so.{version.split('.')[0]}").touch()


@pytest.mark.parametrize("how", ["symlink", "wrapper", "pip", "CUDA_HOME"])
def test_the_right_toolkit_and_never_parts_of_two(bare, monkeypatch, how):
    fake_toolkit(toolchain.SYSTEM_TOOLKIT, "12.1")
    (bare / "include").mkdir()  # beside the link or wrapper
    script(bare / "rocm" / "bin" / "hipcc", "exit 1")
    monkeypatch.setenv("ROCM_HOME", str(bare / "rocm"))
    root = bare / "site" / "nvidia" / "cu13" if how == "pip" else bare / "toolkit"
    real = fake_toolkit(root, "13.0")
    if how == "symlink":
        (bare / "bin" / "nvcc").symlink_to(real)
    elif how == "wrapper":
        script(bare / "bin" / "nvcc", f'exec {shlex.quote(str(real))} "$@"')
    elif how == "CUDA_HOME":
        monkeypatch.setenv("CUDA_HOME", str(root))
        fake_toolkit(bare / "other", "12.9").rename(bare / "bin" / "nvcc")
    found = toolchain.find_cuda("90", "nvcc")
    assert (found.version, found.include_dirs, found.library_dirs) == ((13, 0), (root / "include",), (root / "lib",))


def test_a_wrong_cuda_home_is_named(bare, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(bare / "rocm"))
    with pytest.raises(jk.ToolchainError, match=r"CUDA_HOME is set, but .*rocm/bin/nvcc does not exist"):
        toolchain.find_cuda("90", "nvcc")


def test_nvrtc_of_torchs_cuda_comes_first_and_unfit_ones_are_passed_over(bare, monkeypatch):
    fake_nvrtc(bare / "site" / "nvidia" / "cu13", "13.0")
    fake_nvrtc(bare / "site" / "nvidia" / "cuda_nvrtc", "12.6")
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    assert [toolchain.find_cuda(arch, "NVRTC").version for arch in ("90", "120")] == [(12, 6), (13, 0)]


def test_host_code_finds_the_headers_that_cuda_12s_wheels_keep_apart(bare):
    fake_nvrtc(bare / "site/nvidia/cuda_nvrtc", "12.8")
    for folder in (folders := [bare / "site/nvidia" / name / "include" for name in ("cuda_runtime", "cusparse")]):
        folder.mkdir(parents=True)
    tools = toolchain.Toolchain(None, None, None, None, nvrtc=toolchain.find_cuda("90", "NVRTC"))
    assert set(folders) <= set(tools.cuda_include_dirs)


def test_a_compiler_that_has_dropped_an_architecture_is_passed_over(bare, monkeypatch):
    fake_nvrtc(bare / "site" / "nvidia" / "cu13", "13.0")
    fake_nvrtc(bare / "site" / "nvidia" / "cuda_nvrtc", "12.8")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert [toolchain.find_cuda(arch, "NVRTC").version for arch in ("90", "101")] == [(13, 0), (12, 8)]


@pytest.mark.parametrize(("gpu_arch", "target"), [("103", "100"), ("121", "120")])
def test_a_compiler_too_old_for_a_gpu_builds_for_an_earlier_one_that_runs_there(cache, monkeypatch, gpu_arch, target):
    monkeypatch.setitem(toolchain._CUDA_FOR_ARCH, int(gpu_arch), ((99, 0), None))
    kernel = jk.Kernel("k", source=f"__global__ void k() {{ static_assert(__CUDA_ARCH__ == {target}0); }}")
    assert kernel.load(arch=gpu_arch) and read_manifest(only_entry()).arch == target
    assert jk.prewarm(kernel, arch=gpu_arch, check=True) == {f"k sm_{gpu_arch}": "cached"}
    with pytest.raises(jk.ToolchainError, match="too old"):
        jk.Kernel("k", source="__global__ void k() {}", arch_specific=True).load(arch=gpu_arch)


def test_compilers_are_asked_about_an_architecture_that_we_do_not_know():
    with pytest.raises(jk.ToolchainError, match="does not support sm_990"):
        toolchain.find_cuda("990", "NVRTC", "nvcc")


def test_nvcc_stands_in_for_a_missing_nvrtc(bare):
    with pytest.raises(jk.ToolchainError, match="pip install nvidia-cuda-nvrtc"):
        toolchain.find_cuda("90", *toolchain.device_compiler_kinds())
    fake_toolkit(toolchain.SYSTEM_TOOLKIT, "12.8")
    assert toolchain.find_cuda("90", *toolchain.device_compiler_kinds()).kind == "nvcc"


@pytest.mark.parametrize(
    ("compiler_version", "arch", "driver", "words"),
    [
        ("12.0", "90", (13, 0), ["NVRTC 12.0", "too old", "CUDA 12.1"]),
        ("12.4", "120", (13, 0), ["NVRTC 12.4", "too old for sm_120", "CUDA 12.8"]),
        ("13.0", "90", (12, 8), ["NVRTC 13.0", "newer than the driver", "CUDA 12.8"]),
    ],
)
def test_an_unfit_compiler_makes_a_probe_false(
    bare, cache, pretend_gpus, monkeypatch, compiler_version, arch, driver, words
):
    monkeypatch.setenv("CXX", str(script(bare / "cxx", "echo fake")))
    fake_nvrtc(bare / "site" / "nvidia" / "cu13", compiler_version)
    monkeypatch.setattr(toolchain, "find_ninja", lambda: "ninja")
    pretend_gpus(arch, driver=driver)
    kernel = jk.Kernel("unfit", device_files=["jit_kernel/types.h"], cpp_files=["jit_kernel/types.h"])
    can_use = jk.probe(kernel.load)
    assert can_use() is False
    assert all(word in jk.why_not(can_use) for word in words)


def test_an_entry_too_new_for_the_driver_is_a_miss_with_a_reason(project, monkeypatch):
    options = {"device_files": [project.inner], "arch": 90}
    project.load(**options)
    monkeypatch.setattr("jit_kernel.arch.driver_version", lambda: (11, 8))
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    with pytest.raises(jk.CacheError, match=r"newer than the driver, which runs CUDA 11\.8"):
        project.load(**options)


@pytest.mark.parametrize(("choice", "kind"), [("auto", "NVRTC"), ("nvrtc", "NVRTC"), ("nvcc", "nvcc")])
def test_the_compiler_setting_is_obeyed(cache, monkeypatch, request, choice, kind):
    if kind == "nvcc":
        request.getfixturevalue("nvcc")
    monkeypatch.setenv("JIT_KERNEL_COMPILER", choice)
    jk.prewarm("upload", arch=90)
    assert read_manifest(only_entry()).toolchain.compilers.startswith(kind)


def test_the_virtual_environments_ninja_is_found_without_activating_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))  # as in an environment that inherits the package
    version = subprocess.check_output([toolchain.find_ninja(), "--version"], text=True)
    assert metadata.version("ninja").split(".")[:2] == version.split(".")[:2]


@pytest.mark.parametrize(
    ("value", "words"), [("no-such-compiler", "CXX names 'no-such-compiler'"), ("false", "failed")]
)
def test_a_bad_cxx_is_named(project, monkeypatch, value, words):
    monkeypatch.setenv("CXX", value)
    with pytest.raises(jk.ToolchainError, match=words):
        project.load()


def test_cxx_may_have_a_launcher_before_it(project, monkeypatch):
    monkeypatch.setenv("CXX", "env c++")
    assert project.answer() == 42


@pytest.mark.parametrize(
    ("membership", "files", "jobs"),
    [
        ("0::/", {"cpu.max": "200000 100000", "memory.max": "max"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000", "memory.max": str(2 << 30)}, 5),
        ("0::/", {"memory.max": "1000"}, 1),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/\n4:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_jobs_follow_the_containers_limits(tmp_path, monkeypatch, membership, files, jobs):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(6))
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_jobs(tmp_path, tmp_path / "membership") == jobs


def test_jobs_are_fewer_for_builds_that_run_nvcc(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(str(4 << 30))
    small, heavy = CubinSpec(("k",), "90"), LibrarySpec(("m",), "90", cuda=SourceCode(texts=("x",)))
    mixes = ([small] * 20, [heavy] * 20, [heavy] + [small] * 20, [replace(small, compiler="nvcc")] * 20)
    assert [default_jobs(tmp_path, tmp_path / "membership", specs=specs) for specs in mixes] == [11, 2, 7, 2]
