"""Flags mean what they mean to nvcc, at the moment when they are given."""

import subprocess

import pytest

import jit_kernel as jk
from jit_kernel.specs import flags

VALUE = "#ifndef V\n#define V 7001\n#endif\n__global__ void k(int* x) { *x = V; }"


def value(source=VALUE, **options):
    ptx = jk.Module(source=source, **options).kernel("k").load(arch=90).ptx
    return next(number for number in range(7000, 7010) if f", {number};" in ptx)


@pytest.mark.parametrize(
    "given", [["-DA=1,B=2"], ["--define-macro=A=1", "--define-macro", "B"], ["-DA=f(1\\,2),B"], ["-DA,B", "-UA,C"]]
)
def test_macros_are_those_that_nvcc_defines(given, nvcc, tmp_path):
    (tmp_path / "theirs.cu").write_text("seen A B C")
    (tmp_path / "ours.cc").write_text(flags.macro_lines(flags.parse_for_nvcc(given)) + "seen A B C")
    commands = ([nvcc.path, "-E", *given, "theirs.cu"], ["c++", "-E", "ours.cc"])
    theirs, ours = (subprocess.check_output(each, cwd=tmp_path, text=True).rpartition("seen")[2] for each in commands)
    assert ours.split() == theirs.split()


@pytest.mark.parametrize("macro", ["SHAPE=1,2,3", "T=Pair<int,int>", "F(a,b)=a+b", 'TEXT="a,b"'])
def test_a_macro_that_nvcc_could_not_split_stays_whole(macro):
    assert flags.parse_for_nvcc([f"-D{macro}"]) == (("-D", macro),)


def test_a_long_option_does_not_reach_nvrtcs_own_headers():
    assert value(VALUE.replace("= V", "= T"), extra_cuda_cflags=["--define-macro=T=7009"], compiler="nvrtc") == 7009


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_nvccs_variables_are_obeyed_and_are_in_the_key(compiler, nvcc, cache, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DV=7005")
    assert value(compiler=compiler) == 7005
    monkeypatch.delenv("NVCC_APPEND_FLAGS")
    assert value(compiler=compiler) == 7001
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-ccbin g++ -allow-unsupported-compiler")  # as conda sets it
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert value(compiler=compiler) == 7001


def test_an_options_file_is_read(tmp_path):
    for number in (7002, 7003):
        (tmp_path / "flags").write_text(f"-O3\r\n-DV={number}\r\n", encoding="utf-8-sig")
        assert value(extra_cuda_cflags=["--options-file", str(tmp_path / "flags")]) == number


def test_a_relative_path_is_resolved_when_it_is_given(tmp_path, monkeypatch):
    for name, number in (("a", 7002), ("b", 7003)):
        (tmp_path / name / "inc").mkdir(parents=True)
        (tmp_path / name / "inc" / "v.h").write_text(f"#define V {number}")
    monkeypatch.chdir(tmp_path / "a")
    module = jk.Module(source=f'#include "v.h"\n{VALUE}', extra_cuda_cflags=["-Iinc"])
    monkeypatch.chdir(tmp_path / "b")
    assert ", 7002;" in module.kernel("k").load(arch=90).ptx


def test_absolute_paths_need_no_working_directory(tmp_path, monkeypatch):
    (tmp_path / "k.cu").write_text(VALUE)
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert ", 7001;" in jk.Module(tmp_path / "k.cu", extra_include_paths=[tmp_path]).kernel("k").load(arch=90).ptx
