"""The cache gives new code whenever an input changes, and only then."""

import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

import jit_kernel as jk
from jit_kernel.cache import headers as scan
from jit_kernel.specs.spec import INCLUDE_DIR

from .support import ANSWER, python


def test_a_nested_header_changes_with_its_mtime_kept(project, compiler):
    for answer in (42, 43, 42):
        project.set_answer(answer)
        assert project.answer() == answer
    assert compiler.compiles == 2


@pytest.mark.parametrize(
    "directive",
    [
        '#  include /* why */ "nested/inner.h"',
        '#include \\\n"nested/inner.h"',
        '// a /* b\n#include "nested/inner.h"\n// c */',
        '#include "nested/../nested/inner.h"',
        "#include <inner.h>",
        '#define WHERE "nested/inner.h"\n#include WHERE',
        "#define TEXT(x) #x\n#include TEXT(nested/inner.h)",
    ],
)
def test_however_the_header_is_included(project, compiler, directive):
    (project.folder / "outer.h").write_text(directive + "\n")
    flags = ["-I", str(project.inner.parent)]
    for answer in (1, 2):
        project.set_answer(answer)
        assert project.answer(extra_cflags=flags) == answer
    compiles = compiler.compiles
    assert project.answer(extra_cflags=flags) == 2 and compiler.compiles == compiles


@pytest.mark.parametrize("change", ["edited", "shadowed", "shadowed from a new folder"])
def test_a_scan_that_is_reused_still_notices(project, tmp_path, monkeypatch, change):
    monkeypatch.setattr(scan, "SETTLED_NS", 0)  # as for files that were written long ago
    (project.folder / "outer.h").write_text("#include <nested/inner.h>")
    (tmp_path / "first" / ("nested" if change == "shadowed" else "")).mkdir(parents=True)
    what = [project.source], [], [str(tmp_path / "first"), str(project.folder)]
    before = scan.scan(*what)
    assert scan.scan(*what) is before
    time.sleep(0.02)  # past the file system's clock tick
    if change == "edited":
        project.set_answer(43)
    else:
        (tmp_path / "first" / "nested").mkdir(exist_ok=True)
        (tmp_path / "first" / "nested" / "inner.h").touch()
    assert scan.scan(*what).trail_json != before.trail_json


def test_a_forced_include(project):
    (project.folder / "outer.h").write_text("")
    for answer in (1, 2):
        project.set_answer(answer)
        assert project.answer(extra_cflags=["-include", str(project.inner)]) == answer


def test_a_new_header_that_shadows_the_old_one(project, tmp_path):
    (project.folder / "outer.h").write_text("#include <inner.h>")
    paths = [tmp_path / "first", project.inner.parent]
    assert project.answer(extra_include_paths=paths) == 42
    paths[0].mkdir()
    (paths[0] / "inner.h").write_text("#define ANSWER 1")
    assert project.answer(extra_include_paths=paths) == 1


def test_a_macro_include_in_device_code_is_tracked_too(project, nvcc):
    (project.folder / "k.cuh").write_text(
        '#define WHERE "limit.h"\n#include WHERE\nstatic_assert(LIMIT == 1, "stale");'
    )
    (project.folder / "limit.h").write_text("#define LIMIT 1")
    project.load(device_files=[project.folder / "k.cuh"], arch=90)
    (project.folder / "limit.h").write_text("#define LIMIT 2")
    with pytest.raises(jk.CompileError, match="stale"):
        project.load(device_files=[project.folder / "k.cuh"], arch=90)


@pytest.mark.parametrize("by_macro", [False, True])
def test_a_header_changes_during_the_build(project, compiler, by_macro):
    if by_macro:
        (project.folder / "outer.h").write_text('#define WHERE "nested/inner.h"\n#include WHERE\n')
    compiler.hook("after-compile", f"echo '#define ANSWER 43' > {shlex.quote(str(project.inner))}", once=True)
    assert project.answer() == 43
    project.set_answer(42)
    assert project.answer() == 42


def test_a_header_changes_during_the_build_and_back(project, compiler):
    inner = shlex.quote(str(project.inner))
    compiler.hook("before-compile", f"echo '#define ANSWER 43' > {inner}", once=True)
    compiler.hook("after-compile", f"echo '#define ANSWER 42' > {inner}", once=True)
    assert project.answer() == 42


def test_sources_that_never_hold_still(project, compiler):
    compiler.hook("after-compile", f"echo >> {shlex.quote(str(project.inner))}")
    with pytest.raises(jk.CacheError, match="kept changing"):
        project.load()


def test_flags_and_architecture_are_in_the_key(project):
    project.set_answer("JIT_KERNEL_ARCH + EXTRA")
    (device_file := project.folder / "k.cuh").touch()
    for arch, extra in ((80, 0), (90, 0), (90, 1)):
        assert project.answer(device_files=[device_file], arch=arch, extra_cflags=[f"-DEXTRA={extra}"]) == arch + extra


def test_modules_keep_their_statics_apart(project):
    project.source.write_text("inline int& count() { static int n; return n; }" + ANSWER)
    project.set_answer("++count() + OFFSET")
    assert [project.answer(extra_cflags=[f"-DOFFSET={offset}"]) for offset in (10, 20)] == [11, 21]


def test_package_sources_and_cache_move_with_new_mtimes(project, tmp_path, cache):
    (project.folder / "outer.h").write_text('#define WHERE "nested/inner.h"\n#include WHERE\n')
    project.load(extra_include_paths=[project.folder / "nested"])
    jk.prewarm("upload", arch=90)
    moved = tmp_path / "other prefix"
    package = Path(jk.__file__).parent
    for source, name in (
        (package, "jit_kernel"),
        (INCLUDE_DIR, "jit_kernel/include"),
        (project.folder, "src"),
        (cache, "c"),
    ):
        shutil.copytree(source, moved / name, copy_function=shutil.copy, dirs_exist_ok=True)
    shutil.rmtree(project.folder)
    code = """if True:
        import jit_kernel as jk, os
        jk.prewarm("upload", arch=90, check=True)
        source, nested = os.path.abspath("src/answer.cc"), os.path.abspath("src/nested")
        module = jk.load_jit("answer", cpp_files=[source], extra_include_paths=[nested], header_only=False)
        print(module.answer(), jk.__file__)"""
    printed = python(code, cwd=moved, JIT_KERNEL_CACHE_DIR=moved / "c", JIT_KERNEL_NO_COMPILE=1)
    assert printed == f"42 {os.path.realpath(moved)}/jit_kernel/__init__.py"
