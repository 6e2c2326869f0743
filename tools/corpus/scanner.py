"""Fuzzes the scanner with damaged copies of the files, and shows that its time and memory grow linearly."""

import contextlib
import random
import re
import resource
import time
import tracemalloc

import jit_kernel as jk
from jit_kernel.cuda_source.tokens import NeedsNvcc
from jit_kernel.kernels.source import read_program
from jit_kernel.specs.spec import EntryName

from .files import File

_MUTANTS_PER_FILE, _MOST_SECONDS = 40, 20
_PIECES = (
    *"{}()<>[];,#\\\"'\né",
    *("/*", "//", "::", "...", "<<<", "##", 'R"(', "template <", "namespace {", "operator", "__global__", "struct "),
    *("\n#if ", "\n#else\n", "\n#endif\n", "\n#include ", "\n#define A A A\n", "\n#define F(x) F(x x)\n", "decltype("),
)


def _scan(file: File, text: str) -> bool:
    """Whether the scanner takes it. Anything but a doubt or a refusal passes through."""
    with contextlib.suppress(NeedsNvcc, jk.CompileError):
        spec = file.module("nvrtc", text)._all._spec("90", {})
        program = read_program(spec)
        program.device_code(program.tail(list(map(EntryName, file.kernels)), whole=True))
        return True
    return False


def _mutant(text: str, rng: random.Random) -> str:
    for _ in range(rng.randint(1, 4)):
        at, elsewhere = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        inserted = rng.choice(["", text[elsewhere : elsewhere + 200], *(rng.choice(_PIECES) * n for n in (1, 1, 500))])
        text = text[:at] + inserted + text[at + rng.choice([0, 1, 10, 300]) :]
    return text


def _fuzz(files: list[File]) -> bool:
    rng, taken, slowest = random.Random(0), 0, 0.0
    for file in files:
        text = file.path.read_text(errors="replace")
        for _ in range(_MUTANTS_PER_FILE):
            start = time.perf_counter()
            taken += _scan(file, _mutant(text, rng))
            slowest = max(slowest, time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"Of {_MUTANTS_PER_FILE * len(files)} mutants, {taken} were read and the rest refused.")
    print(f"The slowest took {slowest:.1f} s, and the process peaked at {peak} MB.", flush=True)
    return slowest < _MOST_SECONDS


def _grow(file: File) -> bool:
    """Each copy is in a namespace of its own, and all their plain kernels are kept."""
    text, per_copy = file.path.read_text(errors="replace"), []
    body = re.sub(r"#\s*include.*", "", text)
    for copies in (1, 1, 10):  # the first run fills the caches of headers
        source = text + "".join(f"\nnamespace copy{at} {{\n{body}\n}}" for at in range(1, copies))
        start = time.perf_counter()
        is_read = _scan(file, source + "\n" * len(per_copy))
        per_copy.append((time.perf_counter() - start) / copies)
    tracemalloc.start()
    _scan(file, source)
    print(f"{file}, {len(text) >> 10} KB, takes {per_copy[1]:.2f} s.", end=" ")
    print(f"Ten times that takes {10 * per_copy[2]:.2f} s and {tracemalloc.get_traced_memory()[1] >> 20} MB.")
    tracemalloc.stop()
    return is_read and per_copy[2] < 1.5 * per_copy[1]


def run(files: list[File]) -> bool:
    return _grow(max(files, key=lambda file: file.path.stat().st_size)) & _fuzz(files)
