"""Processes as servers really run them: other users, ignored signals, few descriptors, no Python on disk."""

import ctypes
import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import jit_kernel as jk
from jit_kernel import settings
from jit_kernel.cache.entry import digest
from jit_kernel.cli import main
from jit_kernel.compiler import toolchain
from jit_kernel.loader import dynlib
from jit_kernel.specs import folders
from jit_kernel.specs.spec import INCLUDE_DIR

from .support import Project, in_processes, is_running, only_entry, python, wait_for

KERNEL = "__global__ void k(float* x) { *x = %s; }"


def errors_with_sigchld_ignored(project):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    assert project.answer() == 42 and jk.Kernel("k", source=KERNEL % 1).load(arch=90)
    project.set_answer("no_such_name")
    for load in (project.load, lambda: jk.Kernel("k", source=KERNEL % "no_such_name").load(arch=90)):
        with pytest.raises(jk.CompileError, match="no_such_name"):
            load()


def test_sigchld_is_ignored(project):
    in_processes(errors_with_sigchld_ignored, [(project,)])


@pytest.mark.parametrize("chosen", ["", "~/kernels"])
def test_a_user_with_no_home(project, monkeypatch, tmp_path, cache, chosen):
    project.load()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", chosen)
    monkeypatch.setattr(os, "getuid", lambda: 1234567)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(jk.CacheError, match=r"no home folder.*JIT_KERNEL_CACHE_DIR"):
        project.load()
    monkeypatch.setenv("JIT_KERNEL_READONLY_CACHE_DIRS", str(cache))
    assert project.answer() == 42 and not (tmp_path / "~").exists()


@pytest.fixture
def volume(monkeypatch):
    """A folder that other users can reach, unlike pytest's own and perhaps the clone. It has a copy of the package."""
    if os.geteuid():
        pytest.skip("needs root, to act as other users")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("jit_kernel", "include"):
            shutil.copytree(INCLUDE_DIR.parent / part, f"{folder}/{part}")
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", f"{folder}/cache")
        monkeypatch.delenv("JIT_KERNEL_READONLY_CACHE_DIRS", raising=False)
        yield Path(folder)


def _become(uid, umask):
    """Only the file system sees the new user, and only once all is found that may lie where root alone can go."""
    import filelock
    from tvm_ffi import libinfo

    for owner, name in (
        (libinfo, "find_include_path"),
        (libinfo, "find_dlpack_include_path"),
        (toolchain, "find_ninja"),
    ):
        setattr(owner, name, lambda found=getattr(owner, name)(): found)  # noqa: B008
    filelock.FileLock, toolchain._nvrtcs(), main(["cache", "info"])  # for what they import
    os.umask(umask)
    os.setgroups([])
    libc = ctypes.CDLL(None)
    libc.setfsgid(5000), libc.setfsuid(uid)


def as_user(volume, uid, umask, function, *args):
    code = """if True:
        import pickle, sys
        from tests.core.test_surroundings import _become
        uid, umask, function, args = pickle.loads(bytes.fromhex(sys.argv[1]))
        _become(uid, umask)
        print(pickle.dumps(function(*args)).hex())"""
    printed = python(code, pickle.dumps((uid, umask, function, args)).hex(), cwd=volume)
    return pickle.loads(bytes.fromhex(printed.splitlines()[-1]))


def refusals(project, folder):
    with settings.overridden(JIT_KERNEL_NO_COMPILE="1"), pytest.raises(jk.CacheError) as caught:
        project.load()
    with open(folder / "printed", "w+") as printed:
        sys.stderr = printed
        statuses = [main([*words, "--arch", "90"]) for words in (["prewarm", "upload", "--check"], ["list", "upload"])]
        printed.seek(0)
        return str(caught.value), printed.read(), statuses


def test_a_cache_that_only_its_builder_may_read(volume):
    project = Project(volume / "project")
    subprocess.run(["chmod", "-R", "a+rX", project.folder], check=True)
    (volume / "out").mkdir()
    os.chown(volume / "out", 5001, 5000)
    before = os.umask(0o077)
    try:
        project.load(), jk.prewarm("upload", arch=90)
    finally:
        os.umask(before)
    error, printed, statuses = as_user(volume, 5001, 0o022, refusals, project, volume / "out")
    assert "permission is denied" in error and printed.count("permission is denied") == 2 and statuses == [1, 0]


def test_two_users_of_a_group_share_a_volume(volume):
    project = Project(volume / "project")
    subprocess.run(["chmod", "-R", "a+rX", project.folder], check=True)
    (volume / "cache").mkdir()
    os.chown(volume / "cache", 0, 5000)
    (volume / "cache").chmod(0o2775)
    for uid, marker in ((5001, "first"), (5002, "second"), (5002, "first")):
        assert as_user(volume, uid, 0o002, Project.answer, project, marker) == 42
    assert {entry.stat().st_uid for entry in (volume / "cache").glob("*/entries/*")} == {5001, 5002}
    assert as_user(volume, 5002, 0o002, main, ["cache", "clear"]) == 0
    assert not list((volume / "cache").glob("*/entries/*"))


def test_a_module_that_cannot_be_stored_is_used_all_the_same(project, monkeypatch, caplog):
    def stale(*args):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(os, "fsync", stale)
    assert project.answer() == 42 and jk.Kernel("k", source=KERNEL % 1).load(arch=90)
    assert [("could not be stored" in message and "Stale" in message) for message in caplog.messages] == [True] * 2


def test_no_descriptor_is_held_for_a_module(project, tmp_path):
    project.set_answer(0x5EED5EED)
    project.load()
    library, before = next(only_entry().glob("*.so")).read_bytes(), len(os.listdir("/proc/self/fd"))
    for answer in range(50):
        other = library.replace((0x5EED5EED).to_bytes(4, "little"), answer.to_bytes(4, "little"))
        assert dynlib.load_library(other, digest(other), tmp_path).answer() == answer
    assert len(os.listdir("/proc/self/fd")) == before


def test_standard_streams_are_closed(project):
    code = """if True:
        import os, sys, jit_kernel as jk
        report = os.dup(1)
        os.closerange(0, 3)
        answer = jk.load_jit("answer", cpp_files=[sys.argv[1]], header_only=False).answer()
        os.write(report, f"{answer} {os.path.exists('/proc/self/fd/1')}".encode())
        os._exit(0)"""
    assert python(code, project.source) == "42 False"


@pytest.mark.parametrize("executable", ["/bin/false", "/gone/python3", ""])
@pytest.mark.parametrize("installed", [True, False])
def test_sys_executable_is_not_python(project, monkeypatch, executable, installed):
    monkeypatch.setattr(sys, "executable", executable)
    if not installed:
        monkeypatch.setattr(sys, "base_exec_prefix", "/gone")
    assert jk.Kernel("k", source=KERNEL % 1).load(arch=90)
    assert project.answer(device_files=[project.inner], arch=90) == 42
    with pytest.raises(jk.CompileError, match="no_such_name"):
        jk.Kernel("k", source=KERNEL % "no_such_name").load(arch=90)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_prewarm_and_its_compilers(project, compiler, number):
    (project.folder / "mine.py").write_text(
        "import jit_kernel as jk, pathlib, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "here = pathlib.Path(__file__).parent\n"
        "jk.Kernel('mine', device_files=[here / 'outer.h'], cpp_files=[here / 'answer.cc'], axes={'n': range(9)})"
    )
    compiler.hook("before-compile", 'echo $$ >> "$HERE/pids"; exec sleep 300')
    command = [
        sys.executable,
        "-m",
        "jit_kernel",
        "prewarm",
        "mine",
        "--arch",
        "90",
        "-j2",
        "--import",
        project.folder / "mine.py",
    ]
    with subprocess.Popen(command) as prewarm:
        pids = compiler.folder / "pids"
        wait_for(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        prewarm.send_signal(number)
        assert prewarm.wait(60) in (130, -number)
    wait_for(lambda: not any(map(is_running, pids.read_text().split())))
    time.sleep(0.2)
    assert len(pids.read_text().split()) == 2


def test_a_c_compiler_with_no_cpp_front_end(project, compiler):
    compiler.hook("before-compile", "echo \"gcc: fatal error: cannot execute 'cc1plus': execvp: No such file\"; exit 1")
    with pytest.raises(jk.CompileError, match=r"install g\+\+"):
        project.load()


def test_on_windows_the_import_says_that_linux_is_needed():
    code = "import sys; sys.platform = 'win32'; import jit_kernel"
    assert "needs Linux" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_torchs_headers_are_found_where_conda_keeps_them(tmp_path, monkeypatch):
    package = tmp_path / "lib" / "python3.12" / "site-packages" / "torch"
    for folder in (package / "include" / "kineto", tmp_path / "include" / "ATen"):
        folder.mkdir(parents=True)
    monkeypatch.setattr(folders, "_torch_package", lambda: package)
    assert folders.torch_folders.__wrapped__()[0] == str(tmp_path / "include")
