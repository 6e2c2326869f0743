"""Record what a run loads, and prewarm from that."""

import json
import sys

import pytest
import torch

import jit_kernel as jk
from jit_kernel.cache.key import fingerprint
from jit_kernel.cli import main
from jit_kernel.loader import record
from jit_kernel.loader.resolve import load
from jit_kernel.ops import activation

from .support import ANSWER, Project, in_processes

SOURCE = "__global__ void k(JIT_DTYPE* x) { *x = 1.0f; }  // é\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_RECORD", str(tmp_path / "kernels.jsonl"))
    return tmp_path / "kernels.jsonl"


def program(project, arch):
    load(activation.KERNEL._spec(str(arch), {"function": "gelu", "dtype": torch.float16}))
    jk.Kernel("k", source=SOURCE, axes={"dtype": [torch.bfloat16, torch.float32]}, arch_specific=True).load(
        arch=arch, dtype=torch.float32
    )
    return project.answer(extra_cflags=["-DA=a b", "-I", str(project.inner.parent), "-O1"], extra_ldflags=["-lm"])


@pytest.mark.parametrize(("recorded", "arch"), [(90, 90), (90, 80), (90, 100), (80, 90)])
def test_a_replay_builds_all_that_the_run_needs(project, file, tmp_path, monkeypatch, capsys, recorded, arch):
    program(project, recorded)
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / "image"))
    words = ["prewarm", "--from", str(file), *(["--arch", str(arch)] if arch != recorded else [])]
    assert [main([*words, "--check"]), main(words), main([*words, "--check"])] == [1, 0, 0]
    assert "3 built" in capsys.readouterr().out
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert program(project, arch) == 42


def load_several(project, rank):
    return [project.answer(f"module {(rank + step) % 4}") for step in range(3)]


def test_many_ranks_record_at_once(project, file):
    in_processes(load_several, [(project, rank) for rank in range(6)])
    assert len(file.read_text().splitlines()) == 1 + len(record.read(file)) == 5


def test_the_environment_may_move(file, tmp_path, cache, monkeypatch):
    project = Project(tmp_path / "old" / "src")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "old"))
    project.load(extra_cflags=[f"-I{project.inner.parent}"])
    key = fingerprint(*record.read(file)).key
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "new"))
    assert fingerprint(*record.read(file)).key == key and main(["prewarm", "--from", str(file), "--check"]) == 0


def test_a_module_that_needs_the_driver_is_built_without_one(file, cache):
    source = 'extern "C" int cuInit(unsigned);\n#define ANSWER cuInit(0)\n' + ANSWER.replace('#include "outer.h"', "")
    file.write_text(
        '{"jit_kernel_record": 1}\n' + json.dumps({"markers": ["m"], "cpp_sources": [source], "ldflags": ["-lcuda"]})
    )
    assert main(["prewarm", "--from", str(file)]) == 0
    assert b"libcuda.so.1" in next(cache.glob("*/entries/*/*.so")).read_bytes()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\n{text}\n{text}",
        str.rstrip,
    ],
)
def test_a_file_that_was_edited_or_joined_reads_the_same_and_takes_more(project, file, save):
    project.load()
    wanted = record.read(file)
    file.write_bytes(save(file.read_text()).encode())
    project.load("more")
    assert record.read(file)[:-1] == wanted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is not a record file"),
        ('{"model_type": "llama"}', "is not a record file"),
        ('{"jit_kernel_record": 99}', "of format 99"),
        ('HEAD{"markers": ["m"], "cpp_sou', "line 2, is damaged"),
        ('HEAD{"markers": ["m"], "cpp_sources": "x"}', "cpp_sources must be a list"),
        ('HEAD{"markers": ["m"], "novelty": ["x"]}', "line 2, is damaged"),
        ('HEAD{"markers": ["m"], "arch": "90"}', "no sources"),
        ('HEAD{"builtin": true, "markers": ["gone"], "arch": "90"}', "no built-in kernel named 'gone'"),
        ('HEAD{"builtin": true, "markers": ["rotary", "dtype=int3"], "arch": "90"}', "dtype must be one of"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(file, cache, capsys, text, words):
    file.write_text(text.replace("HEAD", '{"jit_kernel_record": 1}\n'))
    assert main(["prewarm", "--from", str(file)]) == 2
    assert words in capsys.readouterr().err and not cache.exists()


def test_a_foreign_file_is_not_written(project, file, caplog):
    file.write_text("my notes")
    assert project.answer() == 42 and file.read_text() == "my notes" and "is not a record file" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_in_another_encoding_is_refused_and_left_alone(project, file, capsys, caplog, encoding):
    file.write_bytes(saved := '{"jit_kernel_record": 1}\n{"markers": ["é"]}\n'.encode(encoding))
    assert main(["prewarm", "--from", str(file)]) == 2 and "is not UTF-8" in capsys.readouterr().err
    assert project.answer() == 42 and file.read_bytes() == saved and "is not UTF-8" in caplog.text
