"""The stored formats, spelled out. Released caches must keep opening, so these values never change."""

import hashlib
import json
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.entry import read_manifest
from jit_kernel.cache.store import writable_cache
from jit_kernel.cli import main
from jit_kernel.compiler import toolchain
from jit_kernel.kernels.autotune import tuner
from jit_kernel.loader.resolve import resolve
from jit_kernel.specs.spec import CubinSpec, SourceCode

from ..core.test_autotune import script_the_gpu
from . import program, program_31dd74d

SOURCE = 'extern "C" __attribute__((visibility("default"))) int __tvm_ffi_nothing() { return 0; }\n#include "a.h"\n'
KEYS = {
    None: "23d2c0924e038e0440106250a4b05b3b84b7d3daa3142c510f713a7fc0205604",
    "90": "aa0e21308d6022856475c991b9ff2756fa14d759d7162b99f2b2cd984e07c8c4",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the keys are those of x86-64")
@pytest.mark.parametrize("arch", KEYS)
def test_an_entry_written_to_format_1_loads_verifies_and_prunes(tmp_path, cache, monkeypatch, arch):
    (tmp_path / "m.cc").write_text(SOURCE)
    (tmp_path / "a.h").write_text("// a header\n")
    subprocess.run([shutil.which("c++"), "-shared", "-fPIC", "m.cc", "-o", "m.so"], cwd=tmp_path, check=True)
    library = (tmp_path / "m.so").read_bytes()
    fields = {
        "format": 1,
        "key": KEYS[arch],
        "title": "frozen 1",
        "arch": arch,
        "sha256": hashlib.sha256(library).hexdigest(),
        "toolchain": "any",
        "cuda_major": 12 if arch else 0,
        "hidden_inputs": {},
    }
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    entry = cache / "jit-kernel-v1" / "entries" / f"frozen_1{'_sm_90' if arch else ''}-{KEYS[arch][:32]}"
    entry.mkdir(parents=True)
    (entry / f"{fields['sha256'][:16]}.so").write_bytes(library)
    (entry / "manifest.json").write_text(json.dumps({**fields, "checksum": checksum}))

    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    cuda = {"device_files": [tmp_path / "a.h"], "cuda_files": [tmp_path / "a.h"], "arch": arch} if arch else {}
    module = jk.load_jit("frozen", 1, cpp_files=[tmp_path / "m.cc"], extra_cflags=["-DA=1"], **cuda)
    assert module.nothing() is None
    assert writable_cache().entries() == [entry] and upkeep.damage(entry) is None
    assert [item.path for item in upkeep.prune(writable_cache(), max_bytes=0)] == [entry]


@pytest.fixture
def stored(cache, monkeypatch):
    """What 6e1d4b8 wrote: entries of format 2, one of them a tuning result of format 1, and a record of format 1."""
    shutil.copytree(Path(__file__).with_name("stored"), cache)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    return cache


def test_entries_of_format_2_list_verify_and_prune(stored, capsys):
    assert main(["cache", "verify"]) == main(["cache", "info"]) == 0
    assert capsys.readouterr().out.count("3 entries") == 2
    assert len(upkeep.prune(writable_cache(), max_bytes=0)) == 3 and not writable_cache().entries()


def test_kernels_of_format_2_load(stored, real_device):
    if real_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the stored cubins are for sm_90")
    fill, pair = program.kernels()
    with pytest.raises(TypeError, match="out must be a tensor of int32"):
        fill[1, 1](out := torch.zeros(2, device=real_device), 1)
    if real_device == "cuda":
        fill[1, 1](out := out.int(), 7)
        pair[1, 1](out[1:], b"\2\0\0\0\3\0\0\0")
        assert out.tolist() == [7, 6]
    assert fill.registers == 8


def test_a_tuning_result_of_format_1_serves(stored, monkeypatch):
    script_the_gpu(monkeypatch)
    monkeypatch.delattr(tuner, "gpu_microseconds")
    assert program.tuned_cost() == 1


def test_a_record_of_format_1_replays(stored, monkeypatch, tmp_path):
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.delenv("JIT_KERNEL_NO_COMPILE")
    assert main(["prewarm", "--from", str(stored / "record.jsonl")]) == 0
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert all(kernel.cubin for kernel in program.kernels())


def test_a_kernel_is_written_as_format_3_says(cache):
    (folder := cache.parent / "src").mkdir()
    (folder / "k.cuh").write_text('extern "C" __global__ void frozen() {}')
    resolve(CubinSpec(("frozen",), "90", SourceCode((folder / "k.cuh",))), load=False)
    [entry] = (cache / "jit-kernel-v3" / "entries").iterdir()
    fields = json.loads((entry / "manifest.json").read_text())
    assert fields.pop("checksum") == hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    assert (fields["format"], fields["kind"], fields["key"]) == (
        3,
        "kernel",
        "bdb5bd7168191d06d40738741980cbffb55838a5dd30902e3ea11a45f0575d95",
    )
    assert sorted(fields) == [
        *["arch", "cuda_major", "format", "hidden_inputs", "interface", "key", "kind", "libraries"],
        *["ptx_bytes", "resources", "sha256", "title", "toolchain"],
    ]
    payload = (entry / f"{fields['sha256'][:16]}.cubin").read_bytes()
    assert hashlib.sha256(payload).hexdigest() == fields["sha256"] and payload.startswith(b"\x7fELF")
    assert b".entry frozen" in payload[-fields["ptx_bytes"] :]
    assert entry.name == f"frozen_sm_90-{fields['key'][:32]}" and not (cache / "jit-kernel-v1").exists()


@pytest.fixture
def stored_by_31dd74d(cache):
    """Entries of format 3, a tuning result of format 1 and a record of format 2."""
    shutil.copytree(Path(__file__).with_name("stored_31dd74d"), cache)
    return cache


def origins():
    manifests = map(read_manifest, writable_cache().entries())
    return {each.title: each.toolchain.scanner for each in manifests if each.kind == "kernel"}


def test_entries_of_format_3_list_verify_and_prune(stored_by_31dd74d, capsys):
    assert main(["cache", "verify"]) == main(["cache", "info"]) == 0
    assert capsys.readouterr().out.count("5 entries") == 2
    assert len(upkeep.prune(writable_cache(), max_bytes=0)) == 5 and not writable_cache().entries()


@pytest.mark.parametrize("why", ["it is switched off", "there is none"])
def test_what_the_first_scanner_built_serves_with_no_compiler(stored_by_31dd74d, monkeypatch, why):
    if why == "there is none":
        monkeypatch.setattr(toolchain, "_candidates", lambda kind, objections: iter(()))
    else:
        monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert all(kernel.cubin for kernel in program_31dd74d.load_for_sm_90())
    assert main(["prewarm", "--check", "--from", str(stored_by_31dd74d / "record.jsonl")]) == 0
    assert set(origins().values()) == {1}


def test_what_the_first_scanner_built_is_built_again_with_one(stored_by_31dd74d):
    before = origins()
    program_31dd74d.load_for_sm_90()
    assert origins() == before | {"module reset sm_90": 2, "fill dtype=int32 sm_90": 2}
    assert main(["prewarm", "--from", str(stored_by_31dd74d / "record.jsonl")]) == 0
    assert origins() == dict.fromkeys(before, 2)


def test_the_program_of_31dd74d_runs(emulated):
    assert program_31dd74d.run_emulated() == [7, 7, 9]


def test_the_tuning_result_of_31dd74d_serves(stored_by_31dd74d, monkeypatch):
    script_the_gpu(monkeypatch)
    monkeypatch.delattr(tuner, "gpu_microseconds")
    assert program_31dd74d.tuned_cost() == 1
