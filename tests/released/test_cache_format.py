"""Formats 1 and 2, spelled out. Released caches must keep opening, so these values never change."""

import hashlib
import json
import platform
import shutil
import subprocess

import pytest

import jit_kernel as jk
from jit_kernel.jit.build.spec import Spec
from jit_kernel.jit.cache import upkeep
from jit_kernel.jit.cache.store import writable_cache
from jit_kernel.jit.resolve import resolve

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


def test_a_cubin_entry_is_written_as_format_2_says(cache):
    (folder := cache.parent / "src").mkdir()
    (folder / "k.cuh").write_text('extern "C" __global__ void frozen() {}')
    resolve(Spec(("frozen",), "90", device_files=(folder / "k.cuh",)), load=False)
    [entry] = (cache / "jit-kernel-v2" / "entries").iterdir()
    fields = json.loads((entry / "manifest.json").read_text())
    assert fields.pop("checksum") == hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    assert (fields["format"], fields["kind"], fields["key"]) == (
        2,
        "cubin",
        "95730556de84d712fb995e9808e4ac7512d23f7460c7ec7a057401d93b4518ec",
    )
    assert sorted(fields) == [
        *["arch", "cuda_major", "format", "hidden_inputs", "key", "kind"],
        *["resources", "sha256", "title", "toolchain"],
    ]
    assert hashlib.sha256((entry / f"{fields['sha256'][:16]}.cubin").read_bytes()).hexdigest() == fields["sha256"]
    assert entry.name == f"frozen_sm_90-{fields['key'][:32]}" and not (cache / "jit-kernel-v1").exists()
