"""Damaged entries and hostile surroundings."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.entry import digest, read_manifest, write_entry
from jit_kernel.cache.store import writable_cache
from jit_kernel.cli import main
from jit_kernel.loader import dynlib

from .support import Project, in_processes, only_entry, python, snapshot, wait_for

LOAD = """if True:
    import sys, jit_kernel as jk
    def load(marker="answer"):
        try:
            return jk.load_jit(marker, cpp_files=[sys.argv[1]], header_only=False).answer()
        except jk.JitKernelError as error:
            return f"{type(error).__name__}: {error}"
"""


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    path.write_bytes(data)


def library(entry):
    return next(entry.glob("*.so"))


DAMAGE = {
    "cut short": lambda entry: os.truncate(library(entry), 5000),
    "emptied": lambda entry: os.truncate(library(entry), 0),
    "missing": lambda entry: library(entry).unlink(),
    "bit flipped": lambda entry: flip(library(entry)),
    "manifest missing": lambda entry: (entry / "manifest.json").unlink(),
    "manifest cut short": lambda entry: os.truncate(entry / "manifest.json", 50),
    "manifest bit flipped": lambda entry: flip(entry / "manifest.json"),
    "manifest of another shape": lambda entry: (entry / "manifest.json").write_text("[1]"),
    "entry is a file": lambda entry: (shutil.rmtree(entry), entry.write_text("x")),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt_with_one_warning(project, compiler, caplog, damage):
    project.load()
    damage(only_entry())
    assert [project.answer(), project.answer()] == [42, 42]
    assert compiler.compiles == 2
    [warning] = caplog.messages
    assert str(only_entry()) in warning
    damage(only_entry())
    assert in_processes(Project.answer, [(project,)]) == [42]  # in a process that has not loaded it before


def test_no_flipped_bit_goes_unnoticed(project):
    project.load()

    @given(name=st.sampled_from(sorted(os.listdir(only_entry()))), at=st.floats(0, 1))
    def check(name, at):
        flip(only_entry() / name, at)
        assert upkeep.damage(only_entry())
        flip(only_entry() / name, at)
        assert not upkeep.damage(only_entry())

    check()


def test_an_entry_under_another_name_is_not_served(project):
    project.load()
    first = only_entry()
    project.set_answer(43)
    project.load()
    [second] = set(first.parent.iterdir()) - {first}
    shutil.rmtree(second)
    shutil.copytree(first, second)
    assert project.answer() == 43


def test_an_entry_that_the_dynamic_loader_refuses_is_a_miss_with_a_reason(project, caplog):
    project.load()
    entry, unloadable = only_entry(), b"built for another C library" * 10
    manifest = replace(read_manifest(entry), sha256=digest(unloadable))
    shutil.rmtree(entry)
    write_entry(entry, manifest, unloadable)
    assert project.answer() == 42
    assert "invalid ELF header" in caplog.text


def test_a_loaded_module_outlives_its_file(project, cache):
    module = project.load()
    os.truncate(library(only_entry()), 0)
    shutil.rmtree(cache)
    assert module.answer() == 42 and project.answer() == 42


def test_a_python_without_memfd_create_also_outlives_a_cut_file(project):
    code = """if True:
    import os, sys
    vars(os).pop("memfd_create", None)
    import jit_kernel as jk
    module = jk.load_jit("answer", cpp_files=[sys.argv[1]], header_only=False)
    os.truncate(sys.argv[2], 0)
    print(module.answer())"""
    project.load()
    assert python(code, project.source, library(only_entry())) == "42"


def test_loading_without_memory_files(project, monkeypatch):
    monkeypatch.setattr(dynlib, "_memfd_create", lambda name, flags: -1)
    project.set_answer(987654)
    assert project.answer() == 987654
    monkeypatch.setattr(dynlib, "_modules", {})
    assert project.answer() == 987654


def test_a_program_that_closes_our_descriptors_gets_no_stale_library(project):
    code = """
    import os, pathlib
    for answer in range(3):
        pathlib.Path(sys.argv[2]).write_text(f"#define ANSWER {answer}")
        print(load())
        os.closerange(3, 100)"""
    assert python(LOAD + code, project.source, project.inner).split() == ["0", "1", "2"]


@pytest.mark.parametrize("when", ["before-compile", "after-compile", "after-link"])
def test_the_cache_is_deleted_during_a_build(project, compiler, cache, when):
    compiler.hook(when, f"rm -rf {shlex.quote(str(cache))}", once=True)
    assert project.answer() == 42


def test_the_compiler_is_killed_for_memory(project, compiler):
    compiler.hook("before-compile", "kill -9 $$", once=True)
    with pytest.raises(jk.CompileError, match="killed or ran out of memory") as caught:
        project.load()
    assert caught.value.transient and project.answer() == 42


def test_a_compile_has_a_time_limit(project, compiler, monkeypatch):
    compiler.pause("before-compile")
    monkeypatch.setenv("JIT_KERNEL_COMPILE_TIMEOUT", "2")
    with pytest.raises(jk.CompileError, match="JIT_KERNEL_COMPILE_TIMEOUT"):
        project.load()
    command_line = f"/proc/{compiler.wait_until_paused()}/exe"
    wait_for(lambda: not os.path.exists(command_line))
    monkeypatch.delenv("JIT_KERNEL_COMPILE_TIMEOUT")
    assert project.answer() == 42


@pytest.fixture
def mounted(cache):
    """A command prefix that first runs shell code on the cache, "$0", in a mount namespace of its own."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    cache.mkdir(exist_ok=True)
    if not shutil.which("unshare") or subprocess.call([*unshare, "mount", "-t", "tmpfs", "none", cache]):
        pytest.skip("needs permission to make a mount namespace")
    return lambda code: [*unshare, "sh", "-c", f'{code} && exec "$@"', cache]


def test_a_cache_mounted_noexec(project, mounted):
    prefix = mounted('mount -t tmpfs -o noexec,mode=755 none "$0"')
    assert python(LOAD + "    print(load(), load())", project.source, prefix=prefix) == "42 42"


@pytest.mark.parametrize("free_kib", [0, 8, 20, 32])
def test_a_full_disk_is_named_and_the_next_try_works(project, cache, mounted, free_kib):
    prefix = mounted(f'mount -t tmpfs -o size=4m,mode=755 none "$0" && fallocate -l {4096 - free_kib}K "$0/filler"')
    code = "    import os; print(repr(load())); os.remove(sys.argv[2]); print(load())"
    failed, mended = python(LOAD + code, project.source, cache / "filler", prefix=prefix).splitlines()
    assert "no space left" in failed.lower() and mended == "42"


def test_a_read_only_cache_with_no_compiler_no_path_and_no_home(project, cache, mounted):
    project.load()
    prefix = mounted('mount --bind -o ro "$0" "$0" && unset CXX && export PATH= HOME="$0"')
    hit, miss = python(LOAD + "    print(load()); print(load('other'))", project.source, prefix=prefix).splitlines()
    assert hit == "42"
    assert all(
        words in miss
        for words in ("other is not in the cache", "no C++ compiler", "jit-kernel prewarm", "JIT_KERNEL_RECORD")
    )
    prefix = mounted('mount --bind -o ro "$0" "$0"')
    assert "Read-only file system" in python(LOAD + "    print(load('other'))", project.source, prefix=prefix)


def test_a_hit_takes_no_lock_writes_nothing_and_starts_no_process(project, cache):
    project.load()
    before = snapshot(cache)
    code = """
    events = set()
    sys.addaudithook(lambda event, args: events.add(event))
    print(load(), sorted(events & {"subprocess.Popen", "fcntl.flock", "os.mkdir", "os.scandir", "os.listdir"}))"""
    assert python(LOAD + code, project.source) == "42 []"
    assert snapshot(cache) == before


@pytest.mark.parametrize("level", range(4))
def test_a_folder_writable_by_everyone_is_refused(project, level):
    project.load()
    [only_entry(), *only_entry().parents][level].chmod(0o1777)
    with pytest.raises(jk.CacheError, match="writable by everyone"):
        project.load()


@pytest.mark.parametrize(("umask", "wanted"), [(0, {0o775, 0o664}), (0o022, {0o755, 0o644})])
def test_what_we_create_follows_the_umask_but_is_never_writable_by_everyone(project, cache, umask, wanted):
    before = os.umask(umask)
    try:
        project.load()
    finally:
        os.umask(before)
    modes = {path.stat().st_mode & 0o777 for path in (cache, *cache.rglob("*"))}
    assert modes == wanted


def test_read_only_caches_are_searched_first_and_never_written(project, compiler, cache, tmp_path, monkeypatch, caplog):
    project.load()
    entry, before = only_entry(), snapshot(cache)
    monkeypatch.setenv("JIT_KERNEL_READONLY_CACHE_DIRS", os.pathsep.join([str(tmp_path / "absent"), str(cache)]))
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / "writable"))
    assert project.answer() == 42 and not (tmp_path / "writable").exists() and snapshot(cache) == before
    flip(library(entry))
    assert project.answer() == 42 and compiler.compiles == 2 and len(caplog.messages) == 1
    assert json.loads((only_entry() / "manifest.json").read_text())["format"] == 1 and upkeep.damage(entry)


@pytest.mark.slow
def test_a_short_round_of_the_stress_tool():
    result = subprocess.run([sys.executable, "-m", "tools.stress", "--faults", "100"], capture_output=True, text=True)
    assert result.returncode == 0 and "100 faults" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("words", [["clear"], ["prune", "--max-size", "1"]])
def test_a_full_disk_can_be_cleared(project, monkeypatch, words):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    project.load()
    monkeypatch.setattr(os, "mkdir", full)
    monkeypatch.setattr(os, "rename", full)
    assert main(["cache", *words]) == 0 and not writable_cache().entries()
