"""A condition on a macro that the source does not define takes nvcc's branch, or is refused."""

import re
import subprocess

import pytest

import jit_kernel as jk
from jit_kernel.cuda_source.tokens import NeedsNvcc

from .test_like_nvcc import load
from .test_scanner import program

HALF, BFLOAT = "#include <cuda_fp16.h>\n", "#include <cuda_bf16.h>\n"
HAS_HALF, HAS_BFLOAT = "#ifdef __CUDA_FP16_H__\n", "#ifdef __CUDA_BF16_H__\n"
SETS = "#define VALUE 71\n#else\n#define VALUE 72\n#endif\n"
KERNEL = "__global__ void k(int* out) { *out = VALUE; }"


@pytest.mark.parametrize(
    ("source", "value"),
    [
        pytest.param(f"{HALF}{HAS_HALF}{SETS}", 71, id="after its header"),
        pytest.param(f"{HAS_HALF}{SETS}{HALF}{HAS_HALF}#endif\n", 72, id="before its header"),
        pytest.param(f"{HALF}{HAS_BFLOAT}{SETS}{BFLOAT}{HAS_BFLOAT}#endif\n", 72, id="between headers"),
        pytest.param(
            f"{HALF}{HAS_HALF}#else\n{BFLOAT}#endif\n{HAS_BFLOAT}{SETS}", 72, id="of a header in a dead branch"
        ),
        pytest.param(f"#include <cublas_v2.h>\n{HAS_BFLOAT}{SETS}", 71, id="through cuBLAS"),
        pytest.param(f"{BFLOAT}{HAS_BFLOAT}{SETS}".replace("71", "69 + sizeof(__nv_bfloat16)"), 71, id="with a type"),
    ],
)
def test_a_librarys_macro_holds_from_its_header_on(source, value):
    assert f", {value};" in load(source + KERNEL, compiler="nvrtc").ptx


@pytest.mark.parametrize(("header", "macro"), [("cublas_v2.h", "CUBLAS_VER_MAJOR"), ("nccl.h", "NCCL_VERSION_CODE")])
def test_the_version_of_a_library_for_the_host_is_a_doubt(header, macro):
    with pytest.raises(jk.CompileError, match=rf"\(2\): error: this condition depends on {macro}"):
        load(f"#include <{header}>\n#if {macro} > 1\n{SETS}{KERNEL}", compiler="nvrtc")


@pytest.mark.parametrize(
    ("header", "macro", "value"),
    [
        ("climits", "MAX_INPUT", 255),
        ("unistd.h", "R_OK", 4),
        ("linux/fs.h", "BLOCK_SIZE", 1024),
        ("linux/fs.h", "ROWS", 64),
    ],
)
def test_a_macro_that_the_host_may_have_is_asked_of_its_compiler(header, macro, value, cache, monkeypatch):
    source = f"#include <{header}>\n#ifndef {macro}\n#define {macro} 64\n#endif\n#define VALUE {macro} + 7000\n{KERNEL}"
    assert f", {7000 + value};" in load(source, compiler="nvrtc").ptx
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(jk.CompileError, match=rf"\(2\): error: this condition depends on {macro}"):
        load(source + " ", compiler="nvrtc")


def test_the_version_of_gcc_is_never_guessed(cache, monkeypatch):
    major = int(subprocess.check_output(["c++", "-dumpversion"], text=True).partition(".")[0])
    assert f", {7000 + major};" in load(f"#define VALUE 7000 + __GNUC__\n{KERNEL}", compiler="nvrtc").ptx
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert ", 71;" in load(f"#ifdef __GNUC__\n{SETS}{KERNEL}", compiler="nvrtc").ptx
    with pytest.raises(jk.CompileError, match=r"\(1\): error: __GNUC__ depends on the host's compiler"):
        load(f"#if __GNUC__ > 11\n{SETS}{KERNEL}", compiler="nvrtc")


def test_a_default_for_a_macro_of_the_users_is_none():
    source = f"#include <sys/time.h>\n#ifndef MAX_ROWS\n#define MAX_ROWS 64\n#endif\n#define VALUE MAX_ROWS\n{KERNEL}"
    assert ", 64;" in load(source, compiler="nvrtc").ptx


def test_no_macro_of_nvccs_own_is_taken_for_undefined(nvcc, tmp_path):
    (empty := tmp_path / "empty.cu").touch()
    command = [nvcc.path, "-std=c++20", "-arch=sm_90", "-E", "-Xcompiler", "-dM", empty]
    defined = re.findall(r"#define (\w+)", subprocess.run(command, check=True, capture_output=True, text=True).stdout)
    cudas = [name for name in defined if re.search(r"(?i)cuda|^_*nv|maxnreg|cluster", name)]

    def is_missed(name):
        try:
            return "71" not in program(f"#ifdef {name}\n{SETS}{KERNEL}").device_code(None).text.rpartition("*out")[2]
        except NeedsNvcc:
            return False

    assert len(cudas) > 100 and list(filter(is_missed, cudas)) == []
