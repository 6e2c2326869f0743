"""A tiny C++ project, a compiler that counts and can be interrupted, and child processes."""

import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jit_kernel as jk
from jit_kernel.cache.store import writable_cache

ANSWER = """
#include <tvm/ffi/c_api.h>
#include "outer.h"
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = ANSWER;
  return 0;
}
"""

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["jit_kernel", __name__])


class Project:
    """answer.cc includes outer.h, which includes nested/inner.h, which holds the answer."""

    def __init__(self, folder, answer=42):
        self.folder, self.source, self.inner = folder, folder / "answer.cc", folder / "nested" / "inner.h"
        self.inner.parent.mkdir(parents=True)
        self.source.write_text(ANSWER)
        (folder / "outer.h").write_text('#include "nested/inner.h"\n')
        self.inner.write_text(f"#define ANSWER {answer}\n")

    def set_answer(self, answer):
        before = self.inner.stat()
        self.inner.write_text(f"#define ANSWER {answer}\n")
        os.utime(self.inner, ns=(before.st_atime_ns, before.st_mtime_ns))

    def load(self, marker="answer", **options):
        return jk.load_jit(marker, cpp_files=[self.source], header_only=False, **options)

    def answer(self, marker="answer", **options):
        return self.load(marker, **options).answer()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


class Compiler:
    """A wrapper for CXX. Hooks are shell code, run in its folder's terms: "$HERE"."""

    def __init__(self, folder):
        self.folder = folder
        self.path = script(
            folder / "c++",
            f"""HERE={shlex.quote(str(folder))}
            case " $* " in *" -c "*) step=compile;; *" -shared "*) step=link;; *) step=version;; esac
            echo $step >> "$HERE/calls"
            [ -f "$HERE/before-$step" ] && . "$HERE/before-$step"
            {shlex.quote(shutil.which("c++"))} "$@" || exit
            [ -f "$HERE/after-$step" ] && . "$HERE/after-$step"
            exit 0""",
        )
        (folder / "calls").touch()

    @property
    def compiles(self):
        return (self.folder / "calls").read_text().split().count("compile")

    def hook(self, when, code, *, once=False):
        (self.folder / when).write_text(f'rm "$HERE/{when}"; {code}' if once else code)

    def pause(self, when):
        """The next compiler to get there waits for `resume`, or a minute at most."""
        wait = 'for i in $(seq 1200); do [ -f "$HERE/resume" ] && break; sleep 0.05; done'
        self.hook(when, f'echo $$ > "$HERE/paused"; {wait}', once=True)

    def wait_until_paused(self):
        wait_for(lambda: (self.folder / "paused").exists() and (self.folder / "paused").read_text())
        return int((self.folder / "paused").read_text())

    def resume(self):
        (self.folder / "resume").touch()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_running(pid):
    return os.path.exists(f"/proc/{pid}/exe")


def _with_environment(environment, function, *args):
    os.environ.clear()
    os.environ.update(environment)
    return function(*args)


def start(function, *args):
    process = context.Process(target=_with_environment, args=(dict(os.environ), function, *args), daemon=True)
    process.start()
    return process


def in_processes(function, argument_lists):
    with ProcessPoolExecutor(len(argument_lists), context) as pool:
        jobs = [pool.submit(_with_environment, dict(os.environ), function, *args) for args in argument_lists]
        return [job.result(timeout=120) for job in jobs]


def python(code, *args, prefix=(), cwd=None, **environment):
    """Run code in a new interpreter, and return what it printed."""
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def only_entry():
    """Besides the host runtime, which a prewarm adds."""
    [entry] = (entry for entry in writable_cache().entries() if not entry.name.startswith("host_runtime"))
    return entry


def snapshot(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in (folder, *folder.rglob("*"))}
