"""Puts fragments together into programs, and runs each from our build and from nvcc's under emulation."""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

import jit_kernel as jk
from jit_kernel import testing

from .fragments import FRAGMENTS, HOST_CODE, Fragment

_HEADERS = "cmath cstdint cstdio cstdlib ctime functional iostream limits optional string type_traits utility vector"
_FLAGS = [[], ["-O3"], ["-Xcompiler", "-fopenmp"], ["-Xcompiler=-fPIC,-pthread"]]
_FRAGMENTS_PER_PROGRAM = 2


class Program(NamedTuple):
    seed: int
    text: str


class Verdict(NamedTuple):
    program: Program
    refusal: str | None  # our loud error, in place of a result
    ours: list[int] | None
    nvccs: list[int]

    @property
    def differs(self) -> bool:
        return self.ours is not None and self.ours != self.nvccs


def _filled(text: str, suffix: str, numbers: dict[str, int]) -> str:
    named = re.sub(r"@(\w*)", rf"\1_{suffix}", text)
    return re.sub(r"\$(\w)", lambda found: str(numbers[found[1]]), named)


def _placed(fragment: Fragment, rng: random.Random) -> tuple[str, str]:
    """Returns its declarations in some namespace, and the statement that lets a kernel see them."""
    ways = [
        ("{}", ""),
        ("namespace {{\n{}\n}}", ""),
        ("namespace @outer::@inner {{\n{}\n}}", "using namespace @outer::@inner;"),
    ]
    around, opening = ways[0] if fragment.is_global else rng.choice(ways)
    return around.format(fragment.declarations), opening


def program(seed: int) -> Program:
    """Its names are its own, so that nvcc can build many as one file."""
    rng, declarations, reads, writes = random.Random(seed), [], [], []
    for slot in range(_FRAGMENTS_PER_PROGRAM):
        fragment = rng.choice(FRAGMENTS)(rng)
        text, opening = _placed(fragment, rng)
        suffix, numbers = f"{seed}_{slot}", {"a": rng.randint(2, 99), "b": rng.randint(2, 99)}
        declarations += [_filled(rng.choice(HOST_CODE), f"{suffix}_host", {}), _filled(text, suffix, numbers)]
        reads.append(_filled(f"{{ {opening} {fragment.statements} out[{slot}] = {fragment.value}; }}", suffix, numbers))
        writes.append(_filled(f"{{ {opening} {fragment.writes} }}", suffix, numbers))
    declarations.append(f"__global__ void put_{seed}() {{ {' '.join(writes)} }}")
    declarations.append(f"__global__ void get_{seed}(long* out) {{ {' '.join(reads)} }}")
    return Program(seed, "\n".join(declarations) + "\n")


def _run(module: jk.Module, seed: int) -> list[int]:
    module.kernel(f"put_{seed}")[1, 1]()
    module.kernel(f"get_{seed}")[1, 1](out := torch.zeros(_FRAGMENTS_PER_PROGRAM, dtype=torch.int64))
    return out.tolist()


def _nvccs_values(head: str, programs: list[Program], flags: list[str]) -> list[list[int]]:
    """One kernel calls them all, so that nothing of ours decides what they share."""
    text = "".join(
        re.sub(r"__global__ (void (put|get)_)", r"__device__ __noinline__ \1", each.text) for each in programs
    )
    calls = (
        f"put_{each.seed}(), get_{each.seed}(out + {at * _FRAGMENTS_PER_PROGRAM});" for at, each in enumerate(programs)
    )
    source = f"{head}{text}__global__ void all(long* out) {{ {' '.join(calls)} }}"
    out = torch.zeros(len(programs), _FRAGMENTS_PER_PROGRAM, dtype=torch.int64)
    jk.Kernel("all", source=source, compiler="nvcc", extra_cuda_cflags=[*flags, "-w"])[1, 1](out)
    return out.tolist()


def compare(seeds: range) -> Iterator[Verdict]:
    """The programs of one call share their headers and flags."""
    rng, programs = random.Random(seeds.start), list(map(program, seeds))
    more = rng.choice([[], [], ["unistd.h"], ["cooperative_groups.h"], ["arpa/inet.h", "climits"]])
    head = "".join(f"#include <{name}>\n" for name in [*_HEADERS.split(), *more])
    flags = ["--expt-relaxed-constexpr", *rng.choice(_FLAGS)]
    with testing.emulate():
        for each, wanted in zip(programs, _nvccs_values(head, programs, flags), strict=True):
            module = jk.Module(source=head + each.text, compiler="nvrtc", extra_cuda_cflags=flags)
            try:
                yield Verdict(each, None, _run(module, each.seed), wanted)
            except jk.CompileError as error:
                yield Verdict(each, str(error).partition("\n")[0], None, wanted)
