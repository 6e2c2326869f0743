"""Installed packages: `jit-kernel wrap`, `BuildExtension`, and the libraries that they leave."""

import json
import os
import shutil
import subprocess
import sys
import zlib

import pytest

from jit_kernel.cli import main
from jit_kernel.compiler import toolchain
from jit_kernel.errors import CacheError
from jit_kernel.loader import embedded, record
from jit_kernel.packages import installed

from ..conftest import ROOT
from . import support

pytestmark = pytest.mark.xdist_group("packages")

FILES = {
    "inc/deep/by.h": "#pragma once\ntemplate <class T> __device__ T by(T x) { return BY * x; }\n",
    "first.cu": """
        #define HEADER <deep/by.h>
        #include HEADER
        template <class T> __global__ void put(float* out, T x) { *out = by(x); }
        template <int n> __global__ void unused(float* out) { static_assert(n, "never built"); }
        __global__ void last(float* out) { out[2] = 5; }
        void second(float*), third(float*), from_cpp(const void*, float*);
        void go(float* out) {
          put<<<1, 1>>>(out, 2), second(out), from_cpp((const void*)last, out), third(out);
          if (!out) unused<0><<<1, 1>>>(out);
        }"""
    + support.RUN,
    "a b/second.cu": """
        #include "../inc/deep/by.h"
        __constant__ float added;
        static __global__ void put(float* out) { out[1] = by(added); }
        void second(float* out) { float one = 1; cudaMemcpyToSymbol(added, &one, 4); put<<<1, 1>>>(out); }""",
    "third.cpp": """
        #include <cuda_runtime.h>
        void from_cpp(const void* kernel, float* out) { void* all[] = {&out}; cudaLaunchKernel(kernel, 1, 1, all); }
        __attribute__((weak)) void third(float*) {}""",
    "lambda.cu": """
        template <class F> __global__ void apply(F f) { f(); }
        void third(float* out) { apply<<<1, 1>>>([=] __device__() { out[3] = 9; }); }""",
    "build.sh": """set -e
        nvcc -V | grep -q 'release [0-9]*\\.[0-9]*, V'
        "$CUDA_HOME/bin/nvcc" --list-gpu-arch | grep -q compute_80
        test "$PIP_NO_CACHE_DIR" = 1
        flags="-DBY=3 -Iinc -gencode arch=compute_90,code=sm_90 --compiler-options '-fPIC'"
        nvcc $flags -MD -MF first.d -c first.cu -o first.o
        nvcc $flags -c 'a b/second.cu'
        c++ -fPIC -I"$CUDA_HOME/include" -c third.cpp
        link="c++ -shared -s -Wl,--gc-sections first.o second.o third.o -L$CUDA_HOME/lib64"
        $link -lcudart -o lazy.so
        nvcc -Xcompiler -fPIC --extended-lambda -arch=sm_80 -c lambda.cu && $link lambda.o -lcudart -o mixed.so
        exit 7""",
}
CALL = """
import contextlib, ctypes, sys, torch
library = ctypes.CDLL(sys.argv[1])
assert not torch.cuda.is_initialized() and not sys.getprofile()
from jit_kernel import testing
library.run.restype = ctypes.c_char_p
out = torch.zeros(4, device=sys.argv[2])
with contextlib.nullcontext() if out.is_cuda else testing.emulate():
    print(library.run(ctypes.c_void_p(out.data_ptr())) or out.tolist())
"""


def python(*words, **variables):
    done = subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else done.stderr


def call(library, device, **variables):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return python("-c", CALL, library, device, **hidden, **variables)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The libraries in another folder than that of their build, which is gone. Also what the build printed."""
    folder, moved = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("moved")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (cache := folder / "cache").mkdir()
    command = [sys.executable, "-m", "jit_kernel", "wrap", "sh", "build.sh"]
    environment = os.environ | {"JIT_KERNEL_CACHE_DIR": str(cache), "TMPDIR": str(cache)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    assert not list(cache.iterdir()) and "inc/deep/by.h" in (folder / "first.d").read_text()
    for library in folder.glob("*.so"):
        shutil.move(library, moved)
    shutil.rmtree(folder)
    return moved, done.stderr


@pytest.fixture
def fitting_nvcc(nvcc):
    if nvcc.version[0] != toolchain.find_cuda("90", "NVRTC").version[0]:
        pytest.skip("needs nvcc and NVRTC of one CUDA version")


def test_an_nvcc_of_another_cuda_is_refused(tmp_path, nvcc, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_HOME", support.other_toolkit(tmp_path, nvcc))
    (tmp_path / "lambda.cu").write_text(FILES["lambda.cu"])
    assert main(["wrap", "nvcc", "--extended-lambda", "-c", "lambda.cu"]) == 1
    assert "this build links the runtime of CUDA" in capfd.readouterr().err and not (tmp_path / "lambda.o").exists()


def test_the_summary_says_what_went_to_nvcc(built, fitting_nvcc):
    summary = built[1][built[1].index("jit-kernel: CUDA files") :]
    assert "2 lazy, 1 built by nvcc\n  lambda.cu: " in summary and "a template argument of apply is a lambda" in summary


def test_a_record_prewarms_a_stripped_library_that_has_moved(built, real_device, tmp_path, monkeypatch, capsys):
    library, noted = built[0] / "lazy.so", tmp_path / "record"
    assert call(library, real_device, JIT_KERNEL_RECORD=str(noted)) == "[6.0, 3.0, 5.0, 0.0]"
    emulators = os.environ["JIT_KERNEL_CACHE_DIR"]
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / "cache"))
    assert {each.library for each in record.read(noted)} == {library}
    assert main(["prewarm", "--from", str(noted), "--arch", "80"]) == 0 and " built in " in capsys.readouterr().out
    assert main(["prewarm", "--from", str(noted)]) == 0
    # Only the emulator's own runtime comes from the other cache, in whose staging folder other tests are building.
    left_out = shutil.ignore_patterns("first_*", "second_*", "*.gch", "staging")
    shutil.copytree(emulators, other := tmp_path / "other", ignore=left_out)
    serving = {"JIT_KERNEL_NO_COMPILE": "1", "JIT_KERNEL_READONLY_CACHE_DIRS": str(other), "PATH": ""}
    assert call(shutil.copy(library, tmp_path), real_device, **serving) == "[6.0, 3.0, 5.0, 0.0]"


@pytest.mark.gpu
def test_lazy_files_and_nvccs_share_a_library(built, fitting_nvcc):
    assert call(built[0] / "mixed.so", "cuda") == "[6.0, 3.0, 5.0, 9.0]"


def test_without_jit_kernel_the_import_says_what_to_install(built):
    code = "import ctypes, sys; from concurrent.futures import ThreadPoolExecutor as Pool\n"
    code += "sys.setprofile(hook := lambda *_: None)\n"
    code += "print(repr(Pool().submit(ctypes.CDLL, sys.argv[1]).exception()), sys.getprofile() is hook)"
    said = python("-I", "-S", "-c", code, built[0] / "lazy.so")
    assert said.startswith("ImportError(") and "pip install -U jit-kernel" in said and said.endswith("True")


def test_a_library_that_is_later_damaged_or_replaced(built, tmp_path):
    with pytest.raises(CacheError, match=r"later jit-kernel.*upgrade"):
        installed.attach(embedded.FORMAT + 1, b"some.so", 0, "")
    units = embedded.units_in(built[0] / "lazy.so")
    assert [unit.spec.files[0].name for unit in units] == ["first.cu", "second.cu"]
    data = (built[0] / "lazy.so").read_bytes()
    assert data.count(zlib.compress(FILES["inc/deep/by.h"].encode(), 1)) == 1
    later = embedded._piece(embedded._UNIT, "0" * 64, json.dumps({"format": 2}).encode())
    cut = data[: data.index(embedded._UNIT) + 100]
    for name, content, message in [("a", later, "upgrade"), ("b", cut, "is damaged"), ("c", b"", "has been replaced")]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(CacheError, match=message):
            embedded.unit_named(tmp_path / name, units[0].digest)


def test_with_no_nvcc_the_error_names_the_flag_or_the_line(tmp_path, capfd, monkeypatch, cache):
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvrtc")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.cu").write_text("__global__ void k() {}\n")
    (tmp_path / "b.cu").write_text("\nint f() { return missing; }\n")
    script = "nvcc -dc a.cu; nvcc -c --no-such-flag a.cu; nvcc -c b.cu"
    assert main(["wrap", "sh", "-c", script]) == 1 and not list(tmp_path.glob("*.o*"))
    said = capfd.readouterr().err
    assert all(each in said for each in ("takes the flag -dc", "--no-such-flag", "b.cu:2:", "0 lazy, 0 built"))
    assert main(["wrap"]) == 2


def test_the_example_installs_and_passes_its_tests(tmp_path, real_device):
    source = shutil.copytree(ROOT / "examples" / "package", tmp_path / "source")
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", tmp_path / "site"]
    assert "Successfully installed" in python("-m", "pip", "install", *options, source, CUDA_HOME=str(tmp_path))
    tests = shutil.move(source / "tests", tmp_path)
    shutil.rmtree(source)
    variables = {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}"}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if real_device == "cpu" else {}
    assert "2 passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, **variables)
