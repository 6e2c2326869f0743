"""What `load_jit` builds, and what it refuses."""

import logging
import subprocess
from pathlib import Path

import pytest
import torch

import jit_kernel as jk

from .support import ANSWER, Project, only_entry

AWKWARD = """a b$(touch RAN)`touch RAN`$x:;'"é,#|"""
SCALE = """
#include <tvm/ffi/extra/c_env_api.h>
template <int kFactor, class T>
__global__ void scale_kernel(T* x) { x[threadIdx.x] *= kFactor; }
template <int kFactor, class T>
void scale(tvm::ffi::TensorView x) {
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  scale_kernel<kFactor><<<1, x.size(0), 0, stream>>>(static_cast<T*>(x.data_ptr()));
}
int text_size() { return sizeof(TEXT) - 1; }
"""


def test_plain_cpp_with_wrappers_needs_no_cuda(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("jit_kernel.compiler.toolchain.find_cuda", lambda *args: pytest.fail("looked for CUDA"))
    (tmp_path / "sum.h").write_text("""
        #include <span>
        template <int kScale, class T> double total(tvm::ffi::TensorView x) {
          double sum = 0;
          for (T value : std::span(static_cast<T*>(x.data_ptr()), x.size(0))) sum += value;
          return kScale * sum;
        }""")
    module = jk.load_jit("sum", 2, 0.5, cpp_files=[tmp_path / "sum.h"], cpp_wrappers=[("twice", "total<2, float>")])
    assert module.twice(torch.arange(5.0)) == 20


def test_ordinary_cuda_with_awkward_paths_and_flags(tmp_path, monkeypatch, nvcc, real_device):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(folder / "cache"))
    (folder / "a $b.cuh").write_text(SCALE)
    text = "a b,$(touch RAN);'`touch RAN`"
    options = {
        "cuda_files": [folder / "a $b.cuh"],
        "cuda_wrappers": [("triple", "scale<3, float>"), ("text_size", "text_size")],
        "extra_cuda_cflags": [f'-DTEXT="{text}"', f"-I{folder}"],
        "arch": None if real_device == "cuda" else 90,
    }
    module = jk.load_jit("scale", **options)
    assert module.text_size() == len(text)
    if real_device == "cuda":
        module.triple(x := torch.ones(32, device="cuda"))
        assert x.tolist() == [3] * 32
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert jk.load_jit("scale", **options) is module
    assert not list(tmp_path.rglob("RAN"))


def test_a_flag_that_nvcc_would_run_as_shell_is_refused(project, nvcc):
    with pytest.raises(ValueError, match="shell"):
        jk.load_jit("x", cuda_files=[project.source], extra_cuda_cflags=["-Xcompiler=-DA=$(touch RAN)"], arch=90)


@pytest.mark.parametrize("device_compiler", [None, "nvrtc", "nvcc"])
def test_awkward_paths_and_flags_stay_text(tmp_path, monkeypatch, compiler, device_compiler, request):
    project = Project(tmp_path / AWKWARD, answer="sizeof(TEXT) - 1 + OTHER")
    (tmp_path / AWKWARD / "more").mkdir()
    (tmp_path / AWKWARD / "more" / "other.h").write_text("#define OTHER 100")
    project.source.write_text("#include <other.h>\n" + ANSWER)
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(project.folder / "cache"))
    monkeypatch.chdir(tmp_path)
    text = AWKWARD.replace('"', "")
    options = {
        "extra_cflags": [f'-DTEXT="{text}"', f"-frandom-seed={AWKWARD}"],
        "extra_ldflags": [f"-L{project.folder}"],
        "extra_include_paths": [project.folder / "more"],
    }
    if device_compiler:
        if device_compiler == "nvcc":
            request.getfixturevalue("nvcc")
        monkeypatch.setenv("JIT_KERNEL_COMPILER", device_compiler)
        (project.folder / "k.cuh").write_text(
            f"#include <other.h>\nstatic_assert(sizeof(TEXT) == {len(text.encode()) + 1});"
        )
        options |= {"device_files": [project.folder / "k.cuh"], "extra_cuda_cflags": [f'-DTEXT="{text}"'], "arch": 90}
    assert project.answer(**options) == len(text.encode()) + 100
    compiles = compiler.compiles
    assert project.answer(**options) == len(text.encode()) + 100
    assert compiler.compiles == compiles and not list(tmp_path.rglob("RAN"))


@pytest.mark.parametrize("marker", ["../../../x", "/x", "", "é" * 500, "a\nb"])
def test_a_marker_cannot_leave_the_cache(project, tmp_path, marker):
    assert project.answer(marker) == 42
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "project"]
    assert only_entry().parent.name == "entries"


def test_separate_files_and_linked_archives(project, tmp_path):
    def archive(value):
        (tmp_path / "part.cc").write_text(f"int part() {{ return {value}; }}")
        subprocess.run("c++ -fPIC -c part.cc && ar rcs libpart.a part.o", shell=True, cwd=tmp_path, check=True)

    project.set_answer("second()")
    project.source.write_text("static int local; int second();" + ANSWER)
    (tmp_path / "second.cc").write_text("static int local = 1; int part(); int second() { return local + part(); }")
    for value, ldflags in enumerate([[str(tmp_path / "libpart.a")]] * 2 + [[f"-L{tmp_path}", "-lpart"]] * 2):
        archive(value)
        files = [project.source, tmp_path / "second.cc"]
        assert jk.load_jit("two", cpp_files=files, extra_ldflags=ldflags, header_only=False).answer() == value + 1


def test_relative_files_are_looked_up_in_include(cache):
    module = jk.load_jit(
        "relative", cpp_files=["jit_kernel/host/launch.h"], device_files=["jit_kernel/types.h"], arch="sm_80"
    )
    assert module.implements_function("jit_kernel_prepare")


def test_strings_and_a_source_folder(project, nvcc):
    module = jk.load_jit(
        "strings",
        cpp_files=["outer.h"],
        cpp_sources=[
            '#include "nested/inner.h"\nint twice() { return 2 * ANSWER; }  // é',
            "bool idle() { return !TVMFFIEnvGetStream(kDLCUDA, 0); }",
        ],
        cpp_wrappers=[("twice", "twice"), ("idle", "idle")],
        cuda_sources=["__global__ void nothing() {}\nint three() { return 3; }"],
        cuda_wrappers=[("three", "three")],
        source_dir=project.folder,
        arch=90,
    )
    assert (module.twice(), module.idle(), module.three()) == (84, True, 3)


def test_a_string_and_the_headers_that_it_names_are_in_the_key(project):
    for answer, extra in ((1, 0), (2, 0), (2, 10)):
        project.set_answer(answer)
        source = ANSWER.replace("= ANSWER", f"= ANSWER + {extra}")
        assert jk.load_jit("text", cpp_sources=[source], source_dir=project.folder).answer() == answer + extra


def test_a_flag_for_another_tool_reaches_it(project):
    project.set_answer("FOO")
    assert project.answer(extra_cflags=["-Xpreprocessor", "-DFOO=7"]) == 7
    with pytest.raises(ValueError, match="needs a value"):
        project.load(extra_cflags=["-DFOO=1", "-Xpreprocessor"])
    with pytest.raises(jk.CompileError):
        project.load(extra_cflags=["-DFOO=1", "-MT"])


def test_warnings_are_logged_with_their_source_line(project, caplog):
    project.inner.write_text("#define ANSWER 1\n#warning mind the gap\n")
    project.load()
    [warning] = caplog.messages
    assert f"{project.inner}:2:2: warning" in warning and "2 | #warning mind the gap" in warning


@pytest.mark.parametrize(
    ("markers", "options", "error", "words"),
    [
        ((), {}, TypeError, "name the library"),
        (([1],), {}, TypeError, "strings or numbers"),
        (("x",), {"cpp_files": None}, ValueError, "needs cpp_files or cuda_files"),
        (("x",), {"cpp_files": "a.cc"}, TypeError, "cpp_files must be a list"),
        (("x",), {"cpp_files": ["missing.cc"]}, FileNotFoundError, "missing.cc"),
        (("x",), {"cpp_sources": "int x;"}, TypeError, "cpp_sources must be a list"),
        (("x",), {"source_dir": "/no/such/folder"}, FileNotFoundError, "source_dir"),
        (("x",), {"extra_cflags": "-O3"}, TypeError, "extra_cflags must be a list"),
        (("x",), {"extra_cflags": ["-DA\nbuild"]}, ValueError, "line break"),
        (("x",), {"extra_cflags": ["-I"]}, ValueError, "needs a value"),
        (("x",), {"cpp_wrappers": [("a b", "f")]}, ValueError, "C identifier"),
        (("x",), {"cpp_wrappers": ("run", "f")}, TypeError, "pairs"),
        (("x",), {"cuda_wrappers": [("run", "f")]}, ValueError, "needs cuda_files"),
        (("x",), {"cpp_wrappers": [("run", "f")], "header_only": False}, ValueError, "header_only"),
        (("x",), {"device_files": ["jit_kernel/types.h"], "arch": "hopper"}, ValueError, "arch must look like"),
    ],
)
def test_bad_descriptions(project, cache, markers, options, error, words):
    with pytest.raises(error, match=words):
        jk.load_jit(*markers, **{"cpp_files": [project.source]} | options)
    assert not cache.exists()


@pytest.mark.parametrize("where", ["cpp", "device"])
def test_a_compile_error_leads_with_its_diagnostic_and_is_not_retried(project, compiler, where):
    broken = project.inner if where == "cpp" else project.folder / "k.cuh"
    options = {} if where == "cpp" else {"device_files": [broken], "arch": 90}
    broken.write_text("#define ANSWER 7\nconstexpr int x = no_such_name;  // Killed\n")
    for _ in range(3):
        with pytest.raises(jk.CompileError) as caught:
            project.load(**options)
    first, quoted, *_, last = str(caught.value).splitlines()
    assert "constexpr int x" in quoted
    assert first.startswith(str(broken)) and "no_such_name" in first and not caught.value.transient
    assert "no_such_name" in Path(last.removeprefix("full log: ")).read_text()
    assert compiler.compiles == (where == "cpp")  # device code comes first
    broken.write_text("#define ANSWER 7\n")
    assert project.answer(**options) == (7 if where == "cpp" else 42)


def test_an_undefined_symbol_is_an_error_and_not_a_crash(project, compiler):
    project.inner.write_text("int nowhere();\n#define ANSWER nowhere()")
    for _ in range(2):
        with pytest.raises(jk.CompileError, match=r"does not load.*nowhere"):
            project.load()
    assert compiler.compiles == 1


def test_compiles_are_logged_with_their_duration(project, caplog):
    with caplog.at_level(logging.INFO, "jit_kernel"):
        project.load()
        project.load()
    assert [message.split()[0] for message in caplog.messages] == ["compiling", "compiled"]
    assert float(caplog.messages[1].split()[-2]) > 0
