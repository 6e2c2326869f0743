"""What an extension builds, when, and from which sources."""

import logging
import os
import re
import shutil
import signal

import pytest

import jit_kernel as jk
from jit_kernel import testing
from jit_kernel.cache.store import writable_cache
from jit_kernel.cli import main
from jit_kernel.compiler import toolchain

from ..core.conftest import compiler  # noqa: F401
from ..core.support import in_processes, is_running, python, script, start, wait_for
from .support import load, other_toolkit, padded, written

TWO = """#include "value.h"
template <int I> __global__ void k(float* out) { out[I] = value(); }
void go(float* out) { k<0><<<1, 1>>>(out); if (*out < 0) k<1><<<1, 1>>>(out); }
"""
MIXED = {
    "cuda_sources": ["__managed__ int n; __global__ void a() { ++n; }", "__global__ void b() {}"],
    "header_only": False,
    "arch": 90,
}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "sources").mkdir()
    (tmp_path / "sources/value.h").write_text("__device__ int value() { return 5; }")
    return written(tmp_path / "sources", [f"// {tmp_path.name}\n{TWO}"])


def kernels_built():
    return [entry for entry in writable_cache().store(3).entries() if entry.name.startswith("small")]


def emulated_run(files, **options):
    with testing.emulate():
        return load(files, **options)()


def test_an_edit_to_a_kernel_builds_no_host_code_and_spares_what_is_loaded(files, emulated, caplog):
    before = load(files)
    files[0].with_name("value.h").write_text("__device__ int value() {\n\n  return 6;\n}")
    with caplog.at_level(logging.INFO, "jit_kernel"):
        after = load(files)
    assert "compiling small" in caplog.text and "compiling the" not in caplog.text
    assert after() == padded([6])
    shutil.rmtree(files[0].parent)
    assert before() == padded([5])


def test_record_prewarm_and_serve_with_no_other_process(files, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_RECORD", str(record := tmp_path / "record.jsonl"))
    assert emulated_run(files) == padded([5]) and len(kernels_built()) == 1
    monkeypatch.delenv("JIT_KERNEL_RECORD")
    assert main(["cache", "verify"]) == main(["cache", "clear"]) == 0 and not writable_cache().entries()
    assert main(["prewarm", "--from", str(record)]) == 0 and len(kernels_built()) == 1
    code = """if True:
        import resource, sys
        from tests.extensions.test_caching import emulated_run
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(emulated_run(sys.argv[1:])[0], resource.getrusage(resource.RUSAGE_CHILDREN) == before)"""
    for entry in writable_cache().entries():
        if re.search(r"_cc-|_cu-", entry.name):
            shutil.rmtree(entry)
    assert python(code, *files, JIT_KERNEL_NO_COMPILE=1, PATH="") == "5.0 True"


def test_no_compile_holds_for_a_first_launch(files, emulated, monkeypatch):
    run = load(files)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match=r"small \w+ k sm_90 is not in the cache.*JIT_KERNEL_NO_COMPILE"):
        run()


def test_eight_ranks_build_each_piece_once(files, cache, compiler):  # noqa: F811
    assert in_processes(emulated_run, [(files,)] * 8) == [padded([5])] * 8
    assert compiler.compiles == 3 and len(kernels_built()) == 1  # the unit's assembly, and our two files


def test_a_kill_leaves_no_entry_and_no_compiler(files, cache, compiler):  # noqa: F811
    compiler.pause("before-link")
    process = start(emulated_run, files)
    linker = compiler.wait_until_paused()
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not is_running(linker))
    assert not any(entry.name.startswith("small_sm") for entry in writable_cache().entries())
    assert emulated_run(files) == padded([5])


def test_a_first_launch_inside_the_guard_of_a_static(tmp_path, kernel_device):
    """Two threads call with the GIL. Under emulation, the module's functions take turns by themselves."""
    code = """if True:
        import contextlib, faulthandler, sys, threading
        from jit_kernel import cpp_extension, testing
        source = '''#include <Python.h>
        __global__ void k() {}  // %s
        PyObject* go(PyObject*, PyObject*) {
          static int once = cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, 0);
          return PyLong_FromLong(once);
        }
        PyMethodDef methods[] = {{"go", go, METH_NOARGS}, {}};
        PyModuleDef module{PyModuleDef_HEAD_INIT, "guard", nullptr, -1, methods};
        PyMODINIT_FUNC PyInit_guard() { return PyModule_Create(&module); }''' % sys.argv[2]
        with testing.emulate() if sys.argv[1] == "cpu" else contextlib.nullcontext():
            module, statuses = cpp_extension.load_inline("guard", "", source, no_implicit_headers=True), []
            faulthandler.dump_traceback_later(60, exit=True)
            threads = [threading.Thread(target=lambda: statuses.append(module.go())) for _ in range(2)]
            [each.start() for each in threads], [each.join() for each in threads]
        print(statuses)"""
    assert python(code, kernel_device, tmp_path) == "[0, 0]"


@pytest.mark.real_card
def test_a_launch_in_a_static_initialiser(tmp_path, kernel_device):
    text = """__device__ int n; __global__ void set() { n = 3; } __global__ void get(float* out) { *out = n; }
        static int done = (set<<<1, 1>>>(), 1);
        void go(float* out) { get<<<1, 1>>>(out); }"""
    assert load(written(tmp_path, [text]))(kernel_device) == padded([3])


def test_awkward_paths_and_flags_as_torch_takes_them(tmp_path, emulated):
    (folder := tmp_path / "a b,$c'é").mkdir()
    (folder / "value.h").write_bytes(b"\xef\xbb\xbf// \xe9\r\n__device__ int value() { return sizeof(TEXT) + A; }\r\n")
    flags = ["-DTEXT='\"a b\"' -DA=2", "-gencode arch=compute_80,code=sm_80", "-O2", "--threads", "4"]
    assert load(written(folder, [TWO]), extra_cuda_cflags=flags)() == padded([6])


def test_missing_tools_say_what_to_install(files, emulated, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(tmp_path / "none"))
        with pytest.raises(jk.ToolchainError, match=r"apt install g\+\+"):
            load(files)
    monkeypatch.setattr(toolchain, "nvrtc_header_dirs", lambda nvrtc: [])
    with pytest.raises(jk.ToolchainError, match=r"pip install .*nvidia-cuda-crt"):
        load(files)
    main(["doctor"])
    assert re.search(r"note +host headers .*nvidia-cuda-crt", capsys.readouterr().out)


def test_only_the_file_that_needs_nvcc_goes_there(tmp_path, nvcc, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_HOME", str(script(tmp_path / "toolkit/bin/nvcc", "exit 1").parents[1]))
        with pytest.raises(jk.CompileError, match=r"mixed\.source\.cu\(1\).*__managed__(?s:.*)it needs nvcc"):
            jk.load_jit("mixed", "without", **MIXED)
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / f"a b$(cd {tmp_path}; touch RAN)"))
    jk.load_jit("mixed", **MIXED)
    assert caplog.text.count("is built by nvcc") == 1 and not list(tmp_path.rglob("RAN"))


def test_an_nvcc_of_another_cuda_takes_the_whole_library(tmp_path, nvcc, cccl, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", other_toolkit(tmp_path, nvcc))
    jk.load_jit("whole", **MIXED)
    assert set(re.findall(r"unit\d", (tmp_path / "ran").read_text())) == {"unit0", "unit1"}
    assert caplog.text.count("is built by nvcc") == 1


def test_line_tables(files, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_LINEINFO", "1")
    assert emulated_run(files) == padded([5])
