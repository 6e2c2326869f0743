"""JIT_KERNEL_PREWARM."""

import os
import signal
import subprocess
import sys

import pytest

from jit_kernel.cache.store import writable_cache
from jit_kernel.loader import record
from jit_kernel.loader.jobs import default_jobs
from jit_kernel.specs.spec import LibrarySpec, SourceCode

from .support import is_running, wait_for

_UNTIL_DONE = "import threading, jit_kernel; [t.join() for t in threading.enumerate() if 'prewarm' in t.name]"


@pytest.fixture
def recorded(project, tmp_path, monkeypatch):
    """A record of three modules that the cache lacks."""
    with monkeypatch.context() as patch:
        patch.setenv("JIT_KERNEL_RECORD", str(file := tmp_path / "record"))
        for marker in "abc":
            record.note(LibrarySpec((marker,), cpp=SourceCode((project.source,)), header_only=False))
    monkeypatch.setenv("JIT_KERNEL_PREWARM", str(file))
    return file


def program(code, **environment):
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | environment}
    return subprocess.Popen([sys.executable, "-c", code], **options)


def warnings_of(process):
    lines = process.communicate(timeout=120)[1].splitlines()
    assert process.returncode == 0, lines
    return lines


def test_ranks_build_each_module_once_and_within_the_limits(recorded, project, compiler, monkeypatch):
    compiler.hook(
        "before-compile", 'touch "$HERE/at-$$"; sleep 1; ls "$HERE" | grep -c at- >> "$HERE/together"; rm "$HERE/at-$$"'
    )
    assert not any(map(warnings_of, [program(_UNTIL_DONE) for _ in range(4)]))
    assert max(map(int, (compiler.folder / "together").read_text().split())) <= max(1, default_jobs() - 1)
    monkeypatch.setenv("JIT_KERNEL_NO_COMPILE", "1")
    assert [project.answer(marker) for marker in "abc"] == [42] * 3 and compiler.compiles == 3


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_program_neither_waits_for_it_nor_leaves_a_compiler_behind(recorded, compiler, is_killed):
    compiler.pause("before-compile")
    first = program("import sys, jit_kernel; sys.stdin.read()")
    paused, second = compiler.wait_until_paused(), program(_UNTIL_DONE)
    if is_killed:
        first.send_signal(signal.SIGTERM)
        assert first.wait(30) == -signal.SIGTERM
    else:
        assert not warnings_of(first)
    wait_for(lambda: not is_running(paused))
    assert not warnings_of(second) and len(list(writable_cache().entries())) == 3  # which carried on


@pytest.mark.parametrize("fault", ["missing", "damaged", "stale", "its own"])
def test_a_bad_record_gives_one_warning(recorded, project, fault):
    if fault == "damaged":
        recorded.write_bytes(recorded.read_bytes()[:-9])
    else:
        (project.source if fault == "stale" else recorded).unlink()
    lines = warnings_of(program(_UNTIL_DONE, JIT_KERNEL_RECORD=str(recorded) if fault == "its own" else ""))
    wanted = {"missing": "No such file", "damaged": "line 4", "stale": "3 of its builds failed"}
    assert [wanted[fault] in line for line in lines] == [True] * (fault in wanted)
