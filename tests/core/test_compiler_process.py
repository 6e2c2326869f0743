"""NVRTC runs in a process of its own, so nothing that happens to it or during it harms the caller."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest

import jit_kernel as jk
from jit_kernel.compiler import nvrtc

from .support import in_processes, is_running, only_entry, python, wait_for

QUICK = "__global__ void k(float* x) { *x = %d; }"
# Takes NVRTC minutes, and little memory.
SLOW = """
constexpr int spin(int n) { for (int i = 0; i < 20000; ++i) n = n * 31 % 1009 + 1; return n; }
template <int N> struct Tree {
  static constexpr int value = spin(N) + Tree<2 * N>::value % 7 + Tree<2 * N + 1>::value % 7;
};
template <int N> requires(N > 100000) struct Tree<N> { static constexpr int value = 0; };
__global__ void k(int* x) { *x = Tree<1>::value; }"""


def build(source):
    return jk.Kernel("k", source=source, compiler="nvrtc").load(arch=90)


@pytest.fixture(autouse=True)
def no_idle_workers():
    for worker in list(nvrtc._idle):
        nvrtc._retire(worker)


def busy_worker():
    """Its pid, once it is inside the build folder."""
    found = []

    def is_compiling():
        pids = [each.process.pid for each in list(nvrtc._workers)]
        found[:] = [pid for pid in pids if "staging" in os.path.realpath(f"/proc/{pid}/cwd")]
        return found

    wait_for(is_compiling)
    return found[0]


def meanwhile(action):
    """Calls `action` with the pid of the worker that is compiling. The list that it returns gets that pid."""
    pids = []
    threading.Thread(target=lambda: (pids.append(busy_worker()), action(pids[0])), daemon=True).start()
    return pids


def handle_a_signal(number):
    signal.signal(number, lambda *_: sys.exit(7))
    pids = meanwhile(lambda _: os.kill(os.getpid(), number))
    with pytest.raises(SystemExit, match="7"):
        build(SLOW)
    return is_running(pids[0]), bool(build(QUICK % 1))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_callers_handler(cache, number):
    assert in_processes(handle_a_signal, [(number,)]) == [(False, True)]


def test_the_compiler_dies_with_its_caller(cache):
    code = """if True:
        from tests.core.test_compiler_process import SLOW, build, meanwhile
        meanwhile(lambda pid: print(pid, flush=True)), build(SLOW)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    wait_for(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("number", "words", "transient"), [(signal.SIGSEGV, "NVRTC crashed", False), (signal.SIGKILL, "killed", True)]
)
def test_a_compiler_that_dies_is_a_compile_error(cache, number, words, transient):
    meanwhile(lambda pid: os.kill(pid, number))
    with pytest.raises(jk.CompileError, match=words) as caught:
        build(SLOW)
    assert caught.value.transient == transient and build(QUICK % 2)


def test_the_time_limit_stops_it(cache, monkeypatch):
    monkeypatch.setenv("JIT_KERNEL_COMPILE_TIMEOUT", "2")
    pids = meanwhile(lambda pid: None)
    with pytest.raises(jk.CompileError, match="JIT_KERNEL_COMPILE_TIMEOUT"):
        build(SLOW)
    assert not is_running(pids[0])


def test_a_spare_process_serves_the_next_kernel_or_goes(cache, monkeypatch):
    build(QUICK % 1)
    [first] = nvrtc._workers
    monkeypatch.setattr(nvrtc, "KEEP_IDLE_S", 1.0)
    build(QUICK % 2)
    assert first not in nvrtc._workers
    pids = [each.process.pid for each in (first, *nvrtc._workers)]
    wait_for(lambda: not nvrtc._workers and not any(os.path.exists(f"/proc/{pid}") for pid in pids))  # nor as a zombie


def test_a_compile_does_not_depend_on_those_before_it(tmp_path, monkeypatch):
    """A struct's layout takes a compile with -G, which NVRTC does not forget."""
    source = """
        struct P { float* x; int at[8]; };
        __global__ void k(const __grid_constant__ P p, int i) { p.x[p.at[i]] = 1; }"""
    builds = []
    for cache in ("first", "second"):
        monkeypatch.setenv("JIT_KERNEL_CACHE_DIR", str(tmp_path / cache))
        builds.append(build(source).ptx)
    assert builds[0] == builds[1]


def test_an_idle_process_that_was_killed_is_replaced(cache):
    build(QUICK % 1)
    [worker] = nvrtc._workers
    os.kill(worker.process.pid, signal.SIGKILL)
    wait_for(lambda: not is_running(worker.process.pid))
    assert build(QUICK % 2)


def test_a_forked_child_starts_its_own(cache):
    build(QUICK % 1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(nvrtc._workers) + (not build(QUICK % 2)))
    )
    child.start(), child.join(50)
    assert child.exitcode == 0 and build(QUICK % 3)


def test_too_little_address_space_is_a_transient_error(cache, monkeypatch):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (60 << 20, resource.RLIM_INFINITY))

    with monkeypatch.context() as patch, pytest.raises(jk.JitKernelError) as caught:
        patch.setattr(
            subprocess,
            "Popen",
            lambda *args, start=subprocess.Popen, **kwargs: start(*args, **kwargs, preexec_fn=limit),
        )
        build(QUICK % 1)
    assert caught.value.transient and build(QUICK % 1) and only_entry()


def test_a_thread_that_outlives_the_main_one_can_build_and_launch(cache, kernel_device):
    code = """if True:
        import sys, threading, torch, jit_kernel as jk
        from jit_kernel import testing
        def late():
            threading.main_thread().join()
            jk.Kernel("k", source=sys.argv[1])[1, 1](x := torch.zeros(1, device=sys.argv[2]))
            print(x.item(), *jk.prewarm("upload", arch=90).values())
        if sys.argv[2] == "cpu":
            (emulation := testing.emulate()).__enter__()
        threading.Thread(target=late).start()"""
    assert python(code, QUICK % 3, kernel_device) == "3.0 built"
