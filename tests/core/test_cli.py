"""The `jit-kernel` command."""

import json
import os
import pty
import subprocess
import sys
import time

import pytest

import jit_kernel as jk
from jit_kernel import gpu
from jit_kernel.cache.store import writable_store
from jit_kernel.cli import main

from ..conftest import ROOT
from .support import only_entry

ROTARY = ["rotary_embedding", "--arch", "90", "--dtype", "float16"]


@pytest.fixture
def run(capsys, cache, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, status=0):
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        assert code == status, out + err
        return json.loads(out) if "--json" in words else out + err

    return run


def test_prewarm_check_and_list(run, cache):
    assert "missing: rotary interleave=0 dtype=float16 sm_90" in run("prewarm", *ROTARY, "--check", status=1)
    assert not cache.exists()
    assert "[1/1] built rotary interleave=1" in run("prewarm", *ROTARY, "--where", "interleave=1", "--jobs", 1)
    assert [variant["cached"] for variant in run("list", *ROTARY, "--json")["rotary"]["variants"]] == [[], ["90"]]
    assert run("prewarm", *ROTARY, "--json")["counts"] == {"built": 1, "cached": 1}
    assert "2 cached" in run("prewarm", *ROTARY, "--check")
    assert "rotary: 6 variants; cached: 2 for sm_90" in run("list", *(["--arch", 90] if gpu.available() else []))
    assert "interleave=0 dtype=float32: not cached" in run("list", "rotary", "--arch", 90, "--variants")


def test_prewarm_rebuilds_what_another_toolchain_made(run, compiler, monkeypatch):
    run("prewarm", "upload", "--arch", 90)
    compiler.hook("before-version", "echo another compiler; exit")
    compiler.path.touch()
    assert "1 cached" in run("prewarm", "upload", "--arch", 90, "--check")
    assert "1 built" in run("prewarm", "upload", "--arch", 90)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "1 cached" in run("prewarm", "upload", "--arch", 90)


def test_prewarm_of_a_users_kernel_reports_every_failure(run, project, monkeypatch):
    (project.folder / "k.cuh").write_text('static_assert(JIT_N == 2, "not two");')
    (project.folder / "my_kernels.py").write_text(
        "import jit_kernel as jk, pathlib\nhere = pathlib.Path(__file__).parent\n"
        "jk.Kernel('mine', device_files=[here / 'k.cuh'], cpp_files=[here / 'answer.cc'], axes={'n': [1, 2, 3]})"
    )
    printed = run("prewarm", "mine", "--arch", 90, "--import", project.folder / "my_kernels.py", status=1)
    assert all(words in printed for words in ("failed: mine n=1", "failed: mine n=3", "not two", "1 built, 2 failed"))
    with pytest.raises(jk.JitKernelError, match="2 of 3 kernel variants are not ready"):
        jk.prewarm("mine", arch=90)
    monkeypatch.chdir(project.folder)
    assert "1 cached" in run("prewarm", "mine", "--arch", 90, "--where", "n=2", "--import", "my_kernels")


def test_prewarm_for_a_model(run, tmp_path):
    config = {"model_type": "qwen3", "hidden_size": 4096, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = run("prewarm", "--arch", 90, "--model", tmp_path, "--check", "--json", status=1)
    assert sorted(item["variant"].removesuffix(" dtype=bfloat16 sm_90") for item in report["variants"]) == [
        "activation function=silu",
        "fused_qk_norm_rope head_dim=128 interleave=0 yarn=0",
        *(f"qk_norm_rope head_dim=128 interleave=0 kv_cache={kind}" for kind in ("fp8", "none", "same")),
        *(f"rmsnorm row_size=small add={add} quant=0" for add in (0, 1)),
        "rotary interleave=0",
    ]
    assert "dtype=float16" in run("prewarm", "activation", "--arch", 90, "--model", tmp_path, "--dtype", "float16")


def test_a_terminal_gets_a_progress_bar(cache):
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-m", "jit_kernel", "prewarm", *ROTARY, "--check"], stdout=theirs, stderr=theirs)
    assert "\r[" + "#" * 12 + " " * 12 + "] 1/2" in os.read(ours, 4096).decode()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required"),
        (["prewarm", "nothing", "--arch", 90], "no kernel or op named 'nothing'"),
        (["prewarm", "--arch", "hopper"], "arch must look like"),
        (["prewarm", "--arch", 90, "--head-dim", 72], "head_dim must be one of 64, 80"),
        (["prewarm", "rmsnorm", "--arch", 90, "--head-dim", 64], "has an axis 'head_dim'"),
        (["prewarm", "--arch", 90, "--where", "dtype"], "AXIS=VALUE"),
        (["prewarm", "--arch", 90, "--jobs", 0], "jobs must be from 1"),
        (["prewarm", "--arch", 90, "--model", "Qwen/Qwen3-8B"], "local model folder"),
        (["list", "--import", "no_such_module"], "--import no_such_module"),
        (["cache", "prune", "--max-size", "big"], "500M"),
        (["cache", "prune", "--max-age", "30"], "30d"),
    ],
)
def test_bad_arguments(run, words, message):
    assert message in run(*words, status=2)


def test_without_a_gpu_prewarm_asks_for_an_architecture(run, monkeypatch):
    monkeypatch.setattr(gpu, "available", lambda: False)
    assert "--arch 90" in run("prewarm", status=1)


def test_verify_and_prune_damage(run, project):
    project.load()
    assert run("cache", "verify", "--json") == {"entries": 1, "damaged": {}}
    next(only_entry().glob("*.so")).write_bytes(b"")
    assert "does not match its checksum" in run("cache", "verify", status=1)
    assert "1 damaged entries" in run("doctor", status=1)
    assert "removed 1 entries" in run("cache", "prune")


def test_prune_by_age_and_size_removes_the_least_recently_used(run, project):
    for days in (1, 10, 20, 40):
        project.load(f"aged{days}")
        [entry] = [entry for entry in writable_store().entries() if entry.name.startswith(f"aged{days}-")]
        for file in entry.iterdir():
            os.utime(file, (time.time() - days * 86400, time.time() - 50 * 86400))
    run("cache", "verify")  # does not count as use
    size = run("cache", "info", "--json")["caches"][0]["bytes"] / 4
    for limit, gone in ((["--max-age", "30d"], "aged40"), (["--max-size", f"{2.5 * size / 1024:.1f}K"], "aged20")):
        assert [name.split("-")[0] for name in run("cache", "prune", *limit, "--json")["removed"]] == [gone]


def test_clear_removes_only_what_it_made(run, project, cache):
    project.load()
    base = only_entry().parent.parent
    others = [
        cache / "notes.txt",
        cache / only_entry().name,
        *(base / folder / "mine" for folder in ("entries", "staging", "logs")),
    ]
    for other in others:
        other.write_text("keep")
    assert "removed 1 entries" in run("cache", "clear")
    assert not writable_store().entries() and all(other.read_text() == "keep" for other in others)


def test_doctor(run, device, monkeypatch):
    findings = {item["check"]: item for item in run("doctor", "--json")}
    assert findings["trial"]["status"] == "ok" and ("it runs" in findings["trial"]["detail"]) == gpu.available()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "install g++" in run("doctor", status=1)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert "note    C++ compiler" in run("doctor")
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "gcc")
    assert "JIT_KERNEL_COMPILER must be" in run("doctor", status=1)


def test_demo_says_what_ran(run, device, cache):
    printed = run("demo")
    assert ("the CUDA kernel" if gpu.available() else "the plain-torch version") in printed
    assert ("bandwidth" in printed) == gpu.available() and "cold load" in printed and not cache.exists()
    error, rounding = (float(word.strip(")")) for word in printed.split() if "e-0" in word)
    assert error <= 1.1 * rounding


def test_the_tutorial_kernel(run, device):
    example = ROOT / "examples" / "own_kernel" / "softcap.py"
    assert "4 built" in run("prewarm", "softcap", "--import", example, "--arch", 90)
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed.strip() == ("ran the kernel" if gpu.available() else "ran the torch fallback")
