"""Many builders at once, dead ones and stuck ones."""

import errno
import fcntl
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jit_kernel as jk
from jit_kernel.cache import upkeep
from jit_kernel.cache.lock import build_lock
from jit_kernel.cache.store import writable_cache

from .support import Project, in_processes, is_running, only_entry, python, start, wait_for


def test_eight_processes_compile_once(project, compiler):
    compiler.hook("before-compile", "sleep 1")
    assert in_processes(Project.answer, [(project,)] * 8) == [42] * 8
    assert compiler.compiles == 1


def test_thirty_two_threads_compile_once(project, compiler):
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(project.answer, ["answer"] * 32)) == [42] * 32
    assert compiler.compiles == 1


def test_different_variants_build_side_by_side(project, compiler):
    compiler.pause("before-compile")
    first = start(Project.answer, project, "first")
    compiler.wait_until_paused()
    assert project.answer("second") == 42 and first.is_alive()


def answer_with_broken_locks(project, code):
    def flock(*args):
        if code:
            raise OSError(code, os.strerror(code))

    fcntl.flock = flock
    return project.answer()


@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_locks_that_do_nothing_or_raise(project, compiler, code):
    compiler.hook("before-compile", "sleep 1")
    faults, done = [], threading.Event()

    def watch():
        while not done.wait(0.001):
            faults.extend(filter(None, map(upkeep.damage, writable_cache().entries())))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            assert in_processes(answer_with_broken_locks, [(project, code)] * 6) == [42] * 6
        finally:
            done.set()
        watcher.result()
    assert compiler.compiles > 1 and not faults and not upkeep.damage(only_entry())


@pytest.mark.parametrize("when", ["before-compile", "after-compile", "before-link", "after-link"])
def test_the_builder_is_killed_and_takes_its_compiler_along(project, compiler, monkeypatch, when):
    monkeypatch.setenv("JIT_KERNEL_LOCK_TIMEOUT", "10")
    compiler.pause(when)
    builder = start(Project.answer, project)
    compiler_pid = compiler.wait_until_paused()
    builder.kill()
    builder.join()
    wait_for(lambda: not is_running(compiler_pid))
    assert project.answer() == 42
    [abandoned] = writable_cache().store(1).abandoned_staging()
    upkeep.prune(writable_cache())
    assert not abandoned.exists()


def answer_until_killed(project, function, call):
    real, calls = getattr(os, function), iter(range(call, -1, -1))

    def deadly(*args, **kwargs):
        if not next(calls):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **kwargs)

    setattr(os, function, deadly)
    project.answer()


@pytest.mark.parametrize(("function", "call"), [("fsync", 0), ("fsync", 1), ("ftruncate", 0), ("rmdir", 1)])
def test_the_builder_is_killed_while_it_publishes(project, caplog, function, call):
    builder = start(answer_until_killed, project, function, call)
    builder.join(60)
    assert builder.exitcode == -signal.SIGKILL
    assert project.answer() == 42 and not caplog.messages


def test_waiting_for_a_thread_of_the_same_process_is_no_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JIT_KERNEL_LOCK_TIMEOUT", "0.2")
    caplog.set_level("INFO", "jit_kernel")
    with build_lock(tmp_path / "lock", "a header"), ThreadPoolExecutor() as pool, pytest.raises(jk.CacheError):
        pool.submit(build_lock(tmp_path / "lock", "a header").__enter__).result()
    assert [each.levelname for each in caplog.records if "waiting for" in each.message] == ["INFO"]


def test_waiters_name_a_stuck_builder_and_time_out(project, compiler, monkeypatch, caplog):
    compiler.pause("before-compile")
    builder = start(Project.answer, project)
    compiler.wait_until_paused()
    monkeypatch.setenv("JIT_KERNEL_LOCK_TIMEOUT", "0.4")
    with pytest.raises(jk.CacheError, match=rf"lock \S+\.lock, held by pid {builder.pid} ") as caught:
        project.load()
    assert caught.value.transient and f"waiting for pid {builder.pid} " in caplog.text
    compiler.resume()
    builder.join(60)
    assert project.answer() == 42 and compiler.compiles == 1


def test_fork_while_another_thread_builds(project, compiler):
    compiler.pause("before-compile")
    code = """if True:
        import os, pathlib, sys, threading, time, jit_kernel as jk
        load = jk.cache_once(lambda: jk.load_jit("answer", cpp_files=[sys.argv[1]], header_only=False))
        threading.Thread(target=load).start()
        while not os.path.exists(sys.argv[2] + "/paused"):
            time.sleep(0.01)
        if child := os.fork():
            pathlib.Path(sys.argv[2], "resume").touch()
            print(load().answer(), os.waitpid(child, 0)[1])
        else:
            os._exit(load().answer() - 42)"""
    assert python(code, project.source, compiler.folder, JIT_KERNEL_LOCK_TIMEOUT=20) == "42 0"
    assert compiler.compiles == 1


def test_clearing_leaves_a_live_build_alone(project, compiler):
    compiler.pause("before-link")
    builder = start(Project.answer, project)
    compiler.wait_until_paused()
    upkeep.prune(writable_cache(), max_bytes=0)
    compiler.resume()
    builder.join(60)
    assert builder.exitcode == 0 and compiler.compiles == 1


def keep_loading(project):
    return {project.answer(f"variant {index % 3}") for index in range(15)}


def test_prune_while_others_build_and_load(project):
    with ThreadPoolExecutor(1) as pool:
        loaders, removed = pool.submit(in_processes, keep_loading, [(project,)] * 3), 0
        while not loaders.done():
            removed += len(upkeep.prune(writable_cache(), max_bytes=0))
            threading.Event().wait(0.05)
    assert loaders.result() == [{42}] * 3 and removed
