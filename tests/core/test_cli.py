"""The `jit-kernel` command."""

import json
import os
import pty
import subprocess
import sys
import time

import pytest

import jit_kernel as jk
from jit_kernel.cache.store import PREBUILT, writable_cache
from jit_kernel.cli import main
from jit_kernel.specs.spec import INCLUDE_DIR
from jit_kernel.torch_bridge import gpu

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


def test_a_new_process_knows_every_built_in_kernel(cache):
    listed = subprocess.check_output([sys.executable, "-m", "jit_kernel", "list", "--arch", "90", "--json"])
    assert json.loads(listed).keys() == {each.name for each in (INCLUDE_DIR / "jit_kernel/ops").iterdir()}


def test_prewarm_rebuilds_what_another_toolchain_made(run, monkeypatch, nvcc):
    run("prewarm", "upload", "--arch", 90)
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "nvcc")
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
        "decode_attention head_dim=128 value_dim=0 latent_dim=0",
        "fused_qk_norm_rope head_dim=128 interleave=0 yarn=0",
        "matvec",
        "model_rope head_dim=128 interleave=0 across_heads=0",
        *(f"qk_norm_rope head_dim=128 interleave=0 kv_cache={kind} stages=basic" for kind in ("fp8", "none", "same")),
        *(f"rmsnorm row_size=small add={add} quant=0 stages=basic" for add in (0, 1)),
        "rmsnorm row_size=small add=1 quant=0 stages=extended",
        "rotary interleave=0",
        "sample",
    ]
    assert "dtype=float16" in run("prewarm", "activation", "--arch", 90, "--model", tmp_path, "--dtype", "float16")


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "mla interleave=1 float8=1"),
        ({"quantization_config": {"quant_method": "fp8"}}, "add=1 quant=1 stages=extended"),
        ({"model_type": "qwen3_next", "linear_value_head_dim": 128}, "stages=gated"),
        ({"model_type": "olmo2", "rope_theta": 5e5}, "kv_cache=same stages=across_heads"),
        ({"model_type": "gpt_neox", "layer_norm_eps": 1e-5}, "add=1 quant=0 stages=layernorm"),
    ],
)
def test_a_model_gets_the_variants_of_its_kind(run, tmp_path, config, wanted):
    def variants(changes):
        base = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "dtype": "bfloat16"}
        (tmp_path / "config.json").write_text(json.dumps(base | changes))
        return str(run("prewarm", "--arch", 90, "--model", tmp_path, "--check", "--json", status=1)["variants"])

    assert wanted in variants(config) and wanted not in variants({})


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
        (["prewarm", "--arch", 90, "--head-dim", 70], "head_dim must be one of 64, 80"),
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
        [entry] = [entry for entry in writable_cache().entries() if entry.name.startswith(f"aged{days}-")]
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
    assert not writable_cache().entries() and all(other.read_text() == "keep" for other in others)


def test_doctor(run, real_device, monkeypatch):
    findings = {item["check"]: item for item in run("doctor", "--json")}
    assert findings["trial"]["status"] == "ok" and ("it runs" in findings["trial"]["detail"]) == gpu.available()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "note    C++ compiler" in run("doctor")
    monkeypatch.setattr(PREBUILT, "root", PREBUILT.root / "absent")
    assert "problem host runtime     CXX names 'no-such-compiler', which was not found; install g++" in run(
        "doctor", status=1
    )
    monkeypatch.setenv("JIT_KERNEL_COMPILER", "gcc")
    assert "JIT_KERNEL_COMPILER must be" in run("doctor", status=1)


def test_demo_says_what_ran(run, real_device, cache):
    printed = run("demo")
    assert ("emulated on the CPU" in printed) != gpu.available() and "i <= n`, the emulator says: axpy" in printed
    assert ("bandwidth" in printed) == gpu.available() and "cold load" in printed and not cache.exists()
    error, rounding = (float(word.strip(")")) for word in printed.partition("error: ")[2].split() if "e-0" in word)
    assert error <= 1.1 * rounding and "from this string" in printed and "launched: " in printed


@pytest.mark.parametrize(
    ("words", "kernel"),
    [
        (["rms_norm"], "rmsnorm"),
        (["fused_qk_norm_rope_out"], "fused_qk_norm_rope"),
        (["--arch", 80, 90, "rmsnorm"], "rmsnorm"),
        (["--dtype", "float16", "silu_and_mul"], "activation"),
        (["--import", "json", "upload"], "upload"),
    ],
)
def test_names_are_found_however_they_are_given(run, words, kernel):
    assert list(run("list", *words, "--json")) == [kernel]


def test_a_model_narrows_only_the_built_in_kernels(run, tmp_path, caplog):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "float16"}))
    (tmp_path / "mine.py").write_text(
        "import jit_kernel as jk\njk.Kernel('rotary', source='__global__ void rotary() {}', axes={'n': [1, 2]})"
    )
    listed = run("list", "rotary", "upload", "--import", tmp_path / "mine.py", "--model", tmp_path, "--json")
    assert {name: len(kernel["variants"]) for name, kernel in listed.items()} == {"jit_kernel.rotary": 1, "rotary": 2}
    assert "no variant of upload matches" in caplog.text


@pytest.mark.parametrize(
    ("words", "code", "status"),
    [
        (["prewarm", "nothing", "--arch", 90], "", 2),
        (["prewarm", "--no-such-flag"], "", 2),
        (["prewarm", "upload"], "", 1),
        (["list"], "raise KeyError('broken')", 2),
        (["list"], "raise SystemExit(0)", 2),
        (["list"], "import os; print('from Python'); os.write(1, b'from C')", 0),
    ],
)
def test_json_comes_on_every_path(capfd, cache, tmp_path, monkeypatch, words, code, status):
    monkeypatch.setattr(gpu, "available", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "noisy.py").write_text(code)
    with pytest.raises(SystemExit) as caught:
        sys.exit(main([*map(str, words), "--import", str(tmp_path / "noisy.py"), "--json"]))
    assert caught.value.code == status and ("error" in json.loads(capfd.readouterr().out)) == bool(status)


def test_prune_says_how_it_read_its_limits_and_can_rehearse(run, project):
    project.load()
    printed = run("cache", "prune", "--max-age", "6M", "--max-size", "500", "--dry-run")
    assert all(words in printed for words in ("last 6 minutes", "at most 500 bytes", "would remove 1 entries"))
    assert only_entry()


def test_inspect(run, tmp_path):
    source = """extern "C" __global__ void mine(volatile float* x) {
      __shared__ volatile float held[100];
      float v[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = x[i];
      held[threadIdx.x] = 1;
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = v[63 - i] + held[i];
    }"""
    jk.Kernel("mine", source=source, extra_cuda_cflags=["--maxrregcount=24"])
    used = run("inspect", "mine", "--arch", 90, "--json", "--output", tmp_path / "out")["mine sm_90"]["mine"]
    assert (used["registers"], used["shared_bytes"]) == (24, 400) and used["spill_store_bytes"] > 100
    assert (tmp_path / "out" / "mine_sm_90.cubin").read_bytes().startswith(b"\x7fELF")
    assert ".entry mine" in (tmp_path / "out" / "mine_sm_90.ptx").read_text()
    assert "jk_copy_to_gpu_no_ce_tiny" in run("inspect", "upload", "--arch", 90)
